"""Runs a prepared model on ONNX Runtime.

ONNX Runtime gives control back only when a run is over. So a run that must heed a watch, or
Ctrl-C, goes to a thread of its own, and the caller's thread tells it when to stop.
"""

import functools
import json
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.ort import Provider, run_options, session_options
from onnxkiln.base.report import StepTime
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array
from onnxkiln.base.system import after_fork, utf8_path
from onnxkiln.store.files import BufferFiles, Files, Scratch, pin, write_files
from onnxkiln.targets.ort.opening import COMPILED, open_in_place
from onnxkiln.targets.ort.providers import with_cache
from onnxkiln.targets.target import Json

if TYPE_CHECKING:
    from onnxkiln.targets.ort.graph_info import GraphInfo

# Ctrl-C may wait this long. A thread would cost a shorter run more than a thousandth of its time.
_QUICK_SECONDS = 0.2
_WATCH_SECONDS = 0.005

_runners: "weakref.WeakSet[OrtRunner]" = weakref.WeakSet()


class OrtRunner:
    """A `Runner`. It keeps one ONNX Runtime session for each thread count that it is given."""

    def __init__(
        self, files: Files, providers: Sequence[Provider], details: Json, threads: int
    ) -> None:
        # A fork or another number of threads opens the model again, perhaps with the cache gone.
        self._files = pin(files, [name for name in files.names if not _is_compiled(name)])
        self._prepacked = details["prepacked"]
        self._exact_int8 = details.get("exact_int8", False)  # Older .kiln files do not say.
        self._has_loop = details["has_loop"]  # Then small inputs may take long too.
        self._providers = list(providers)
        self._scratch: Scratch | None = None
        self._sessions: dict[int, Any] = {}
        self._opening = threading.Lock()
        self._quick_bytes = -1  # Inputs up to this size have run in under _QUICK_SECONDS.
        _runners.add(self)
        if providers:
            self._copy_compiled_caches(files)
        session = self._session(threads)
        self._output_names = [output.name for output in session.get_outputs()]

    def run(self, request: Request, threads: int) -> dict[str, Array]:
        if request.memory_limit is not None:
            self._graph_info.check_memory(request.inputs, request.memory_limit)
        names = request.outputs or self._output_names
        session = self._sessions.get(threads) or self._session(threads)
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
        return _copy_out(answer, request) if request.out else answer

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

        from onnxkiln.targets.ort.graph_info import read_last_run

        with tempfile.TemporaryDirectory() as folder:
            session = self._open(threads, profile=Path(folder, "profile"))
            try:
                for _ in range(3):  # The first two plan and fill the session's arena.
                    self._call(session, self._output_names, request)
            finally:
                events = Path(session.end_profiling())
            return read_last_run(events, self._graph_info)

    def close(self) -> None:
        self._sessions.clear()
        self._scratch, self._files = None, BufferFiles({})

    def abandon_sessions(self) -> None:
        """After a fork, in which they have lost their threads."""
        self._sessions, self._opening = {}, threading.Lock()

    def _session(self, threads: int) -> Any:
        with self._opening:
            if threads not in self._sessions:
                self._sessions[threads] = self._open(threads)
            return self._sessions[threads]

    def _open(self, threads: int, profile: Path | None = None) -> Any:
        def new_options() -> Any:
            options = session_options(
                threads, optimize=not self._prepacked, exact_int8=self._exact_int8
            )
            if profile:
                options.enable_profiling, options.profile_file_prefix = True, utf8_path(profile)
            return options

        return self._open_with(new_options)

    def _open_with(self, new_options: Callable[[], Any]) -> Any:
        return open_in_place(self._files, new_options, self._providers)

    def _copy_compiled_caches(self, files: Files) -> None:
        """Providers add to their caches as shapes change, and an entry must stay as it is."""
        self._scratch = Scratch()
        write_files(files, self._scratch.path, filter(_is_compiled, files.names))
        folder = self._scratch.path / COMPILED
        self._providers = [with_cache(provider, folder) for provider in self._providers]

    @functools.cached_property
    def _graph_info(self) -> "GraphInfo":
        from onnxkiln.targets.ort.graph_info import GRAPH_INFO, GraphInfo

        return GraphInfo(json.loads(bytes(self._files.view(GRAPH_INFO))))

    def _call(
        self, session: Any, names: Sequence[str], request: Request, options: Any = None
    ) -> list[Array]:
        try:
            values: list[Array] = session.run(names, request.inputs, options)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            if options is not None and options.terminate:
                return []
            empty = self._graph_info.empty_answer(request.inputs, names)
            if empty is None:
                raise self._graph_info.explain(error, request.inputs) from error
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
                if request.watch:  # ONNX Runtime does not tell how far it is, so this only nears 1.
                    elapsed = time.perf_counter() - start
                    request.watch(elapsed / (elapsed + 1.0))
        except BaseException:
            options.terminate = True
            if worker.is_alive():
                finished.wait()  # Until the kernel ends, it still reads the caller's arrays.
            raise
        result = results.pop()
        if isinstance(result, BaseException):
            raise result
        return result


def _is_compiled(name: str) -> bool:
    return name.startswith(f"{COMPILED}/")


def _copy_out(answer: dict[str, Array], request: Request) -> dict[str, Array]:
    buffers = request.out or {}
    for name, buffer in buffers.items():
        if buffer.shape != np.shape(answer[name]):
            raise InputError(
                f'the buffer for output "{name}" has shape {buffer.shape}, '
                f"but these inputs make it {np.shape(answer[name])}"
            )
    for name, buffer in buffers.items():
        buffer[...] = answer[name]
    return answer | dict(buffers)


def _abandon_all_sessions() -> None:
    for runner in _runners:
        runner.abandon_sessions()


after_fork(_abandon_all_sessions)
