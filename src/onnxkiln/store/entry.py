"""One folder of the cache.

It holds files, a record that lists them, and an empty file that every user of the folder holds
open. A folder without a sound record is no entry, and is removed once nobody holds it.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxkiln.base import system
from onnxkiln.store.digests import StatCache, digest_of_file, read_sealed, seal
from onnxkiln.store.files import FolderFiles, names_under

RECORD = "record"
HELD = "held"

# Files up to this size are hashed at every start, which takes well under a millisecond.
_ALWAYS_HASHED = 2**21


class Entry:
    """A held folder. Nothing removes it before it is closed or collected."""

    _held: int | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.content: Mapping[str, Any] = {}
        self._listed: dict[str, list[Any]] = {}
        self._held = system.hold(folder / HELD)

    def read(self) -> None:
        """Read the record, or raise OSError or ValueError."""
        if not system.is_trusted(self.folder.stat()):
            raise ValueError("another user can write it")
        record = read_sealed(self.folder / RECORD)
        self.content, self._listed = record["content"], record["files"]

    def verify(self, stat_cache: StatCache | None) -> None:
        """Raise OSError or ValueError unless every file is as it was written.

        With a stat cache, a large file whose size and time are unchanged is not read.
        """
        for name, (size, written, digest) in self._listed.items():
            path = self.folder / name
            status = path.stat()
            if not system.is_trusted(status):
                raise ValueError(f"another user can write {name}")
            if status.st_size != size:
                intact = False
            elif size <= _ALWAYS_HASHED or stat_cache is None:
                intact = digest_of_file(path) == digest
            else:
                intact = status.st_mtime_ns == written * 10**9 or stat_cache.digest(path) == digest
            if not intact:
                raise ValueError(f"{name} has changed")

    def files(self, part: str) -> FolderFiles:
        """Give the files of one subfolder."""
        inside = [name for name in self._listed if name.startswith(f"{part}/")]
        return FolderFiles(self.folder / part, [name.partition("/")[2] for name in inside])

    def publish(self, content: Mapping[str, Any], destination: Path) -> None:
        """Record what the folder holds, sync it, and move it into place in one step."""
        # An even second in the past survives archives and image layers, and no write can keep it.
        written = int(time.time()) // 2 * 2 - 2
        for name in names_under(self.folder):
            if name != HELD:
                path = self.folder / name
                os.utime(path, (written, written))
                self._listed[name] = [path.stat().st_size, written, digest_of_file(path)]
        (self.folder / RECORD).write_bytes(seal({"content": content, "files": self._listed}))
        for path in (*self.folder.rglob("*"), self.folder):
            path.chmod(path.stat().st_mode & 0o755)
            system.sync(path)
        if not system.RENAMES_OPEN_FOLDERS:
            self._let_go()
        self.folder, self.content = self.folder.rename(destination), content
        self._held = self._held or system.hold(destination / HELD)
        system.sync(destination.parent)

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def close(self) -> None:
        if self._held is not None:
            self._let_go()
            if not (self.folder / RECORD).exists():
                remove(self.folder)

    def __del__(self) -> None:
        self._let_go()

    def _let_go(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            os.close(held)


def retire(folder: Path) -> None:
    """Let no new user find an entry. Its files stay until the last one has let go."""
    with suppress(OSError):
        (folder / RECORD).unlink()
    remove(folder)


def remove(folder: Path) -> bool:
    """Remove a folder unless it is held, and say whether it went."""
    import shutil

    try:
        with system.unless_held(folder / HELD):
            doomed = folder.rename(folder.with_suffix(".gone"))
            (doomed / RECORD).unlink(missing_ok=True)
            shutil.rmtree(doomed, ignore_errors=True)
    except OSError:
        return False
    return True
