"""Fills the cache from one detached process, which may outlive the program that starts it.

The process reads a snapshot of the model, because a program may change or delete its files as soon
as it has loaded them.
"""

import os
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from onnxkiln.base.child.parent import Detached, Died
from onnxkiln.base.child.protocol import serve
from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.base.options import Options
from onnxkiln.base.system import after_fork
from onnxkiln.runtime.lookup.caching import listed_name
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.lookup.source import IN_MEMORY, Source
from onnxkiln.store.cache import Cache
from onnxkiln.store.files import FolderFiles


class Preparation:
    """One model in the queue of that process."""

    def __init__(self, origin: Origin) -> None:
        source = origin.pin()
        if source.label != IN_MEMORY:  # The current folder may go too.
            source = source._replace(label=listed_name(source.label))
        if source.paths:  # A snapshot would be pickled with all its contents.
            source = source._replace(
                files=FolderFiles(source.files.folder(), [*source.files.names])
            )
        self._cache, self._arguments = origin.cache, (source, origin.options, origin.cache.root)
        self._call = _submit(self._cache, self._arguments)

    def is_over(self) -> bool:
        process, number = self._call
        status = process.status  # Read first, since it may answer and then end.
        if process.has_answered(number):
            return True
        if status == 0:  # It ran out of calls just before this one came.
            with suppress(KilnError, OSError):
                self._call = _submit(self._cache, self._arguments)
                return False
        return status is not None

    def failure(self) -> str | None:
        """Why the cache was not filled, once it is over."""
        process, number = self._call
        try:
            process.result(number)
        except Died as end:
            return f"the process that prepared it ended with status {end.status}"
        except (KilnError, OSError) as error:
            return str(error)
        return None


_running: weakref.WeakValueDictionary[Hashable, Preparation] = weakref.WeakValueDictionary()

_processes: dict[Hashable, Detached] = {}
after_fork(_processes.clear)


def _submit(cache: Cache, arguments: Sequence[object]) -> tuple[Detached, int]:
    """Add a call to the process for this cache, which is started if none is running."""
    key = cache.root, os.environ.get("ONNXKILN_CPU")  # It keeps the environment of its start.
    if (known := _processes.get(key)) and known.status is not None:
        _processes.pop(key, None)
    process = _processes.get(key) or _processes.setdefault(key, Detached(__name__, cache.building))
    return process, process.call(*arguments)


def start_preparing(origin: Origin) -> Preparation:
    """Start one, unless this process already has one under way for the same model."""
    preparation = _running.get(origin.identity)
    if preparation is None or preparation.is_over():
        preparation = _running[origin.identity] = Preparation(origin)
    return preparation


def _prepare(source: Source, options: Options, root: Path) -> None:
    def watch(share: float) -> None:
        if not root.exists():  # As a temporary cache does when its process ends.
            raise Cancelled(f"the cache {root} was removed")

    watch(0.0)
    origin = Origin(source, options, Cache(root))
    origin.pin()  # This keeps the snapshot from being pruned while we wait.
    # Many programs that start together must not fill the machine with compilers.
    slot = int(origin.query().key, 16) % max(1, usable_cores() // 2)
    with origin.cache.lock(f"background-{slot}", lambda: watch(0.0)):
        origin.obtain(watch, persistent=True).release()


if __name__ == "__main__":
    serve(_prepare)
