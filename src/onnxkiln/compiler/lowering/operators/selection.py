"""Operators that sort, scan or pick by value."""

import functools

from onnxkiln.compiler.lowering.axes import resolve_axis
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Tensor, View, constant
from onnxkiln.compiler.tensor.expr import BOOL, INT32, INT64, Op
from onnxkiln.compiler.tensor.maths import cast, reduce
from onnxkiln.compiler.tensor.movement import (
    checked_index,
    contiguous_along,
    copy,
    move_axis,
    pad,
    remap,
    reshape,
    take,
)
from onnxkiln.compiler.tensor.routines import Scan, TopIndices, Total, TrueIndices
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import lengths, size
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

# The kernel keeps an element's place in 32 bits.
_LONGEST_RANKED = 2**32 - 1


def _accumulate(
    total: Total, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along = resolve_axis(size(of_kind(axis, "i")), of_kind(x, "iuf").rank)
    outer, length, inner = (
        dims.product(dims.choose(test(n), extent, 1) for n, extent in enumerate(x.shape))
        for test in (lambda n: along - n, lambda n: dims.is_equal(along, n), lambda n: n - along)
    )
    return Scan(x, (outer, length, inner), total, bool(exclusive), bool(reverse))


lowers("CumSum")(functools.partial(_accumulate, Total.SUM))
lowers("CumProd")(functools.partial(_accumulate, Total.PRODUCT))


@lowers("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return _accumulate(Total.LOG_SUM_EXP, of_kind(x, "f"), constant(normalize_axis(axis, x.rank)))


@lowers("NonZero")
def non_zero(x: Tensor) -> Tensor:
    """The true elements of each block are counted first, so that threads can share the blocks."""
    mask = copy(cast(x if x.rank else reshape(x, [1]), BOOL))
    block = TrueIndices.BLOCK
    blocks = dims.maximum(dims.ceil_divide(mask.size, block), 1)
    padded = pad(reshape(mask, [mask.size]), [(0, blocks * block - mask.size)], False)
    counts = reduce(Op.ADD, cast(reshape(padded, [blocks, block]), INT32), [1])
    ends = Scan(cast(reshape(counts, [blocks]), INT64), (1, blocks, 1), Total.SUM)
    (count,) = lengths(take(ends, 0, blocks - 1, 1))
    return TrueIndices(mask, ends, count)


@lowers("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = _along(x, axis)
    condition = reshape(of_kind(condition, "b"), [condition.size])
    places = non_zero(take(condition, 0, 0, dims.minimum(condition.size, x.shape[axis])))
    place = checked_index(places, x.shape[axis])
    return remap(x, axis, places.shape[1], lambda position: place((0, position)))


@lowers("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = _along(x, axis)
    shapes: list[list[Dim | str]] = [["count"], [x.shape[axis]], ["count"]]
    results = [(x.dtype, _counted(x, axis)), *((INT64, shape) for shape in shapes)]
    return host("numerics.unique", [x], results, axis=axis, ascending=sorted)


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """No axis means all the elements in a row."""
    return (reshape(x, [x.size]), 0) if axis is None else (x, normalize_axis(axis, x.rank))


def _counted(x: Tensor, axis: int) -> list[Dim | str]:
    return [*x.shape[:axis], "count", *x.shape[axis + 1 :]]


@lowers("TopK")
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """The results are always sorted, which `sorted=0` allows too."""
    axis = normalize_axis(axis, x.rank)
    (count,) = lengths(reshape(k, [1]))
    guards().ordered(count, x.shape[axis], "k is {}, but the axis has only {} elements")
    guards().ordered(x.shape[axis], _LONGEST_RANKED, "an axis of {} is too long to rank")
    rows = contiguous_along(move_axis(of_kind(x, "iuf"), axis, -1), -1)
    indices = TopIndices(rows, count, bool(largest))
    place = checked_index(indices, rows.shape[-1])
    values = View(rows, indices.shape, lambda index: (*index[:-1], place(index)))
    return [move_axis(result, -1, axis) for result in (values, indices)]
