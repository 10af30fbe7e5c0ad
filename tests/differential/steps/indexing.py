"""Operators whose indices are data."""

import math

import numpy as np

from tests.differential.sketch import BOOL, INT64, as_pairs, require, type_code
from tests.differential.steps.movement import count_along
from tests.differential.steps.registry import step


def _as_value(g, arrays):
    """A constant if one array serves both sets of inputs, and an input otherwise."""
    return g.constant(arrays[0]) if np.array_equal(*arrays) else g.given(arrays)


def _indices(g, shape, size, dtype=INT64):
    require(min(size))
    shapes = list(zip(*as_pairs(shape), strict=True)) or [(), ()]
    require(max(map(math.prod, shapes)) < 5000)
    negative = g.opset >= 11 and g.one_in(2)
    if shapes[0] == shapes[1] and g.one_in(2):
        return g.constant(g.between(-min(size) * negative, min(size), shapes[0], dtype))
    return g.given(
        [g.between(-n * negative, n, s, dtype) for n, s in zip(size, shapes, strict=True)]
    )


@step(5)
def gather(g):
    x = g.tensor(ranks=range(1, 5))
    axis = g.axis(x)
    if g.one_in(4):
        return g.op("Gather", x, count_along(g, x, axis), axis=axis)
    indices = _indices(g, g.sizes(g.choose(1, 0, 2)), x.shape[axis], g.choose(INT64, "i4"))
    return g.op("Gather", x, indices, axis=axis)


@step(2)
def look_up(g):
    """An embedding, whose indices are computed and then brought into range."""
    indices, rows = g.tensor("fi", range(4)), g.number()
    require(indices.holds(np.isfinite))
    indices = g.op("Cast", indices, to=type_code(INT64))
    if g.one_in(2):
        indices = g.op(g.choose("Add", "Mul", "Sub"), indices, g.choose(1, 3, -5, 2**20))
    if g.one_in(2):
        indices = g.op("Mod", indices, rows)
    else:
        indices = g.op("Clip", indices, min=g.choose(0, -rows), max=rows - 1)
    return g.op("Gather", g.weight([rows, g.number()]), indices)


@step(2)
def gather_or_scatter_elements(g):
    x = g.tensor("fi", range(1, 5))
    axis = g.axis(x)
    shape = x.shape
    shape[axis] = g.size()
    indices = _indices(g, shape, x.shape[axis])
    if g.one_in(2):
        return g.op("GatherElements", x, indices, axis=axis)
    reduction = g.choose("add", "max")
    require(x.holds(np.isfinite))
    return g.op(
        "ScatterElements", x, indices, g.shaped(shape, x.dtype), axis=axis, reduction=reduction
    )


@step(2)
def gather_nd(g):
    x = g.tensor(ranks=range(1, 6))
    require(not x.is_empty)
    batch = g.chance.randrange(x.rank) if g.opset >= 12 and g.one_in(3) else 0
    axes = x.shape[batch : batch + g.choose(1, 2, 3)]
    outer = [*x.shape[:batch], *g.sizes(g.choose(1, 0))]
    parts = [_indices(g, [*outer, 1], size) for size in axes]
    return g.op("GatherND", x, g.op("Concat", *parts, axis=-1), batch_dims=batch or None)


@step(1)
def scatter_nd(g):
    x = g.tensor("fi", range(1, 5))
    count = min(*x.shape[0], g.choose(1, 2, 9))
    require(count)
    places = [np.array(g.order(size)[:count])[:, None] for size in x.shape[0]]
    return g.op("ScatterND", x, _as_value(g, places), g.shaped([count, *x.shape[1:]], x.dtype))


@step(1)
def select_by_mask(g):
    """The size of the result depends on data. The mask is an input, so rounding cannot move it."""
    x = g.tensor(ranks=range(1, 5))
    axis = g.axis(x)
    mask = g.input([x.shape[axis]], BOOL)
    if g.one_in(2):
        return g.op("Compress", x, mask, axis=axis)
    return g.op("Gather", x, g.op("Squeeze", g.op("NonZero", mask), axes=[0]), axis=axis)


@step(1)
def one_hot(g):
    depth = g.number()
    indices = _indices(g, g.sizes(g.choose(1, 2)), (depth, depth))
    return g.op("OneHot", indices, depth, [0.0, 1.0], axis=g.choose(-1, 0))
