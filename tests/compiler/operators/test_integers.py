"""Integer operators near the limits of their types, against Python's unbounded integers.

Wherever the true result fits, it is the result: nothing wraps on the way, or passes through floats.
"""

import math
from fractions import Fraction

import numpy as np
import pytest

from onnxkiln import InputError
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
        ("ReduceL2", [3 * (2**58 + 1), 4 * (2**58 + 1)], 5 * (2**58 + 1)),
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


@pytest.mark.parametrize(
    "bounds",
    [
        (0, 5, 2**63 - 1),
        (5, 0, -(2**63)),
        (-(2**63), 2**63 - 1, 2**62),
        (2**63 - 1, -(2**63), -(2**63) + 1),
        (2**63 - 1, -(2**63), 1),
        (2**63 - 4, 2**63 - 1, 2),
    ],
)
def test_a_range_of_int64_does_not_overflow(answer, bounds):
    start, limit, delta = np.int64(bounds)
    assert answer("y = Range(a, b, c)", a=start, b=limit, c=delta) == list(range(*bounds))


def test_a_range_up_to_a_size_takes_a_huge_step():
    body = "n = Size(x) y = Range(zero, n, step)"
    native = Native(graph("float[N] x", body, {"zero": 0, "step": 2**63 - 1}))
    assert [native.run({"x": np.zeros(n, "f")})["y"].tolist() for n in (0, 9)] == [[], [0]]


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_norms_of_any_size_are_exact(dtype):
    rng, high = np.random.default_rng(0), np.iinfo(dtype).max
    x = rng.integers(high // 3, size=(500, 9), dtype=dtype) >> rng.integers(
        64, size=(500, 1), dtype=dtype
    )
    x[::2, 1:], x[::4, 1], x[0, 0] = 0, 1, high
    native = Native(graph(f"{dtype}[N,M] x", "y = ReduceL2 <keepdims=0> (x, axes)", {"axes": [1]}))
    expected = [math.isqrt(sum(n * n for n in row)) for row in x.tolist()]
    assert native.run({"x": x})["y"].tolist() == expected


def test_gemm_with_fractions_rounds_only_its_result(answer):
    body = "y = Gemm <alpha=0.5, beta=0.25, transB=1> (a, b, c)"
    a, b, c = [[BIG, BIG + 1], [1, 0], [-3, 0]], [[1, 1]], [[2], [2], [1]]
    assert answer(body, a=a, b=b, c=c) == [[BIG + 1], [1], [-1]]


def test_the_mean_of_a_scatter_does_not_wrap(answer):
    x, updates = [2**63 - 1, -(2**63), 5], [2**63 - 1, BIG, -(2**63) + 1, -8]
    body = 'y = ScatterElements <reduction="mean"> (x, at, updates)'
    found = answer(body, {"at": [0, 0, 1, 2]}, opset=29, x=x, updates=updates)
    assert found == [(2**64 - 2 + BIG) // 3, -(2**63), -2]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod <fmod=1>"])
def test_division_by_zero_is_an_error(answer, operator, dtype):
    a, b = np.full(19, 7, dtype), np.arange(19, dtype=dtype)[::-1]
    with pytest.raises(InputError, match=rf'divided by 0, in node "ratio" \({operator[:3]}\)'):
        answer(f"[ratio] y = {operator} (a, b)", a=a, b=b)


@pytest.mark.parametrize("divisor", ["d = Shape(b)", "d = ReduceSum(b)"])
def test_division_by_zero_in_a_size_is_an_error(divisor):
    body = f"n = Shape(a) {divisor} [ratio] size = Div(n, d) y = ConstantOfShape(size)"
    native, a = Native(graph("float[N] a, int64[M] b", body)), np.zeros(6, "f")
    assert native.run({"a": a, "b": np.ones(2, "i8")})["y"].shape == (3,)
    with pytest.raises(InputError, match=r'divided by 0.*in node "ratio"'):
        native.run({"a": a, "b": np.ones(0, "i8")})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_least_integer_over_minus_one_wraps(answer, dtype):
    a, b = np.array([np.iinfo(dtype).min], dtype), np.array([-1], dtype)
    assert answer("y = Div(a, b)", a=a, b=b) == a.tolist()
    assert answer("y = Mod(a, b)", a=a, b=b) == [0]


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
