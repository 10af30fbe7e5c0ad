"""Finds the models in a folder: files, which take tensors, and export folders, which take text.

Names come only from listing the folder, and a name from a request is only ever looked up among
them. It is never joined to a path, so it cannot reach outside.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from stat import S_ISREG
from typing import NamedTuple

from onnxkiln.base.errors import InputError
from onnxkiln.base.system import local_name
from onnxkiln.graph.io.locations import external_locations_in
from onnxkiln.runtime.lookup.hub import SCHEME, no_such_model
from onnxkiln.serving.http.settings import ServerSettings
from onnxkiln.tasks.folder import export_files
from onnxkiln.tasks.variants import EXTENSIONS


class ModelFile(NamedTuple):
    """One state of a file or a folder. It compares unequal once it or its data has changed."""

    source: str
    modified: int = 0
    identity: tuple[int, ...] = ()
    external_data: tuple["ModelFile", ...] = ()


Found = dict[tuple[str, str], ModelFile]  # By name and version.


def names_a_file(source: str) -> bool:
    is_remote = source.startswith(SCHEME)
    return source.lower().endswith(EXTENSIONS) if is_remote else Path(source).is_file()


def names_a_hub_folder(source: str) -> bool:
    return source.startswith(SCHEME) and not names_a_file(source)


def check_source(source: str, name: str | None) -> None:
    if not (source.startswith(SCHEME) or Path(source).is_file() or Path(source).is_dir()):
        raise no_such_model(source)
    if name is None:
        return
    if not name or ("/" in name and names_a_file(source)):
        raise InputError(f'--name takes a name without a slash, not "{name}"')
    if Path(source).is_dir() and not export_files(Path(source)):
        raise InputError(f"--name is for one model, but {source} is a folder of models")


def with_external_data(file: ModelFile) -> ModelFile:
    """Read which data files the model names, and add their present state."""
    if file.source.startswith(SCHEME):
        return file
    path = Path(file.source)
    models = [p for p in export_files(path) if p.suffix in EXTENSIONS] if path.is_dir() else [path]
    paths = (
        str(model.parent / local_name(location))
        for model in models
        if model.suffix.lower() != ".kiln"
        for location in external_locations_in(model)
    )
    return _with_data(file, paths)


def find_files(settings: ServerSettings, data_paths: Mapping[str, Iterable[str]]) -> Found:
    """The models that take tensors. Of two files for one version, the newer counts.

    `data_paths` gives the external data of the model files that have been read.
    """
    source, only = settings.source, (_name_of_source(settings), "1")
    if source.startswith(SCHEME):
        return {only: ModelFile(source)} if names_a_file(source) else {}
    path = Path(source)
    found: Found = {}
    for key, candidate in _candidates(path) if path.is_dir() else [(only, path)]:
        file = _state_of(candidate)
        if file and (key not in found or file.modified > found[key].modified):
            found[key] = _with_data(file, data_paths.get(file.source, ()))
    return found


def find_exports(settings: ServerSettings, data_paths: Mapping[str, Iterable[str]]) -> Found:
    """The models that have configs beside them: the source itself, or else the folders in it."""
    name, path = _name_of_source(settings), Path(settings.source)
    if settings.source.startswith(SCHEME):
        return {(name, "1"): ModelFile(settings.source)}
    if files := export_files(path):
        exports = {name: (path, files)}
    else:
        folders = (each for each in _listing(path) if os.path.isdir(each))  # noqa: PTH112
        exports = {each.name: (each, export_files(each)) for each in folders}
    return {
        (name, "1"): _with_data(_joint_state(source, files), data_paths.get(str(source), ()))
        for name, (source, files) in exports.items()
        if files
    }


def _name_of_source(settings: ServerSettings) -> str:
    source = settings.source
    if settings.name:
        return settings.name
    if names_a_hub_folder(source):
        return "/".join(source.removeprefix(SCHEME).split("/")[:2]).partition("@")[0]
    if Path(source).is_dir():
        return Path(os.path.abspath(source)).name  # noqa: PTH100, as a link keeps its own name
    return PurePosixPath(source.replace("\\", "/")).stem


def _joint_state(source: Path, files: Iterable[Path]) -> ModelFile:
    states = [*filter(None, map(_state_of, files))]
    identity = (number for each in states for number in (each.modified, *each.identity))
    return ModelFile(str(source), max((each.modified for each in states), default=0), (*identity,))


def _with_data(file: ModelFile, paths: Iterable[str]) -> ModelFile:
    states = (_state_of(Path(path)) or ModelFile(path) for path in paths)
    return file._replace(external_data=tuple(states))


def _candidates(folder: Path) -> Iterator[tuple[tuple[str, str], Path]]:
    for entry in _listing(folder):
        if entry.suffix.lower() in EXTENSIONS:
            yield (entry.stem, "1"), entry
        for version in _listing(entry):
            if version.name.isascii() and version.name.isdecimal():
                for suffix in EXTENSIONS:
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
