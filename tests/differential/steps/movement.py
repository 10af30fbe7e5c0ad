"""Operators that rearrange elements, and the shape arithmetic that drives them."""

import math

import numpy as np

from tests.differential.sketch import FLOAT, INT64, ONE, fixed, require, type_code
from tests.differential.steps.registry import step

_BOUNDS = [0, 1, 0, 2, 3, -1, -2, 7, 16, 2**63 - 1, 2**63 - 1, -(2**63), 2**31 - 1]


def size_of(g, x, axis):
    """The size of an axis as a list of one element, spelled as one exporter or another does."""
    axis %= x.rank
    if g.opset >= 15 and g.one_in(3):
        return g.op("Shape", x, start=axis, end=axis + 1)
    if g.one_in(2):
        return g.op("Unsqueeze", g.op("Gather", g.op("Shape", x), axis), axes=[0])
    return g.op("Slice", g.op("Shape", x), starts=[axis], ends=[axis + 1])


def spell(g, size):
    """A size as a list of one element: a number, the size of some value, or an input."""
    if size[0] == size[1] and not g.one_in(5):
        return [size[0]]
    if (x := g.pick(lambda x: size in x.shape)) and not g.one_in(12):
        return size_of(g, x, x.shape.index(size))
    return g.given([[size[0]], [size[1]]])


def join(g, parts):
    if all(isinstance(part, list) for part in parts):
        return np.array([number for part in parts for number in part], INT64)
    return g.op("Concat", *parts, axis=0)


def regroup(g, x, groups):
    """Reshape to one axis for each group, which is a number or a list of axes of `x`."""
    parts = []
    for place, group in enumerate(groups):
        if isinstance(group, int):
            parts.append([group])
        elif group == [place] and g.one_in(3):
            parts.append([0])
        else:
            part, *others = (spell(g, x.shape[axis]) for axis in group)
            for other in others:
                part = g.op("Mul", part, other)
            parts.append(part)
    if parts and not x.is_empty and g.one_in(2):
        parts[g.chance.randrange(len(parts))] = [-1]
    literal = g.opset >= 14 and [0] not in parts and (x.is_empty or g.one_in(6))
    return g.op("Reshape", x, join(g, parts), allowzero=1 if literal else None)


