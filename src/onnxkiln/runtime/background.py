"""Fills the cache from a process that runs at low priority, and may outlive the one that starts it.

Its request and its outcome pass through files without names, so neither side ever waits for the
other, nothing is left behind, and a forked child can read the outcome too. It reads a snapshot of
the model, since a program may change or delete its files as soon as it has loaded them.
"""

import mmap
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Hashable

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.preparation.interpreter import start_detached
from onnxkiln.runtime.lookup.caching import listed_name
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.runtime.lookup.source import IN_MEMORY
from onnxkiln.store.cache import Cache
from onnxkiln.store.files import FolderFiles

_DONE = "done"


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
        self._outcome = tempfile.TemporaryFile(dir=origin.cache.building)  # noqa: SIM115
        weakref.finalize(self, self._outcome.close)
        with tempfile.TemporaryFile(dir=origin.cache.building) as request:
            pickle.dump((source, origin.options, origin.cache.root), request, protocol=5)
            request.seek(0)
            self._process = start_detached(__name__, stdin=request, stdout=self._outcome)
        threading.Thread(target=self._process.wait, name="onnxkiln-reaper", daemon=True).start()

    def is_over(self) -> bool:
        return self._process.returncode is not None or self._written() > 0

    def failure(self) -> str | None:
        """Why the cache was not filled, once it is over."""
        if not (size := self._written()):
            return f"the process that prepared it ended with status {self._process.returncode}"
        # Reading would move the position that forks share.
        with mmap.mmap(self._outcome.fileno(), size, access=mmap.ACCESS_READ) as text:
            outcome = text[:].decode(errors="replace")
        return None if outcome == _DONE else outcome

    def _written(self) -> int:
        return os.fstat(self._outcome.fileno()).st_size


_running: weakref.WeakValueDictionary[Hashable, Preparation] = weakref.WeakValueDictionary()


def start_preparing(origin: Origin) -> Preparation:
    """Start one, unless this process already has one under way for the same model."""
    preparation = _running.get(origin.identity)
    if preparation is None or preparation.is_over():
        preparation = _running[origin.identity] = Preparation(origin)
    return preparation


def _prepare() -> None:
    source, options, root = pickle.load(sys.stdin.buffer)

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


def main() -> None:
    try:
        _prepare()
        outcome = _DONE
    except (KilnError, OSError) as error:
        outcome = str(error)
    os.write(sys.stdout.fileno(), outcome.encode(errors="backslashreplace"))


if __name__ == "__main__":
    main()
