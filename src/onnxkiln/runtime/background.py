"""Fills the cache from a detached process, which may outlive the program that starts it.

The process reads a snapshot of the model, because a program may change or delete its files as soon
as it has loaded them.
"""

import weakref
from collections.abc import Hashable
from pathlib import Path

from onnxkiln.base.child.parent import Detached, Died
from onnxkiln.base.child.protocol import serve
from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.base.options import Options
from onnxkiln.runtime.lookup.caching import listed_name
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.lookup.source import IN_MEMORY, Source
from onnxkiln.store.cache import Cache
from onnxkiln.store.files import FolderFiles


class Preparation:
    """One such process."""

    def __init__(self, origin: Origin) -> None:
        source = origin.pin()
        if source.label != IN_MEMORY:  # The current folder may go too.
            source = source._replace(label=listed_name(source.label))
        if source.paths:  # A snapshot would be pickled with all its contents.
            source = source._replace(
                files=FolderFiles(source.files.folder(), [*source.files.names])
            )
        cache = origin.cache
        self._child = Detached(__name__, source, origin.options, cache.root, folder=cache.building)

    def is_over(self) -> bool:
        return self._child.is_over()

    def failure(self) -> str | None:
        """Why the cache was not filled, once it is over."""
        try:
            self._child.result()
        except Died as end:
            return f"the process that prepared it ended with status {end.status}"
        except (KilnError, OSError) as error:
            return str(error)
        return None


_running: weakref.WeakValueDictionary[Hashable, Preparation] = weakref.WeakValueDictionary()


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
    # A program that opens many models must not fill the machine with compilers.
    slot = int(origin.query().key, 16) % max(1, usable_cores() // 2)
    with origin.cache.lock(f"background-{slot}", lambda: watch(0.0)):
        origin.obtain(watch, persistent=True).release()


if __name__ == "__main__":
    serve(_prepare)