@step(9)
def reshape(g, x=None):
    x = x or g.tensor()
    groups = []
    for axis in g.order(x.rank) if g.one_in(4) else range(x.rank):
        common = math.gcd(*x.shape[axis])
        factors = [n for n in range(2, common) if common % n == 0]
        if groups and isinstance(groups[-1], list) and g.one_in(3):
            groups[-1].append(axis)
        elif factors and x.shape[axis] == (common, common) and g.one_in(2):
            groups += [factor := g.choose(*factors), common // factor]
        else:
            groups += [[axis], 1] if g.one_in(8) else [[axis]]
    return regroup(g, x, groups)


@step(1)
def cut_into_rows(g):
    x = g.tensor()
    common = math.gcd(*(array.size for array in x.arrays))
    width = g.choose(1, *[n for n in range(2, 70) if common % n == 0])
    return g.op("Reshape", x, g.choose([-1, width], [width, -1]))


@step(8)
def transpose(g, x=None):
    x = x or g.tensor(ranks=range(2, 6))
    return g.op("Transpose", x, perm=None if x.rank < 2 or g.one_in(6) else g.order(x.rank))


@step(4)
def add_or_drop_axes(g, x=None):
    x = x or g.tensor()
    if g.one_in(4):
        return g.op("Flatten", x, axis=g.choose(*range(x.rank + 1)))
    if ONE in x.shape and g.one_in(2):
        return g.op("Squeeze", x, axes=[x.shape.index(ONE) - x.rank * (g.opset >= 11)])
    count = g.choose(1, 1, 2)
    return g.op("Unsqueeze", x, axes=sorted(g.order(x.rank + count)[:count]))


def _bound(g):
    if g.opset < 10 or not g.one_in(3):
        return [g.choose(*_BOUNDS)]
    if g.one_in(4):
        return g.given([[g.choose(*_BOUNDS[:9], -(2**63))], [g.choose(*_BOUNDS[:9], 2**62)]])
    size = spell(g, g.size())
    return (
        g.op(g.choose("Sub", "Div", "Add", "Mul"), size, [g.choose(1, 2, -2)])
        if g.one_in(2)
        else size
    )


@step(7)
def take_slice(g, x=None):
    x = x or g.tensor(ranks=range(1, 6))
    for _ in range(g.choose(1, 1, 2)):
        axes = g.order(x.rank)[: g.choose(1, 1, 2)]
        steps = [g.choose(1, 1, 1, 2, 3, -1, -2) if g.opset >= 10 else 1 for _ in axes]
        starts = [_bound(g) if g.one_in(2) else [g.choose(0, 1) if n > 0 else -1] for n in steps]
        ends = [_bound(g) if g.one_in(2) else [g.choose(-1, 99) if n > 0 else -99] for n in steps]
        # ONNX Runtime reads the largest end as "to the start" when it steps backwards.
        require(
            not any(
                n < 0 and isinstance(e, list) and e[0] > 99
                for n, e in zip(steps, ends, strict=True)
            )
        )
        require(axes)
        given = steps if set(steps) != {1} else None
        cut = g.op("Slice", x, starts=join(g, starts), ends=join(g, ends), axes=axes, steps=given)
        require(x.is_empty or not cut.is_empty or g.one_in(4))
        x = cut
    return x


@step(7)
def concat(g, x=None):
    x = x or g.tensor(ranks=range(1, 6))
    axis = g.axis(x)
    parts = [x]
    for _ in range(g.choose(1, 1, 1, 2, 3, 5, 10, 0)):
        shape = x.shape
        shape[axis] = g.choose(shape[axis], g.size(), ONE)
        parts.insert(g.choose(len(parts), 0), g.shaped(shape, x.dtype))
    return g.op("Concat", *parts, axis=axis)


@step(3)
def split(g, x=None):
    x = x or g.tensor(ranks=range(1, 6))
    axis = g.axis(x)
    count = g.choose(2, 2, 3, 9)
    if g.one_in(2):
        size = fixed(x.shape[axis])
        cuts = sorted(g.chance.randrange(size + 1) for _ in range(count - 1))
        parts = g.op("Split", x, axis=axis, split=np.diff([0, *cuts, size]), outputs=count)
    else:
        stated = count if g.opset >= 18 else None
        parts = g.op("Split", x, axis=axis, num_outputs=stated, outputs=count)
    if g.one_in(2):
        return g.op("Concat", *g.choose(parts, parts[::-1], parts[1:]), axis=axis)
    return g.op("Mul", *parts[:2]) if g.one_in(2) else g.choose(*parts)


@step(3)
def expand(g):
    x = g.tensor()
    shape = [g.size() if size == ONE else g.choose(size, ONE) for size in x.shape]
    shape = [g.size(), *shape] if g.one_in(2) else shape[g.choose(0, 1) :]
    target = join(g, [spell(g, size) for size in shape])
    if g.one_in(4):
        return g.op("Add", x, g.op("Cast", g.op("ConstantOfShape", target), to=type_code(x.dtype)))
    return g.op("Expand", x, target)


@step(1)
def tile(g):
    x = g.tensor(ranks=range(1, 5))
    repeats = [g.choose(ONE, ONE, (2, 2), (3, 3), (2, 1)) for _ in x.shape]
    return g.op("Tile", x, join(g, [spell(g, count) for count in repeats]))


@step(3)
def pad(g, x=None):
    x = x or g.tensor("fi", range(1, 6))
    require(x.rank and not x.is_empty)
    mode = g.choose("constant", "constant", "constant", "edge", "reflect", "wrap")
    widths = [g.choose(0, 0, 0, 1, 2, 9, *[-1] * (mode == "constant")) for _ in range(2 * x.rank)]
    require(mode == "constant" or all(w < min(n) for w, n in zip(widths, x.shape * 2, strict=True)))
    require(mode != "wrap" or g.opset >= 19)
    fill = g.choose(None, x.dtype.type(1)) if mode == "constant" else None
    pads = join(g, [spell(g, (w, w)) if w > 0 and g.opset >= 11 else [w] for w in widths])
    return g.op("Pad", x, mode=mode, pads=pads, value=fill)


def count_along(g, x, axis):
    limit = g.op("Squeeze", size_of(g, x, axis), axes=[0])
    if g.one_in(4):
        return g.op("Range", g.op("Sub", limit, 1), -1, -1)
    return g.op("Range", g.choose(0, 0, 1), limit, g.choose(1, 1, 2))


@step(2)
def use_sizes_as_numbers(g):
    x = g.tensor("fi", range(1, 6))
    numbers = count_along(g, x, -1) if g.one_in(2) else size_of(g, x, g.axis(x))
    if g.one_in(3):
        numbers = g.op(g.choose("Div", "Mod", "Sub", "Min"), numbers, g.choose(2, 3, -2))
    return g.op(g.choose("Add", "Mul"), x, g.op("Cast", numbers, to=type_code(x.dtype)))


@step(1)
def triangle(g):
    x = g.tensor(ranks=range(2, 6))
    return g.op("Trilu", x, g.choose(None, 1, -1, 8), upper=g.choose(1, 0))


@step(2)
def new_input(g):
    return g.op("Identity", g.input(g.sizes(g.choose(2, 1, 3, 4)), g.choose(FLOAT, FLOAT, INT64)))
