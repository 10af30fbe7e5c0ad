"""ConvTranspose, as an ordinary convolution with a set of filters for each phase of the stride.

Output `q * stride + phase` gets `x[q - t] * w[t * stride + phase]` for every `t`. So the phases of
one `q` are more filters over the same short window, and no inserted zero is ever multiplied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln.compiler.lowering.operators.convolution import by_patches, check_weights, convolve
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.movement import (
    expand,
    move_axis,
    pad,
    reshape,
    static,
    take,
    transpose,
    unsqueeze,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import Window
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError


@dataclass(frozen=True)
class _Spread:
    """One spatial axis: `count` outputs are kept, after the first `before`."""

    size: int
    stride: int
    dilation: int
    before: Dim
    count: Dim

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def taps(self) -> int:
        return self.size if self.stride == 1 else math.ceil(self.reach / self.stride)

    def window(self, size: Dim) -> tuple[Window, Dim]:
        """The ordinary window over `size` inputs, and how many of its outputs are not wanted."""
        dilation = self.dilation if self.stride == 1 else 1
        overhang = (self.taps - 1) * dilation
        skipped = dims.minimum(self.before // self.stride, overhang)
        after = dims.maximum(dims.ceil_divide(self.before + self.count, self.stride) - size, 0)
        count = dims.maximum(size + after - skipped, 0)
        window = Window(self.taps, 1, dilation, overhang - skipped, after, count)
        return window, self.before - skipped * self.stride


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    if x.rank < 3 or x.rank != weights.rank:
        raise ShapeError("the input and the weights must have one rank, of 3 or more")
    channels, filters, *kernel = weights.shape
    check_weights(x, weights, kernel_shape, group)
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ShapeError(f"auto_pad {auto_pad!r} is not valid")
    guards().equal(x.shape[1], channels, "the input has {} channels, not {}")

    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    extra = output_padding or [0] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    wanted = output_shape[2:] if len(output_shape) == x.rank else output_shape
    if {len(strides), len(dilations), len(extra), len(pads) / 2, len(wanted) or rank} != {rank}:
        raise ShapeError(f"the attributes do not fit {rank} spatial axes")
    if min(*strides, *dilations) < 1 or min(*pads, *extra, *wanted) < 0:
        raise ShapeError("window sizes, strides and dilations must be positive, and pads not less")

    def kept(axis: int) -> tuple[Dim, Dim]:
        """The first output that is kept along an axis, and how many are."""
        guards().ordered(1, kernel[axis], "a window cannot have {1} taps")
        size, stride = x.shape[2 + axis], strides[axis]
        whole = (size - 1) * stride + (kernel[axis] - 1) * dilations[axis] + 1 + extra[axis]
        before: Dim = pads[axis]
        count = whole - sum(pads[axis::rank])
        if wanted or auto_pad.startswith("SAME"):
            cut = dims.maximum(whole - (wanted[axis] if wanted else size * stride), 0)
            before = (cut + int(auto_pad != "SAME_UPPER")) // 2
            count = wanted[axis] if wanted else whole - cut
        guards().ordered(0, count, "the padding leaves an axis of size {1}")
        return before, dims.maximum(count, 0)

    def source(axis: int, place: Dim, tap: Dim) -> tuple[Dim, Dim]:
        spaced = place + firsts[axis] - tap * dilations[axis]
        return spaced // strides[axis], dims.is_equal(spaced % strides[axis], 0)

    firsts, counts = zip(*map(kept, range(rank)), strict=True)
    last = move_axis(x, 1, -1)
    if x.dtype == weights.dtype == FLOAT32 and not dims.symbols(*weights.shape):
        spreads = list(map(_Spread, static(kernel), strides, dilations, firsts, counts))
        return move_axis(_spread_out(last, weights, bias, spreads, group), -1, 1)
    grouped = move_axis(reshape(weights, [group, channels // group, filters, *kernel]), 2, 1)
    result = by_patches(last, grouped, counts, source)
    return move_axis(result if bias is None else result + reshape(bias, [group * filters]), -1, 1)


def _spread_out(
    x: Tensor, weights: Tensor, bias: Tensor | None, spreads: Sequence[_Spread], group: int
) -> Tensor:
    rank, filters = len(spreads), weights.shape[1]
    slides, unwanted = zip(*map(_Spread.window, spreads, x.shape[1:-1]), strict=True)
    strides, counts = [spread.stride for spread in spreads], [slide.count for slide in slides]
    result = convolve(x, _phase_filters(weights, spreads, group), slides, group)
    if bias is not None:
        shifts = expand(reshape(bias, [group, 1, filters]), [group, math.prod(strides), filters])
        result = result + reshape(shifts, [shifts.size])

    # Each axis of phases moves in behind its own spatial axis.
    result = reshape(result, [x.shape[0], *counts, group, *strides, filters])
    pairs = [axis for n in range(rank) for axis in (1 + n, 2 + rank + n)]
    result = transpose(result, [0, *pairs, 1 + rank, 2 + 2 * rank])
    lengths = [count * stride for count, stride in zip(counts, strides, strict=True)]
    result = reshape(result, [x.shape[0], *lengths, group * filters])
    for axis, (spread, first) in enumerate(zip(spreads, unwanted, strict=True), 1):
        result = take(result, axis, first, spread.count)
    return result


def _phase_filters(weights: Tensor, spreads: Sequence[_Spread], group: int) -> Tensor:
    """Weights for Conv: `[group * phases * filters, channels, *taps]`."""
    channels, filters, *_ = static(weights.shape)
    rank = len(spreads)
    for axis, spread in enumerate(spreads, 2):
        if spread.stride > 1:
            weights = _dilated(weights, axis, spread.dilation, spread.taps * spread.stride)
    split = [size for spread in spreads for size in (spread.taps, spread.stride)]
    weights = reshape(weights, [group, channels // group, filters, *split])
    taps, phases = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    for axis, spread in zip(taps, spreads, strict=True):
        weights = take(weights, axis, spread.taps - 1, spread.taps, -1)
    weights = transpose(weights, [0, *phases, 2, 1, *taps])
    return reshape(weights, [dims.product(weights.shape[: rank + 2]), *weights.shape[rank + 2 :]])


def _dilated(weights: Tensor, axis: int, dilation: int, length: int) -> Tensor:
    """Put zeros between the elements along an axis, and after them up to `length`."""

    def lengthened(x: Tensor, along: int, size: int) -> Tensor:
        return pad(x, [(0, size - n if other == along else 0) for other, n in enumerate(x.shape)])

    spaced = lengthened(unsqueeze(weights, axis + 1), axis + 1, dilation)
    shape = [size * dilation if other == axis else size for other, size in enumerate(weights.shape)]
    return lengthened(reshape(spaced, shape), axis, length)
