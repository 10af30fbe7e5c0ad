"""Runs a compiled model."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence

import numpy as np

from onnxkiln.base.errors import KilnError
from onnxkiln.base.report import StepTime
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array
from onnxkiln.engine.debug import GuardedFrame
from onnxkiln.engine.frame import LARGE_ARENA, Frame
from onnxkiln.engine.image import Image, Loaded
from onnxkiln.engine.plan import ALONE, COUNTER, SUSPENDED, WORTH_THREADS
from onnxkiln.engine.pool import shared_pool
from onnxkiln.engine.rerun import MOST_OUTPUT_BYTES, Rerun

# How many cycles of work native code does before it returns to Python. Each return waits for the
# GIL and only the main thread handles Ctrl-C, so other threads return only when they are done.
_WATCHED_BUDGET = 5_000_000
_MAIN_THREAD_BUDGET = 100_000_000
_ENDLESS_BUDGET = 2**62

RUNS_BETWEEN_TRIMS = 50
_RUNS_BETWEEN_RERUNS = 7  # Preparing one after every run would slow a model whose shapes vary.


def _budget(watched: bool) -> int:
    if watched:
        return _WATCHED_BUDGET
    on_main = threading.get_ident() == threading.main_thread().ident
    return _MAIN_THREAD_BUDGET if on_main else _ENDLESS_BUDGET


def _kept_bytes(frame: Frame) -> int:
    return frame.kept_bytes


class Program:
    """A `Runner` over the memory of an image, which must start on a multiple of 64 bytes."""

    def __init__(self, image: memoryview) -> None:
        debugging = os.environ.get("ONNXKILN_DEBUG") == "1"
        self._loaded = Loaded(Image(image), suspend_at_places=debugging)
        self._new_frame = GuardedFrame if debugging else Frame
        self._pool = shared_pool(self._loaded.image.walker)
        self._idle: list[Frame] = []
        self._runs = 0
        self._may_rerun = self._loaded.can_rerun and not debugging
        self._reruns: dict[Frame, Rerun] = {}

    def close(self) -> None:
        self._idle.clear()
        self._reruns.clear()
        vars(self).pop("_loaded", None)

    def _spare_frame(self, threads: int) -> Frame:
        if threads > self._pool.threads:
            self._pool.grow(threads)
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_frame(self._loaded)

    def _take_frame(self, request: Request, threads: int) -> Frame:
        frame = self._spare_frame(threads)
        frame.begin(request)
        return frame

    def _take_frames(self, requests: Sequence[Request], threads: int) -> list[Frame]:
        """Larger requests get roomier frames, or every arena would grow to fit the largest."""
        spare = sorted((self._spare_frame(threads) for _ in requests), key=_kept_bytes)
        sizes = [request.elements for request in requests]
        frames = [spare[rank] for rank in np.argsort(np.argsort(sizes))]
        for frame, request in zip(frames, requests, strict=True):
            frame.begin(request)
        return frames

    def _give_back(self, frame: Frame) -> None:
        frame.end()
        self._idle.append(frame)

    def _count_run(self) -> None:
        """Periodically free the memory that unusually large requests left in idle frames."""
        self._runs += 1
        if self._runs % RUNS_BETWEEN_TRIMS:
            return
        for frame in [frame for frame in self._idle[:] if frame.kept_bytes > LARGE_ARENA]:
            try:
                self._idle.remove(frame)
            except ValueError:  # Another thread has taken it.
                continue
            frame.trim()
            self._idle.append(frame)

    def _walk(self, frame: Frame, threads: int, budget: int) -> None:
        pool, table = self._pool, self._loaded.table_address
        pool.walk(table, frame.address + 8 * ALONE, 1, threads, budget, pool.address, frame.scratch)

    def _is_over(self, frame: Frame, request: Request) -> bool:
        if request.watch:
            request.watch(frame.share_done())
        return bool(frame.registers[SUSPENDED]) and frame.serve()

    def _answer(self, frame: Frame, request: Request) -> dict[str, Array]:
        return frame.answer(frame.entry.outputs if request.outputs is None else request.outputs)

    def run(self, request: Request, threads: int) -> dict[str, Array]:
        frame = self._spare_frame(threads)
        is_special = request.out or request.watch or request.in_place
        is_plain = not is_special and request.memory_limit is None
        try:
            rerun = self._reruns.get(frame) if is_plain else None
            if rerun and (answer := rerun.run(request, threads)) is not None:
                return answer
            return self._run_on(frame, request, threads, is_plain=is_plain)
        finally:
            self._idle.append(frame)
            self._count_run()

    def _run_on(
        self, frame: Frame, request: Request, threads: int, *, is_plain: bool
    ) -> dict[str, Array]:
        budget = _budget(request.watch is not None)
        try:
            frame.begin(request)
            while not self._is_over(frame, request):
                self._walk(frame, threads, budget)
            if is_plain and self._may_rerun and self._runs % _RUNS_BETWEEN_RERUNS == 1:
                self._prepare_rerun(frame, request, threads)
            return self._answer(frame, request)
        finally:
            frame.end()

    def _prepare_rerun(self, frame: Frame, request: Request, threads: int) -> None:
        if sum(output.nbytes for output in frame.outputs.values()) <= MOST_OUTPUT_BYTES:
            budget = _MAIN_THREAD_BUDGET
            self._reruns[frame] = Rerun(self._loaded, frame, self._pool, request, threads, budget)

    def run_many(
        self, requests: Sequence[Request], threads: int
    ) -> list[dict[str, Array] | KilnError]:
        """Walk the plan for all requests together, so that each weight is read once for all."""
        frames = self._take_frames(requests, threads)
        budget = _budget(any(request.watch for request in requests))
        answers: dict[int, dict[str, Array] | KilnError] = {}
        running = dict(enumerate(zip(frames, requests, strict=True)))
        pool, table = self._pool, self._loaded.table_address
        try:
            while running:
                count = len(running)
                listed = (ctypes.c_int64 * (2 * count))(*[f.address for f, _ in running.values()])
                address, scratch = ctypes.addressof(listed), frames[0].scratch
                pool.walk(table, address, count, threads, budget, pool.address, scratch)
                for number, (frame, request) in list(running.items()):
                    try:
                        if self._is_over(frame, request):
                            answers[number] = self._answer(frame, request)
                    except KilnError as error:
                        answers[number] = error
                    if number in answers:
                        del running[number]
            return [answers[number] for number in range(len(requests))]
        finally:
            for frame in sorted(frames, key=_kept_bytes):
                self._give_back(frame)
            self._count_run()

    def profile(self, request: Request, threads: int) -> list[StepTime]:
        frame, notes = self._take_frame(request, threads), self._loaded.image.notes
        steps: list[StepTime] = []
        clock = time.perf_counter
        begun = clock()
        try:
            while True:
                self._walk(frame, threads, -1)  # Up to the next step, without running it.
                note, start = notes.get(str(frame.registers[COUNTER]), {}), clock()
                if frame.registers[SUSPENDED]:
                    if frame.serve():
                        return steps
                else:
                    self._walk(frame, threads, 0)
                seconds = clock() - start
                if "kernel" in note:
                    names = note["kernel"], note["operator"], tuple(note["nodes"])
                    flops = frame.registers[note["flops"]]
                    units, cost = [frame.registers[at] for at in note.get("work", ())] or (1, 0)
                    parts = max(units, 1) if cost > WORTH_THREADS else 1
                    steps.append(StepTime(*names, start - begun, seconds, flops, parts))
        finally:
            self._give_back(frame)

    def arena_bytes(self, inputs: Mapping[str, Array]) -> int:
        """The working memory of a run on these inputs. Sizes can depend on data, so it runs."""
        request = Request(inputs, memory_limit=sys.maxsize)
        frame = self._take_frame(request, 1)
        try:
            while not self._is_over(frame, request):
                self._walk(frame, self._pool.threads, _budget(watched=False))
            return frame.arena_bytes
        finally:
            self._give_back(frame)
