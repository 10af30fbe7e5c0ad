"""Convolutions, as products over channels-last tensors."""

from collections.abc import Sequence

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.compiler.lowering.depthwise import depthwise, suits_depthwise
from onnxkiln.compiler.lowering.precision import has_kernel, multiply
from onnxkiln.compiler.lowering.products import Geometry
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.winograd import suits_winograd, winograd
from onnxkiln.compiler.tensor.core import Tensor, View
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.movement import copy, move_axis, pad, reshape, static, transpose
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph import dims
from onnxkiln.graph.dims import Dim, Shape
from onnxkiln.graph.guards import ShapeError
from onnxkiln.graph.shape_rules import Window, windows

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
    if not (has_kernel(x) and has_kernel(weights)) or dims.symbols(*weights.shape):
        raise UnsupportedError("only float32 and float16 weights of a fixed shape are supported")
    filters, channels, *kernel = static(weights.shape)
    if (
        x.rank != weights.rank
        or group < 1
        or filters % group
        or list(kernel_shape or kernel) != kernel
    ):
        raise ShapeError("the weights do not fit the input and the attributes")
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
    result = convolve(move_axis(x, 1, -1), weights, slides, group)
    return move_axis(result if bias is None else result + reshape(bias, [filters]), -1, 1)


def convolve(x: Tensor, weights: Tensor, slides: Sequence[Window], group: int) -> Tensor:
    """A convolution from channels-last to channels-last, with weights as ONNX has them."""
    if suits_depthwise(weights, group):
        return cast(depthwise(cast(x, FLOAT32), cast(weights, FLOAT32), slides, group), x.dtype)
    if suits_winograd(x, weights, slides, group):
        return winograd(x, weights, slides)
    filters, channels, *kernel = static(weights.shape)
    rank, rows = len(kernel), (x.shape[0], *(slide.count for slide in slides))
    # [group, *taps, channel, filter]
    weights = reshape(weights, [group, filters // group, channels, *kernel])
    weights = transpose(weights, [0, *range(3, 3 + rank), 2, 1])
    last = slides[-1]
    few = group == 1 and channels < _FEW_CHANNELS and x.dtype == FLOAT32
    if few and last.dilation == 1 and last.size > 1:
        x = _with_last_window_as_channels(x, last)
        weights = reshape(weights, [1, *kernel[:-1], 1, last.size * channels, filters])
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


def _with_last_window_as_channels(x: Tensor, slide: Window) -> Tensor:
    """Neighbouring pixels lie together in memory, so a row of a window is one run of channels."""
    channels = x.shape[-1]
    padded = copy(pad(x, [*[(0, 0)] * (x.rank - 2), (slide.before, slide.after), (0, 0)]))
    lines = reshape(padded, [*x.shape[:-2], padded.shape[-2] * channels])
    shape = [*x.shape[:-2], slide.count, slide.size * channels]
    return View(lines, shape, lambda at: (*at[:-2], at[-2] * slide.stride * channels + at[-1]))
