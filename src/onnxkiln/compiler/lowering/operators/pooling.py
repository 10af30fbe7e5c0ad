"""Pools, as reductions over a sliding window that keep the layout of their input."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.select.quantized import dequantized, per_tensor
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import INT64, Expr, Op
from onnxkiln.compiler.tensor.maths import (
    Reduction,
    cast,
    clip,
    floor,
    generate,
    maximum,
    mean,
    minimum,
    positions,
    real,
    reduce,
    scalar,
    sqrt,
    where,
)
from onnxkiln.compiler.tensor.movement import (
    checked_index,
    full,
    inside,
    reshape,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.operations import Assembly, Piece
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import sizes
from onnxkiln.graph.operators.shape_rules import Window, windows
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

Ints = Sequence[int] | None


def _spatial_axes(x: Tensor) -> range:
    if x.rank < 3:
        raise ShapeError("a pool needs a batch axis, a channel axis and at least one more")
    return range(2, x.rank)


def _slides(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int,
    dilations: Ints,
    pads: Ints,
    strides: Ints,
) -> tuple[Window, ...]:
    slides = windows(
        guards(),
        tuple(x.shape[axis] for axis in _spatial_axes(x)),
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=bool(ceil_mode),
    )
    return slides if ceil_mode else tuple(map(_with_partial_window, slides, x.shape[2:]))


def _with_partial_window(slide: Window, size: Dim) -> Window:
    """ONNX Runtime rounds toward 0, so an axis that is a little too short still gets a window."""
    lacking = (slide.size - 1) * slide.dilation + 1 - (size + slide.before + slide.after)
    if dims.at_most(lacking + size, 1) or slide.stride == 1:
        return slide
    count = dims.maximum(slide.count, dims.is_less(lacking, slide.stride))
    return dataclasses.replace(slide, count=count)


def _tap(x: Tensor, slides: Sequence[Window], index: Shape, tap: Shape) -> tuple[Shape, Dim]:
    """Where one tap of the window at `index` lies in `x`, and whether that is inside it."""
    place = list(map(Window.position, slides, index[2:], tap))
    exists: Dim = 1
    for slide, position, size in zip(slides, place, x.shape[2:], strict=True):
        if not _stays_inside(slide, size):
            exists = dims.minimum(exists, inside(position, size))
    return (*index[:2], *place), exists


def _stays_inside(slide: Window, size: Dim) -> bool:
    """Whether there is no padding, and no partial window of the kind that `ceil_mode` adds."""
    whole = (size - (slide.size - 1) * slide.dilation - 1) // slide.stride + 1
    return (slide.before, slide.after) == (0, 0) and slide.count == dims.maximum(whole, 0)


def _without_idle_taps(slide: Window, size: Dim) -> Window:
    """Exporters spell a global pool as a window far longer than its axis."""
    reach = dims.ceil_divide(size + slide.before, slide.dilation)
    if isinstance(reach, int) and 0 < reach < slide.size:
        return dataclasses.replace(slide, size=reach)
    return slide


def _pool(op: Op, x: Tensor, slides: Sequence[Window]) -> Tensor:
    """A large window goes one axis at a time, so that neighbours share most of the work.

    So does any whose vectors run along a line, where the last axis has the strided reads.
    """
    slides = list(map(_without_idle_taps, slides, x.shape[2:]))
    widths, along_lines = [slide.size for slide in slides], x.order[-1] == x.rank - 1
    if math.prod(widths) <= 2 * sum(widths) and not along_lines:
        return _pool_at_once(op, x, slides)
    for axis, slide in enumerate(slides):
        if along_lines and axis == len(slides) - 1:
            x, slide = _padded_lines(op, x, slide)
        single = [Window(1, 1, 1, 0, 0, size) for size in x.shape[2:]]
        x = _pool_at_once(op, x, [*single[:axis], slide, *single[axis + 1 :]])
    return x


def _padded_lines(op: Op, x: Tensor, slide: Window) -> tuple[Tensor, Window]:
    """A stored copy with the padding in it, which spares each vector its masks."""
    if _stays_inside(slide, x.shape[-1]):
        return x, slide
    reach = dims.maximum(slide.count - 1, 0) * slide.stride + (slide.size - 1) * slide.dilation + 1
    before, after = slide.before, reach - slide.before - x.shape[-1]
    # The line and its borders are written apart, so that the line needs no masks either.
    x, nothing = (
        take(x, x.rank - 1, 0, dims.maximum(x.shape[-1] + dims.minimum(after, 0), 0)),
        expr.identity(op, x.dtype),
    )
    left, right = (
        full([*x.shape[:-1], dims.maximum(n, 0)], nothing, x.dtype) for n in (before, after)
    )
    pieces = [
        Piece(part, functools.partial(_shifted, start))
        for part, start in ((left, 0), (x, before), (right, before + x.shape[-1]))
        if part.shape[-1] != 0
    ]
    shape = [*x.shape[:-1], before + x.shape[-1] + right.shape[-1]]
    padded = Assembly(x.dtype, shape, pieces, x.order)
    return padded, dataclasses.replace(slide, before=0, after=0)


def _shifted(start: Dim, index: Shape) -> Shape:
    return *index[:-1], index[-1] + start


def _pool_at_once(op: Op, x: Tensor, slides: Sequence[Window]) -> Tensor:
    nothing = expr.constant(expr.identity(op, x.dtype), x.dtype)

    def term(index: Shape, tap: Shape) -> Expr:
        place, exists = _tap(x, slides, index, tap)
        return expr.guarded(exists, x.at(place), nothing)

    shape = (*x.shape[:2], *(slide.count for slide in slides))
    return Reduction(op, x.dtype, shape, tuple(slide.size for slide in slides), term, [x], x.order)


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> list[Tensor]:
    slides = _slides(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    found = per_tensor(x)
    if found and found.scale is not None and found.scale.fixed and value(found.scale) > 0:
        largest = dequantized(_pool(Op.MAX, found.integers, slides), found.zero, found.scale)
    else:
        largest = _pool(Op.MAX, x, slides)
    nowhere = expr.constant(expr.identity(Op.MIN, INT64), INT64)

    def position_if_largest(index: Shape, tap: Shape) -> Expr:
        place, exists = _tap(x, slides, index, tap)
        beaten = expr.apply(Op.LT, x.at(place), largest.at(index))
        position = expr.size(layout.flatten(place, x.shape))
        return expr.guarded(exists, expr.apply(Op.SELECT, beaten, nowhere, position), nowhere)

    taps, sources = tuple(kernel_shape), [x, largest]
    first = Reduction(Op.MIN, INT64, largest.shape, taps, position_if_largest, sources, x.order)
    return [largest, _column_major(first, x.shape) if storage_order else first]


def _column_major(positions: Tensor, shape: Shape) -> Tensor:
    """Positions in a row-major tensor, renumbered as if its spatial axes were reversed."""
    order = (0, 1, *reversed(range(2, len(shape))))

    def define(index: Shape) -> Expr:
        place = layout.unflatten(positions.at(index).lookup, shape)
        return expr.size(layout.flatten(place, shape, order))

    return Computed(INT64, positions.shape, define, [positions], positions.order)


@lowers("AveragePool", since=7)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    slides = _slides(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    if ceil_mode and count_include_pad and max(dilations or [1]) > 1:
        # ONNX counts the taps beyond the padding in this one case, and ONNX Runtime does not.
        raise UnsupportedError("dilations with both ceil_mode and count_include_pad are ambiguous")

    def taps_counted(slide: Window, size: Dim, position: Dim) -> Dim:
        if _stays_inside(slide, size) or (count_include_pad and not ceil_mode):
            return slide.size
        low, high = (-slide.before, size + slide.after) if count_include_pad else (0, size)
        start = position * slide.stride - slide.before
        first = dims.maximum(dims.ceil_divide(low - start, slide.dilation), 0)
        end = dims.minimum(dims.ceil_divide(high - start, slide.dilation), slide.size)
        return dims.maximum(end - first, 1)

    counts = generate(
        [slide.count for slide in slides],
        lambda index: dims.product(map(taps_counted, slides, x.shape[2:], index)),
    )
    return _pool(Op.ADD, of_kind(x, "f"), slides) / cast(counts, x.dtype)


def _norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    if p < 1:
        raise ModelError(f"p must be positive, not {p}")
    if p == 2:
        return sqrt(total(x * x))
    return real("pow", total(real("pow", abs(x), p)), 1 / p)


@lowers("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    slides = _slides(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    return _norm(x, p, lambda powers: _pool(Op.ADD, powers, slides))


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(of_kind(x, "f"), _spatial_axes(x))


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce(Op.MAX, x, _spatial_axes(x))


@lowers("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(x, p, lambda powers: reduce(Op.ADD, powers, _spatial_axes(x)))


@lowers("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    rank = len(_spatial_axes(x))
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if {len(kernel_shape), len(strides), len(pads) / 2, indices.rank - 2} != {rank}:
        raise ShapeError(f"the indices or the attributes do not fit {rank} spatial axes")
    for ours, theirs in zip(x.shape, indices.shape, strict=True):
        guards().equal(ours, theirs, "{} values cannot go with {} indices")
    shape = list(x.shape[:2])
    for axis, size in enumerate(x.shape[2:]):
        shape.append((size - 1) * strides[axis] + kernel_shape[axis] - sum(pads[axis::rank]))
        guards().ordered(0, shape[-1], "the padding leaves an axis of size {1}")
    if output_shape is not None:
        if len(given := sizes(output_shape)) != x.rank:
            raise ShapeError(f"the output shape must have {x.rank} sizes")
        for least, size in zip(shape, given, strict=True):
            guards().ordered(least, size, "the output needs a size of {} or more, not {}")
        shape = list(given)
    shape = [dims.maximum(size, 0) for size in shape]
    total = dims.product(shape)
    position = checked_index(indices, total)
    pieces = [
        Piece(full([total], 0, x.dtype), lambda index: index),
        Piece(x, lambda index: [position(index)], Op.REPLACE),
    ]
    return reshape(Assembly(x.dtype, [total], pieces, None), shape)


@lowers("MaxRoiPool")
def max_roi_pool(
    x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    if x.rank != 4 or regions.rank != 2 or len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ShapeError("it pools images of rank 4 into a positive number of rows and columns")
    regions = with_shape(of_kind(regions, "f"), (regions.shape[0], 5), "the regions")
    image, left, top, right, bottom = (take(regions, 1, column, 1) for column in range(5))
    rows, has_rows = _bins(top, bottom, spatial_scale, pooled_shape[0], x.shape[2])
    columns, has_columns = _bins(left, right, spatial_scale, pooled_shape[1], x.shape[3])
    indices = [cast(image, INT64), rows, columns]
    which, row, column = map(checked_index, indices, (x.shape[0], *x.shape[2:]))

    def term(at: Shape, tap: Shape) -> Expr:
        pixel = row([at[0], at[2], tap[0]]), column([at[0], at[3], tap[1]])
        return x.at([which([at[0], 0]), at[1], *pixel])

    shape, taps = (regions.shape[0], x.shape[1], *pooled_shape), (rows.shape[2], columns.shape[2])
    largest = Reduction(Op.MAX, x.dtype, shape, taps, term, [x, *indices], x.order)
    return where(unsqueeze(has_rows, 1, 3) & unsqueeze(has_columns, 1, 2), largest, 0)


def _bins(low: Tensor, high: Tensor, scale: float, count: int, length: Dim) -> list[Tensor]:
    """The pixels of each bin along an axis, with the last repeated, and whether it has any."""
    first, last = (real("copysign", floor(abs(x * scale) + 0.5), x) for x in (low, high))
    edges = cast(positions([count + 1], 0), low.dtype) * (maximum(last - first + 1, 1) / count)
    starts, ends = floor(take(edges, 1, 0, count)), real("ceil", take(edges, 1, 1, count))
    starts, ends = (clip(cast(x + first, INT64), 0, scalar(length)) for x in (starts, ends))
    widest = dims.clamp(sizes(reduce(Op.MAX, ends - starts, [0, 1]))[0], 1, length)
    pixels = minimum(unsqueeze(starts, 2) + positions([widest], 0), unsqueeze(ends - 1, 2))
    return [maximum(pixels, 0), starts < ends]
