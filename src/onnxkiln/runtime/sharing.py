"""One loaded model for all the sessions of a process that ask for it, freed with the last of them.

Only handles keep a model alive, so one whose loading is interrupted at any point is collected.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.base.notices import calling_line
from onnxkiln.base.options import Options
from onnxkiln.base.padding import Padding
from onnxkiln.base.runner import Runner
from onnxkiln.base.system import after_fork
from onnxkiln.runtime.lookup.caching import Prepared
from onnxkiln.runtime.lookup.source import has_changed
from onnxkiln.store.digests import StatCache
from onnxkiln.targets.target import target_named


class LoadedModel:
    """An opened model. Closing it releases what was prepared."""

    def __init__(self, prepared: Prepared, options: Options, runner: Runner) -> None:
        self.manifest, self.place, self.options = prepared.manifest, prepared.place, options
        self.capabilities = target_named(self.manifest.report.target).CAPABILITIES
        self.target_runner = runner  # As the target opened it.
        if isinstance(padding := self.manifest.interface.padding, Padding):
            from onnxkiln.scheduling.padding import RowSplitter  # Not on every warm start.

            runner = RowSplitter(runner, padding, zeroes=options.padding == "skip")
        self.runner, self.prepared = runner, prepared
        self.handles: set[object] = set()  # A token for each open handle.
        self.runs: list[None] = []  # An item for each one in progress. A list needs no lock.
        self.closed = False

    @contextmanager
    def source(self) -> Iterator[Path]:
        """Lend the source model as a file, with its external data beside it."""
        source = self.prepared.source()
        if has_changed(source, StatCache(None)):
            raise ModelError(f"{source.label} has changed or gone since it was loaded")
        yield source.path()

    def close(self) -> None:
        # Closed sessions may live on and refer to this object, so it must let go of the mappings.
        runner, release = self.runner, self.prepared.release
        del self.runner, self.target_runner, self.prepared
        try:
            runner.close()
        finally:
            release()


# Re-entrant, because the collector may close a leaked handle in a thread that holds it.
_lock = threading.RLock()
_models: weakref.WeakValueDictionary[Hashable, LoadedModel] = weakref.WeakValueDictionary()
_loading: weakref.WeakValueDictionary[Hashable, threading.Lock] = weakref.WeakValueDictionary()


class Handle:
    """One session's claim on a loaded model.

    `with handle as model:` keeps the model open for the block, so a close in the meantime takes
    effect when the block ends. It raises if the handle is already closed.
    """

    def __init__(self, model: LoadedModel) -> None:
        self.manifest = model.manifest
        self._model, self._token = model, object()
        self.closed = False
        opened_at = calling_line()[:2]
        self._if_leaked = weakref.finalize(self, _close_leaked, model, self._token, *opened_at)
        with _lock:
            model.handles.add(self._token)

    def __enter__(self) -> LoadedModel:
        # A run counts itself before it looks, and a close marks the handle before it counts runs.
        model = self._model
        model.runs.append(None)
        if self.closed or model.closed:
            self.__exit__()
            raise KilnError("the session is closed")
        return model

    def __exit__(self, *_: object) -> None:
        self._model.runs.pop()
        if not self._model.handles:
            _release(self._model, None)

    def close(self) -> None:
        self.closed = True
        self._if_leaked.detach()
        _release(self._model, self._token)

    def abandon(self) -> None:
        """Leave the model to the collector, so that threads which have this handle can use it."""
        self._if_leaked.detach()


def share(
    key: Hashable, threads: int, load: Callable[[], LoadedModel], wait: Callable[[], None]
) -> Handle:
    """Give a handle to the model under `key`, calling `load` if this process has none.

    Of simultaneous callers one loads, and the others call `wait` now and then; it may raise.
    """
    with _only_loader(key, wait):
        if model := _models.get((key, None)) or _models.get((key, threads)):
            handle = Handle(model)
            if not model.closed:
                return handle
            handle.close()
        model = load()
        if model.manifest.interface.is_seeded:  # Each session goes through its own series of draws.
            return Handle(model)
        with _lock:
            _models[key, None if model.capabilities.threads_per_run else threads] = model
        return Handle(model)


@contextmanager
def _only_loader(key: Hashable, wait: Callable[[], None]) -> Iterator[None]:
    with _lock:
        lock = _loading.setdefault(key, threading.Lock())
    while not lock.acquire(timeout=0.05):
        wait()
    try:
        yield
    finally:
        lock.release()


def _release(model: LoadedModel, token: object) -> None:
    with _lock:
        model.handles.discard(token)
        if model.handles or model.runs or model.closed:
            return
        model.closed = True
        for key, shared in list(_models.items()):
            if shared is model:
                del _models[key]
    model.close()


def _close_leaked(model: LoadedModel, token: object, file: str, line: int) -> None:
    _release(model, token)
    warnings.warn_explicit(
        f"the session opened at {file}:{line} was never closed", ResourceWarning, file, line
    )


def _reset_locks() -> None:
    global _lock
    _lock = threading.RLock()
    _loading.clear()


after_fork(_reset_locks)
