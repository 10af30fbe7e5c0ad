"""ConvTranspose, as an ordinary convolution with a set of filters for each phase of the stride.

Output `q * stride + phase` gets `x[q - t] * w[t * stride + phase]` for every `t`. So the phases of
one `q` are more filters over the same short window, and no inserted zero is ever multiplied.

Filling in zeros for taps would spread a NaN or an infinity beyond its window. So where the stride
does not divide the window, the phases that have one tap fewer get a convolution of their own. With
a dilation too, or with weights that may not be finite, each input is multiplied by the whole
window instead, and the overlapping windows are added up.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln.compiler.lowering.operators.convolution import check_weights, convolve
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor, View
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, Expr, Op, apply, constant, guarded
from onnxkiln.compiler.tensor.maths import Reduction
from onnxkiln.compiler.tensor.movement import (
    full,
    inside_all,
    move_axis,
    reshape,
    static,
    take,
    transpose,
)
from onnxkiln.compiler.tensor.operations import Assembly, Piece
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import Window
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError


@dataclass(frozen=True)
class _Spread:
    """One spatial axis: `count` outputs are kept, after the first `before`."""

    size: Dim
    stride: int
    dilation: int
    before: Dim
    count: Dim

    def phases(self) -> list[range]:
        """The phases of the stride, in runs that have the same number of taps."""
        longer = static([self.size])[0] % self.stride
        return [run for run in (range(longer), range(longer, self.stride)) if run]

    @property
    def taps(self) -> Dim:
        """How many of the window's taps may reach one output."""
        return self.size if self.dilation > 1 else dims.ceil_divide(self.size, self.stride)

    def source(self, output: Dim, number: Dim) -> tuple[Dim, Dim, Dim]:
        """The input and the tap of one of an output's terms, and whether they meet there."""
        place = output + self.before
        if self.dilation == 1:
            return place // self.stride - number, place % self.stride + number * self.stride, 1
        spaced = place - number * self.dilation
        return spaced // self.stride, number, dims.is_equal(spaced % self.stride, 0)

    @property
    def skipped(self) -> Dim:
        """How many whole strides of the unwanted outputs are not computed."""
        overhang = dims.maximum(self.size // self.stride - 1, 0) * self.dilation
        return dims.minimum(self.before // self.stride, overhang)

    def window(self, size: Dim, phase: int) -> Window:
        """The ordinary window over `size` inputs that gives a phase."""
        taps = len(range(phase, static([self.size])[0], self.stride))
        after = dims.maximum(dims.ceil_divide(self.before + self.count, self.stride) - size, 0)
        count = dims.maximum(size + after - self.skipped, 0)
        return Window(
            taps, 1, self.dilation, (taps - 1) * self.dilation - self.skipped, after, count
        )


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

    firsts, counts = zip(*map(kept, range(rank)), strict=True)
    spreads = list(map(_Spread, kernel, strides, dilations, firsts, counts))
    last = move_axis(x, 1, -1)
    has_phases = x.dtype == weights.dtype == FLOAT32 and all(
        1 in (s.stride, s.dilation) for s in spreads
    )
    if has_phases and weights.fixed and np.isfinite(value(weights)).all():
        return move_axis(_spread_out(last, weights, bias, spreads, group), -1, 1)
    result = _overlap_and_add(last, weights, spreads, group)
    return move_axis(result if bias is None else result + reshape(bias, [group * filters]), -1, 1)


def _overlap_and_add(x: Tensor, weights: Tensor, spreads: Sequence[_Spread], group: int) -> Tensor:
    """From channels-last to channels-last, for any type and sizes."""
    (batch, *sizes, _), (channels, filters, *kernel) = x.shape, weights.shape
    is_depthwise, by_tap = channels == group, move_axis(weights, 1, -1)
    if is_depthwise:  # Each share is one multiplication, which is not worth storing.
        sources = [x, reshape(move_axis(by_tap, 0, -2), [*kernel, group * filters])]
    else:
        rows = move_axis(reshape(x, [dims.product(x.shape[:-1]), group, channels // group]), 1, 0)
        columns = reshape(by_tap, [group, channels // group, dims.product(by_tap.shape[1:])])
        sources = [reshape(matmul(rows, columns), [group, batch, *sizes, *kernel, filters])]

    def term(index: Shape, numbers: Shape) -> Expr:
        image, *output, channel = index
        place, tap, meet = zip(*map(_Spread.source, spreads, output, numbers), strict=True)
        part = 0 if group == 1 else channel // filters
        if is_depthwise:
            share = apply(Op.MUL, x.at([image, *place, part]), sources[1].at([*tap, channel]))
        else:
            share = sources[0].at([part, image, *place, *tap, channel - part * filters])
        exists = functools.reduce(dims.minimum, meet, inside_all(place + tap, (*sizes, *kernel)))
        return guarded(exists, share, constant(0, x.dtype))

    shape = (batch, *(spread.count for spread in spreads), group * filters)
    return Reduction(Op.ADD, x.dtype, shape, tuple(s.taps for s in spreads), term, sources)


def _spread_out(
    x: Tensor, weights: Tensor, bias: Tensor | None, spreads: Sequence[_Spread], group: int
) -> Tensor:
    rank, filters = len(spreads), weights.shape[1]
    strides = [spread.stride for spread in spreads]
    # In the result, each axis of phases lies behind its own spatial axis.
    pairs = [axis for n in range(rank) for axis in (1 + n, 2 + rank + n)]
    order = (0, *pairs, 1 + rank, 2 + 2 * rank)
    pieces = [
        _phases(x, weights, spreads, runs, group)
        for runs in itertools.product(*map(_Spread.phases, spreads))
    ]
    result = pieces[0].value
    counts = result.shape[1 : 1 + rank]
    if len(pieces) > 1:
        shape = [x.shape[0], *counts, group, *strides, filters]
        result = Assembly(x.dtype, shape, pieces, order)
    if bias is not None:
        result = result + reshape(bias, [group, *[1] * rank, filters])

    result = transpose(result, order)
    lengths = [count * stride for count, stride in zip(counts, strides, strict=True)]
    result = reshape(result, [x.shape[0], *lengths, group * filters])
    for axis, spread in enumerate(spreads, 1):
        result = take(result, axis, spread.before - spread.skipped * spread.stride, spread.count)
    return result


def _phases(
    x: Tensor, weights: Tensor, spreads: Sequence[_Spread], runs: Sequence[range], group: int
) -> Piece:
    """One run of phases along each axis, as `[image, *places, group, *phases, filter]`."""
    slides = list(map(_Spread.window, spreads, x.shape[1:-1], (run.start for run in runs)))
    rows = [x.shape[0], *(slide.count for slide in slides)]
    shape = [*rows, group, *map(len, runs), weights.shape[1]]
    if all(slide.size != 0 for slide in slides):
        filters = _phase_filters(weights, spreads, runs, slides, group)
        result = reshape(convolve(x, filters, slides, group), shape)
    else:
        result = full(shape, 0, x.dtype)
    shifts = [*[0] * len(rows), 0, *(run.start for run in runs), 0]
    return Piece(result, lambda index: [at + by for at, by in zip(index, shifts, strict=True)])


def _phase_filters(
    weights: Tensor,
    spreads: Sequence[_Spread],
    runs: Sequence[range],
    slides: Sequence[Window],
    group: int,
) -> Tensor:
    """Weights for Conv: `[group * phases * filters, channels, *taps]`."""
    (channels, filters, *_), rank = static(weights.shape), len(spreads)
    sizes = [slide.size for slide in slides]

    def place(index: Shape) -> list[Dim]:
        part, *phases, own_filter, channel = index[: rank + 3]
        axes = zip(spreads, runs, sizes, phases, index[rank + 3 :], strict=True)
        taps = [
            (size - 1 - tap) * s.stride + run.start + phase for s, run, size, phase, tap in axes
        ]
        return [part * (channels // group) + channel, own_filter, *taps]

    outer, inner = [group, *map(len, runs), filters], [channels // group, *sizes]
    return reshape(View(weights, [*outer, *inner], place), [dims.product(outer), *inner])
