"""Normalizations, softmaxes, and operators that scale values to and from integer levels."""

import math

import onnx_ir as ir

from onnxkiln.graph.fact import need
from onnxkiln.graph.intervals import Interval
from onnxkiln.graph.operators.record import (
    AxisMap,
    Float64,
    IntervalOf,
    Kind,
    Operator,
    SameShape,
    define,
    record,
)
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.graph.operators.windows import OnImages
from onnxkiln.sizes.dims import Shape, product


class Normalization(SameShape):
    kind = Kind.NORMALIZATION


define("MeanVarianceNormalization", Normalization, float64=Float64.NUMPY)
define("SimplifiedLayerNormalization", Normalization)


@record("BatchNormalization LRN")
class ImageNormalization(Normalization, OnImages):
    pass


define("GroupNormalization InstanceNormalization", ImageNormalization, float64=Float64.NUMPY)


@record("LpNormalization", float64=Float64.RUNTIME)
class LpNormalization(Normalization):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_except(axis, [self.attribute("axis", -1)])


@record("LayerNormalization", fused_since=17, float64=Float64.RUNTIME)
class LayerNormalization(Normalization):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        first = self.attribute("axis", -1)
        need(axis < (first if first < 0 else first - self.x.rank))
        return self.map_broadcast(axis)


define("RMSNormalization", LayerNormalization, fused_since=23)


@record("Softmax", approximated=True, float64=Float64.RUNTIME)
class Softmax(SameShape):
    gives_weights = True  # Its results sum to 1, and a score far below the others gets exactly 0.

    def axes(self) -> range:
        """Before opset 13 it also spans all the axes after the one that it names."""
        flattens = self.facts.opset < 13
        first = normalize_axis(self.attribute("axis", 1 if flattens else -1), self.x.rank)
        return range(first, self.x.rank if flattens else first + 1)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_except(axis, self.axes())

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return Interval(0, 1)


define("Hardmax", Softmax, gives_weights=False, approximated=False, float64=None)


@record("LogSoftmax", gives_weights=False, interval=Operator.interval)
class LogSoftmax(Softmax):
    def float_interval(self, *inputs: Interval) -> Interval:
        return Interval(inputs[0].low - inputs[0].high - math.log(self.x.longest() + 1), 0)


@record("QuantizeLinear", kind=Kind.QUANTIZATION, makes_levels=True)
class QuantizeLinear(SameShape):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        scale = self.fact(1).dims
        need(len(scale) < 2)
        return self.map_except(axis, [] if product(scale) == 1 else [self.attribute("axis", 1)])


define(
    "DequantizeLinear",
    QuantizeLinear,
    dequantizes=True,
    makes_levels=False,
    keeps_relative_error=True,
)


@record("DynamicQuantizeLinear", kind=Kind.QUANTIZATION, makes_levels=True)
class DynamicQuantizeLinear(Operator):
    def shape(self) -> list[Shape]:
        return [self.x.dims, (), ()]
