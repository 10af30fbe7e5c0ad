"""Values that a faster algorithm gets wrong: integers near their limits, outliers, exact counts."""

import numpy as np

from tests.differential.sketch import FLOAT, INT64, ONE, fixed, require, type_code
from tests.differential.steps.registry import step


def _quotient(a, b):
    """Rounded towards zero."""
    return np.where((a < 0) != (b < 0), -(abs(a) // abs(b)), abs(a) // abs(b))


# Each operator on Python's integers, which never wrap. Those of one input work on its last axis.
_BINARY = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _quotient,
    "Mod": lambda a, b: a % b,
    "Pow": lambda a, b: a ** abs(b % 64),
    "Max": np.maximum,
    "Min": np.minimum,
    "Less": lambda a, b: a < b,
    "Equal": lambda a, b: a == b,
}
_ALONG_AN_AXIS = {
    "ReduceSum": lambda a: a.sum(-1, keepdims=True),
    "ReduceMean": lambda a: _quotient(a.sum(-1, keepdims=True), a.shape[-1]),
    "ReduceMax": lambda a: a.max(-1, keepdims=True),
    "ReduceMin": lambda a: a.min(-1, keepdims=True),
    "ArgMax": lambda a: a.argmax(-1, keepdims=True),
    "ArgMin": lambda a: a.argmin(-1, keepdims=True),
    "CumSum": lambda a: a.cumsum(-1),
}


def _near_a_limit(g, shape, dtype, share):
    """An input within a few dozen of this share of its type's largest or least value."""
    limits = np.iinfo(dtype)
    is_negative = limits.min and g.one_in(3)
    arrays = [g.between(0, 40, sizes).astype(object) for sizes in zip(*shape, strict=True)]
    near = [(limits.min // share + a) if is_negative else (limits.max // share - a) for a in arrays]
    return g.given([np.maximum(a, limits.min).astype(dtype) for a in near])


@step(3)
def integers_near_their_limits(g):
    """Only where the true result fits, and ONNX Runtime gives it."""
    dtype = np.dtype(g.choose("i4", "i8", "i4", "i8", "i1", "u1"))
    shape = [g.choose((2, 3), ONE), g.choose((3, 3), (17, 5), (2, 33))]
    if g.one_in(2):
        operator = g.choose(*_ALONG_AN_AXIS)
        share = max(shape[1]) if operator in ("ReduceSum", "CumSum") else 1
        inputs, exact = [_near_a_limit(g, shape, dtype, share)], _ALONG_AN_AXIS[operator]
        axis = {"axes": [1]} if "Reduce" in operator else {} if "Sum" in operator else {"axis": 1}
        operands = [*inputs, 1] if operator == "CumSum" else inputs
        result = g.op(operator, *operands, may_be_huge=True, **axis)
    else:
        operator = g.choose(*_BINARY)
        inputs, exact = _operands(g, operator, shape, dtype), _BINARY[operator]
        result = g.op(operator, *inputs, may_be_huge=True)
    for run, found in enumerate(result.arrays):
        require(
            np.all(found.astype(object) == exact(*(x.arrays[run].astype(object) for x in inputs)))
        )
    return result


def _operands(g, operator, shape, dtype):
    if operator == "Pow":
        base = g.choose(3, 7, -3, 2)
        most = int(np.log(float(np.iinfo(dtype).max)) / np.log(abs(base)) - 1e-6)
        sizes = list(zip(*shape, strict=True))
        exponents = g.given([g.between(max(most - 2, 0), most + 1, each, dtype) for each in sizes])
        return [g.constant(np.array(base).astype(dtype)), exponents]
    x = _near_a_limit(g, shape, dtype, {"Add": 2, "Mul": 7}.get(operator, 1))
    if operator in ("Mul", "Div", "Mod"):
        return [x, g.constant(np.array(g.choose(7, 3, -7)).astype(dtype))]
    return [x, _near_a_limit(g, shape, dtype, 2 if operator == "Add" else 1)]


def _wide_image_shape(g):
    """Enough channels and pixels for Winograd's method."""
    sides = [g.choose((13, 13), (16, 16), (17, 14)) for _ in range(2)]
    return [ONE, (g.choose(48, 64),) * 2, *sides]


@step(1)
def outlier_in_a_wide_convolution(g):
    """It may reach only the outputs whose window holds it."""
    shape = _wide_image_shape(g)
    arrays = [g.numbers(sizes) for sizes in zip(*shape, strict=True)]
    for array in arrays:
        place = g.chance.randrange(array.size)
        array.flat[place] = g.choose(-1e12, np.nan, np.inf, -9999, 1e6)
    x = g.given(arrays)
    x = g.op("Neg", x) if g.one_in(3) else x
    weight = (np.abs(g.numbers([48, fixed(shape[1]), 3, 3])) + 0.1) / 16
    return g.op("Conv", x, weight, pads=g.choose([1, 1, 1, 1], None))


@step(2)
def comparison_after_a_product(g):
    """A product that counts the ones of a mask is exact, so its count may be tested."""
    is_convolution = g.one_in(2)
    shape = _wide_image_shape(g) if is_convolution else [g.size(), (g.choose(9, 64, 300),) * 2]
    masks = [g.between(0, 4, sizes) > 0 for sizes in zip(*shape, strict=True)]
    for mask in masks:
        mask[..., : mask.shape[-1] // 2] = False
    x = g.given([mask.astype(FLOAT) for mask in masks])
    if is_convolution:
        count = g.op("Conv", x, np.ones([48, fixed(shape[1]), 3, 3], FLOAT), pads=[1, 1, 1, 1])
    else:
        count = g.op("MatMul", x, g.between(0, 3, [fixed(shape[1]), g.number()], FLOAT))
    g.declare_exact(count)
    operator = g.choose("Equal", "Greater", "Floor", "Ceil", "Sign", "Cast")
    if operator in ("Equal", "Greater"):
        return g.op(operator, count, 0.0)
    return g.op(operator, count, to=type_code(INT64) if operator == "Cast" else None)
