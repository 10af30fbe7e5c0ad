"""Reductions, and the position of the largest or least element."""

import functools
import math
from collections.abc import Callable

import numpy as np

from onnxkiln.compiler.lowering import integers
from onnxkiln.compiler.lowering.axes import mark_axes, resolve_axis, without_axes
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.control import RanksDiffer
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT64, INT32, INT64, UINT8, Expr, Op
from onnxkiln.compiler.tensor.maths import (
    Reduction,
    cast,
    equal,
    exp,
    is_nan,
    log,
    positions,
    reduce,
    scalar,
    sqrt,
    where,
)
from onnxkiln.compiler.tensor.movement import reshape, squeeze
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import sizes
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Shape

# Combines along the marked axes, which stay with size 1.
Reducer = Callable[[Tensor, Shape], Tensor]


def _fold(op: Op, x: Tensor, marks: Shape) -> Tensor:
    if not dims.symbols(*marks):
        axes = [axis for axis, mark in enumerate(marks) if mark == 1]
        return reduce(op, x, axes) if axes else x

    # Every axis gets an outer and an inner loop, and the run says which of them has one turn.
    def term(index: Shape, inner: Shape) -> Expr:
        return x.at([a + b for a, b in zip(index, inner, strict=True)])

    shape = [dims.choose(mark, 1, size) for mark, size in zip(marks, x.shape, strict=True)]
    return Reduction(op, x.dtype, shape, _extents(x, marks), term, [x])


def _extents(x: Tensor, marks: Shape) -> Shape:
    return tuple(dims.choose(mark, size, 1) for mark, size in zip(marks, x.shape, strict=True))


def _sum(x: Tensor, marks: Shape) -> Tensor:
    return _fold(Op.ADD, of_kind(x, "iuf"), marks)


def _extreme(op: Op, x: Tensor, marks: Shape) -> Tensor:
    return cast(_fold(op, cast(x, UINT8) if x.dtype == BOOL else x, marks), x.dtype)


def _mean(x: Tensor, marks: Shape) -> Tensor:
    count = dims.product(_extents(x, marks))
    if x.dtype.kind in "iu":
        return integers.mean(x, lambda terms: _sum(terms, marks), count)
    return _sum(x, marks) / scalar(count, x.dtype)


def _norm(x: Tensor, marks: Shape) -> Tensor:
    if x.dtype.kind in "iu":
        return integers.norm(x, lambda terms: _sum(terms, marks))
    return sqrt(_sum(x * x, marks))


def _log_sum(x: Tensor, marks: Shape) -> Tensor:
    return cast(log(_sum(x if x.dtype.kind == "f" else cast(x, FLOAT64), marks)), x.dtype)


def _log_sum_exp(x: Tensor, marks: Shape) -> Tensor:
    largest = _fold(Op.MAX, x, marks)
    if x.dtype.kind in "iu":
        below = cast(largest - x, np.dtype(f"u{x.dtype.itemsize}"))
        return integers.plus(largest, log(_sum(exp(-cast(below, FLOAT64)), marks)))
    shift = where(abs(largest) < math.inf, largest, 0)
    return log(_sum(exp(x - shift), marks)) + shift


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": _sum,
    "ReduceProd": lambda x, marks: _fold(Op.MUL, of_kind(x, "iuf"), marks),
    "ReduceMin": functools.partial(_extreme, Op.MIN),
    "ReduceMax": functools.partial(_extreme, Op.MAX),
    "ReduceMean": _mean,
    "ReduceSumSquare": lambda x, marks: _sum(x * x, marks),
    "ReduceL1": lambda x, marks: _sum(abs(x), marks),
    "ReduceL2": _norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    reducer: Reducer,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if axes is not None and dims.symbols(axes.size):
        marks = _marks_of(axes, x.rank, all_if_empty=not noop_with_empty_axes)
        result = reducer(x, marks)
        return result if keepdims else _without_marked(result, marks, 0)[0]
    given = () if axes is None else sizes(axes)
    named = given if given or noop_with_empty_axes else range(x.rank)
    distinct = list(dict.fromkeys(resolve_axis(axis, x.rank) for axis in named))
    marks = mark_axes(distinct, x.rank)
    result = reducer(x, marks)
    return result if keepdims else reshape(result, without_axes(result.shape, marks, len(distinct)))


def _marks_of(axes: Tensor, rank: int, all_if_empty: bool) -> Shape:
    """`mark_axes` for a list whose length only the run knows."""
    named = cast(reshape(of_kind(axes, "i"), [1, axes.size]), INT64)
    hits = equal(where(named < 0, named + rank, named), positions([rank, 1], 0))
    counts = sizes(reduce(Op.ADD, cast(hits, INT64), [1]))
    guards().equal(sum(counts), axes.size, f"only {{}} of {{}} axes exist at rank {rank}")
    every = dims.is_equal(axes.size, 0) if all_if_empty else 0
    return tuple(dims.is_less(0, count + every) for count in counts)


def _without_marked(x: Tensor, marks: Shape, fewest: int) -> list[Tensor]:
    """The number of marks decides the rank, so the graph forks for each from `fewest` on."""

    def dropped() -> list[Tensor]:
        return [reshape(x, without_axes(x.shape, marks, fewest))]

    if fewest == x.rank:
        return dropped()
    more = functools.partial(_without_marked, x, marks, fewest + 1)
    raise RanksDiffer(dims.is_equal(sum(marks), fewest), (dropped, more))


for _name, _reducer in _REDUCERS.items():
    lowers(_name)(functools.partial(_reduce, _reducer))


def position_of(op: Op, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where along `axis` the first or last extreme lies. NaN beats any number."""
    hit = equal(of_kind(x, "iuf"), reduce(op, x, [axis]))
    hit = hit | is_nan(x) if x.dtype.kind == "f" else hit
    pick = Op.MAX if last else Op.MIN
    dtype = INT32 if dims.at_most(x.shape[axis], np.iinfo(INT32).max) else INT64
    candidates = where(
        hit, cast(positions(x.shape, axis), dtype), -1 if last else np.iinfo(dtype).max
    )
    return reduce(pick, candidates, [axis])


def _arg(
    op: Op, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    result = cast(position_of(op, x, axis, bool(select_last_index)), INT64)
    usable = x.shape[axis] + dims.is_equal(result.size, 0)
    guards().require(usable, "an empty axis has no largest or least element")
    return result if keepdims else squeeze(result, axis)


lowers("ArgMax")(functools.partial(_arg, Op.MAX))
lowers("ArgMin")(functools.partial(_arg, Op.MIN))
