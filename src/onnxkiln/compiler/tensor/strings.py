"""Tensors of strings, and maps. `engine.objects` says how a run holds them."""

from collections.abc import Sequence

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Computed, Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT64, INT64, STRING
from onnxkiln.compiler.tensor.maths import cast


class Map(Tensor):
    """A map that the model takes. Only the operators of maps can read it."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(values.dtype, values.shape)
        self.keys, self.values = keys, values


class Maps(Computed):
    """A matrix that the model's caller gets as one map for each row."""

    def __init__(self, matrix: Tensor, keys: Sequence[int] | Sequence[str]) -> None:
        super().__init__(matrix.dtype, matrix.shape, matrix.at, [matrix])
        self.keys = list(keys)


def string_numbers(texts: Array | Sequence[str | bytes] | str) -> Array:
    """Enter strings in the model's table, and give their numbers there."""
    table, array = scope.current().strings, np.asarray(texts, object)
    try:
        decoded = [text.decode() if isinstance(text, bytes) else text for text in array.flat]
    except UnicodeDecodeError:
        raise UnsupportedError("a string is not UTF-8 text") from None
    table.setdefault("", 0)
    numbers = [table.setdefault(text, len(table)) for text in decoded]
    return np.array(numbers, INT64).view(STRING).reshape(array.shape)


def string_constant(texts: Array | Sequence[str | bytes] | str) -> Tensor:
    return constant(string_numbers(texts))


def convert(x: Tensor, dtype: DType) -> Tensor:
    """Cast, and write or parse numbers where one of the types is STRING."""
    if (x.dtype == STRING) == (dtype == STRING):
        return cast(x, dtype)
    if dtype == STRING:
        return host("strings.to_strings", [x], [(STRING, x.shape)])[0]
    parsed = FLOAT64 if dtype.kind == "f" else dtype if dtype.itemsize == 8 else INT64
    (numbers,) = host("strings.from_strings", [x], [(parsed, x.shape)], dtype=parsed.str)
    return cast(numbers, dtype)
