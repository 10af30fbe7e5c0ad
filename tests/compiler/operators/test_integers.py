"""Integer operators near the limits of their types, against Python's unbounded integers.

Wherever the true result fits, it is the result: nothing wraps on the way, or passes through floats.
"""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.support.native import Native
from tests.support.operators import graph

WIDE = ["int32", "uint32", "int64", "uint64"]
BIG = 2**62 + 1  # No float holds it.


def declared(name, array):
    kind = {"float32": "float", "float64": "double"}.get(array.dtype.name, array.dtype.name)
    return f"{kind}{list(array.shape) if array.ndim else ''} {name}"


@pytest.fixture(params=["fed", "constant"])
def answer(request):
    """Runs a body on inputs. As constants, they are computed while preparing instead."""

    def run(body, constants=None, opset=18, **inputs):
        inputs = {name: np.asarray(x) for name, x in inputs.items()}
        if request.param == "constant":
            constants, inputs = (constants or {}) | inputs, {}
        names = ", ".join(declared(name, x) for name, x in inputs.items())
        return Native(graph(names, body, constants, opset)).run(inputs)["y"].tolist()

    return run


@pytest.mark.parametrize("dtype", WIDE)
def test_a_mean_does_not_wrap_and_rounds_toward_zero(answer, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high] * 3, [low] * 3, [high, high - 1, 1], [low, high, low], [low + 1, low, 5]]
    rows += [[-7, 3, 3], [7, -3, -3], [6, -1, 0], [-6, 1, 0]] if low else []
    expected = [int(Fraction(sum(row), 3)) for row in rows]
    body = "y = ReduceMean <keepdims=0> (x, axes)"
    assert answer(body, {"axes": [1]}, x=np.array(rows, dtype)) == expected


@pytest.mark.parametrize(
    ("operator", "numbers", "expected"),
    [
        ("ReduceSum", [BIG, BIG, -BIG, 2], BIG + 2),
        ("ReduceProd", [3**20, 3**19, -1], -(3**39)),
        ("ReduceL1", [-BIG, 2], BIG + 2),
        ("ReduceSumSquare", [3**19, -2], 3**38 + 4),
        ("ReduceMax", [BIG, BIG + 2, BIG + 1], BIG + 2),
        ("ReduceL2", [3 * (2**53 + 1), -4 * (2**53 + 1)], 5 * (2**53 + 1)),
        ("ReduceL2", [2 * 40_000**2, 2 * 40_000], 2 * 40_000**2),  # Just below a square.
        ("ReduceL2", [0, 0], 0),
        ("ReduceLogSumExp", [BIG, BIG, BIG, -BIG], BIG + 1),
        ("ReduceLogSumExp", [-5, -5], int(-5 + math.log(2))),
    ],
)
def test_reductions_of_int64(answer, operator, numbers, expected):
    assert answer(f"y = {operator} <keepdims=0> (x)", x=np.int64(numbers)) == expected


@pytest.mark.parametrize("kind", ["int64", "int32", "float32"])
def test_powers_are_exact(answer, kind):
    pairs = [(7, 21), (-3, 39), (-2, 63), (BIG, 1), (BIG, 0), (0, 0), (0, 64), (-1, 65), (1, -3)]
    bases, exponents = zip(*pairs, (-1, -3), (5, -1), strict=True)
    expected = [base ** abs(exponent) for base, exponent in pairs] + [-1, 0]
    assert answer("y = Pow(x, e)", x=np.int64(bases), e=np.array(exponents, kind)) == expected


def test_powers_with_odd_exponents(answer):
    assert answer("y = Pow(x, e)", x=[-1, -1], e=[BIG, BIG + 1]) == [-1, 1]
    assert answer("y = Pow(x, e)", x=[16, 10], e=np.float32([0.5, 2.5])) == [4, 316]
    assert answer("y = Pow(x, e)", {"e": 21}, x=[7]) == [7**21]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Div(x, three)", [BIG // 3, -(BIG // 3), 2]),
        ("y = Mod(x, three)", [BIG % 3, -BIG % 3, 1]),
        ("y = Mod <fmod=1> (x, three)", [BIG % 3, -(BIG % 3), 1]),
        ("y = Max(x, near)", [BIG, BIG - 1, BIG - 1]),
        ("y = Clip(x, , near)", [BIG - 1, -BIG, 7]),
        ("y = Greater(x, near)", [True, False, False]),
        ("y = CumSum(x, zero)", [BIG, 0, 7]),
        ("y = Pad(x, ends, near)", [BIG, -BIG, 7, BIG - 1]),
        ("y = Shrink <bias=2.0> (x)", [BIG - 2, 2 - BIG, 5]),
        ("y = Shrink <bias=1.5> (x)", [BIG - 2, 2 - BIG, 5]),
        ("y = PRelu(x, minus)", [BIG, BIG, 7]),
        ("y = Resize(x, , , six)", [BIG, BIG, -BIG, -BIG, 7, 7]),
        ("y = MatMul(x, picks)", [BIG + 7]),
        ('y = Einsum <equation="i,ij->j"> (x, picks)', [BIG + 7]),
        ("r = Unsqueeze(x, first) y = Gemm <alpha=-1.0> (r, picks)", [[-BIG - 7]]),
        ("t = Concat <axis=0> (next, x) y = ArgMin <keepdims=0> (t)", 2),
        ("t = Concat <axis=0> (x, next) y = ArgMax <keepdims=0> (t)", 3),
        ("t = Concat <axis=0> (x, next) y, at = TopK(t, two)", [BIG + 1, BIG]),
        ("t = Gather(x, zero) u = Add(t, three) y = Range(t, u, step)", [BIG, BIG + 2]),
    ],
)
def test_other_operators_keep_every_bit(answer, body, expected):
    constants = {"three": 3, "near": BIG - 1, "zero": 0, "ends": [0, 1], "minus": [-1], "six": [6]}
    constants |= {"picks": [[1], [0], [1]], "first": [0], "next": [BIG + 1], "two": [2], "step": 2}
    used = {name: x for name, x in constants.items() if name in body}
    assert answer(body, used, x=[BIG, -BIG, 7]) == expected


@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_a_range_may_span_its_whole_type(answer, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    start, limit, delta = np.array([low + 1, high, high // 2], dtype)
    expected = list(range(low + 1, high, high // 2))
    assert answer("y = Range(a, b, c)", a=start, b=limit, c=delta) == expected


def test_integer_products_pass_through_no_float(answer):
    a, b = np.full((1, 1001), 255, np.uint8), np.full((1001, 1), 127, np.int8)
    body = "y = MatMulInteger(a, b, , zero)"
    assert answer(body, {"b": b, "zero": np.int8(-128)}, a=a) == [[1001 * 255 * 255]]
    constants = {"w": np.full((1, 1001, 1, 1), 255, np.uint8)}
    assert answer("y = ConvInteger(a, w)", constants, a=a.reshape(1, -1, 1, 1)) == [
        [[[1001 * 255 * 255]]]
    ]


@pytest.mark.slow
def test_a_position_may_lie_past_two_to_the_31():
    model = graph("uint8[N,M] x", "t = Reshape(x, all) y = ArgMax <keepdims=0> (t)", {"all": [-1]})
    x = np.zeros((2, 2**30 + 5), np.uint8)  # Pages that are only read take no memory.
    x[-1, -3] = 1
    assert Native(model).run({"x": x})["y"] == 2**31 + 7
