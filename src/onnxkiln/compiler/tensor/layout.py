"""Arithmetic on shapes, indices and the order of axes in memory."""

import functools
from collections.abc import Sequence

from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

# Axes from the slowest in memory to the fastest.
AxisOrder = tuple[int, ...]

# What choices that affect only speed take a free size to be.
_TYPICAL_SIZE = 256


def natural(rank: int) -> AxisOrder:
    return tuple(range(rank))


def with_fastest(order: AxisOrder, axis: int) -> AxisOrder:
    return (*(other for other in order if other != axis), axis)


def strides(shape: Shape, order: AxisOrder | None = None) -> Shape:
    result: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(order or natural(len(shape))):
        result[axis], step = step, step * shape[axis]
    return tuple(result)


def flatten(index: Sequence[Dim], shape: Shape, order: AxisOrder | None = None) -> Dim:
    return dims.dot(index, strides(shape, order))


def unflatten(position: Dim, shape: Shape) -> Shape:
    """The index of a position in a row-major array. The position must lie inside it."""
    index: list[Dim] = []
    for axis in reversed(range(len(shape))):
        outermost = all(size == 1 for size in shape[:axis])
        above = 0 if outermost and shape[axis] != 1 else dims.floor_divide(position, shape[axis])
        index.append(position - above * shape[axis])
        position = above
    return tuple(reversed(index))


def stretch_index(index: Sequence[Dim], shape: Shape, target: Shape) -> Shape:
    """Where `index` into `target` falls in `shape`, which broadcasts to it."""
    skipped = len(target) - len(shape)
    return tuple(
        position if size == wanted else position * (1 - dims.is_equal(size, 1))
        for position, size, wanted in zip(index[skipped:], shape, target[skipped:], strict=True)
    )


def runs(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pairs of neighbouring axes of two shapes of one size that hold the same elements."""
    ends: dict[Dim, int] = {}
    total: Dim = 1
    for axis, size in enumerate(old[:-1]):
        total = total * size
        ends.setdefault(total, axis + 1)
    pairs = []
    old_start = new_start = 0
    total = 1
    for axis, size in enumerate(new[:-1]):
        total = total * size
        if total != 0 and (end := ends.get(total, 0)) > old_start:
            pairs.append((range(old_start, end), range(new_start, axis + 1)))
            old_start, new_start = end, axis + 1
    return [*pairs, (range(old_start, len(old)), range(new_start, len(new)))]


@functools.lru_cache(maxsize=4096)
def typical(dim: Dim) -> int:
    """A likely value of a size, at least 1."""
    value = dims.substitution(dict.fromkeys(dims.symbols(dim), _TYPICAL_SIZE))(dim)
    assert isinstance(value, int)
    return max(value, 1)
