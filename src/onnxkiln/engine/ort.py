"""The one runner for ONNX Runtime.

It serves the `ort` target, a source model that is still being prepared, the steps that a native
model delegates, and whatever `InferenceSession` hands over. They differ only in how a session is
opened, and in how much is known about the graph.

ONNX Runtime returns only when a run is over. So a run that can be cancelled, or that may be long
enough for Ctrl-C, goes to a thread of its own while the caller's thread watches it.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.ort import plain_message, run_options
from onnxkiln.base.report import StepTime
from onnxkiln.base.runner import Request, copy_into
from onnxkiln.base.specs import Array
from onnxkiln.base.system import after_fork

# Opens a session with a number of threads. Given a path, it writes a profile with that prefix.
Opener = Callable[[int, Path | None], Any]

# Ctrl-C may wait this long. A thread would cost a shorter run more than a thousandth of its time.
_QUICK_SECONDS = 0.2
_WATCH_SECONDS = 0.005

_runners: "weakref.WeakSet[OrtRunner]" = weakref.WeakSet()


class GraphKnowledge(Protocol):
    """What we know about a model's graph that ONNX Runtime does not tell."""

    def check_memory(self, inputs: Mapping[str, Array], limit: int) -> None: ...

    def empty_answer(
        self, inputs: Mapping[str, Array], names: Sequence[str]
    ) -> list[Array] | None: ...

    def explain(self, error: Exception, inputs: Mapping[str, Array]) -> KilnError: ...

    def read_profile(self, path: Path) -> list[StepTime]: ...


class OrtRunner:
    """A `Runner` that opens one session for each number of threads, when it is first needed.

    `read_graph` is called only for a failure, a profile or a memory limit. With `has_loop`, small
    inputs can take long too. A session loses its threads in a fork, so the child opens another,
    unless `reopens` is False.
    """

    def __init__(
        self,
        opener: Opener,
        read_graph: Callable[[], GraphKnowledge] | None = None,
        *,
        has_loop: bool = False,
        reopens: bool = True,
    ) -> None:
        self._opener, self._graph = opener, read_graph and functools.cache(read_graph)
        self._has_loop, self._reopens = has_loop, reopens
        self._sessions: dict[int, Any] = {}
        self._opening = threading.Lock()
        self._quick_bytes = -1  # Inputs up to this size have run in under _QUICK_SECONDS.
        _runners.add(self)

    def session(self, threads: int) -> Any:
        with self._opening:
            if threads not in self._sessions:
                session = self._opener(threads, None)
                self._output_names = [output.name for output in session.get_outputs()]
                self._sessions[threads] = session
            return self._sessions[threads]

    def run(self, request: Request, threads: int) -> dict[str, Array]:
        if request.memory_limit is not None and self._graph:
            self._graph().check_memory(request.inputs, request.memory_limit)
        session = self._sessions.get(threads) or self.session(threads)
        names = request.outputs or self._output_names
        size = sum([getattr(value, "nbytes", 0) for value in request.inputs.values()])
        may_be_long = size > self._quick_bytes
        start = time.perf_counter()
        if request.watch or (may_be_long and threading.current_thread() is threading.main_thread()):
            values = self._run_watched(session, names, request)
        else:
            values = self._call(session, names, request)
        if time.perf_counter() - start > _QUICK_SECONDS:
            self._quick_bytes = min(self._quick_bytes, size - 1)
        elif may_be_long and not self._has_loop:
            self._quick_bytes = size
        answer = dict(zip(names, values, strict=True))
        if request.out:
            copy_into(request.out, answer)
            answer |= request.out
        return answer

    def run_many(
        self, requests: Sequence[Request], threads: int
    ) -> list[dict[str, Array] | KilnError]:
        answers: list[dict[str, Array] | KilnError] = []
        for request in requests:
            try:
                answers.append(self.run(request, threads))
            except KilnError as error:
                answers.append(error)
        return answers

    def profile(self, request: Request, threads: int) -> list[StepTime]:
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            session = self._opener(threads, Path(folder, "profile"))
            try:
                for _ in range(3):  # The first two runs plan and fill the session's arena.
                    self._call(session, [each.name for each in session.get_outputs()], request)
            finally:
                events = Path(session.end_profiling())
            return self._graph().read_profile(events) if self._graph else []

    def close(self) -> None:
        self._sessions.clear()
        self._graph = None
        vars(self).pop("_opener", None)  # It holds the model's files.

    def _after_fork(self) -> None:
        self._opening = threading.Lock()
        if self._reopens:
            self._sessions = {}

    def _call(
        self, session: Any, names: Sequence[str], request: Request, options: Any = None
    ) -> list[Array]:
        try:
            values: list[Array] = session.run(names, request.inputs, options)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            if options is not None and options.terminate:
                return []
            if self._graph is None:
                raise InputError(plain_message(error)) from error
            empty = self._graph().empty_answer(request.inputs, names)
            if empty is None:
                raise self._graph().explain(error, request.inputs) from error
            return empty
        return values

    def _run_watched(self, session: Any, names: Sequence[str], request: Request) -> list[Array]:
        options = run_options()
        results: list[list[Array] | BaseException] = []
        finished = threading.Event()

        def work() -> None:
            try:
                results.append(self._call(session, names, request, options))
            except BaseException as error:
                results.append(error)
            finished.set()

        if request.watch:
            request.watch(0.0)
        start = time.perf_counter()
        worker = threading.Thread(target=work, name="onnxkiln-ort")
        try:
            worker.start()
            while not finished.wait(_WATCH_SECONDS if request.watch else _QUICK_SECONDS):
                if request.watch:  # ONNX Runtime reports no progress, so this is a guess below 1.
                    elapsed = time.perf_counter() - start
                    request.watch(elapsed / (elapsed + 1.0))
        except BaseException:
            options.terminate = True
            if worker.is_alive():
                finished.wait()  # The current kernel still reads the caller's arrays.
            raise
        result = results.pop()
        if isinstance(result, BaseException):
            raise result
        return result


def _after_fork() -> None:
    for runner in _runners:
        runner._after_fork()


after_fork(_after_fork)
