"""Builds depthwise convolutions."""

import math
from collections.abc import Sequence

from onnxkiln.compiler.kernels.depthwise import MOST_CHANNELS, MOST_TAPS
from onnxkiln.compiler.select.products import target_isa
from onnxkiln.compiler.select.quantized import per_tensor
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.movement import (
    contiguous_along,
    copy,
    expand,
    inside_all,
    locate,
    move_axis,
    pad,
    remap,
    reshape,
    static,
    stride,
)
from onnxkiln.compiler.tensor.operations import Depthwise
from onnxkiln.graph.operators.shape_rules import Window
from onnxkiln.sizes.dims import Dim, Shape

# The kernel unrolls a row of the filter.
_LONGEST_ROW = 128


def suits_depthwise(weights: Tensor, group: int) -> bool:
    filters, channels, *kernel = static(weights.shape)
    fits = filters <= MOST_CHANNELS and math.prod(kernel) <= MOST_TAPS
    exact = weights.dtype == FLOAT32 or math.prod(kernel) * 255**2 < 2**24  # Levels, as floats.
    return exact and group > 1 and channels == 1 and fits and kernel[-1] <= _LONGEST_ROW


def depthwise(x: Tensor, weights: Tensor, slides: Sequence[Window], group: int) -> Tensor:
    """From channels-last to channels-last, with weights as ONNX has them."""
    filters, _, *kernel = static(weights.shape)
    x, zero, scale = per_tensor(x) or (cast(x, FLOAT32), constant(0, FLOAT32), None)
    if filters != group:
        x = remap(x, x.rank - 1, filters, lambda channel: channel // (filters // group))
    x = contiguous_along(x, -1)
    if (pixel_stride := stride(x, -2)) is None:
        x, pixel_stride = copy(x), filters

    def line(row: Shape, tap: Shape) -> tuple[Dim, Dim]:
        index = list(map(Window.position, slides[:-1], row[1:], tap))
        return locate(x, (row[0], *index, 0, 0))[1], inside_all(index, x.shape[1:-2])

    by_tap = move_axis(reshape(weights, [filters, math.prod(kernel)]), 0, 1)
    packed = copy(pad(by_tap, [(0, 0), (0, -filters % target_isa().lanes)]))
    sources = (locate(x, [0] * x.rank)[0], packed, copy(expand(zero, [filters])))
    centred = zero.fixed and not value(zero)
    sums = Depthwise(x.shape, slides, filters, line, pixel_stride, sources, centred)
    return sums if scale is None else sums * scale
