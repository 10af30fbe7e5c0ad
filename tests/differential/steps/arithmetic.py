"""Elementwise operators, casts and reductions."""

import numpy as np

from tests.differential.sketch import BOOL, FLOAT, INT64, require, type_code
from tests.differential.steps.registry import step

_FLOAT_UNARY = """Relu Neg Abs Identity Sigmoid Tanh Erf Exp Log Sqrt Reciprocal Floor Ceil Round
    Sign Sin Cos Atan Softplus Softsign Elu Selu Celu LeakyRelu HardSigmoid HardSwish Mish Gelu
    ThresholdedRelu IsNaN IsInf Dropout""".split()  # noqa: SIM905
_UNARY = {
    "f": _FLOAT_UNARY,
    "i": ["Neg", "Abs", "Sign", "Identity", "BitwiseNot", "Relu"],
    "u": ["Abs", "Identity", "BitwiseNot"],
    "b": ["Not", "Identity"],
}
_ARITHMETIC = ["Add", "Mul", "Sub", "Add", "Mul", "Max", "Min"]
_COMPARISONS = ["Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"]
_BITWISE = ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
_BINARY = {
    "f": [*_ARITHMETIC * 3, *_COMPARISONS, "Div", "Div", "PRelu"],
    "i": [*_ARITHMETIC * 2, *_COMPARISONS, *_BITWISE],
    "u": [*_ARITHMETIC, *_COMPARISONS, *_BITWISE],
    "b": ["And", "Or", "Xor", "Equal"],
}
_REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Sum", "Mean", "Prod", "L1", "L2", "SumSquare"]


def either_way(g, op_type, x, y):
    first, second = (y, x) if g.one_in(2) else (x, y)
    result = g.op(op_type, first, second)
    # Only the slope may broadcast, though ONNX Runtime lets both.
    require(op_type != "PRelu" or result.shape == first.shape)
    return result


@step(8)
def unary(g, x=None):
    x = x or g.tensor()
    return g.op(g.choose(*_UNARY[x.dtype.kind]), x)


@step(12)
def binary(g, x=None):
    x = x or g.tensor()
    return either_way(g, g.choose(*_BINARY[x.dtype.kind]), x, g.partner(x))


@step(4)
def with_number(g, x=None):
    """Numbers that do nothing, or nearly nothing, in shapes that may add axes."""
    x = x or g.tensor("fi")
    number = np.full([1] * g.choose(0, 0, 1, x.rank, x.rank + 1), g.choose(1, 0, 2, -1, 3, 0.5))
    operator = g.choose("Add", "Mul", "Sub", "Max", "Min", *["Div"] * (x.dtype.kind == "f"))
    return either_way(g, operator, x, number.astype(x.dtype))


@step(1)
def long_chain(g):
    """More operators than fit into one kernel."""
    require(g.one_in(4))
    first = x = g.floats()
    for number in range(70):
        x = g.op("Sub", first, x) if number % 2 else g.op("Abs", x)
    return x


@step(2)
def divide_integers(g):
    x = g.tensor("iu")
    divisor = np.array(g.choose(2, 3, 1, 8, 7, *[-2, -3] * (x.dtype.kind == "i")), x.dtype)
    if g.one_in(2):
        return g.op("Div", x, divisor)
    return g.op("Mod", x, divisor, fmod=g.choose(0, 1))


@step(1)
def power(g):
    return g.op("Pow", g.floats(), g.choose(2.0, 3.0, 1.0, 0.5, -1.0, 0.0, 1.5, -0.5, 2))


@step(2)
def variadic(g):
    x = g.floats()
    others = [g.partner(x) for _ in range(g.choose(1, 0, 2, 3, 9))]
    return g.op(g.choose("Sum", "Max", "Min", "Mean"), x, *others)


@step(2)
def clip(g, x=None):
    x = x or g.tensor("fi")
    low, high = (np.array(g.choose(*n), x.dtype)[()] for n in ([0, -1, 2], [6, 1, 0]))
    return g.op("Clip", x, min=g.choose(low, None), max=g.choose(high, high, None))


@step(3)
def where(g, x=None):
    x = x or g.tensor("fiu")
    sides = [x, g.partner(x)]
    test = g.op("Less", x, g.partner(x)) if g.one_in(2) else g.partner(x, BOOL)
    return g.op("Where", test, *(sides[side] for side in g.order(2)))


@step(4)
def cast(g, x=None):
    x = x or g.tensor()
    for _ in range(g.choose(1, 1, 2)):
        dtype = np.dtype(g.choose(FLOAT, FLOAT, FLOAT, INT64, INT64, BOOL, "i4", "i1", "u1", "f8"))
        if x.dtype.kind == "f" and dtype.kind in "iu":  # Anything else is undefined.
            limits = np.iinfo(dtype)
            require(x.holds(lambda a, limits=limits: (a >= limits.min) & (a < limits.max)))
        x = g.op("Cast", x, to=type_code(dtype))
    return x


@step(7)
def reduce(g):
    x = g.tensor("fi", range(1, 6))
    operator = g.choose(*_REDUCTIONS, *["LogSumExp"] * (x.dtype.kind == "f"))
    # ONNX Runtime takes integers through floats, and gives an empty mean as 0.
    require(x.dtype.kind == "f" or operator in ("Sum", "Max", "Min"))
    require(not x.is_empty or operator not in ("Mean", "LogSumExp"))
    axes = g.choose([x.rank - 1], [g.axis(x)], g.order(x.rank)[:2], [g.axis(x)], None)
    if x.is_empty and axes:  # There it also ignores negative axes.
        axes = [axis % x.rank for axis in axes]
    result = g.op("Reduce" + operator, x, axes=axes, keepdims=g.choose(1, 0))
    return either_way(g, g.choose("Sub", "Mul"), x, result) if g.one_in(3) else result


@step(3)
def softmax(g):
    x = g.floats()
    operator = g.choose("Softmax", "Softmax", "LogSoftmax")
    return g.op(operator, x, axis=g.choose(x.rank - 1, g.axis(x)))


@step(2)
def rank_elements(g):
    x = g.tensor("fi", range(1, 6))
    require(x.holds(lambda a: a == a) and not x.is_empty)
    axis = g.axis(x)
    if g.one_in(3):
        count = g.choose(1, min(x.shape[axis]))
        return g.op("TopK", x, k=[count] if g.opset >= 10 else count, axis=axis, outputs=2)
    last = g.choose(None, 1) if g.opset >= 12 else None
    operator = g.choose("ArgMax", "ArgMin")
    return g.op(operator, x, axis=axis, keepdims=g.choose(1, 0), select_last_index=last)


@step(1)
def cumulative_sum(g):
    x = g.tensor("fi", range(1, 6))
    return g.op("CumSum", x, g.axis(x), exclusive=g.choose(0, 1), reverse=g.choose(0, 1))
