"""Quantized operators, and the products that stand between them.

Weights keep to 7 bits: without VNNI, ONNX Runtime saturates the sums of larger ones.
"""

import numpy as np

from tests.differential.sketch import FLOAT, fixed, require, type_code
from tests.differential.steps.images import filters, image, window
from tests.differential.steps.layers import epilogue
from tests.differential.steps.registry import step


def _grid(g, dtype, shape=()):
    """A scale and a zero point."""
    middle = 0 if dtype == "i1" else 30
    zero = (
        g.between(middle - 3, middle + 4, shape, dtype) if g.one_in(2) else np.zeros(shape, dtype)
    )
    return g.between(1, 8, shape, FLOAT) / np.float32(32), zero


def _quantize(g, x, dtype="u1"):
    require(x.holds(np.isfinite) and not x.is_empty)
    if dtype == "u1" and g.one_in(2):
        return g.op("DynamicQuantizeLinear", x, outputs=3)
    grid = _grid(g, dtype)
    return g.op("QuantizeLinear", x, *grid), *grid


def _weight(g, shape, axis):
    dtype = g.choose("i1", "u1")
    grid = _grid(g, dtype, [shape[axis]] if g.opset >= 13 and g.one_in(2) else ())
    return g.between(-63 * (dtype == "i1"), 64, shape, dtype), *grid


def _dequantize(g, quantized, axis=None):
    per_axis = np.ndim(quantized[1]) == 1 if isinstance(quantized[1], np.ndarray) else False
    return g.op("DequantizeLinear", *quantized, axis=axis if per_axis else None)


@step(1)
def round_trip(g):
    return _dequantize(g, _quantize(g, g.floats(), g.choose("u1", "i1")))


@step(4)
def quantized_product(g):
    x = g.floats(range(2, 5))
    right = _weight(g, [fixed(x.shape[-1]), g.number()], 1)
    left = _quantize(g, x, g.choose("u1", right[0].dtype.str[1:]))
    form = g.choose("integer", "dequantized", "linear")
    if form == "dequantized":
        return epilogue(g, g.op("MatMul", _dequantize(g, left), _dequantize(g, right, 1)))
    if form == "linear":
        return g.op("QLinearMatMul", *left, *right, *_grid(g, left[0].dtype.str[1:]))
    sums = g.op("MatMulInteger", left[0], right[0], left[2], right[2])
    scale = g.op("Mul", left[1], right[1])
    return epilogue(g, g.op("Mul", g.op("Cast", sums, to=type_code(FLOAT)), scale))


@step(2)
def quantized_convolution(g):
    x = image(g)
    (groups, depth, width), attributes = filters(g, x), window(g, x)
    left, right = (
        _quantize(g, x),
        _weight(g, [groups * width, depth, *attributes["kernel_shape"]], 0),
    )
    attributes["group"] = groups
    form = g.choose("integer", "dequantized", "linear")
    if form == "dequantized":
        return g.op("Conv", _dequantize(g, left), _dequantize(g, right, 0), **attributes)
    if form == "linear":
        bias = g.choose(None, g.between(-99, 99, [groups * width], "i4"))
        return g.op("QLinearConv", *left, *right, *_grid(g, "u1"), bias, **attributes)
    return g.op("ConvInteger", left[0], right[0], left[2], right[2], **attributes)
