"""Slices and gathers."""

from collections.abc import Callable, Sequence

from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.compiler.lowering.axes import spread
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.select.embeddings import embedding
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.expr import INT64, Expr
from onnxkiln.compiler.tensor.maths import cast, positions, scalar, where
from onnxkiln.compiler.tensor.movement import checked_index, replaced, reshape, static, take
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import foreseen, sizes
from onnxkiln.graph.operators.shape_rules import normalize_axis, sliced
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

Place = Callable[[Shape], Sequence[Dim]]


@lowers("Slice")
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    chosen, strides = (None if given is None else sizes(given) for given in (axes, steps))
    return _slice(x, sizes(starts), sizes(ends), chosen, strides)


def _slice(
    x: Tensor, starts: Shape, ends: Shape, axes: Shape | None, steps: Shape | None
) -> Tensor:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    if {len(ends), len(axes), len(steps)} != {len(starts)}:
        raise ShapeError("starts, ends, axes and steps must be of one length")
    starts, ends = spread(axes, starts, [0] * x.rank), spread(axes, ends, x.shape)
    for axis, step in enumerate(spread(axes, steps, [1] * x.rank)):
        guards().require(1 - dims.is_equal(step, 0), "a slice step cannot be 0")
        # A step that is longer than the axis takes one element, and could make offsets overflow.
        if not (isinstance(step, int) and abs(step) <= LONGEST_AXIS):
            step = dims.clamp(step, -x.shape[axis] - 1, x.shape[axis] + 1)
        x = take(x, axis, *sliced(x.shape[axis], starts[axis], ends[axis], step), step)
    return x


@lowers("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    length, end = x.shape[axis], axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if of_kind(indices, "iu").size == 1 and (only := foreseen(indices)) is not None:
        # As a slice it stays a view, which kernels read in place.
        inside = dims.is_less(only, length) * dims.is_less(-length - 1, only)
        guards().require(inside, "index {} lies outside an axis of size {}", only, length)
        return reshape(take(x, axis, only + dims.choose(-only, length, 0), 1), shape)
    position = checked_index(indices, length)

    def define(index: Shape) -> Expr:
        return x.at([*index[:axis], position(index[axis:end]), *index[end:]])

    def grown(own: int) -> Sequence[int]:
        return range(axis, end) if own == axis else [own + (indices.rank - 1) * (own > axis)]

    order = tuple(new for own in x.order for new in grown(own))
    rows = Computed(x.dtype, shape, define, [x, indices], order)
    return embedding(rows, indices, [x]) if (axis, x.rank) == (0, 2) else rows


def element_places(x: Tensor, indices: Tensor, axis: int) -> Place:
    """Where in `x` each element of `indices` points: along `axis`, and in place elsewhere."""
    axis = normalize_axis(axis, x.rank)
    if indices.rank != x.rank:
        raise ShapeError(f"indices of rank {indices.rank} do not fit data of rank {x.rank}")
    for other in sorted(set(range(x.rank)) - {axis}):
        message = "the indices have size {} on an axis where the data has size {}"
        guards().ordered(indices.shape[other], x.shape[other], message)
    position = checked_index(indices, x.shape[axis])
    return lambda index: replaced(index, axis, position(index))


@lowers("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    place = element_places(x, indices, axis)
    return Computed(x.dtype, indices.shape, lambda index: x.at(place(index)), [x, indices])


def slice_places(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Shape, Place]:
    """The shape of the slices of `x` that rows of `indices` name, and where each element lies."""
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ShapeError(f"ranks {x.rank} and {indices.rank} do not fit {batch_dims} batch axes")
    rows, (depth,) = indices.shape[:-1], static(indices.shape[-1:])
    if batch_dims + depth > x.rank:
        raise ShapeError(f"an index of {depth} numbers does not fit data of rank {x.rank}")
    for axis in range(batch_dims):
        guards().equal(x.shape[axis], rows[axis])
    columns = [checked_index(indices, size) for size in x.shape[batch_dims:][:depth]]

    def place(index: Shape) -> Shape:
        row = index[: len(rows)]
        named = (position((*row, column)) for column, position in enumerate(columns))
        return (*row[:batch_dims], *named, *index[len(rows) :])

    return (*rows, *x.shape[batch_dims + depth :]), place


@lowers("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    shape, place = slice_places(x, indices, batch_dims)
    return Computed(x.dtype, shape, lambda index: x.at(place(index)), [x, indices])


@lowers("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if x.rank < 2 or {batch_axis, time_axis} != {0, 1}:
        raise ShapeError("the batch and time axes must be the first two")
    lengths = cast(reshape(lengths, replaced(x.shape[:2], time_axis, 1)), INT64)
    time = positions(x.shape[:2], time_axis)
    mirrored = where(time < lengths, lengths - 1 - time, time)
    beyond = scalar(x.shape[time_axis])
    source = where(lengths < 0, beyond, mirrored)
    position = checked_index(source, x.shape[time_axis])

    def define(index: Shape) -> Expr:
        return x.at(replaced(index, time_axis, position(index[:2])))

    return Computed(x.dtype, x.shape, define, [x, source], x.order)
