"""Tensors as the protocol spells them: JSON arrays, or little-endian bytes.

Nothing is allocated from a shape alone. The data must first be seen to fill it.
"""

import json
import math
from collections.abc import Iterator
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import orjson

from onnxkiln.base.errors import InputError, UnsupportedError
from onnxkiln.base.specs import Array, DType

_DATATYPES = {
    np.dtype(dtype): datatype
    for datatype, dtype in {
        "BOOL": "bool",
        "UINT8": "uint8",
        "UINT16": "uint16",
        "UINT32": "uint32",
        "UINT64": "uint64",
        "INT8": "int8",
        "INT16": "int16",
        "INT32": "int32",
        "INT64": "int64",
        "FP16": "float16",
        "FP32": "float32",
        "FP64": "float64",
        "BYTES": "object",
    }.items()
}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool, int}, "O": {str}}
_NUMBERS: set[type] = {int, float}
_PIECE_ELEMENTS = 1 << 15
PIECE_CHARACTERS = 1 << 20
_LENGTH_BYTES = 4  # Before each element of a BYTES tensor.


def datatype_of(dtype: DType) -> str:
    if dtype in _DATATYPES:
        return _DATATYPES[dtype]
    if dtype.name == "bfloat16":
        return "BF16"
    raise UnsupportedError(f"the protocol has no datatype for {dtype}")


def from_json(data: object, shape: list[int], dtype: DType) -> Array:
    """Read a flat list, or lists nested as `shape` says. No value may change but by rounding.

    Among floats, null is a missing value, and becomes NaN.
    """
    if type(data) is not list:
        raise InputError('"data" must be a list')
    values = _flattened(data, shape) if data and type(data[0]) is list else data
    if len(values) != math.prod(shape):
        raise InputError(f"shape {shape} needs {math.prod(shape)} values, but has {len(values)}")

    types, allowed = set(map(type, values)), _JSON_TYPES.get(dtype.kind, _NUMBERS)
    if "float" in dtype.name and NoneType in types:
        types.remove(NoneType)
        values = [math.nan if value is None else value for value in values]
    if not types <= allowed:
        raise _cannot_hold(dtype, next(value for value in values if type(value) not in allowed))
    if dtype.kind == "b" and int in types and not set(values) <= {0, 1}:
        raise _cannot_hold(dtype, next(value for value in values if value not in (0, 1)))
    if dtype.kind in "iu" and float in types:
        for value in values:
            if type(value) is float and not (value.is_integer() and abs(value) <= 2**53):
                raise _cannot_hold(dtype, value)
        values = [int(value) for value in values]
    try:
        with np.errstate(over="raise"):
            return _shaped(np.array(values, dtype), shape)
    except (OverflowError, FloatingPointError):
        raise InputError(f"a value is out of the range of {datatype_of(dtype)}") from None


def from_binary(data: memoryview, shape: list[int], dtype: DType) -> Array:
    count = math.prod(shape)
    if dtype.hasobject:
        strings = _strings(data)
        if len(strings) != count:
            raise InputError(f"shape {shape} needs {count} strings, but has {len(strings)}")
        return _shaped(np.array(strings, object), shape)
    if len(data) != count * dtype.itemsize:
        raise InputError(f"shape {shape} needs {count * dtype.itemsize} bytes, but has {len(data)}")
    if dtype.kind == "b":  # Kernels count on a boolean being 0 or 1.
        return _shaped(np.frombuffer(data, np.uint8) != 0, shape)
    return _shaped(np.frombuffer(data, dtype), shape)


def characters_in(array: Array) -> int:
    """Exact for a piece's worth of strings. Of more, it is estimated from that many."""
    if not (array.dtype.hasobject and array.size):
        return 0
    chosen = array.ravel()
    if array.size > _PIECE_ELEMENTS:  # An even stride could meet only one column of a table.
        chosen = np.random.default_rng(0).choice(chosen, _PIECE_ELEMENTS)
    return sum(map(len, chosen)) * array.size // chosen.size


def to_json(array: Array) -> Iterator[bytes]:
    """The elements in row-major order, with commas between them, a piece at a time."""
    for place, piece in enumerate(_pieces(array)):
        yield b"," * (place > 0) + _json_list(piece)[1:-1]


def to_binary(array: Array) -> Iterator[bytes | memoryview]:
    """Numbers are not copied."""
    if not (array.dtype.hasobject and array.size):
        yield array.reshape(-1).view(np.uint8).data if array.size else b""
        return
    for piece in _pieces(array):
        encoded = [text.encode() for text in piece]
        yield b"".join(len(each).to_bytes(_LENGTH_BYTES, "little") + each for each in encoded)


def _pieces(array: Array) -> Iterator[Array]:
    flat = array.ravel()
    for start in range(0, flat.size, _PIECE_ELEMENTS):
        piece = flat[start : start + _PIECE_ELEMENTS]
        if array.dtype.hasobject:  # Long strings make shorter pieces.
            reached = np.cumsum(list(map(len, piece))) // PIECE_CHARACTERS
            yield from np.split(piece, np.flatnonzero(np.diff(reached)) + 1)
        else:
            yield piece


def _json_list(flat: Array) -> bytes:
    if flat.dtype.hasobject:
        return orjson.dumps(flat.tolist())
    if flat.dtype.kind not in "biu":
        flat = flat.astype(np.float32) if flat.dtype.itemsize < 4 else flat
        if not np.isfinite(flat).all():
            return json.dumps(flat.tolist()).encode()  # orjson would write null for these.
    return orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)


def _flattened(data: list[Any], shape: list[int]) -> list[Any]:
    level = [data]
    for size in shape:
        if not all(type(item) is list and len(item) == size for item in level):
            raise InputError(f'"data" is not nested as shape {shape} says')
        level = list(chain.from_iterable(level))
    return level


def _strings(data: memoryview) -> list[str]:
    strings: list[str] = []
    end = 0
    while end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise InputError(f"string {len(strings)} runs past the end of the data")
        try:
            strings.append(str(data[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise InputError(f"string {len(strings)} is not UTF-8") from None
    return strings


def _shaped(flat: Array, shape: list[int]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError as error:  # An empty tensor with absurd other sizes.
        raise InputError(f"shape {shape} is impossible: {error}") from None


def _cannot_hold(dtype: DType, value: object) -> InputError:
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else json.dumps(value)
    return InputError(f"{datatype_of(dtype)} cannot hold {shown[:60]}")
