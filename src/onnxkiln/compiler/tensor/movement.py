"""Tensors that rearrange others. None of them moves data unless scheduling decides to."""

import functools
import itertools
from collections.abc import Callable, Sequence

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.cache import open_past
from onnxkiln.compiler.tensor.core import Computed, Input, Tensor, View, constant, match_sizes
from onnxkiln.compiler.tensor.expr import INT64, Expr, Op
from onnxkiln.compiler.tensor.layout import AxisOrder
from onnxkiln.compiler.tensor.operations import Assembly, Joined, Piece, Template
from onnxkiln.compiler.tensor.scope import current, guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError, literal

# A Concat of more parts than this is written part by part, not chosen from element by element.
_MOST_CHOICES = 4
# A transposing copy moves squares of vectors, so it needs two axes of at least this length.
_SHORTEST_TRANSPOSED = 16


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    if sorted(axes) != list(range(x.rank)):
        raise ShapeError(f"{list(axes)} is not an order of {x.rank} axes")
    if list(axes) == sorted(axes):
        return x
    home = [axes.index(axis) for axis in range(x.rank)]
    return View(
        x,
        [x.shape[axis] for axis in axes],
        lambda index: [index[axis] for axis in home],
        tuple(home[axis] for axis in x.order),
        whole=True,
        on_array=lambda array: array.transpose(axes),
    )


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.rank))
    axes.insert(destination % x.rank, axes.pop(source))
    return transpose(x, axes)


class Reshaped(View):
    """The elements of its source, in the same row-major order."""


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if isinstance(x, Reshaped) and x.source.order[-1:] == (1,) and x.source.rank > 2:
        x = x.source  # Merging channels with pixels would forget that the channels come last.
    if shape == x.shape:
        return x
    if x.size != (wanted := dims.product(shape)):
        message = "{} elements cannot fill a shape of {} elements"
        guards().require(dims.is_equal(x.size, wanted), message, x.size, wanted)
    pairs = layout.runs(x.shape, shape)

    def place(index: Shape) -> list[Dim]:
        placed: list[Dim] = []
        for old, new in pairs:
            position = layout.flatten(index[new.start : new.stop], shape[new.start : new.stop])
            placed += layout.unflatten(position, x.shape[old.start : old.stop])
        return placed

    def speed(pair: tuple[range, range]) -> int:
        return max((x.order.index(axis) for axis in pair[0] if x.shape[axis] != 1), default=-1)

    order = tuple(axis for _, new in sorted(pairs, key=speed) for axis in new)
    return Reshaped(x, shape, place, order, True, lambda array: array.reshape(static(shape)))


def with_shape(x: Tensor, shape: Sequence[Dim], name: str) -> Tensor:
    """`x`, required to have `shape` and with its sizes spelled that way."""
    if x.rank != len(shape):
        raise ShapeError(f"{name} must have rank {len(shape)}, not {x.rank}")
    for actual, wanted in zip(x.shape, shape, strict=True):
        guards().equal(actual, wanted, f"an axis of {name} has size {{}}, not {{}}")
    return x if x.shape == tuple(shape) else View(x, shape, lambda at: at, x.order, whole=True)


