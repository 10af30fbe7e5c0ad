"""A set of named files, whether they lie in a folder or inside another file."""

import os
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Protocol

from onnxkiln.base.system import map_file
from onnxkiln.store.digests import stamp_of


class Container(NamedTuple):
    """A file on disk that holds other files."""

    path: Path
    stamp: list[int]  # Its stamp from before it was mapped.
    starts: Mapping[str, int]

    def is_unchanged(self) -> bool:
        try:
            return stamp_of(self.path) == self.stamp
        except OSError:
            return False


class Files(Protocol):
    container: Container | None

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
        self.container: Container | None = None
        self.names = names_under(folder) if names is None else names

    def view(self, name: str) -> memoryview:
        return map_file(self._folder / name)

    def folder(self) -> Path:
        return self._folder


class BufferFiles:
    """Files in memory or in a mapping. They are written out only if someone needs a folder."""

    def __init__(self, views: Mapping[str, memoryview], container: Container | None = None) -> None:
        self._views, self.container = views, container
        self._copies: list[Scratch] = []
        self.names: Collection[str] = views.keys()

    def view(self, name: str) -> memoryview:
        return self._views[name]

    def folder(self) -> Path:
        if not self._copies or not self._copies[-1].path.exists():
            scratch = Scratch()
            write_files(self, scratch.path)
            self._copies.append(scratch)
        return self._copies[-1].path


def write_files(files: Files, folder: Path) -> None:
    for name in files.names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(files.view(name))


def names_under(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def stays_inside(name: str) -> bool:
    """Say whether a path is relative and never climbs, under any system's rules."""
    path = PureWindowsPath(name)  # It splits at both kinds of slash.
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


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
