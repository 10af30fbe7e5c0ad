"""Operators that combine the elements along axes."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import onnx_ir as ir

from onnxkiln.graph.fact import need
from onnxkiln.graph.intervals import EVERYTHING, Interval
from onnxkiln.graph.operators.record import (
    AxisMap,
    Float64,
    IntervalOf,
    Kind,
    Operator,
    Role,
    SameShape,
    define,
    record,
)
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.sizes.dims import Shape, product

_CARRIERS = (ir.DataType.INT32, ir.DataType.FLOAT)


@record("ReduceLogSum", kind=Kind.SUMMATION, former_attributes=["axes"], float64=Float64.RUNTIME)
class Reduction(Operator):
    roles = (Role.DATA, Role.SIZE)
    ignores_zeros = False
    # Bounds on its result, from those on its input and on the number of terms.
    on_intervals: ClassVar[Callable[[Interval, Interval], Interval] | None] = None

    def axes(self) -> tuple[int, ...]:
        named, idle = self.numbers(1), self.attribute("noop_with_empty_axes")
        return normalize_axes(named if named or idle else range(self.x.rank), self.x.rank)

    def keeps_axes(self) -> bool:
        return bool(self.attribute("keepdims", 1))

    def ignores(self, extra: Interval, others: Interval) -> bool:
        """Whether terms within `extra` change nothing, beside at least one within `others`."""
        return self.ignores_zeros and extra == Interval(0, 0)

    def terms(self) -> Interval:
        """How many elements it combines into one."""
        sizes = self.x.size_bounds(self.integers(1))
        return Interval(math.prod(low for low, _ in sizes), math.prod(high for _, high in sizes))

    def shape(self) -> Shape:
        reduced, sizes = self.axes(), enumerate(self.x.dims)
        if self.keeps_axes():
            return tuple(1 if axis in reduced else size for axis, size in sizes)
        return tuple(size for axis, size in sizes if axis not in reduced)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        if self.keeps_axes():
            return self.map_except(axis, self.axes())
        kept = [at for at in range(self.x.rank) if at not in self.axes()]
        return AxisMap({0: kept[axis] - self.x.rank})

    def float_interval(self, *inputs: Interval) -> Interval | None:
        x, function = inputs[0], type(self).on_intervals
        if function is None:
            return None
        terms = Interval(1, self.terms().high)  # It may reduce over no axis.
        need(self.terms().low > 0)
        need(x.magnitude ** (1 + self.widens) * terms.high < ir.DataType.FLOAT.max)
        return function(x, terms)


define("ReduceMean", Reduction, on_intervals=lambda x, _: x)
define("ReduceL1", Reduction, ignores_zeros=True, on_intervals=lambda x, n: abs(x) * n)
define("ReduceL2", Reduction, widens=True, ignores_zeros=True, on_intervals=lambda x, n: abs(x) * n)
define(
    "ReduceSumSquare",
    Reduction,
    widens=True,
    ignores_zeros=True,
    on_intervals=lambda x, n: abs(x) * abs(x) * n,
)
define("ReduceLogSumExp", Reduction, widens=True)


@record("ReduceProd")
class ReduceProd(Reduction):
    def compute(self) -> Any:
        need(product(self.result.dims) == 1)
        return [product(self.x.vector)]


@record("ReduceSum", carriers=_CARRIERS, ignores_zeros=True, on_intervals=lambda x, n: x * n)
class ReduceSum(Reduction):
    def compute(self) -> Any:
        need(product(self.result.dims) == 1)
        return [sum(self.x.vector)]

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        if not self.result.is_integral:
            return EVERYTHING
        return of(self.operand(0)) * Interval(0, self.terms().high)


@record("ReduceMax ReduceMin", kind=Kind.EXTREMUM, carriers=_CARRIERS, float64=None)
class Extremum(Reduction):
    def ignores(self, extra: Interval, others: Interval) -> bool:
        low, high = (extra, others) if self.node.op_type == "ReduceMax" else (others, extra)
        return low.high <= high.low

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        # Over no elements it would be the end of the type's range.
        return of(self.operand(0)) if self.terms().low > 0 else EVERYTHING


@record("ArgMax ArgMin", roles=[Role.OTHER], kind=Kind.OTHER, former_attributes=[], chooses_from=1)
class PlaceOfExtremum(Reduction):
    def axes(self) -> tuple[int, ...]:
        return normalize_axes([self.attribute("axis", 0)], self.x.rank)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return Interval(0, self.x.longest([self.attribute("axis", 0)]))


@record("CumSum", roles=[Role.DATA, Role.SIZE], kind=Kind.SUMMATION, carriers=[ir.DataType.INT32])
class CumSum(SameShape):
    float64 = Float64.RUNTIME

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        summed = normalize_axes(self.numbers(1), self.x.rank)
        if summed == (self.x.rank + axis,) and not self.attribute("reverse"):
            return AxisMap({0: axis}, causal=True)
        return self.map_except(axis, summed)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return self.float_interval(of(self.operand(0))) if self.result.is_integral else EVERYTHING

    def float_interval(self, *inputs: Interval) -> Interval:
        return inputs[0] * Interval(0, self.x.longest(self.integers(1)))


define("CumProd LogCumSumExp", roles=[Role.OTHER, Role.SIZE], kind=Kind.SUMMATION)
define("DFT", roles=[Role.OTHER, Role.SIZE], kind=Kind.SUMMATION, float64=Float64.RUNTIME)
define("STFT", roles=[Role.SIGNAL], kind=Kind.SUMMATION, float64=Float64.RUNTIME)
define("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