def static(shape: Sequence[Dim]) -> tuple[int, ...]:
    sizes = tuple(size for size in shape if isinstance(size, int))
    if len(sizes) < len(shape):
        raise UnsupportedError(f"{list(shape)} must be known while preparing")
    return sizes


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    rank = x.rank + len(axes)
    added, sizes = {axis % rank for axis in axes}, iter(x.shape)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    for axis in axes:
        guards().equal(x.shape[axis], 1, "an axis of size {} cannot be squeezed")
    dropped = {axis % x.rank for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcast `x` to exactly `shape`."""
    target = tuple(shape)
    if x.shape == target:
        return x
    if x.rank > len(target):
        raise ShapeError(f"a tensor of rank {x.rank} cannot be broadcast to rank {len(target)}")
    added, own = len(target) - x.rank, match_sizes(x.shape, target)
    for size, wanted in zip(own, target[added:], strict=True):
        fits = dims.is_equal(size, wanted) + dims.is_equal(size, 1)
        guards().require(fits, "size {} cannot be broadcast to {}", size, wanted)
    order = (*range(added), *(axis + added for axis in x.order))
    return View(x, target, lambda at: layout.stretch_index(at, own, target), order, own == target)


def replaced(index: Sequence[Dim], axis: int, position: Dim) -> Shape:
    return (*index[:axis], position, *index[axis:][1:])


def remap(x: Tensor, axis: int, size: Dim, source: Callable[[Dim], Dim]) -> Tensor:
    """Along `axis`, element `i` of `size` is element `source(i)` of `x`, which must exist."""
    shape = replaced(x.shape, axis, size)
    return View(x, shape, lambda index: replaced(index, axis, source(index[axis])), x.order)


def take(x: Tensor, axis: int, first: Dim, count: Dim, step: Dim = 1) -> Tensor:
    """A slice, which must lie inside the axis."""
    if (first, count, step) == (0, x.shape[axis], 1):
        return x
    return remap(x, axis, count, lambda position: first + position * step)


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], fill: Tensor | float = 0) -> Tensor:
    """Add elements before and after each axis, or remove them where a width is negative."""
    if all(width == (0, 0) for width in widths):
        return x
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    for size in shape:
        guards().ordered(0, size, "padding leaves an axis of size {1}")
    filler = reshape(fill, ()) if isinstance(fill, Tensor) else constant(fill, x.dtype)

    def define(index: Shape) -> Expr:
        inner = [position - before for position, (before, _) in zip(index, widths, strict=True)]
        value = x.at(inner)
        for axis in reversed(x.order):
            if widths[axis] != (0, 0):
                value = expr.guarded(inside(inner[axis], x.shape[axis]), value, filler.at(()))
        return value

    return Computed(x.dtype, [dims.maximum(n, 0) for n in shape], define, [x, filler], x.order)


def inside(position: Dim, size: Dim) -> Dim:
    """A formula that is positive where `0 <= position < size`."""
    tests = [test for test in (position + 1, size - position) if not dims.at_most(1, test)]
    return dims.minimum(*tests) if len(tests) == 2 else next(iter(tests), 1)


def inside_all(index: Sequence[Dim], shape: Shape) -> Dim:
    tests: list[Dim] = [1, *map(inside, index, shape)]
    return functools.reduce(dims.minimum, tests)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis %= first.rank
    shape = list(first.shape)
    for part in parts[1:]:
        if (part.rank, part.dtype) != (first.rank, first.dtype):
            raise ModelError("tensors of different ranks or types cannot be joined")
        for other in set(range(first.rank)) - {axis}:
            shape[other] = guards().equal(shape[other], part.shape[other])
    if len(parts) > 1 and (past := open_past(first, axis)) is not None:
        return past.append(concat(parts[1:], axis))
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    *starts, shape[axis] = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    order = next((part.order for part in parts if not part.fixed), first.order)

    def shifted(by: Dim) -> Callable[[Shape], Shape]:
        return lambda index: replaced(index, axis, index[axis] + by)

    def define(index: Shape) -> Expr:
        value = parts[-1].at(shifted(-starts[-1])(index))
        for number in reversed(range(len(parts) - 1)):
            here = parts[number].at(shifted(-starts[number])(index))
            value = expr.guarded(starts[number + 1] - index[axis], here, value)
        return value

    pieces = [Piece(part, shifted(start)) for part, start in zip(parts, starts, strict=True)]
    holds_sizes = first.rank == 1 and first.dtype.kind == "i" and len(parts) <= 16
    if len(parts) <= _MOST_CHOICES or holds_sizes:
        return Joined(first.dtype, shape, define, pieces, order)
    return Assembly(first.dtype, shape, pieces, order)


def copy(x: Tensor, order: AxisOrder | None = None) -> Computed:
    """The same values, with a layout of their own."""
    duplicate = Computed(x.dtype, x.shape, x.at, [x], order)
    duplicate.anchor = x.anchor
    return duplicate


def locate(x: Tensor, index: Sequence[Dim]) -> tuple[Tensor, Dim]:
    """The tensor behind any views of `x`, and the offset of an element in its memory."""
    while isinstance(x, View):
        index, x = x.place(tuple(index)), x.source
    return x, x.offset(index)


def stride(x: Tensor, axis: int) -> Dim | None:
    """The distance in memory between neighbours along an axis, if it is always the same."""
    loops = expr.loops_over(x.shape)
    line = dims.linear(locate(x, [loop.dim for loop in loops])[1], loops[axis])
    return line[0] if line and expr.is_uniform(line[0]) else None


def contiguous_along(x: Tensor, axis: int) -> Tensor:
    """`x`, or a copy of it, whose neighbours along `axis` are neighbours in memory."""
    if x.shape[axis] == 1 or stride(x, axis) == 1:
        return x
    return copy(x, layout.with_fastest(x.order, axis % x.rank))


def row_major(x: Tensor) -> Tensor:
    """A tensor that is no view, and whose memory is that of `x` in row-major order."""
    index = expr.index_of(expr.loops_over(x.shape))
    base, offset = locate(x, index)
    if base.size == x.size and offset == layout.flatten(index, x.shape):
        return base
    if _would_be_scattered(x):
        x = copy(x, x.order)
        x.kept = True
    return copy(x)


def _would_be_scattered(x: Tensor) -> bool:
    """Whether an epilogue would write row-major `x` one element at a time.

    Storing it in its own order and transposing that is several times as fast.
    """
    if not isinstance(x.anchor, Template) or x.dtype.itemsize != 4 or x.rank < 2:
        return False
    fastest = x.order[-1]
    lengths = x.shape[fastest], dims.product(x.shape[fastest + 1 :])
    return min(map(layout.typical, lengths)) >= _SHORTEST_TRANSPOSED and stride(x, fastest) == 1


def checked_index(indices: Tensor, size: Dim) -> Callable[[Sequence[Dim]], Dim]:
    """Reads elements of `indices` as positions on an axis of `size`, negative ones from its end.

    A run that meets one outside the axis fails, having touched nothing outside it.
    """
    if indices.dtype.kind not in "iu":
        raise ModelError(f"indices must be integers, not {indices.dtype}")
    usable = dims.is_less(0, size) + dims.is_equal(indices.size, 0)
    guards().require(usable, "an empty axis cannot be indexed")
    names = " or ".join(f'"{name}"' for name in _inputs_behind(indices))
    index = f"an index from input {literal(names)}" if names else "an index"
    subject = (index + " is {}, outside an axis of size {}", current().origin)

    def position(index: Sequence[Dim]) -> Dim:
        value = expr.apply(Op.CAST, indices.at(index), dtype=INT64)
        return expr.Checked(value, size, subject).lookup

    return position


def _inputs_behind(x: Tensor, limit: int = 64) -> list[str]:
    """The model inputs that `x` is closely derived from."""
    seen = {x: None}
    waiting = [x]
    while waiting and len(seen) < limit:
        fresh = [source for source in waiting.pop(0).sources if source not in seen]
        seen |= dict.fromkeys(fresh)
        waiting += fresh
    return [tensor.name for tensor in seen if isinstance(tensor, Input)]


def full(shape: Sequence[Dim], value: float, dtype: DType) -> Tensor:
    return Computed(dtype, shape, lambda _: expr.constant(value, dtype))
