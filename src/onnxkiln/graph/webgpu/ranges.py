"""Forward range analysis: an interval that holds every element of a value, on every input.

NaN lies outside the analysis. An operator with no rule here gives the whole range of its type.
"""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.graph.analysis.fact import Fact
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.limits import HIGHEST_RANK
from onnxkiln.graph.nodes import attribute, constant, integers, operand, operands, optional
from onnxkiln.graph.webgpu import intervals
from onnxkiln.graph.webgpu.intervals import EVERYTHING, Interval, around_zero, union
from onnxkiln.sizes.dims import bounds

# Operators whose outputs hold only elements of their first input.
MOVERS = frozenset(
    {
        *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
        *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    }
)
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})

_BOUNDED = {
    **dict.fromkeys(("HardSigmoid", "Hardmax", "Sigmoid", "Softmax"), Interval(0, 1)),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), Interval(-1, 1)),
}
_EXACT = MOVERS | {"Abs", "Ceil", "Clip", "Concat", "Floor", "Max", "Min", "Neg", "Relu", "Where"}
_ROUNDING = 2**-7  # More than one operation can round by, in any type down to bfloat16.


class _NotYetKnown(Exception):
    """Carries a value whose interval is needed first. Recursion would overflow on a deep model."""


class Ranges:
    """The intervals of one model's values, each worked out when it is first needed."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._known: dict[ir.Value, Interval] = {}

    def __getitem__(self, value: ir.Value) -> Interval:
        waiting = [value]
        while value not in self._known:
            try:
                self._known[waiting[-1]] = self._work_out(waiting[-1])
                waiting.pop()
            except _NotYetKnown as needed:
                waiting.append(needed.args[0])
        return self._known[value]

    def _earlier(self, value: ir.Value) -> Interval:
        if value not in self._known:
            raise _NotYetKnown(value)
        return self._known[value]

    def _work_out(self, value: ir.Value) -> Interval:
        dtype, node = self.facts[value].dtype, value.producer()
        whole = intervals.of_type(dtype)
        if (array := constant(value)) is not None:
            return intervals.of_array(array)
        if node is None or node.domain or dtype is None or dtype == ir.DataType.BOOL:
            return whole
        found = self._rule(node, value, dtype.is_integer())
        if not dtype.is_floating_point():
            return found if found.within(whole) else whole  # Otherwise it may wrap around.
        return found if node.op_type in _EXACT else _with_rounding(found, dtype)

    def _rule(self, node: ir.Node, result: ir.Value, integral: bool) -> Interval:
        def of(index: int) -> Interval:
            return self._earlier(operand(node, index))

        first = self.facts[operands(node)[0]] if operands(node) else Fact()
        match node.op_type:
            case name if name in MOVERS:
                return of(0)
            case name if name in _BOUNDED:
                return _BOUNDED[name]
            case "Concat":
                return union(map(self._earlier, operands(node)))
            case "Where":
                return union((of(1), of(2)))
            case "Pad" if (fill := optional(node, 2)) is not None:
                return union((of(0), self._earlier(fill)))
            case "Pad" if "value" not in node.attributes:
                return union((of(0), Interval(0, 0)))
            case "Trilu":
                return union((of(0), Interval(0, 0)))
            case "ScatterND" | "ScatterElements" if attribute(node, "reduction", "none") == "none":
                return union((of(0), of(2)))
            case "Add":
                return of(0) + of(1)
            case "Sub":
                return of(0) - of(1)
            case "Mul":
                return of(0) * of(1)
            case "Div":
                return _quotient(of(0), of(1), integral)
            case "Mod" if integral:
                return _remainder(of(0), of(1), truncated=attribute(node, "fmod", 0))
            case "Neg":
                return -of(0)
            case "Abs":
                return Interval(0, of(0).magnitude)
            case "Relu":
                return intervals.larger(of(0), Interval(0, 0))
            case "Max" | "Min":
                pick = intervals.larger if node.op_type == "Max" else intervals.smaller
                return functools.reduce(pick, map(self._earlier, operands(node)))
            case "Clip":
                low, high = clip_bounds(node, self._earlier)
                return intervals.smaller(intervals.larger(of(0), low), high)
            case "Floor":
                return of(0).rounded(math.floor)
            case "Ceil":
                return of(0).rounded(math.ceil)
            case "Round":
                return of(0).rounded(round)
            case "Cast":
                return of(0).rounded(math.trunc) if integral else of(0)
            case "ConstantOfShape":
                fill = attribute(node, "value")
                return Interval(0, 0) if fill is None else intervals.of_array(fill.numpy())
            case "Range":
                return union((of(0), of(1)))
            case "Shape" | "NonZero":
                return Interval(0, _longest(first, None))
            case "ArgMax" | "ArgMin":
                return Interval(0, _longest(first, [attribute(node, "axis", 0)]))
            case "TopK" if result is node.outputs[1]:
                return Interval(0, _longest(first, [attribute(node, "axis", -1)]))
            case "ReduceMax" | "ReduceMin" if _terms(node, first).low > 0:
                return of(0)  # Over no elements it would be the end of the type's range.
            case "CumSum" if integral:
                return of(0) * Interval(0, _longest(first, integers(node, "axis", 1)))
            case "ReduceSum" if integral:
                return of(0) * Interval(0, _terms(node, first).high)
        return EVERYTHING


def clip_bounds(
    clip: ir.Node, range_of: Callable[[ir.Value], Interval]
) -> tuple[Interval, Interval]:
    """The ranges of a Clip's two bounds. One that is absent is an infinity."""

    def bound(name: str, index: int, absent: float) -> Interval:
        value, number = optional(clip, index), attribute(clip, name, absent)
        return Interval(number, number) if value is None else range_of(value)

    return bound("min", 1, -math.inf), bound("max", 2, math.inf)


