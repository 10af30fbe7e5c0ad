"""Finds the models in a folder.

Names come only from listing the folder, and a name from a request is only ever looked up among
them. It is never joined to a path, so it cannot reach outside.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from stat import S_ISREG
from typing import NamedTuple

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.system import local_name, map_file
from onnxkiln.graph.io.locations import external_locations

_SUFFIXES = (".onnx", ".kiln")
_HUB = "hf://"


class ModelFile(NamedTuple):
    """One state of one file. It compares unequal once it or its external data has changed."""

    source: str
    modified: int = 0
    identity: tuple[int, ...] = ()
    external_data: tuple["ModelFile", ...] = ()


def is_one_model(source: str) -> bool:
    return source.startswith(_HUB) or Path(source).is_file()


def check_source(source: str, name: str | None) -> None:
    if is_one_model(source):
        if name is not None and (not name or "/" in name):
            raise InputError(f'--name takes a name without a slash, not "{name}"')
    elif not Path(source).is_dir():
        raise ModelError(f"{source} does not exist. Name a folder of models, or one model")
    elif name is not None:
        raise InputError(f"--name is for one model, but {source} is a folder")


def with_external_data(file: ModelFile) -> ModelFile:
    """Read which data files the model names, and add their present state."""
    if file.source.startswith(_HUB) or file.source.lower().endswith(".kiln"):
        return file
    path = Path(file.source)
    locations = external_locations(map_file(path))
    return _with_data(file, (str(path.parent / local_name(each)) for each in locations))


def find_models(
    source: str, name: str | None, data_paths: Mapping[str, Iterable[str]]
) -> dict[tuple[str, str], ModelFile]:
    """The file of each (name, version). Of two files for one version, the newer counts.

    `data_paths` gives the external data of the model files that have been read.
    """
    only = (name or PurePosixPath(source.replace("\\", "/")).stem, "1")
    if source.startswith(_HUB):
        return {only: ModelFile(source)}
    path = Path(source)
    found: dict[tuple[str, str], ModelFile] = {}
    for key, candidate in _candidates(path) if path.is_dir() else [(only, path)]:
        file = _state_of(candidate)
        if file and (key not in found or file.modified > found[key].modified):
            found[key] = _with_data(file, data_paths.get(file.source, ()))
    return found


def _with_data(file: ModelFile, paths: Iterable[str]) -> ModelFile:
    states = (_state_of(Path(path)) or ModelFile(path) for path in paths)
    return file._replace(external_data=tuple(states))


def _candidates(folder: Path) -> Iterator[tuple[tuple[str, str], Path]]:
    for entry in _listing(folder):
        if entry.suffix.lower() in _SUFFIXES:
            yield (entry.stem, "1"), entry
        for version in _listing(entry):
            if version.name.isascii() and version.name.isdecimal():
                for suffix in _SUFFIXES:
                    yield (entry.name, str(int(version.name))), version / f"model{suffix}"


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError:  # It is a file, it is not ours to read, or it has just gone.
        return []


def _state_of(path: Path) -> ModelFile | None:
    try:
        stat = path.stat()
    except (OSError, ValueError):  # A location may hold a null byte.
        return None
    if not S_ISREG(stat.st_mode):
        return None
    return ModelFile(str(path), stat.st_mtime_ns, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
