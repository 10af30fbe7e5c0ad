"""One loaded model for all the sessions of a process that ask for it, counted by reference."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.base.notices import calling_line
from onnxkiln.base.options import Options
from onnxkiln.base.system import after_fork
from onnxkiln.runtime.lookup.caching import Prepared
from onnxkiln.runtime.lookup.source import has_changed
from onnxkiln.store.digests import StatCache
from onnxkiln.targets.target import target_named


class LoadedModel:
    """An opened model. Closing it releases what was prepared."""

    def __init__(self, prepared: Prepared, options: Options, threads: int) -> None:
        self.manifest, self.place, self.options = prepared.manifest, prepared.place, options
        target = target_named(self.manifest.report.target)
        self.capabilities = target.CAPABILITIES
        self.runner = target.open_runner(prepared.files, self.manifest.details, options, threads)
        self._prepared = prepared

    @contextmanager
    def source(self) -> Iterator[Path]:
        """Lend the source model as a file, with its external data beside it."""
        source = self._prepared.source()
        if has_changed(source, StatCache(None)):
            raise ModelError(f"{source.label} has changed or gone since it was loaded")
        yield source.path()

    def close(self) -> None:
        # Closed sessions may live on and refer to this object, so it must let go of the mappings.
        runner, release = self.runner, self._prepared.release
        del self.runner, self._prepared
        try:
            runner.close()
        finally:
            release()


# Re-entrant, because the collector may close a leaked handle in a thread that holds it.
_lock = threading.RLock()
_models: dict[Hashable, LoadedModel] = {}
_references: dict[LoadedModel, int] = {}  # Open handles, and runs in progress.
_loading: weakref.WeakValueDictionary[Hashable, threading.Lock] = weakref.WeakValueDictionary()


class Handle:
    """One session's claim on a loaded model.

    `with handle as model:` keeps the model open for the block, so a close in the meantime takes
    effect when the block ends. It raises if the handle is already closed.
    """

    def __init__(self, model: LoadedModel) -> None:
        """Take over a reference that has been counted already."""
        self.manifest = model.manifest
        self._model = model
        self.closed = False
        self._if_leaked = weakref.finalize(self, _close_leaked, model, *calling_line()[:2])

    def __enter__(self) -> LoadedModel:
        with _lock:
            if self.closed or self._model not in _references:
                raise KilnError("the session is closed")
            _references[self._model] += 1
        return self._model

    def __exit__(self, *_: object) -> None:
        _release(self._model)

    def close(self) -> None:
        self.closed = True
        if self._if_leaked.detach():
            _release(self._model)


def share(
    key: Hashable, threads: int, load: Callable[[], LoadedModel], wait: Callable[[], None]
) -> Handle:
    """Give a handle to the model under `key`, calling `load` if this process has none.

    Of simultaneous callers one loads, and the others call `wait` now and then; it may raise.
    """
    with _only_loader(key, wait):
        with _lock:
            model = _models.get((key, None)) or _models.get((key, threads))
            if model is not None and model in _references:
                _references[model] += 1  # Before anything that could start the collector.
                return Handle(model)
        model = load()
        with _lock:
            _models[key, None if model.capabilities.threads_per_run else threads] = model
            _references[model] = 1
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


def _release(model: LoadedModel) -> None:
    with _lock:
        _references[model] -= 1
        if _references[model]:
            return
        del _references[model]
        for key, shared in _models.copy().items():
            if shared is model:
                del _models[key]
    model.close()


def _close_leaked(model: LoadedModel, file: str, line: int) -> None:
    _release(model)
    warnings.warn_explicit(
        f"the session opened at {file}:{line} was never closed", ResourceWarning, file, line
    )


def _reset_locks() -> None:
    global _lock
    _lock = threading.RLock()
    _loading.clear()


after_fork(_reset_locks)