def size_of(fact: Fact, axis: int) -> int | None:
    """The size of an axis, if it is fixed."""
    least, most = _size_bounds(fact, [axis])[0]
    return most if least == most else None


def _size_bounds(fact: Fact, axes: list[int] | None) -> list[tuple[int, int]]:
    """The least and greatest size of each of these axes, or of all if none are named."""
    if fact.shape is None or any(not -fact.rank <= axis < fact.rank for axis in axes or ()):
        return [(0, LONGEST_AXIS)] * HIGHEST_RANK
    found = (bounds(fact.shape[axis]) for axis in axes or range(fact.rank))
    return [(max(least, 0), min(most, LONGEST_AXIS)) for least, most in found]


def _longest(fact: Fact, axes: list[int] | None) -> int:
    return max((most for _, most in _size_bounds(fact, axes)), default=0)


def _terms(reduction: ir.Node, data: Fact) -> Interval:
    """How many elements a reduction combines into one."""
    sizes = _size_bounds(data, integers(reduction, "axes", 1))
    return Interval(math.prod(least for least, _ in sizes), math.prod(most for _, most in sizes))


def _quotient(a: Interval, b: Interval, integral: bool) -> Interval:
    if b.low <= 0 <= b.high:
        return around_zero(a.magnitude) if integral else EVERYTHING
    if not math.isfinite(a.magnitude):
        return EVERYTHING
    divide: Callable[[float, float], float] = _truncated if integral else lambda x, y: x / y
    corners = [divide(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return Interval(min(corners), max(corners))


def _truncated(a: float, b: float) -> float:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(a: Interval, b: Interval, truncated: bool) -> Interval:
    """The remainder has the sign of `a` if the division truncates, and otherwise that of `b`."""
    most, sign = max(b.magnitude - 1, 0), a if truncated else b
    return Interval(-most if sign.low < 0 else 0, most if sign.high > 0 else 0)


def _with_rounding(exact: Interval, dtype: ir.DataType) -> Interval:
    """Widen an interval of real numbers to hold their roundings to `dtype`."""
    if dtype.bitwidth < 16:
        return EVERYTHING
    tiny, largest = float(dtype.tiny), float(dtype.max)

    def outwards(high: float) -> float:
        if high > 0:
            high = max(high * (1 + _ROUNDING), tiny)
            return high if high <= largest else math.inf
        return max(high * (1 - _ROUNDING), -largest) if high < -tiny else 0

    return Interval(-outwards(-exact.low), outwards(exact.high))
