"""Operators that make a tensor out of attributes, sizes or positions."""

from collections.abc import Sequence

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.narrow import Narrow
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import element_type, of_kind
from onnxkiln.compiler.tensor import evaluate, expr
from onnxkiln.compiler.tensor.core import Computed, Elementwise, Tensor, constant
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT32, FLOAT64, INT64, UINT64, Expr, Op
from onnxkiln.compiler.tensor.maths import cast, equal, minimum, positions, real, scalar, where
from onnxkiln.compiler.tensor.movement import full, reshape, squeeze, take, unsqueeze
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import foreseen, lengths, size
from onnxkiln.engine.plan import LARGEST_SIZE
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

_NO_STEP = "a range cannot have a step of 0"


@lowers("Constant")
def constant_(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    for numbers, dtype in (
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    ):
        if numbers is not None:
            return constant(numbers, dtype)
    if value is None:
        raise ModelError("a constant needs a value")
    return value


@lowers("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    if isinstance(value, Narrow):
        return Narrow(value.dtype, constant_of_shape(shape, value=value.values))
    fill = constant(0, FLOAT32) if value is None else reshape(value, ())
    return full(lengths(shape), evaluate.value(fill).item(), fill.dtype)


@lowers("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (reshape(of_kind(x, "if"), ()) for x in (start, limit, delta))
    steps = cast(positions([_range_length(start, limit, delta)], 0), start.dtype)
    steps = steps if _is_number(delta, 1) else steps * delta
    return steps if _is_number(start, 0) else steps + start


def _range_length(*bounds: Tensor) -> Dim:
    whole = [x for x in map(_as_integer, bounds) if x is not None]
    if len(whole) == len(bounds):
        return _whole_range_length(*whole)
    start, limit, delta = (cast(x, FLOAT64) for x in bounds)
    guards().require(1 - size(equal(delta, 0)), _NO_STEP)
    count = minimum(real("ceil", (limit - start) / delta), LARGEST_SIZE)
    return dims.maximum(size(cast(where(count > 0, count, 0), INT64)), 0)


def _whole_range_length(start: Tensor, limit: Tensor, delta: Tensor) -> Dim:
    first, last, step = map(foreseen, (start, limit, delta))
    if first is not None and last is not None and step is not None:
        span = last - first
        if all(abs(n) < 2**31 for each in (span, step) for n in dims.terms(each).values()):
            guards().require(1 - dims.is_equal(step, 0), _NO_STEP)
            ahead = dims.maximum(dims.choose(step, span, -span), 0)
            return dims.ceil_divide(ahead, dims.maximum(step, -step))
    # The distance between two int64 may need all the bits of a uint64.
    low, high = where(delta > 0, start, limit), where(delta > 0, limit, start)
    steps = minimum(cast(high - low - 1, UINT64) / cast(abs(delta), UINT64), LARGEST_SIZE - 1)
    count = size(where(equal(delta, 0), -1, where(low < high, cast(steps, INT64) + 1, 0)))
    guards().require(count + 1, _NO_STEP)
    return dims.maximum(count, 0)


def _as_integer(x: Tensor) -> Tensor | None:
    """`x` as int64, if it is sure to be whole. Exporters often cast a size to float for Range."""
    if x.dtype.kind != "f":
        return cast(x, INT64)
    if x.fixed and (number := evaluate.value(x).item()) % 1 == 0 and abs(number) < 2**63:
        return cast(x, INT64)
    if isinstance(x, Elementwise) and x.op == Op.CAST and x.sources[0].dtype.kind == "i":
        return cast(x.sources[0], INT64)
    return None


def _is_number(x: Tensor, number: int) -> bool:
    return x.fixed and evaluate.value(x).item() == number


def _diagonal(op: Op, shape: Shape, k: Dim, flip: bool = False) -> Tensor:
    """Compares `column - row` with `k`, or with `flip` the other way round."""

    def define(index: Shape) -> Expr:
        sides = [expr.size(index[1]), expr.size(index[0] + k)]
        return expr.apply(op, *(sides[::-1] if flip else sides))

    return Computed(BOOL, shape, define)


@lowers("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ShapeError("a triangle needs a tensor of rank 2 or more")
    return where(_diagonal(Op.LE, x.shape[-2:], 0 if k is None else size(k), bool(upper)), x, 0)


@lowers("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ShapeError("the input must be a matrix")
    return cast(_diagonal(Op.EQ, x.shape, k), x.dtype if dtype is None else element_type(dtype))


@lowers("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, indices.rank + 1)
    (count,) = lengths(reshape(cast(depth, INT64), [1]))
    chosen = unsqueeze(cast(indices, INT64), axis)
    chosen = where(chosen < 0, chosen + scalar(count), chosen)
    values = reshape(values, [2])
    off, on = (squeeze(take(values, 0, which, 1), 0) for which in (0, 1))
    return where(equal(chosen, positions([count] * chosen.rank, axis)), on, off)
