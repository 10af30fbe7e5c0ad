"""The cache: finding entries by key, and building one at a time for each key.

    entries/KEY-RANDOM/    published, and never written again
    copies/KEY-RANDOM/     the same, for snapshots of the user's files
    building/KEY-RANDOM/   private, and renamed into one of those when it is whole
    locks/KEY              held while an entry for that key is built
    notes/                 the stat cache: digests of files that have not changed
    exec/                  the library that `onnxkiln exec` preloads
    queue/                 the models that this library has asked for

A key may have several entries, such as one for each kind of CPU. Reading needs no write access.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxkiln.base.notices import inform
from onnxkiln.base.system import owned_by_stranger, user_cache_folder
from onnxkiln.store.digests import StatCache
from onnxkiln.store.entry import HELD, Entry


class Cache:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        chosen = root or os.environ.get("ONNXKILN_CACHE") or user_cache_folder() / "onnxkiln"
        self.root = Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 (it never raises)
        self.entries = self.root / "entries"
        self.copies = self.root / "copies"
        self.building = self.root / "building"
        self.locks = self.root / "locks"
        self.notes = self.root / "notes"
        self.queue = self.root / "queue"
        self.trusted = not any(map(_belongs_to_another_user, (self.root, *self._parts())))
        self.stat_cache = StatCache(self.notes if self.trusted else None)

    def find(self, key: str, *, copies: bool = False) -> list[Entry]:
        """Hold and read every entry of a key, or every copy. The caller closes them."""
        folder = self.copies if copies else self.entries
        try:
            names = os.listdir(folder) if self.trusted else []  # noqa: PTH208 (it is quicker)
        except OSError:
            return []
        found = []
        for name in sorted(name for name in names if name.startswith(f"{key}-")):
            entry = None
            try:
                entry = Entry(folder / name)
                entry.read()
                found.append(entry)
            except (OSError, ValueError) as error:
                inform(f"ignoring the cache entry {folder / name}: {error}")
                if entry is not None:
                    entry.close()
        return found

    def obstacle(self) -> str | None:
        """Make the folders, or say why nothing can be stored here."""
        if not self.trusted:
            return "it belongs to another user, and a cache holds executable code"
        try:
            for folder in (self.root, *self._parts()):
                folder.mkdir(0o755, parents=True, exist_ok=True)
        except OSError as error:
            return f"it cannot be written ({error.strerror})"
        if not all(os.access(folder, os.W_OK) for folder in (self.root, *self._parts())):
            return "it is read-only"
        return None

    @contextmanager
    def lock(self, key: str, wait: Callable[[], None]) -> Iterator[None]:
        """Be the only builder for a key. `wait` is called while another one is at it.

        The system drops the lock when its process ends, however that happens.
        """
        import filelock

        lock = filelock.FileLock(self.locks / key)
        while not lock.is_locked:
            wait()
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.1)
        try:
            yield
        finally:
            lock.release()

    def begin(self, key: str) -> Entry:
        """Hold a new, empty folder. Closing it before it is published removes it."""
        while True:
            folder = self.building / f"{key}-{os.urandom(4).hex()}"
            folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
            with suppress(FileNotFoundError):  # Swept before it could be held.
                (folder / HELD).touch(0o644)
                entry = Entry(folder)
                if folder.exists():
                    return entry
                entry.close()

    def _parts(self) -> tuple[Path, ...]:
        return self.entries, self.copies, self.building, self.locks, self.notes


def _belongs_to_another_user(folder: Path) -> bool:
    try:
        return owned_by_stranger(folder.stat())
    except OSError:
        return False
