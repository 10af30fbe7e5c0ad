"""Operators on images and signals: convolutions, pools, resizing and sampling."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.fact import Unknown, need, unknown_shape, unknown_size
from onnxkiln.graph.nodes import constant
from onnxkiln.graph.operators.record import AxisMap, Float64, Kind, Operator, Role, define, record
from onnxkiln.graph.operators.shape_rules import normalize_axes, windows
from onnxkiln.sizes.dims import Dim, Shape, at_most
from onnxkiln.sizes.guards import Guards


class OnImages(Operator):
    """It works on each image of the batch by itself."""

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        # The indices of MaxPool, and the statistics of training, come from the whole batch.
        need(len(self.node.outputs) == 1 and not self.attribute("training_mode"))
        return self.map_batch(result, axis, [0])


class Sliding(OnImages):
    def counts(self, sizes: Shape, kernel: Sequence[Dim]) -> Shape:
        """The output size along each spatial axis."""
        auto_pad, dilations = self.attribute("auto_pad") or "NOTSET", self.attribute("dilations")
        ceil_mode = bool(self.attribute("ceil_mode"))
        # Runtimes differ from the standard, and from each other, in these corners.
        if auto_pad != "NOTSET" and (ceil_mode or max(dilations or [1]) > 1):
            return unknown_shape(len(sizes))
        found = windows(
            Guards(),
            sizes,
            kernel,
            strides=self.attribute("strides"),
            dilations=dilations,
            pads=self.attribute("pads"),
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
        )
        return tuple(window.count for window in found)

    def window_terms(self) -> int:
        return math.prod(self.attribute("kernel_shape", ()))


@record("Conv", roles=[Role.SIGNAL], float64=Float64.NUMPY)
class Conv(Sliding):
    weight_input = 1

    def demanded_sizes(self, weight: Sequence[int]) -> Mapping[int, int]:
        return {1: weight[1] * self.attribute("group", 1)}

    def window_terms(self) -> int:
        weight = constant(self.optional(self.weight_input))
        return super().window_terms() if weight is None else math.prod(weight.shape[1:])

    def shape(self) -> Shape:
        weight = self.fact(self.weight_input).dims
        batch, _, *sizes = self.x.shape or unknown_shape(len(weight))
        return (batch, weight[0], *self.counts(tuple(sizes), weight[2:]))


define("ConvInteger", Conv, weight_levels=[(1, 3)])
define(
    "QLinearConv",
    Conv,
    kind=Kind.QUANTIZATION,
    weight_input=3,
    makes_levels=True,
    weight_levels=[(3, 5)],
)


@record("ConvTranspose")
class ConvTranspose(OnImages):
    def shape(self) -> Shape:
        weight, given = self.fact(1).dims, self.attribute
        batch, _, *sizes = self.x.shape or unknown_shape(len(weight))
        leading, rank = (batch, weight[1] * given("group", 1)), len(sizes)
        if given("output_shape") is not None or given("auto_pad", "NOTSET") != "NOTSET":
            return (*leading, *unknown_shape(rank))
        strides, dilations = given("strides", [1] * rank), given("dilations", [1] * rank)
        pads, extra = given("pads", [0] * 2 * rank), given("output_padding", [0] * rank)
        return leading + tuple(
            strides[i] * (size - 1) + extra[i] + (weight[2 + i] - 1) * dilations[i] + 1
            - (pads[i] + pads[rank + i])
            for i, size in enumerate(sizes)
        )  # fmt: skip


@record("MaxPool")
class Pool(Sliding):
    def shape(self) -> Shape:
        counts = self.counts(self.x.dims[2:], self.attribute("kernel_shape"))
        # A window wider than the input gives a size of 0 or 1, depending on the runtime.
        pairs = zip(counts, self.attribute("strides") or [1] * len(counts), strict=True)
        sure = (n if stride == 1 or at_most(1, n) else unknown_size() for n, stride in pairs)
        return (*self.x.dims[:2], *sure)


define("AveragePool LpPool", Pool, float64=Float64.NUMPY)


@record("GlobalMaxPool")
class GlobalPool(OnImages):
    def shape(self) -> Shape:
        return (*self.x.dims[:2], *[1] * (self.x.rank - 2))


define("GlobalAveragePool GlobalLpPool", GlobalPool, kind=Kind.SUMMATION, float64=Float64.NUMPY)


@record("Resize Upsample", roles=[Role.OTHER, Role.SIZE | Role.EXTENT], length_input=3)
class Resize(Operator):
    def coordinates(self) -> str:
        return str(self.attribute("coordinate_transformation_mode"))

    def named_axes(self) -> Sequence[int]:
        return normalize_axes(self.attribute("axes") or range(self.x.rank), self.x.rank)

    def scales(self) -> dict[int, float] | None:
        """The scale of each named axis, or None where sizes are given instead."""
        if self.optional(3) and self.fact(3).shape != (0,):
            need(self.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
            return None
        scales = self.fact(1 if len(self.inputs) == 2 else 2).constant
        if scales is None or self.coordinates() == "tf_crop_and_resize":
            raise Unknown
        return dict(zip(self.named_axes(), np.ravel(scales.numpy()).tolist(), strict=True))

    def shape(self) -> Shape:
        result = list(self.x.dims)
        if (scales := self.scales()) is None:
            for axis, size in zip(self.named_axes(), self.fact(3).vector, strict=True):
                result[axis] = size
            return tuple(result)
        for axis, scale in scales.items():
            # Any other product depends on the precision in which a runtime takes it.
            numerator, denominator = float(scale).as_integer_ratio()
            exact = max(numerator, denominator) <= 64
            result[axis] = result[axis] * numerator // denominator if exact else unknown_size()
        return tuple(result)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(self.result.dims[axis] == self.x.dims[axis] and "tf_" not in self.coordinates())
        # A scale near 1 can keep the size, and still move the places.
        need((self.scales() or {}).get(self.x.rank + axis, 1) == 1)
        return AxisMap({0: axis})


@record("MaxRoiPool RoiAlign")
class Sampling(Operator):
    roles = (Role.OTHER, Role.EXACT, Role.OTHER)
    sized_by_onnx = True


@record("GridSample")
class GridSample(Sampling):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_batch(result, axis, [0, 1])


define("DeformConv", roles=[Role.OTHER, Role.OTHER, Role.EXACT, Role.OTHER])
define("AffineGrid CausalConvWithState MaxUnpool")
