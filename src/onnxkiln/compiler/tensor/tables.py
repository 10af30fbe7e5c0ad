"""Reading and searching tables that are known while preparing."""

import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import Array
from onnxkiln.compiler.tensor.core import Computed, Tensor, constant, elementwise
from onnxkiln.compiler.tensor.expr import INT64, STRING, Expr, Op
from onnxkiln.compiler.tensor.maths import bitcast, cast, equal, is_nan, where
from onnxkiln.compiler.tensor.movement import full
from onnxkiln.sizes.dims import Shape

# Keys are indexed directly if their range is at most this much longer than their list.
_SPARSEST, _SHORT_RANGE = 8, 1 << 16


def pick(table: Array, places: Tensor) -> Tensor:
    """`table[places]`. The places are int64, and must lie inside the table."""
    source = constant(table)

    def define(index: Shape) -> Expr:
        return source.at([places.at(index).lookup])

    return Computed(source.dtype, places.shape, define, [source, places], places.order)


def pick_columns(x: Tensor, columns: Array) -> Tensor:
    """`x[..., columns]`. The columns must exist."""
    places = constant(columns, INT64)

    def define(index: Shape) -> Expr:
        return x.at([*index[:-1], places.at(index[-1:]).lookup])

    return Computed(x.dtype, (*x.shape[:-1], len(columns)), define, [x, places])


def find(x: Tensor, keys: Array) -> Tensor:
    """The last place of each element among `keys`, or `len(keys)`. A NaN finds a NaN."""
    if (x.dtype == STRING) != (keys.dtype == STRING):
        raise ModelError("strings cannot be looked up among numbers, nor numbers among strings")
    absent = len(keys)
    if not absent:
        return full(x.shape, 0, INT64)
    codes, reversed_places = np.unique(_key_codes(keys, x)[::-1], return_index=True)
    places, x = absent - 1 - reversed_places, _codes(x)
    low, high = int(codes[0]), int(codes[-1])
    if (span := high - low + 1) <= _SPARSEST * absent + _SHORT_RANGE:
        table = np.full(span + 1, absent)
        table[codes - low] = places
        return pick(table, where((x >= low) & (x <= high), x - low, span))

    # A binary search with no branches, in a table that repeats its last key up to a power of two.
    steps = (len(codes) - 1).bit_length()
    codes, places = (np.pad(each, (0, 2**steps - len(each)), "edge") for each in (codes, places))
    found = full(x.shape, 0, INT64)
    for step in (1 << bit for bit in reversed(range(steps))):
        found = where(pick(codes[step:], found) <= x, found + step, found)
    return where(equal(pick(codes, found), x), pick(places, found), absent)


def _codes(x: Tensor) -> Tensor:
    """An int64 for each element, which is equal for equal elements."""
    if x.dtype == STRING:
        return elementwise(Op.BITCAST, x, dtype=INT64)
    if x.dtype.kind != "f":
        return cast(x, INT64)
    bits = cast(bitcast(x, np.dtype(f"i{x.dtype.itemsize}")), INT64)
    return where(is_nan(x), -1, where(equal(x, 0), 0, bits))


def _key_codes(keys: Array, like: Tensor) -> Array:
    if like.dtype.kind != "f":
        return keys.astype(INT64)
    keys = keys.astype(like.dtype)
    bits = keys.view(f"i{keys.itemsize}").astype(INT64)
    return np.where(np.isnan(keys), -1, np.where(keys == 0, 0, bits))
