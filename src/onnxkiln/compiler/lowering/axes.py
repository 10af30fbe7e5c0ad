"""Axes that an operator takes as an input, which may be known only when the model runs.

Everything here is a formula of the axes, and so comes out as plain numbers when they are constant.
"""

from collections.abc import Sequence

from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape


def resolve_axis(axis: Dim, rank: int) -> Dim:
    """`axis` counted from the front."""
    exists = dims.is_less(axis, rank) * dims.is_less(-rank - 1, axis)
    guards().require(exists, f"axis {{}} does not exist in a tensor of rank {rank}", axis)
    return axis + dims.choose(-axis, rank, 0)


def mark_axes(axes: Sequence[Dim], rank: int) -> Shape:
    """For each axis of a tensor, 1 if it is among `axes` and 0 if not. None may be there twice."""
    resolved = [resolve_axis(axis, rank) for axis in axes]
    counts = [sum(dims.is_equal(axis, own) for axis in resolved) for own in range(rank)]
    for own, count in enumerate(counts):
        guards().ordered(count, 1, f"axis {own} is named {{}} times")
    return tuple(dims.minimum(count, 1) for count in counts)


def spread(axes: Sequence[Dim], values: Sequence[Dim], defaults: Sequence[Dim]) -> Shape:
    """`defaults`, one for each axis of a tensor, with `values` in place of those at `axes`."""
    mark_axes(axes, len(defaults))
    result = list(defaults)
    for axis, given in zip(axes, values, strict=True):
        resolved = resolve_axis(axis, len(result))
        result = [dims.choose(dims.is_equal(resolved, n), given, d) for n, d in enumerate(result)]
    return tuple(result)


def without_axes(shape: Shape, marks: Shape, count: int) -> Shape:
    """`shape` without the `count` axes that are marked."""
    sizes: list[Dim] = [1] * (len(shape) - count)
    for size, mark, place in zip(shape, marks, _places(marks), strict=True):
        for n, earlier in enumerate(sizes):
            sizes[n] = dims.choose(dims.is_equal(place, n) - mark, size, earlier)
    return tuple(sizes)


def with_axes(shape: Shape, marks: Shape) -> Shape:
    """`shape` with a size of 1 put in wherever there is a mark."""
    sizes: list[Dim] = [1] * len(marks)
    for axis, (mark, place) in enumerate(zip(marks, _places(marks), strict=True)):
        for n, size in enumerate(shape):
            sizes[axis] = dims.choose(dims.is_equal(place, n) - mark, size, sizes[axis])
    return tuple(sizes)


def _places(marks: Shape) -> list[Dim]:
    """For each axis, how many before it have no mark."""
    return [axis - sum(marks[:axis]) for axis in range(len(marks))]
