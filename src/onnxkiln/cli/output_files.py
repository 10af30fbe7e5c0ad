"""Writes a model's outputs as .npz, JSON, .npy or .pb, as a folder of .npy files, or as a table."""

import json
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array
from onnxkiln.base.system import local_name
from onnxkiln.base.writing import check_outputs, draft, drafts, link_target
from onnxkiln.cli.printing import plain
from onnxkiln.runtime.columns import Columns
from onnxkiln.tasks.tables.reading import SUFFIXES
from onnxkiln.tasks.tables.writing import as_columns, write_batches

_FOR_ONE = (".npy", ".pb")


def check_destination(path: Path, outputs: int) -> None:
    """Refuse before the run what could not be written after it."""
    suffix = _format(path)
    if suffix not in ("", ".npz", *_FOR_ONE, *SUFFIXES):
        raise InputError(
            f"cannot save as {suffix}. Name a .npz, .json, .npy, .pb, .csv, .jsonl or .parquet "
            "file, or a folder"
        )
    if suffix in _FOR_ONE and outputs > 1:
        raise InputError(f"a {suffix} file holds one array, and there are {outputs}. Name a .npz")
    if suffix and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    check_outputs([path], ())


def write_outputs(outputs: Mapping[str, Any], path: Path) -> None:
    """Its sources are the files that the command has recorded as its inputs."""
    suffix = _format(path)
    if not suffix:
        _write_folder(outputs, path)
        return
    with output_file(path) as file:
        if suffix == ".json":
            file.write(json.dumps(plain(outputs)).encode())
        elif suffix in SUFFIXES:
            first = next(iter(outputs.values()))
            count = len(first) if isinstance(first, list) or np.ndim(first) else 1
            write_batches([as_columns(outputs, count)], file, suffix)
        elif suffix == ".npz":
            # numpy.savez takes names as keywords, and so cannot save an output called "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in _arrays(outputs).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        elif suffix == ".npy":
            np.save(file, next(iter(_arrays(outputs).values())))
        else:
            from onnx import numpy_helper

            [name] = _arrays(outputs)
            file.write(numpy_helper.from_array(outputs[name], name).SerializeToString())


def write_table(batches: Iterable[Columns], path: Path | None, default_suffix: str) -> None:
    with output_file(path) as file:
        write_batches(batches, file, path.suffix.lower() if path else default_suffix)


@contextmanager
def output_file(path: Path | None) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all. With no path, standard output."""
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
        return
    with draft(link_target(path), ()) as new, new.open("wb") as file:
        yield file


def _write_folder(outputs: Mapping[str, Any], folder: Path) -> None:
    files: dict[Path, Array] = {}
    taken: set[str] = set()
    for name, array in _arrays(outputs).items():
        stem = re.sub(r"[^\w.-]", "_", name)
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        files[folder / local_name(f"{stem}.npy")] = array
    folder.mkdir(parents=True, exist_ok=True)
    with drafts(list(files), ()) as new:
        for path, array in files.items():
            np.save(new / path.name, array)


def _arrays(outputs: Mapping[str, Any]) -> dict[str, Array]:
    return {name: _without_objects(name, value) for name, value in outputs.items()}


def _format(path: Path) -> str:
    return "" if path.is_dir() else path.suffix.lower()


def _without_objects(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray):
        raise InputError(f'output "{name}" is not a tensor. Save it as .json')
    return value.astype(str) if value.dtype.hasobject else value
