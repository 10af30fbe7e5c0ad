"""Scatters: a copy of the data, with updates written over it in order."""

import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.integers import LOW_HALF
from onnxkiln.compiler.lowering.operators.indexing import Place, element_places, slice_places
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import BOOL, INT64, Op
from onnxkiln.compiler.tensor.maths import cast, positions, remainder, scalar, where
from onnxkiln.compiler.tensor.movement import checked_index, full, replaced, reshape, with_shape
from onnxkiln.compiler.tensor.operations import Assembly, Piece
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes.dims import Shape
from onnxkiln.sizes.guards import ShapeError

_COMBINATIONS = {"none": Op.REPLACE, "add": Op.ADD, "mul": Op.MUL, "min": Op.MIN, "max": Op.MAX}
_OF_BOOLS = {"none": Op.REPLACE, "add": Op.OR, "mul": Op.AND, "min": Op.AND, "max": Op.OR}


def _scatter(x: Tensor, updates: Tensor, shape: Shape, place: Place, reduction: str) -> Tensor:
    if updates.dtype != x.dtype:
        raise ModelError(f"the updates are {updates.dtype}, but the data is {x.dtype}")
    if reduction == "mean":
        return _average(of_kind(x, "iuf"), updates, shape, place)
    combine = (_OF_BOOLS if x.dtype == BOOL else _COMBINATIONS).get(reduction)
    if combine is None:
        raise ModelError(f"reduction={reduction!r} is not valid")
    written = Piece(with_shape(updates, shape, "the updates"), place, combine)
    return Assembly(x.dtype, x.shape, [Piece(x, lambda index: index), written], x.order)


def _average(x: Tensor, updates: Tensor, shape: Shape, place: Place) -> Tensor:
    """The mean of each element and its updates. Integers round down."""
    wide = np.dtype(f"{x.dtype.kind}8")

    def total(old: Tensor, new: Tensor) -> Tensor:
        return _scatter(old, new, shape, place, "add")

    count = total(full(x.shape, 1, wide), full(shape, 1, wide))
    old, new = cast(x, wide), cast(updates, wide)
    if wide.kind == "f":
        return cast(total(old, new) / count, x.dtype)
    # Long division by halves of 32 bits, whose sums cannot wrap.
    high, low = total(old >> 32, new >> 32), total(old & LOW_HALF, new & LOW_HALF)
    rest = remainder(remainder(high, count) + count, count)
    return cast(((high - rest) / count << 32) + ((rest << 32) + low) / count, x.dtype)


@lowers("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, updates, indices.shape, element_places(x, indices, axis), reduction)


@lowers("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(x, updates, *slice_places(x, indices), reduction)


@lowers("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normalize_axis(axis, min(cache.rank, update.rank))
    if axis == 0 or mode not in ("linear", "circular"):
        raise ShapeError("the axis cannot be the batch, and the mode must be linear or circular")
    batch, length, count = cache.shape[0], cache.shape[axis], update.shape[axis]
    guards().ordered(count, length, "an update of length {} does not fit a cache of length {}")
    first = full([batch, 1], 0, INT64) if starts is None else reshape(starts, [batch, 1])
    slots = cast(first, INT64) + positions([batch, count], 1)
    if mode == "circular":
        slots = remainder(slots, scalar(length))
    else:  # A negative slot is an error, not a position from the end.
        slots = where(slots < 0, slots - scalar(length), slots)
    slot = checked_index(slots, length)

    def place(index: Shape) -> Shape:
        return replaced(index, axis, slot([index[0], index[axis]]))

    return _scatter(cache, update, replaced(cache.shape, axis, count), place, "none")
