"""Convolutions, as products over channels-last tensors."""

import math
from collections.abc import Sequence

from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.select.depthwise import depthwise, suits_depthwise
from onnxkiln.compiler.select.integer_winograd import integer_winograd
from onnxkiln.compiler.select.precision import has_kernel, multiply
from onnxkiln.compiler.select.products import Geometry
from onnxkiln.compiler.select.quantized import in_whole_steps, is_quantized, on_levels
from onnxkiln.compiler.select.winograd import suits_winograd, winograd
from onnxkiln.compiler.tensor.core import Computed, Tensor, View
from onnxkiln.compiler.tensor.expr import FLOAT32, Expr, Op, constant, guarded
from onnxkiln.compiler.tensor.layout import flatten
from onnxkiln.compiler.tensor.maths import Reduction, cast
from onnxkiln.compiler.tensor.movement import (
    copy,
    inside_all,
    move_axis,
    pad,
    reshape,
    static,
    transpose,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import Window, windows
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

# With fewer channels than this, starting on a tap costs about as much as multiplying it.
_FEW_CHANNELS = 16


@lowers("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if weights.rank < 3:
        raise ShapeError(f"the weights must have rank 3 or more, not {weights.rank}")
    filters, channels, *kernel = weights.shape
    check_weights(x, weights, kernel_shape, group)
    guards().equal(x.shape[1], channels * group, "the input has {} channels, not {}")
    slides = windows(
        guards(),
        x.shape[2:],
        kernel,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    x = move_axis(x, 1, -1)
    if has_kernel(x) and has_kernel(weights) and not dims.symbols(*weights.shape):
        result = convolve(x, weights, slides, group)
    else:
        grouped = reshape(weights, [group, filters // group, channels, *kernel])
        result = _by_patches(x, grouped, slides)
    return move_axis(result if bias is None else result + reshape(bias, [filters]), -1, 1)


def check_weights(
    x: Tensor, weights: Tensor, kernel_shape: Sequence[int] | None, group: int
) -> None:
    message = "the weights do not fit the input and the attributes"
    if x.rank != weights.rank or group < 1 or len(kernel_shape or x.shape[2:]) != x.rank - 2:
        raise ShapeError(message)
    guards().require(dims.is_equal(weights.shape[0] % group, 0), message)
    for size, stated in zip(weights.shape[2:], kernel_shape or (), strict=False):
        guards().require(dims.is_equal(size, stated), message)


def _by_patches(x: Tensor, weights: Tensor, slides: Sequence[Window]) -> Tensor:
    """A convolution of any type and sizes, as a plain product with a copy of each window.

    `x` is channels-last, and the weights are `[group, filter, channel, *taps]`.
    """
    group, filters, channels, *kernel = weights.shape
    rank, rows = len(kernel), (x.shape[0], *(slide.count for slide in slides))

    def define(index: Shape) -> Expr:
        part, image, *middle, channel = index
        place = list(map(Window.position, slides, middle[:rank], middle[rank:]))
        element = x.at([image, *place, part * channels + channel])
        return guarded(inside_all(place, x.shape[1:-1]), element, constant(0, x.dtype))

    patches = copy(Computed(x.dtype, (group, *rows, *kernel, channels), define, [x]))
    depth = dims.product(kernel) * channels
    columns = reshape(transpose(weights, [0, *range(3, 3 + rank), 2, 1]), [group, depth, filters])
    result = matmul(reshape(patches, [group, dims.product(rows), depth]), columns)
    return reshape(move_axis(result, 0, 1), [*rows, group * filters])


def convolve(x: Tensor, weights: Tensor, slides: Sequence[Window], group: int) -> Tensor:
    """A convolution from channels-last to channels-last, with weights as ONNX has them."""
    if suits_depthwise(weights, group):
        return cast(depthwise(x, cast(weights, FLOAT32), slides, group), x.dtype)
    if suits_winograd(x, weights, slides, group):
        return winograd(x, weights, slides)
    if (exact := integer_winograd(x, weights, slides, group)) is not None:
        return exact
    filters, channels, *kernel = static(weights.shape)
    if group == 1 and x.dtype == FLOAT32 and _has_few_filters(filters, channels, slides):
        return _with_taps_as_filters(x, weights, slides)
    rank, rows = len(kernel), (x.shape[0], *(slide.count for slide in slides))
    # [group, *taps, channel, filter]
    weights = reshape(weights, [group, filters // group, channels, *kernel])
    weights = transpose(weights, [0, *range(3, 3 + rank), 2, 1])
    last = slides[-1]
    few = group == 1 and channels < _FEW_CHANNELS and x.dtype == FLOAT32
    if few and last.dilation == 1 and last.size > 1:
        weights = reshape(weights, [1, *kernel[:-1], 1, last.size * channels, filters])
        if is_quantized(x) and (longer := in_whole_steps(weights)) is not None:
            weights = longer
        depth = static(weights.shape)[-2]
        x = on_levels(
            x, lambda levels, zero: _with_last_window_as_channels(levels, zero, last, depth)
        )
        slides = [*slides[:-1], Window(1, 1, 1, 0, 0, last.count)]
    x = reshape(x, [*x.shape[:-1], group, weights.shape[-2]])

    # A single tap that never meets padding makes a plain matrix product.
    plain = all((slide.size, slide.before, slide.after) == (1, 0, 0) for slide in slides)
    if plain:
        weights = reshape(weights, [group, *weights.shape[-2:]])

    def place(batch: Shape, row: Shape, tap: Shape) -> list[Dim]:
        return [row[0], *map(Window.position, slides, row[1:], tap or [0] * rank), *batch]

    order = (*range(1, rank + 2), 0, rank + 2)
    result = multiply(x, weights, Geometry((group,), rows, place, 0 if plain else rank, order))
    return reshape(move_axis(result, 0, -2), [*rows, filters])


def _has_few_filters(filters: int, channels: int, slides: Sequence[Window]) -> bool:
    """Whether the filters leave most of a vector empty, as those of a model's last layer do."""
    taps = math.prod(slide.size for slide in slides)
    dense = all(slide.stride == 1 for slide in slides)
    return dense and 0 < filters <= min(3, channels // 8) and 1 < taps <= 64


def _with_taps_as_filters(x: Tensor, weights: Tensor, slides: Sequence[Window]) -> Tensor:
    """Multiply each pixel by all the taps at once, and then add up its neighbours' shares."""
    filters, channels, *kernel = static(weights.shape)
    weights = reshape(
        move_axis(weights, 1, -1), [weights.size // channels, channels, *[1] * len(kernel)]
    )
    shares = convolve(x, weights, [Window(1, 1, 1, 0, 0, size) for size in x.shape[1:-1]], 1)

    def term(index: Shape, tap: Shape) -> Expr:
        place = list(map(Window.position, slides, index[1:-1], tap))
        share = shares.at((index[0], *place, flatten((index[-1], *tap), (filters, *kernel))))
        return guarded(inside_all(place, x.shape[1:-1]), share, constant(0, FLOAT32))

    shape = (x.shape[0], *(slide.count for slide in slides), filters)
    return Reduction(Op.ADD, FLOAT32, shape, tuple(kernel), term, [shares])


def _with_last_window_as_channels(
    x: Tensor, zero: Tensor | float, slide: Window, depth: int
) -> Tensor:
    """Neighbouring pixels lie together in memory, so a row of a window is one run of channels.

    The run may go on to `depth`, past the window, where the weights are 0.
    """
    channels = x.shape[-1]
    after = slide.after + dims.ceil_divide(depth, channels) - slide.size
    padded = copy(pad(x, [*[(0, 0)] * (x.rank - 2), (slide.before, after), (0, 0)], zero))
    lines = reshape(padded, [*x.shape[:-2], padded.shape[-2] * channels])
    shape = [*x.shape[:-2], slide.count, depth]
    return View(lines, shape, lambda at: (*at[:-2], at[-2] * slide.stride * channels + at[-1]))
