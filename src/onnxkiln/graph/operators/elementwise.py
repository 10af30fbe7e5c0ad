"""Operators that work element by element."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from onnxkiln.graph import intervals
from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.intervals import EVERYTHING, FLOAT32_INTEGERS, Interval, around_zero
from onnxkiln.graph.nodes import operands, scalar
from onnxkiln.graph.operators.record import (
    AxisMap,
    Float64,
    IntervalOf,
    Kind,
    Operator,
    Role,
    Spans,
    define,
    record,
)
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.sizes.dims import Dim, Shape, at_most, choose, is_equal, is_less, maximum, minimum
from onnxkiln.sizes.guards import Guards

_INT32, _INT64, _FLOAT = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT
_MARGIN = Interval(-1, 1)


class Elementwise(Operator):
    """The optional `on_` functions compute one element from sizes, floats or intervals."""

    elementwise = True
    on_sizes: ClassVar[Callable[..., Dim] | None] = None
    on_floats: ClassVar[np.ufunc | None] = None  # Only if IEEE 754 fixes the result.
    on_intervals: ClassVar[Callable[..., Interval] | None] = None

    def compute(self) -> Any:
        arrays, own = [self.facts[value].array for value in operands(self.node)], type(self)
        if own.on_floats and all(array.dtype.kind == "f" for array in arrays):
            return own.on_floats(*arrays)
        if own.on_sizes is None or any(array.dtype != object for array in arrays):
            raise Unknown
        return list(map(own.on_sizes, *(each.flat for each in np.broadcast_arrays(*arrays))))

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        function = type(self).on_intervals
        return EVERYTHING if function is None else function(*map(of, operands(self.node)))


class Unary(Elementwise):
    """Each element of the result comes from the same element of the first input."""

    def shape(self) -> Shape:
        return self.x.dims

    def is_approximated(self) -> bool:
        return self.kind is Kind.OTHER

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return AxisMap({0: axis})


def _between_zero_and_x(_: Operator, x: Interval) -> Interval:
    return intervals.union((x, Interval(0, 0)))


def _sloped(op: Operator, x: Interval) -> Interval:
    alpha, gamma = (max(abs(op.attribute(name, 2)), 1) for name in ("alpha", "gamma"))
    return around_zero(alpha * gamma * x.magnitude)


def _logarithm(_: Operator, x: Interval) -> Interval:
    need(x.low > 0)
    return Interval(math.log(x.low), math.log(x.high))


def _power(x: Interval, exponent: float) -> Interval:
    need(math.isfinite(exponent))
    if x.low < 0:
        need(exponent >= 1 and exponent.is_integer())
        most = x.magnitude**exponent
        return around_zero(most) if exponent % 2 else Interval(0, most)
    need(x.low > 0 or exponent > 0)
    return Interval(*sorted((x.low**exponent, x.high**exponent)))


define("Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Cosh Expm1 IsInf IsNaN Log1p", Unary)
define("Shrink Sinh", Unary)
define("HardSwish Mish Swish ThresholdedRelu", Unary, float_interval=_between_zero_and_x)
define("Gelu", Unary, fused_since=20, float_interval=_between_zero_and_x)
define("Elu LeakyRelu Selu", Unary, float_interval=_sloped)
define("Softplus", Unary, float_interval=lambda _, x: Interval(0, max(x.high, 0) + 1))
define("HardSigmoid", Unary, on_intervals=lambda _: Interval(0, 1))
define(
    "Sigmoid",
    Unary,
    on_intervals=lambda _: Interval(0, 1),
    float64=Float64.RUNTIME,
    gives_probability=True,
)
define("Erf Sign Softsign", Unary, on_intervals=lambda _: Interval(-1, 1))
define("Tanh", Unary, on_intervals=lambda _: Interval(-1, 1), float64=Float64.RUNTIME)
define("Cos Sin", Unary, roles=[Role.EXACT], on_intervals=lambda _: Interval(-1, 1))
define("Tan", Unary, roles=[Role.EXACT])
define("Log", Unary, roles=[Role.DIVISOR], float_interval=_logarithm)
define("Reciprocal", Unary, roles=[Role.DIVISOR], float_interval=lambda _, x: _power(x, -1))
define(
    "Sqrt",
    Unary,
    roles=[Role.DIVISOR],
    kind=Kind.ARITHMETIC,
    keeps_relative_error=True,
    on_floats=np.sqrt,
    float_interval=lambda _, x: _power(x, 0.5),
)
define(
    "Exp",
    Unary,
    kind=Kind.ARITHMETIC,
    widens=True,
    float_interval=lambda _, x: Interval(0, math.exp(x.high)),
)
define("RegexFullMatch", Unary)
define("Not", Unary, on_sizes=lambda x: 1 - x)
define(
    "Relu",
    Unary,
    kind=Kind.ARITHMETIC,
    rounds=False,
    keeps_relative_error=True,
    on_intervals=intervals.positive_part,
)
define("BitCast", stored_types=True)
for _name, _whole in (("Ceil", math.ceil), ("Floor", math.floor), ("Round", round)):
    _rounded = functools.partial(Interval.rounded, to_integer=_whole)
    define(_name, Unary, roles=[Role.EXACT], rounds=False, on_intervals=_rounded)


@record("Neg", on_sizes=operator.neg, on_floats=np.negative, on_intervals=operator.neg)
class Neg(Unary):
    roles = (Role.DATA,)
    kind = Kind.ARITHMETIC
    carriers = (_INT32,)
    rounds = False
    keeps_relative_error = True

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        return [(0, -result)] if self.x.dtype == _INT64 else ()


@record("Abs", on_sizes=lambda x: maximum(x, -x), on_floats=np.abs, on_intervals=abs)
class Abs(Neg):
    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        return super().spans(around_zero(result.magnitude), of)


@record("Clip", kind=Kind.EXTREMUM, carriers=(_INT32, _FLOAT), rounds=False)
class Clip(Unary):
    roles = (Role.DATA, Role.DATA | Role.SCALAR)
    former_attributes = ("min", "max")

    def _bound(self, of: IntervalOf, index: int, absent: float) -> Interval:
        return of(self.operand(index)) if self.optional(index) else Interval(absent, absent)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        raised = intervals.larger(of(self.operand(0)), self._bound(of, 1, -math.inf))
        return intervals.smaller(raised, self._bound(of, 2, math.inf))

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        low, high = self._bound(of, 1, -math.inf).low, self._bound(of, 2, math.inf).high
        yield 0, Interval(max(low, result.low), min(high, result.high))


@record("Identity", roles=[Role.DATA], kind=Kind.CONVERSION, rounds=False, on_intervals=lambda x: x)
class Identity(Unary):
    takes_containers = rearranges = keeps_relative_error = True

    def compute(self) -> Any:
        return self.x.array

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        yield 0, result


define("CastLike", Unary, roles=[Role.DATA, Role.OTHER], kind=Kind.CONVERSION, stored_types=True)


@record("Cast", kind=Kind.CONVERSION, stored_types=True)
class Cast(Unary):
    def role(self, index: int) -> Role:
        return Role.DATA | Role.EXACT if self.dtype().is_integer() else Role.DATA

    def dtype(self) -> ir.DataType:
        return ir.DataType(self.attribute("to"))

    def amplifies_error(self) -> bool:
        return self.dtype() != _FLOAT

    def compute(self) -> Any:
        if self.dtype() == _FLOAT and self.x.constant:
            return self.x.constant.numpy().astype(np.float32)
        need(self.result.is_followed)
        if self.dtype() == ir.DataType.BOOL:
            return [1 - is_equal(element, 0) for element in self.x.vector]
        return self.x.vector

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        given = of(self.operand(0))
        return given.rounded(math.trunc) if self.dtype().is_integer() else given

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        """Only for integers that never wrap around, and stay exact within the span."""
        ends = (abs(end) for end in (result.low, result.high) if math.isfinite(end))
        exact = all(end < FLOAT32_INTEGERS.high for end in ends)
        wide = self.dtype() in (_INT64, _FLOAT, ir.DataType.DOUBLE)
        if self.x.dtype in (_INT32, _INT64) and wide and exact:
            yield 0, result.rounded(lambda x: math.ceil(x) if x > 0 else math.floor(x)) + _MARGIN


class Broadcasting(Elementwise):
    broadcasts_all = True  # In every opset, any input may be smaller than the result.

    def shape(self) -> Shape:
        return broadcast_shapes(Guards(), *(self.facts[v].dims for v in operands(self.node)))

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_broadcast(axis)


define("BitShift BitwiseAnd BitwiseOr BitwiseXor StringConcat Xor", Broadcasting)
define("And", Broadcasting, on_sizes=minimum)
define("Or", Broadcasting, on_sizes=maximum)
define(
    "PRelu",
    Broadcasting,
    broadcasts_all=False,
    float_interval=lambda _, x, slope: intervals.union((x, x * slope)),
)


@record("Mean", broadcasts_all=False)
class Mean(Broadcasting):
    def float_interval(self, *inputs: Interval) -> Interval:
        return intervals.union((sum(inputs[1:], inputs[0]), *inputs))


define("Sum", Mean, roles=[Role.OFFSET], kind=Kind.ARITHMETIC, float64=Float64.RUNTIME)


@record("Pow", kind=Kind.ARITHMETIC, widens=True)
class Pow(Broadcasting):
    def role(self, index: int) -> Role:
        power = scalar(self.operand(1))
        return Role.DIVISOR if index == 0 and (power is None or power < 1) else Role.OTHER

    def float_interval(self, *inputs: Interval) -> Interval:
        need((exponent := scalar(self.operand(1))) is not None)
        return _power(inputs[0], float(exponent))


@record("Where", kind=Kind.MOVEMENT, carriers=(_INT32, _FLOAT), rounds=False, on_sizes=choose)
class Where(Broadcasting):
    roles = (Role.OTHER, Role.DATA)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return intervals.union(map(of, operands(self.node)[1:]))

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        return (1, result), (2, result)


class Arithmetic(Broadcasting):
    roles: ClassVar[tuple[Role, ...]] = (Role.DATA,)
    kind = Kind.ARITHMETIC
    carriers = (_INT32,)  # Not float32, whose division does not truncate and which has -0.

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        """Only the wider operand is clamped. Clamping both would change `big - (big + 1)`."""
        if [self.facts[value].dtype for value in operands(self.node)] == [_INT64, _INT64]:
            left, right = map(of, operands(self.node))
            wide, other = (0, right) if left.magnitude >= right.magnitude else (1, left)
            yield wide, self.span(wide, other, result)

    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return EVERYTHING


@record("Add", commutative=True, on_sizes=operator.add, on_floats=np.add, on_intervals=operator.add)
class Add(Arithmetic):
    roles = (Role.DATA | Role.OFFSET,)

    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return result - other


@record("Sub", on_sizes=operator.sub, on_floats=np.subtract, on_intervals=operator.sub)
class Sub(Arithmetic):
    roles = (Role.DATA | Role.OFFSET,)

    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return result + other if index == 0 else other - result


@record("Mul", on_sizes=operator.mul, on_floats=np.multiply, on_intervals=operator.mul)
class Mul(Arithmetic):
    roles = (Role.DATA | Role.FACTOR,)
    commutative = keeps_relative_error = True

    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return around_zero(result.magnitude)  # The other factor is 0, or no less than 1 in size.


@record("Div", keeps_relative_error=True, on_floats=np.divide)
class Div(Arithmetic):
    roles = (Role.DATA | Role.FACTOR, Role.DATA | Role.FACTOR | Role.DIVISOR)

    @staticmethod
    def on_sizes(a: Dim, b: Dim) -> Dim:
        """It rounds towards zero."""
        need(at_most(1, b))
        return a // b if at_most(0, a) else choose(-a, -(-a // b), a // b)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return intervals.quotient(of(self.operand(0)), of(self.operand(1)), self.result.is_integral)

    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return EVERYTHING if index else around_zero(result.magnitude * max(other.magnitude, 1))


@record("Mod", roles=[Role.DATA | Role.EXACT, Role.DATA | Role.EXACT | Role.DIVISOR])
class Mod(Arithmetic):
    @staticmethod
    def on_sizes(a: Dim, b: Dim) -> Dim:
        need(at_most(0, a) and at_most(1, b))  # Only here do both kinds of Mod agree.
        return a % b

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        a, b = map(of, operands(self.node))
        most, sign = max(b.magnitude - 1, 0), a if self.attribute("fmod") else b
        whole = Interval(-most if sign.low < 0 else 0, most if sign.high > 0 else 0)
        return whole if self.result.is_integral else EVERYTHING


@record("Max", on_sizes=lambda *x: functools.reduce(maximum, x), on_intervals=intervals.larger)
class Max(Arithmetic):
    kind = Kind.EXTREMUM
    rounds = broadcasts_all = False

    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return Interval(max(result.low, other.low), result.high)


@record("Min", on_sizes=lambda *x: functools.reduce(minimum, x), on_intervals=intervals.smaller)
class Min(Max):
    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return Interval(result.low, min(result.high, other.high))


class Comparison(Arithmetic):
    roles = (Role.DATA | Role.LENGTH,)
    kind = Kind.COMPARISON

    def span(self, index: int, other: Interval, result: Interval) -> Interval:
        return other + _MARGIN


define("Equal", Comparison, roles=[Role.DATA], on_sizes=is_equal)
define("Less", Comparison, on_sizes=is_less)
define("LessOrEqual", Comparison, on_sizes=lambda a, b: is_less(a, b + 1))
define("Greater", Comparison, on_sizes=lambda a, b: is_less(b, a))
define("GreaterOrEqual", Comparison, on_sizes=lambda a, b: is_less(b, a + 1))
