"""Writes a model's outputs as .npz, JSON, .npy or .pb, or as a folder of .npy files."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array
from onnxkiln.base.system import local_name
from onnxkiln.cli.printing import plain

_FOR_ONE = (".npy", ".pb")


def check_destination(path: Path, outputs: int) -> None:
    """Refuse before the run what could not be written after it."""
    suffix = _format(path)
    if suffix not in ("", ".npz", ".json", *_FOR_ONE):
        raise InputError(f"cannot save as {suffix}. Name a .npz, .json, .npy or .pb, or a folder")
    if suffix in _FOR_ONE and outputs > 1:
        raise InputError(f"a {suffix} file holds one array, and there are {outputs}. Name a .npz")
    if suffix and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def write_outputs(outputs: Mapping[str, Any], path: Path) -> None:
    suffix = _format(path)
    if suffix == ".json":
        path.write_text(json.dumps(plain(outputs)), encoding="utf-8")
        return
    arrays = {name: _without_objects(name, value) for name, value in outputs.items()}
    if suffix == ".npz":
        # numpy.savez takes names as keywords, and so cannot save an output called "file".
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, next(iter(arrays.values())))
    elif suffix == ".pb":
        from onnx import numpy_helper

        [(name, value)] = outputs.items()
        path.write_bytes(numpy_helper.from_array(value, name).SerializeToString())
    else:
        path.mkdir(parents=True, exist_ok=True)
        taken: set[str] = set()
        for name, array in arrays.items():
            stem = re.sub(r"[^\w.-]", "_", name)
            while stem.lower() in taken:
                stem += "_"
            taken.add(stem.lower())
            np.save(path / local_name(f"{stem}.npy"), array)


def _format(path: Path) -> str:
    return "" if path.is_dir() else path.suffix.lower()


def _without_objects(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray):
        raise InputError(f'output "{name}" is not a tensor. Save it as .json')
    return value.astype(str) if value.dtype.hasobject else value
