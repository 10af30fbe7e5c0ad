"""Elementwise functions and reductions of tensors, beyond Python's operators."""

import math
from collections.abc import Callable, Sequence

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import (
    Computed,
    Elementwise,
    Operand,
    Tensor,
    constant,
    elementwise,
)
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT32, Expr, Op
from onnxkiln.compiler.tensor.layout import AxisOrder
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

_LONGEST_IN_ONE_STAGE = 256


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else elementwise(Op.CAST, x, dtype=dtype)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    assert x.dtype.itemsize == dtype.itemsize
    return x if x.dtype == dtype else elementwise(Op.BITCAST, x, dtype=dtype)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    if condition.dtype != BOOL:
        raise ModelError(f"a condition must be bool, not {condition.dtype}")
    return elementwise(Op.SELECT, condition, yes, no)


def equal(a: Tensor, b: Operand) -> Tensor:
    return elementwise(Op.EQ, a, b)


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)


def minimum(a: Tensor, b: Operand) -> Tensor:
    """The lesser, or NaN if either is."""
    return elementwise(Op.MIN, a, b)


def maximum(a: Tensor, b: Operand) -> Tensor:
    """The greater, or NaN if either is."""
    return elementwise(Op.MAX, a, b)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def remainder(a: Tensor, b: Operand) -> Tensor:
    """The remainder that has the sign of `a`."""
    return elementwise(Op.REM, a, b)


def real(name: str, x: Tensor, *others: Operand) -> Tensor:
    """A function of floats, by its name in C's maths library, or else "sigmoid"."""
    if x.dtype.kind != "f":
        raise ModelError(f"{name} needs floats, not {x.dtype}")
    return elementwise(expr.MathFunction(name), x, *others)


def exp(x: Tensor) -> Tensor:
    return real("exp", x)


def log(x: Tensor) -> Tensor:
    return real("log", x)


def log1p(x: Tensor) -> Tensor:
    """`log(1 + x)`. The quotient makes up for the rounding of the sum."""
    total = 1 + x
    return where(equal(total, 1) | equal(x, math.inf), x, log(total) * (x / (total - 1)))


def sqrt(x: Tensor) -> Tensor:
    return real("sqrt", x)


def tanh(x: Tensor) -> Tensor:
    return real("tanh", x)


def floor(x: Tensor) -> Tensor:
    return real("floor", x)


def rint(x: Tensor) -> Tensor:
    """Round to the nearest integer, and halves to the even one."""
    return real("rint", x)


def sigmoid(x: Tensor) -> Tensor:
    return real("sigmoid", x) if x.dtype == FLOAT32 else 1 / (1 + exp(-x))


class Reduction(Computed):
    """Each element combines `term(index, inner)` over every index `inner` into `extents`.

    `op` is add, mul, min or max. The last of the extents is the innermost loop.
    """

    def __init__(
        self,
        op: Op,
        dtype: DType,
        shape: Sequence[Dim],
        extents: Shape,
        term: Callable[[Shape, Shape], Expr],
        sources: Sequence[Tensor],
        order: AxisOrder | None = None,
    ) -> None:
        def define(index: Shape) -> Expr:
            loops = expr.loops_over(extents)
            body = term(index, expr.index_of(loops))
            for loop in reversed(loops):
                body = body if loop.extent == 1 else expr.Fold(op, loop, body)
            return body

        super().__init__(dtype, shape, define, sources, order)


def reduce(op: Op, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Combine along `axes`, which stay with size 1."""
    inner_axes = [axis for axis in x.order if axis in axes]
    outer, *rest = [axis for axis in inner_axes if x.shape[axis] != 1] or [0]
    if rest and x.order[-1] not in axes and _is_long([x.shape[axis] for axis in (outer, *rest)]):
        # A global pool has too few results for threads to share, so it goes by lines first.
        lines = reduce(op, x, rest)
        assert isinstance(lines, Reduction)
        lines.kept = True
        return reduce(op, lines, [outer])

    def term(index: Shape, inner: Shape) -> Expr:
        moved = dict(zip(inner_axes, inner, strict=True))
        return x.at([moved.get(axis, position) for axis, position in enumerate(index)])

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    extents = tuple(x.shape[axis] for axis in inner_axes)
    return Reduction(op, x.dtype, shape, extents, term, [x], x.order)


def _is_long(extents: Sequence[Dim]) -> bool:
    return not dims.at_most(dims.product(extents), _LONGEST_IN_ONE_STAGE)


def extremes(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The least and the greatest float along `axes`, which include the last, side by side on it.

    The last axis goes first and by itself, so that threads can share its rows.
    """
    signs = constant([-1, 1], x.dtype)

    def term(index: Shape, inner: Shape) -> Expr:
        return expr.apply(Op.MUL, x.at((*index[:-1], *inner)), signs.at(index[-1:]))

    rows = Reduction(Op.MAX, x.dtype, (*x.shape[:-1], 2), x.shape[-1:], term, [x, signs])
    others = [axis for axis in range(x.rank - 1) if axes is None or axis in axes]
    rows.kept = bool(others)
    both = Elementwise(Op.MUL, [reduce(Op.MAX, rows, others) if others else rows, signs], x.dtype)
    both.kept = True
    return both


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = dims.product(x.shape[axis] for axis in axes)
    return reduce(Op.ADD, x, axes) / scalar(count, x.dtype)


def generate(shape: Sequence[Dim], formula: Callable[[Shape], Dim]) -> Tensor:
    """An int64 tensor whose elements are a formula of their index."""
    return Computed(expr.INT64, shape, lambda index: expr.size(formula(index)))


def scalar(size: Dim, dtype: DType = expr.INT64) -> Tensor:
    return cast(generate((), lambda _: size), dtype)


def positions(shape: Sequence[Dim], axis: int) -> Tensor:
    """The index along `axis`, in a shape that broadcasts to `shape`."""
    axis %= len(shape)
    thin = [size if other == axis else 1 for other, size in enumerate(shape)]
    return generate(thin, lambda index: index[axis])


def from_sizes(sizes: Sequence[Dim]) -> Tensor:
    def pick(index: Shape) -> Dim:
        picked = sizes[-1] if sizes else 0
        for position in reversed(range(len(sizes) - 1)):
            picked = dims.choose(index[0] - position, picked, sizes[position])
        return picked

    return generate([len(sizes)], pick)
