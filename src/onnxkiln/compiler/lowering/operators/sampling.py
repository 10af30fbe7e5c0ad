"""Operators that read an image between its pixels: GridSample and DeformConv."""

import functools
from collections.abc import Sequence

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators.convolution import conv
from onnxkiln.compiler.lowering.operators.resizing import cubic_weight
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import INT64, Expr, Op
from onnxkiln.compiler.tensor.maths import (
    Reduction,
    cast,
    clip,
    equal,
    floor,
    generate,
    minimum,
    positions,
    remainder,
    rint,
    scalar,
    where,
)
from onnxkiln.compiler.tensor.movement import (
    contiguous_along,
    move_axis,
    reshape,
    squeeze,
    static,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import windows
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

# How many neighbours along an axis each mode blends. Two had other names before opset 20.
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _neighbours(at: Tensor, taps: int) -> tuple[Tensor, Tensor]:
    """The pixels around each coordinate and their weights, with the taps as a new first axis."""
    at = unsqueeze(at, 0)
    if taps == 1:
        return cast(rint(at), INT64), cast(equal(at, at), at.dtype)
    pixels = floor(at) + cast(positions([taps, *at.shape[1:]], 0) - (taps // 2 - 1), at.dtype)
    distance = abs(pixels - at)
    return cast(pixels, INT64), 1 - distance if taps == 2 else cubic_weight(distance, -0.75)


def _reflected(pixels: Tensor, size: Dim, about_centres: bool) -> Tensor:
    """Mirror about the centres of the outer pixels, or else about their outer edges."""
    repeated = int(not about_centres)
    period = scalar(dims.maximum(2 * (size - 1 + repeated), 1))
    phase = remainder(where(pixels < 0, -pixels - repeated, pixels), period)
    return minimum(phase, period - repeated - phase)


def _sample(
    x: Tensor, coordinates: Sequence[Tensor], taps: int, border: str, aligned: bool = False
) -> Tensor:
    """`x[n, c]` at `coordinates[axis][n, ...]`, which are in pixels."""
    indices, weights = [], []
    for at, size in zip(coordinates, x.shape[2:], strict=True):
        guards().require(size + dims.is_equal(at.size, 0), "an empty image cannot be sampled")
        pixels, weight = _neighbours(at, taps)
        if border == "reflection":
            pixels = _reflected(pixels, size, aligned)
        indices.append(clip(pixels, 0, scalar(size - 1)))
        kept = where(equal(indices[-1], pixels), weight, 0) if border == "zeros" else weight
        weights.append(cast(kept, x.dtype))

    def term(index: Shape, tap: Shape) -> Expr:
        entries = [(number, index[0], *index[2:]) for number in tap]
        place = [table.at(entry).lookup for table, entry in zip(indices, entries, strict=True)]
        factors = [table.at(entry) for table, entry in zip(weights, entries, strict=True)]
        weight = functools.reduce(functools.partial(expr.apply, Op.MUL), factors)
        # A pixel that only stands in for one outside the image may be infinite.
        zero = expr.constant(0, x.dtype)
        share = expr.apply(Op.MUL, x.at((*index[:2], *place)), weight)
        return expr.apply(Op.SELECT, expr.apply(Op.EQ, weight, zero), zero, share)

    shape = (*x.shape[:2], *coordinates[0].shape[1:])
    order = layout.with_fastest(layout.natural(len(shape)), 1) if x.order[-1] == 1 else None
    extents = (taps,) * len(coordinates)
    return Reduction(Op.ADD, x.dtype, shape, extents, term, [x, *indices, *weights], order)


@lowers("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if mode not in _TAPS or padding_mode not in ("zeros", "border", "reflection"):
        raise ModelError(f"mode {mode!r} with padding {padding_mode!r} is not valid")
    if x.dtype.kind != "f":
        raise UnsupportedError(f"sampling {x.dtype} is not supported")
    if x.rank < 3:
        raise ShapeError("the input must have rank 3 or more")
    rank = x.rank - 2
    grid = with_shape(of_kind(grid, "f"), (x.shape[0], *grid.shape[1 : 1 + rank], rank), "the grid")
    if grid.rank != x.rank:
        raise ShapeError("the input and the grid must have one rank")

    def coordinates(axis: int) -> Tensor:
        given = squeeze(take(grid, rank + 1, rank - 1 - axis, 1), -1) + 1
        size = scalar(x.shape[2 + axis], grid.dtype)
        return given / 2 * (size - 1) if align_corners else (given * size - 1) / 2

    places = list(map(coordinates, range(rank)))
    return _sample(x, places, _TAPS[mode], padding_mode, bool(align_corners))


@lowers("DeformConv", since=19)
def deformable_convolution(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Sample every tap of every window, and then convolve with the taps as more channels."""
    if x.rank < 3 or x.rank != weights.rank:
        raise ShapeError("the input and the weights must have one rank, of 3 or more")
    filters, depth, *kernel = static(weights.shape)
    channels, rank, taps = depth * group, len(kernel), dims.product(kernel)
    if offset_group < 1 or channels % offset_group or list(kernel_shape or kernel) != kernel:
        raise ShapeError("the weights do not fit the attributes")
    guards().equal(x.shape[1], channels, "the input has {} channels, not {}")
    slides = windows(guards(), x.shape[2:], kernel, strides=strides, dilations=dilations, pads=pads)
    batch, counts = x.shape[0], [slide.count for slide in slides]
    images = batch * offset_group
    offsets = with_shape(offsets, (batch, offset_group * taps * rank, *counts), "the offsets")
    offsets = reshape(offsets, (images, taps, rank, *counts))

    def coordinates(axis: int) -> Tensor:
        def regular(index: Shape) -> Dim:
            tap = layout.unflatten(index[0], tuple(kernel))[axis]
            return slides[axis].position(index[1 + axis], tap)

        shift = squeeze(take(offsets, 2, axis, 1), 2)
        return shift + cast(generate((taps, *counts), regular), shift.dtype)

    x = contiguous_along(reshape(x, (images, channels // offset_group, *x.shape[2:])), 1)
    samples = _sample(x, list(map(coordinates, range(rank))), 2, "zeros")
    if mask is not None:
        mask = with_shape(mask, (batch, offset_group * taps, *counts), "the mask")
        samples = samples * reshape(mask, (images, 1, taps, *counts))

    # Within a group, the taps go before the channels, which are neighbours in memory.
    samples = move_axis(reshape(samples, (batch, group, depth, taps, *counts)), 3, 2)
    weights = move_axis(reshape(weights, (filters, depth, taps)), 2, 1)
    return conv(
        reshape(samples, (batch, channels * taps, *counts)),
        reshape(weights, (filters, depth * taps, *[1] * rank)),
        bias,
        group=group,
    )
