"""Convolutions and pools, with what folds into them from either side, and resizing."""

import numpy as np

from tests.differential.sketch import FLOAT, ONE, fixed, require
from tests.differential.steps.arithmetic import either_way
from tests.differential.steps.layers import epilogue, near
from tests.differential.steps.movement import join, spell
from tests.differential.steps.registry import step


def image(g):
    def fits(x):
        return x.dtype == FLOAT and x.rank in (3, 4, 5) and x.shape[1][0] == x.shape[1][1]

    if (x := g.pick(lambda x: fits(x) and not x.is_empty)) and not g.one_in(5):
        return x
    sides = [(4, 4), (5, 9), (7, 3), (8, 8), (1, 6), (17, 16), (15, 15), ONE]
    space = [g.choose(*sides) for _ in range(g.choose(2, 2, 2, 1, 3))]
    return g.input([g.choose(ONE, (2, 1), (1, 3), (2, 2)), g.number(), *space])


def window(g, x, dilates=True):
    """A kernel that fits inside the padded input."""
    count = x.rank - 2
    kernel = (
        [g.choose(3, 1, 2, 3, 5)] * count
        if g.one_in(2)
        else [g.choose(1, 2, 3) for _ in range(count)]
    )
    strides = [g.choose(1, 1, 2, 2, 3) for _ in kernel] if g.one_in(2) else None
    if g.one_in(6):
        auto_pad = g.choose("SAME_UPPER", "SAME_LOWER")
        require(all(s <= k for s, k in zip(strides or kernel, kernel, strict=True)))
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": auto_pad}
    dilations = [g.choose(1, 2) for _ in kernel] if dilates and g.one_in(4) else None
    pads = [g.choose(k // 2, k // 2, 0, k - 1) for k in kernel * 2]
    for axis, size in enumerate(x.shape[2:]):
        reach = (kernel[axis] - 1) * (dilations[axis] if dilations else 1) + 1
        require(reach <= min(size) + pads[axis] + pads[axis + count])
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def _perhaps_padded(g, x):
    if not g.one_in(4):
        return x
    widths = [
        near(g, 0, 0, 1) if axis < 2 else near(g, g.choose(1, 0, 2), -1)
        for axis in [*range(x.rank)] * 2
    ]
    mode, fill = near(g, "constant", "edge"), g.choose(None, None, 0, 0, 1, -np.inf)
    return g.op("Pad", x, pads=widths, mode=mode, value=fill if fill is None else np.float32(fill))


def _batch_norm(g, x):
    channels = fixed(x.shape[1])
    scale, shift, mean = (g.weight([channels]) for _ in range(3))
    variance = np.abs(g.numbers([channels])) + np.float32(0.25)
    return g.op("BatchNormalization", x, scale, shift, mean, variance, epsilon=g.choose(None, 0.5))


def _affine_tail(g, x):
    for _ in range(g.choose(0, 1, 1, 2)):
        if g.one_in(2):
            x = _batch_norm(g, x)
            continue
        shape = [x.shape[1], *[ONE] * (x.rank - 2)]
        shape = g.choose(shape, [ONE, *shape], [], g.shrunken(x.shape))
        x = either_way(g, g.choose("Mul", "Add", "Sub"), x, g.weight(shape))
    return epilogue(g, x)


def filters(g, x):
    """The number of groups, and of input and output channels in each."""
    channels = fixed(x.shape[1])
    groups = g.choose(1, 1, channels, g.choose(*[n for n in range(1, 9) if channels % n == 0]))
    return groups, channels // groups, g.number() if groups == 1 else g.choose(1, 1, 1, 2, 5)


@step(8)
def convolution(g):
    x = _perhaps_padded(g, image(g))
    require(not x.is_empty)
    (groups, depth, width), attributes = filters(g, x), window(g, x)
    weight = g.weight([groups * width, depth, *attributes["kernel_shape"]])
    bias = g.weight([groups * width]) if g.one_in(2) else None
    if g.one_in(2):
        del attributes["kernel_shape"]
    return _affine_tail(g, g.op("Conv", x, weight, bias, group=groups, **attributes))


@step(1)
def wide_convolution(g):
    """Enough channels and pixels for Winograd's method."""
    sides = [g.choose((13, 13), (16, 16), (17, 5), (1, 8), (3, 14)) for _ in range(2)]
    x = g.input([g.choose(ONE, (2, 1)), g.choose(48, 49, 64), *sides])
    weight = g.numbers([g.choose(48, 50, 65), fixed(x.shape[1]), 3, 3]) / 16
    pads = g.choose([1, 1, 1, 1], [2, 0, 0, 2], None)
    return _affine_tail(g, g.op("Conv", x, weight, pads=pads))


@step(2)
def transposed_convolution(g):
    x = image(g)
    (groups, depth, width), attributes = filters(g, x), window(g, x)
    require("pads" in attributes)
    weight = g.weight([groups * depth, width, *attributes["kernel_shape"]])
    bias = g.weight([groups * width]) if g.one_in(2) else None
    if attributes["strides"] and g.one_in(3):
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    return _affine_tail(g, g.op("ConvTranspose", x, weight, bias, group=groups, **attributes))


@step(1)
def batch_norm(g):
    return _batch_norm(g, g.floats(range(2, 6)))


@step(4)
def pool(g):
    x = _perhaps_padded(g, image(g))
    require(not x.is_empty)
    operator = g.choose("MaxPool", "AveragePool")
    # ONNX Runtime's maximum skips NaN, and starts from the lowest finite number.
    require(operator != "MaxPool" or x.holds(np.isfinite))
    if g.one_in(5):
        return g.op("Global" + operator, x)
    attributes = window(g, x, dilates=False)
    if g.opset >= 10 and "pads" in attributes and g.one_in(4):
        attributes["ceil_mode"] = 1
    if operator == "AveragePool":
        attributes["count_include_pad"] = g.choose(None, 1)
    return g.op(operator, x, **attributes)


@step(3)
def resize(g):
    x = image(g)
    require(x.holds(np.isfinite))  # A weight of 0 may or may not be multiplied in.
    mode = g.choose("nearest", "nearest", "linear", "linear", "cubic")
    scales = [1.0, 1.0, *(g.choose(2.0, 1.0, 0.5, 3.0, 1.5) for _ in x.shape[2:])]
    if g.opset < 11:
        require(mode != "cubic" and min(scales) >= 1)
        if g.opset < 9:
            return g.op("Upsample", x, scales=scales, mode=mode)
        return g.op("Upsample", x, scales, mode=mode)
    placing = g.choose("half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners")
    attributes = {"mode": mode, "coordinate_transformation_mode": placing}
    if mode == "nearest":
        attributes["nearest_mode"] = g.choose("floor", "round_prefer_floor", "ceil")
    nothing = np.zeros(0, FLOAT) if g.opset < 13 else None
    if g.one_in(2):
        return g.op("Resize", x, nothing, scales, **attributes)
    sizes = [
        *x.shape[:2],
        *(g.choose(n, (2 * n[0], 2 * n[1]), (4, 4), (8, 2)) for n in x.shape[2:]),
    ]
    return g.op("Resize", x, nothing, nothing, join(g, [spell(g, n) for n in sizes]), **attributes)


@step(1)
def shuffle_pixels(g):
    return g.op(g.choose("DepthToSpace", "SpaceToDepth"), image(g), blocksize=2)
