"""The model that a user names: finding its files, and a digest of their content.

An unchanged file is known by its stat, so a warm start neither parses nor reads it.
"""

import os
import stat
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.external_data import check_location, data_file
from onnxkiln.base.system import local_name
from onnxkiln.store.archive import is_archive
from onnxkiln.store.digests import StatCache, chunks_of, digest_of, digest_of_file, digest_of_json
from onnxkiln.store.files import BufferFiles, Files, FolderFiles, Scratch

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxkiln.runtime.lookup.hub import HubPath

Model: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"

IN_MEMORY = "the model"  # What messages call a model that has no path.
MODEL_NAME = "model.onnx"  # What its file is called, once it needs one.


class Source(NamedTuple):
    """An ONNX model with its external data."""

    label: str
    digest: str
    files: Files
    name: str  # Which of the files is the model.
    is_kiln: bool = False  # It turned out to be a .kiln file, which holds the real source.
    paths: tuple[Path, ...] = ()  # Where the files were found, unless they were in memory.

    def path(self) -> Path:
        """Give a file that holds the model. It lasts as long as `files` does."""
        return self.files.folder() / local_name(self.name)


def identify(model: Model, stat_cache: StatCache) -> Source:
    """Find the files of a model, downloading them if need be."""
    if isinstance(model, str) and model.startswith("hf://"):
        from onnxkiln.runtime.lookup.hub import HubPath

        remote = HubPath.parse(model, stat_cache)
        return _from_path(remote.fetch(), model, stat_cache, remote)
    if isinstance(model, str | os.PathLike):
        return _from_path(Path(model).absolute(), os.fspath(model), stat_cache)
    if isinstance(model, bytes | bytearray | memoryview):
        views = {MODEL_NAME: memoryview(bytes(model))}  # A copy, if the user could change it.
    elif "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        views = _serialize(model)
    else:
        raise InputError(
            "the model must be a path, bytes, an onnx.ModelProto or an hf:// address, "
            f"not {type(model).__name__}"
        )
    digest = digest_of_json([digest_of(view) for view in views.values()])
    return Source(IN_MEMORY, digest, BufferFiles(views), MODEL_NAME, is_archive(views[MODEL_NAME]))


def require_whole(source: Source) -> None:
    """Refuse a model in memory that names files, since it has no folder to find them in."""
    if isinstance(source.files, BufferFiles):
        from onnxkiln.graph.io.locations import external_locations

        for location in _checked(external_locations(source.files.view(source.name)), source.label):
            if location not in source.files.names:
                raise ModelError(
                    f'{source.label} needs the external data file "{location}", which a model in '
                    "memory cannot reach. Pass the model's path instead."
                )


def has_changed(source: Source, stat_cache: StatCache) -> bool:
    """Say whether the files have changed, or gone, since they were identified."""
    try:
        on_disk = isinstance(source.files, FolderFiles)
        return (
            on_disk and _from_path(source.path(), source.label, stat_cache).digest != source.digest
        )
    except ModelError:
        return True


def require_file(path: Path, label: str) -> None:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):
        from onnxkiln.runtime.lookup.hub import no_such_model

        raise no_such_model(label) from None
    if stat.S_ISDIR(mode):
        raise ModelError(f"{label} is a folder, not a model. Name the .onnx file in it.")
    if not stat.S_ISREG(mode):
        raise ModelError(f"{label} is not a regular file")


def _from_path(
    path: Path, label: str, stat_cache: StatCache, remote: "HubPath | None" = None
) -> Source:
    def scan() -> tuple[str, list[str], bool]:
        from onnxkiln.graph.io.locations import external_locations_in

        is_kiln = is_archive(next(chunks_of(path), b""))
        return digest_of_file(path), _checked(external_locations_in(path), label), is_kiln

    try:
        require_file(path, label)
        digest, locations, is_kiln = stat_cache.get(path, "model", scan)
        digests, locations = [digest], list(map(local_name, locations))
        for location in locations:
            if remote is not None and not (path.parent / location).is_file():
                remote.beside(location).fetch()
            data = data_file(path, location)
            if not data.is_file():
                raise ModelError(
                    f"external data {data} is missing. Copy or download it together with {label}."
                )
            digests.append(stat_cache.digest(data))
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or label}: {error.strerror}") from error
    files = FolderFiles(path.parent, [path.name, *locations])
    paths = tuple(path.parent / name for name in files.names)
    return Source(label, digest_of_json(digests), files, path.name, is_kiln, paths)


def _checked(locations: list[str], label: str) -> list[str]:
    for location in locations:
        check_location(location, label)
    return locations


def _serialize(model: "ModelProto") -> dict[str, memoryview]:
    from google.protobuf.message import EncodeError

    try:
        return {MODEL_NAME: memoryview(model.SerializeToString())}
    except (EncodeError, ValueError):  # Protobuf stops at 2 GB.
        from onnxkiln.graph.io.read import read_model
        from onnxkiln.graph.io.write import write_model

        scratch = Scratch()
        write_model(read_model(model), scratch.path / MODEL_NAME, external=True)
        written = FolderFiles(scratch.path)
        return {name: written.view(name) for name in written.names}
