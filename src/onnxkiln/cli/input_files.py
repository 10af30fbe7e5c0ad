"""Reads a model's inputs from .npy, .npz, .pb and JSON files.

Files that store a dtype keep it. JSON stores none, so its numbers take the dtype of the input that
they are for, provided that no value changes on the way.
"""

import json
import re
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import Array, DType, TensorSpec
from onnxkiln.base.writing import record_input

_UNNAMED = ""


def read_inputs(arguments: Sequence[str], specs: Sequence[TensorSpec] = ()) -> dict[str, Array]:
    """Read each `FILE` or `NAME=FILE`. A folder stands for its `input_N.pb`, and `-` for stdin.

    An array that has no name goes to the input that its file is named for. Others go to the inputs
    that are still open, in the model's order.
    """
    named: dict[str, Any] = {}
    unnamed: list[tuple[Path, Any]] = []
    for name, path in _files(arguments):
        found = _read(path)
        if not name and list(found) == [_UNNAMED] and any(path.stem == it.name for it in specs):
            name = path.stem
        if name and len(found) == 1:
            found = {name: next(iter(found.values()))}
        elif name:
            if name not in found:
                raise InputError(f'{path} has no array "{name}", only {listed(found)}')
            found = {name: found[name]}
        for key, value in found.items():
            if key in named:
                raise InputError(f'input "{key}" is given twice, the second time in {path}')
            if _is_placeholder(key, specs):
                unnamed.append((path, value))
            else:
                named[key] = value

    still_open = [spec.name for spec in specs if spec.name not in named and not spec.optional]
    if unnamed and len(unnamed) != len(still_open):
        raise InputError(
            f"{unnamed[0][0]} does not say which input it is for. Pass it as NAME=FILE"
            + (f", where NAME is one of {listed(still_open)}" if still_open else "")
        )
    named.update(zip(still_open, (value for _, value in unnamed), strict=False))

    dtypes = {spec.name: spec.dtype for spec in specs}
    return {
        name: value if isinstance(value, np.ndarray) else _from_json(name, value, dtypes.get(name))
        for name, value in named.items()
    }


def _files(arguments: Sequence[str]) -> list[tuple[str, Path]]:
    files = []
    for argument in arguments:
        name, equals, rest = argument.partition("=")
        if not equals or Path(argument).exists():
            name, rest = _UNNAMED, argument
        path = Path(rest).expanduser()
        if not path.is_dir():
            files.append((name, path))
            continue
        tensors = sorted(path.glob("input_*.pb"), key=lambda each: (len(each.name), each.name))
        if not tensors:
            raise InputError(f"{path} is a folder with no input_0.pb in it")
        files += [(name, tensor) for tensor in tensors]
    return files


def _is_placeholder(name: str, specs: Sequence[TensorSpec]) -> bool:
    """Whether a name is none at all, or one that `numpy.savez` made up."""
    made_up = re.fullmatch(r"arr_\d+", name) and all(spec.name != name for spec in specs)
    return name == _UNNAMED or bool(made_up)


def _read(path: Path) -> dict[str, Any]:
    if str(path) == "-":
        record_input(Path("/dev/stdin"))  # The shell may have opened a file as that.
        return _read_json(sys.stdin.buffer.read(), "standard input")
    record_input(path)
    try:
        with path.open("rb") as file:
            start = file.read(6)
            if start.startswith((b"\x93NUMPY", b"PK")) or path.suffix.lower() in (".npy", ".npz"):
                return _read_numpy(path, start)
            content = start + file.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if path.suffix.lower() == ".pb":
        return _read_tensor(content, path)
    return _read_json(content, str(path))


def _read_numpy(path: Path, start: bytes) -> dict[str, Array]:
    if not start.startswith((b"\x93NUMPY", b"PK")):
        raise InputError(f"{path} is not a NumPy file. Write it with numpy.save or numpy.savez")
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {_UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as plain NumPy arrays: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(
            f'{path} is a zip file, but not of NumPy arrays. Save a spreadsheet as "CSV UTF-8"'
        )
    return arrays


def _read_tensor(content: bytes, path: Path) -> dict[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.load_tensor_from_string(content)
        return {tensor.name: onnx.numpy_helper.to_array(tensor, str(path.parent))}
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not an ONNX TensorProto: {error}") from None


def _read_json(content: bytes, source: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise InputError(f'{source} gives "{max(keys, key=keys.count)}" twice')
        return dict(pairs)

    try:  # Given bytes, json tells UTF-8 from UTF-16 and UTF-32, and skips a byte order mark.
        document = json.loads(content, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not .npy, .npz, .pb or valid JSON: {error}") from None
    return document if isinstance(document, dict) else {_UNNAMED: document}


def _from_json(name: str, value: object, dtype: DType | None) -> Array:
    cells = np.array(value, dtype=object)
    if dtype is None or dtype.kind == "f":
        cells[np.equal(cells, np.array(None))] = np.nan  # null is a missing float.
    items = cells.ravel().tolist()
    if any(isinstance(item, list) for item in items):
        raise InputError(f'input "{name}" has rows of different lengths')
    if dtype is None:
        dtype = np.array(items).dtype
        dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
    for item in items:
        if not _fits(item, dtype):
            raise InputError(f'input "{name}" is {dtype}, and cannot hold {json.dumps(item)[:60]}')
    return cells.astype(dtype)


def _fits(item: object, dtype: DType) -> bool:
    if dtype.kind in "OUT":
        return isinstance(item, str)
    if item in ("NaN", "Infinity", "-Infinity"):  # As strict JSON must spell them.
        return dtype.kind == "f"
    if not isinstance(item, int | float):
        return False
    if dtype.kind == "b":
        return item in (0, 1)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= item <= np.iinfo(dtype).max and item == int(item)
    if dtype.kind == "f":  # A printed largest float may be rounded up a little, so allow that.
        return not float(np.finfo(dtype).max) * (1 + 2**-25) < abs(item) < float("inf")
    return True
