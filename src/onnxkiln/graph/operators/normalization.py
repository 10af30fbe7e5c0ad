"""Normalizations, softmaxes, and operators that scale values to and from integer levels."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.graph.fact import need
from onnxkiln.graph.intervals import EVERYTHING, Interval
from onnxkiln.graph.nodes import operands
from onnxkiln.graph.operators.record import IntervalOf, Kind, Operator, SameShape, define, record
from onnxkiln.graph.operators.rows import Rows
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.graph.operators.windows import OnImages
from onnxkiln.sizes.dims import Shape, product


class Normalization(SameShape):
    kind = Kind.NORMALIZATION


define("MeanVarianceNormalization SimplifiedLayerNormalization", Normalization)


@record("BatchNormalization GroupNormalization InstanceNormalization LRN")
class ImageNormalization(Normalization, OnImages):
    pass


@record("LpNormalization")
class LpNormalization(Normalization):
    def rows(self, rows: Rows) -> int:
        return rows.beside(self.node, [self.attribute("axis", -1)])


@record("LayerNormalization", fused_since=17)
class LayerNormalization(Normalization):
    def row_inputs(self) -> Sequence[ir.Value | None]:
        return self.inputs if self.attribute("axis", -1) == -1 else ()

    def rows(self, rows: Rows) -> int:
        rank = self.x.rank
        axis = rows.beside(self.node, range(normalize_axis(self.attribute("axis", -1), rank), rank))
        need(all(rows.is_uniform(value, axis - rank) for value in operands(self.node)[1:]))
        return axis


define("RMSNormalization", LayerNormalization, fused_since=23)


@record("Hardmax LogSoftmax Softmax")
class Softmax(SameShape):
    def axes(self) -> range:
        """Before opset 13 it also spans all the axes after the one that it names."""
        flattens = self.facts.opset < 13
        first = normalize_axis(self.attribute("axis", 1 if flattens else -1), self.x.rank)
        return range(first, self.x.rank if flattens else first + 1)

    def rows(self, rows: Rows) -> int:
        return rows.beside(self.node, self.axes())

    def source_axes(self, axis: int) -> dict[int, int]:
        need(self.x.rank + axis < self.axes()[0])
        return {0: axis}

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return EVERYTHING if self.node.op_type == "LogSoftmax" else Interval(0, 1)


@record("QuantizeLinear", kind=Kind.QUANTIZATION)
class QuantizeLinear(SameShape):
    def rows(self, rows: Rows) -> int:
        scale = self.fact(1).dims
        need(len(scale) < 2)
        return rows.beside(self.node, [] if product(scale) == 1 else [self.attribute("axis", 1)])


define("DequantizeLinear", QuantizeLinear, dequantizes=True)


@record("DynamicQuantizeLinear", kind=Kind.QUANTIZATION)
class DynamicQuantizeLinear(Operator):
    def shape(self) -> list[Shape]:
        return [self.x.dims, (), ()]
