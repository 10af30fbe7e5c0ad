"""A set of named files, whether they lie in a folder or inside another file."""

import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from pickle import PickleBuffer
from typing import Any, Protocol, SupportsIndex

from onnxkiln.base.errors import ModelError
from onnxkiln.base.system import local_name, map_file, open_renamable, read_at
from onnxkiln.store.digests import stamp_of


class Files(Protocol):
    @property
    def names(self) -> Collection[str]:
        """Relative paths, with forward slashes."""

    def view(self, name: str) -> memoryview:
        """Give a file's content, read-only and without a copy."""

    def folder(self) -> Path:
        """Give a folder that holds the files, for as long as this object lives."""


class FolderFiles:
    """Some of the files of a folder, or by default all of them."""

    def __init__(self, folder: Path, names: Collection[str] | None = None) -> None:
        self._folder = folder
        self.names = names_under(folder) if names is None else names

    def view(self, name: str) -> memoryview:
        return map_file(self._folder / name)

    def folder(self) -> Path:
        return self._folder


class BufferFiles:
    """Files in memory or in a mapping. They are written out only if someone needs a folder."""

    def __init__(self, views: Mapping[str, memoryview | bytes]) -> None:
        self._views = views
        self._copies: list[Scratch] = []
        self.names: Collection[str] = views.keys()

    def view(self, name: str) -> memoryview:
        return memoryview(self._views[name])

    def folder(self) -> Path:
        if not self._copies or not self._copies[-1].path.exists():
            scratch = Scratch()
            write_files(self, scratch.path)
            self._copies.append(scratch)
        return self._copies[-1].path

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle the contents, from protocol 5 without a copy."""
        wrap = PickleBuffer if int(protocol) >= 5 else bytes
        return BufferFiles, ({name: wrap(view) for name, view in self._views.items()},)


class MappedFiles(BufferFiles):
    """A folder's files, mapped at once so that they outlast being deleted or replaced."""

    def __init__(self, folder: Path, names: Collection[str]) -> None:
        self._folder = folder
        self._stamps = {name: stamp_of(folder / name) for name in map(local_name, names)}
        super().__init__({name: map_file(folder / local_name(name)) for name in names})

    def is_unmoved(self) -> bool:
        """Whether the same files are still in the folder. Raises ModelError if one was resized."""
        for name, (inode, size, *_) in self._stamps.items():
            try:
                inode_now, size_now, *_ = stamp_of(self._folder / name)
            except OSError:
                return False
            if inode_now != inode:
                return False
            if size_now != size:  # Reading the mapping could now crash.
                raise ModelError(f"{self._folder / name} has changed since it was loaded")
        return True

    def folder(self) -> Path:
        return self._folder if self.is_unmoved() else super().folder()


class OpenFile:
    """A user's file, read in slices. It outlasts being renamed or deleted.

    It is not mapped, because cutting a mapped file short crashes the process that reads it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = open_renamable(path)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = os.fstat(self._descriptor)

    def __len__(self) -> int:
        return self._opened.st_size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(len(self))
        return read_at(self._descriptor, start, max(stop - start, 0))

    def was_written(self) -> bool:
        now, then = os.fstat(self._descriptor), self._opened
        return (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)


def pin(files: Files, names: Collection[str] | None = None) -> Files:
    """Give files, or some of them, that stay readable whatever happens to their folder."""
    if not isinstance(files, FolderFiles):
        return files
    return MappedFiles(files.folder(), files.names if names is None else names)


def write_files(files: Files, folder: Path, names: Iterable[str] | None = None) -> None:
    for name in files.names if names is None else names:
        path = folder / local_name(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files.view(name))


def names_under(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


class Scratch:
    """A temporary folder that is removed when this is collected, or at exit.

    Unlike with TemporaryDirectory, a forked child that exits leaves its parent's folder alone.
    """

    def __init__(self) -> None:
        import shutil
        import tempfile

        path, owner = tempfile.mkdtemp(prefix="onnxkiln-"), os.getpid()

        def remove() -> None:
            if os.getpid() == owner:
                shutil.rmtree(path, ignore_errors=True)

        self.path = Path(path)
        weakref.finalize(self, remove)
