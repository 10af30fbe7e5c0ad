"""Runs a compiled model."""

import array
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import KilnError
from onnxkiln.base.report import StepTime
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.state import InPlace, StateLayout
from onnxkiln.engine.image import Image
from onnxkiln.engine.loaded import Loaded
from onnxkiln.engine.plan import ALONE, BLOCK_NEEDED, COUNTER, STATUS, WORTH_THREADS
from onnxkiln.engine.run import Run

if TYPE_CHECKING:
    from onnxkiln.engine.stream import NativeStream, StreamKind

# How many cycles of work native code does before it returns to Python. Each return waits for the
# GIL and only the main thread handles Ctrl-C, so other threads return at most once before the end.
_WATCHED_BUDGET = 5_000_000
_MAIN_THREAD_BUDGET = 100_000_000
_ENDLESS_BUDGET = 2**62
_UP_TO_A_KERNEL, _ONE_KERNEL = -1, 0


def _budget(watched: bool) -> int:
    if watched:
        return _WATCHED_BUDGET
    on_main = threading.get_ident() == threading.main_thread().ident
    return _MAIN_THREAD_BUDGET if on_main else _ENDLESS_BUDGET


def _is_over(run: Run, request: Request) -> bool:
    if request.watch:
        request.watch(run.share_done())
    return run.serve()


def _committed(run: Run, request: Request) -> dict[str, Array]:
    """The answer of a run that is over. If it is a step of a stream, the step now counts."""
    answer = run.answer()
    if request.state:
        request.state.commit(run.frame)
    return answer


class Program:
    """A `Runner` over the memory of an image, which must start on a multiple of 64 bytes."""

    def __init__(self, image: memoryview) -> None:
        self._loaded = Loaded(Image(image))
        self._runtime = self._loaded.runtime
        self._new_run: Callable[[Loaded, Request], Run] = Run
        self._stream_kinds: dict[frozenset[tuple[str, str]], StreamKind | None] = {}
        if os.environ.get("ONNXKILN_DEBUG") == "1":
            from onnxkiln.engine.debug import GuardedRun

            self._new_run = functools.partial(GuardedRun, turns=itertools.count())

    def close(self) -> None:
        if loaded := vars(self).pop("_loaded", None):
            loaded.close()

    def open_stream(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        pairs: Mapping[str, str],
        state: StateLayout,
        in_place: InPlace | None,
    ) -> "NativeStream | None":
        """An empty stream in which `pairs` maps outputs to inputs, if the runtime can hold them."""
        from onnxkiln.engine.stream import NativeStream, StreamKind  # Not on every warm start.
        from onnxkiln.engine.stream_layout import describe_stream

        if (key := frozenset(pairs.items())) not in self._stream_kinds:
            point = self._loaded.header.entry_points[0]
            layout = describe_stream(point, inputs, outputs, pairs, state, in_place)
            kind = StreamKind(self._runtime, layout, point, inputs) if layout else None
            self._stream_kinds[key] = kind
        kind = self._stream_kinds[key]
        return NativeStream(kind) if kind else None

    def run(self, request: Request, threads: int) -> dict[str, Array]:
        loaded = self._loaded
        run = self._new_run(loaded, request)
        budget = _UP_TO_A_KERNEL if request.watch else _MAIN_THREAD_BUDGET
        if request.state:  # The runtime's `run` would free the next state along with the frame.
            frame = self._runtime.start(loaded.address, run.words(threads, budget)) or -1
        else:
            frame = self._runtime.run(loaded.address, run.words(threads, budget))
        if frame:
            run.attach(frame)
            try:
                self._walk_to_the_end(run, request, threads)
                return _committed(run, request)
            finally:
                self._runtime.finish(frame)
        return run.answer()

    def _walk(self, run: Run, threads: int, budget: int) -> None:
        self._runtime.walk(run.frame + 8 * ALONE, 1, threads, budget)

    def _walk_to_the_end(self, run: Run, request: Request, threads: int) -> None:
        budget = _budget(request.watch is not None)
        while not _is_over(run, request):
            self._walk(run, threads, budget)

    @contextmanager
    def _started(self, request: Request) -> Iterator[Run]:
        run = self._new_run(self._loaded, request)
        run.attach(self._runtime.start(self._loaded.address, run.words(0, 0)))
        try:
            yield run
        finally:
            self._runtime.finish(run.frame)

    def run_many(
        self, requests: Sequence[Request], threads: int
    ) -> list[dict[str, Array] | KilnError]:
        """Walk the plan for all requests together, so that each weight is read once for all."""
        budget = _budget(any(request.watch for request in requests))
        answers: dict[int, dict[str, Array] | KilnError] = {}
        running: dict[int, Run] = {}
        with ExitStack() as frames:
            # The largest starts first and so gets the roomiest frame. Else every arena would grow.
            for number in sorted(range(len(requests)), key=lambda n: -requests[n].elements):
                try:
                    running[number] = frames.enter_context(self._started(requests[number]))
                except KilnError as error:
                    answers[number] = error
            running = dict(sorted(running.items()))
            while count := len(running):
                listed = (run.frame for run in running.values())
                room = array.array("q", [*listed, *[0] * count])
                self._runtime.walk(room.buffer_info()[0], count, threads, budget)
                for number, run in list(running.items()):
                    try:
                        if _is_over(run, requests[number]):
                            answers[number] = _committed(run, requests[number])
                    except KilnError as error:
                        answers[number] = error
                    if number in answers:
                        del running[number]
        return [answers[number] for number in range(len(requests))]

    def profile(self, request: Request, threads: int) -> list[StepTime]:
        steps: list[StepTime] = []
        clock, described = time.perf_counter, self._loaded.header.steps
        with self._started(request) as run:
            registers, begun = run.registers, clock()
            self._walk(run, threads, _UP_TO_A_KERNEL)
            while True:
                step, start = described.get(registers[COUNTER]), clock()
                if not (is_for_the_host := registers[STATUS]):
                    self._walk(run, threads, _ONE_KERNEL)
                elif run.serve():
                    return steps
                seconds = clock() - start
                if step:
                    names = step.kernel, step.op_type, step.nodes
                    units, cost, flops = (registers[n] for n in (step.units, step.cost, step.flops))
                    parts = max(units, 1) if cost > WORTH_THREADS else 1
                    steps.append(StepTime(*names, start - begun, seconds, flops, parts))
                if is_for_the_host:
                    self._walk(run, threads, _UP_TO_A_KERNEL)

    def arena_bytes(self, inputs: Mapping[str, Array]) -> int:
        """The working memory of a run on these inputs. Sizes can depend on data, so it runs."""
        request = Request(inputs)
        with self._started(request) as run:
            self._walk_to_the_end(run, request, usable_cores())
            return sum(run.registers[block + BLOCK_NEEDED] for block in self._loaded.header.blocks)
