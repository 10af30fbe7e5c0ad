"""One folder of the cache.

It holds files, a record that lists them, and an empty file that every user of the folder holds
open. A folder without a sound record is no entry, and is removed once nobody holds it.

An entry is no more readable than the source that its record names.
"""

import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxkiln.base import system
from onnxkiln.base.access import Readers, admit, readers_of
from onnxkiln.base.notices import inform
from onnxkiln.store.digests import digest_in_pieces, read_sealed, seal
from onnxkiln.store.files import FolderFiles, names_under

RECORD = "record"
HELD = "held"


class Entry:
    """A folder with a shared lock on it, so that nothing removes it until it is closed."""

    _held: int | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.content: Mapping[str, Any] = {}
        self._listed: dict[str, list[Any]] = {}
        self._sources: list[Path] = []
        self._held = system.hold(folder / HELD)

    def read(self) -> None:
        """Read the record, or raise OSError or ValueError."""
        if not system.is_trusted(self.folder.stat()):
            raise ValueError("another user can write it")
        match read_sealed(self.folder / RECORD):
            case {"content": content, "files": files, "sources": sources}:
                self.content, self._listed, self._sources = content, files, [*map(Path, sources)]
            case _:
                raise ValueError("its record has an unknown form")

    def verify(self, threads: int, meanwhile: Callable[[], object] | None = None) -> None:
        """Hash every file, and raise OSError or ValueError unless all are as they were written."""
        for name, (size, digest) in self._listed.items():
            path = self.folder / system.local_name(name)
            status = path.stat()
            if not system.is_trusted(status):
                raise ValueError(f"another user can write {name}")
            # The mapping ends at once, so weights that no run reads do not count as our memory.
            found = digest_in_pieces(system.map_file(path), threads, meanwhile)
            if (status.st_size, found) != (size, digest):
                raise ValueError(f"{name} has changed")

    def is_sound(self, threads: int, meanwhile: Callable[[], object] | None = None) -> bool:
        """Verify it. If it is damaged, retire and close it."""
        try:
            self.verify(threads, meanwhile)
        except (OSError, ValueError) as error:
            inform(f"the cache entry {self.folder} is damaged: {error}")
            if isinstance(error, FileNotFoundError | ValueError):
                retire(self.folder)
            self.close()
            return False
        return True

    def files(self, part: str) -> FolderFiles:
        """Give the files of one subfolder."""
        inside = [name for name in self._listed if name.startswith(f"{part}/")]
        return FolderFiles(self.folder / part, [name.partition("/")[2] for name in inside])

    def publish(
        self,
        content: Mapping[str, Any],
        sources: Sequence[Path],
        destination: Path,
        *,
        durable: bool = True,
    ) -> None:
        """Record what the folder holds, and move it into place in one step.

        `sources` are the user's files that it was made from. `durable` waits for the disk.
        """
        for name in names_under(self.folder):
            if name != HELD:
                data = system.map_file(self.folder / name)
                self._listed[name] = [len(data), digest_in_pieces(data, threads=1)]
                data.release()  # Windows does not rename a folder that holds a mapped file.
        self._write_record(content, sources)
        if durable:
            for path in (*self.folder.rglob("*"), self.folder):
                system.sync(path)
        self._admit(readers_of(sources, destination))
        if not system.RENAMES_OPEN_FOLDERS:
            self._unlock()
        self.folder = self.folder.rename(destination)
        self._held = self._held or system.hold(destination / HELD)
        if durable:
            system.sync(destination.parent)

    def mark_used(self, model: str, sources: Sequence[Path]) -> None:
        """Record a use by `model`, and update the entry's permissions to match its sources'."""
        with suppress(OSError):  # It may be read-only, or root's.
            os.utime(self.folder)
            status, readers = self.folder.stat(), readers_of(sources, self.folder)
            has, wanted = status.st_mode & 0o055, self._modes()[1] & readers.mask & 0o055
            if has == wanted and readers.group in (None, status.st_gid):
                return
            if [*sources] == self._sources:
                self._admit(readers)
            elif wanted > has:  # Its new readers must not learn where the private source lies.
                self._write_record({**self.content, "model": model}, sources)
                self._admit(readers)
            elif (first := readers_of(self._sources, self.folder)).mask & 0o055 < has:
                self._admit(first)

    def close(self) -> None:
        if self._held is not None:
            self._unlock()
            if not (self.folder / RECORD).exists():
                remove(self.folder)

    def __del__(self) -> None:
        self._unlock()

    def _write_record(self, content: Mapping[str, Any], sources: Sequence[Path]) -> None:
        record = {"content": content, "files": self._listed, "sources": [*map(str, sources)]}
        draft = self.folder / f"{RECORD}-{os.urandom(4).hex()}"
        draft.touch(0o600)
        draft.write_bytes(seal(record))
        draft.replace(self.folder / RECORD)
        self.content, self._sources = content, [*sources]

    def _modes(self) -> tuple[int, int]:
        """The modes of a public file and folder. The lock file's shows what the umask allows."""
        mode = stat.S_IMODE((self.folder / HELD).stat().st_mode) & 0o644
        return mode, mode | (mode & 0o444) >> 2

    def _admit(self, readers: Readers) -> None:
        for_files, for_folders = self._modes()
        for path in (*self.folder.rglob("*"), self.folder):
            if path != self.folder / HELD:
                admit(path, readers, for_folders if path.is_dir() else for_files)

    def _unlock(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            os.close(held)


def retire(folder: Path) -> None:
    """Let no new user find an entry. Its files stay until its last user closes it."""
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
