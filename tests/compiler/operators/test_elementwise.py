import numpy as np
import pytest

from onnxkiln import InputError, ModelError
from tests.support.models import ort_answer
from tests.support.native import Native, agrees
from tests.support.operators import EMPTY, SIZES, agrees_at, feed, graph

ACTIVATIONS = (
    "Relu LeakyRelu<alpha=0.3> ThresholdedRelu Elu<alpha=2.0> Selu Celu<alpha=0.5> HardSigmoid "
    "HardSwish Softplus Softsign Mish Sigmoid Shrink<bias=0.2> Sign Round Floor Ceil Reciprocal"
)
EXTREMES = np.array([0, 1e-30, -1e-6, 0.5, -0.5, 2.5, 20, -20, 100, -100, 1e30, -1e30], np.float32)


def each(operators, arguments):
    return " ".join(f"y{n} = {name}({arguments})" for n, name in enumerate(operators.split()))


def test_activations_hold_from_tiny_to_huge():
    model = graph("float[N] x", each(ACTIVATIONS, "x"))
    native = agrees(model, feed(model, {"N": 37}))
    for x in np.split(EXTREMES, len(EXTREMES)):
        for name, want in ort_answer(model, {"x": x}).items():
            got = native.run({"x": x})[name]
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-7, err_msg=f"{name} of {x}")


def test_nan_passes_through_what_picks_or_bounds():
    body = each("Relu Elu Softplus Sign HardSigmoid", "x") + " y8 = Max(c, x) y9 = Clip(x, c, c)"
    results = Native(graph("float[2] x", body, {"c": 1.0})).run({"x": np.float32([np.nan] * 2)})
    assert all(np.isnan(result).all() for result in results.values())


@pytest.mark.parametrize("kind", ["float", "double", "int32", "int64"])
def test_binary_operators_broadcast_free_sizes(kind):
    body = each("Add Sub Mul Min Max Less LessOrEqual Greater GreaterOrEqual Equal", "a, b")
    agrees_at(SIZES + EMPTY, f"{kind}[N,1] a, {kind}[M] b", body)


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint8"])
def test_integer_division_and_remainders_keep_their_signs(kind):
    model = graph(f"{kind}[N,1] a, {kind}[M] b", each("Div Mod Mod<fmod=1>", "a, b"))
    a, b = np.arange(-9, 10)[:, None], np.array([1, 2, 3, 7, -1, -2, -5])
    a, b = (abs(x) if kind == "uint8" else x for x in (a, b))
    native = agrees(model, feed(model, {}, a=a, b=b))
    with pytest.raises(InputError, match="divided by 0"):
        native.run(feed(model, {}, a=a, b=[0]))


@pytest.mark.parametrize("exponent", [1.0, 2.0, 3.0, 7.0, 0.0, 0.5, -0.5, -1.0, -2.0, 1.7])
def test_constant_powers(exponent):
    agrees_at(SIZES[:1], "float[N,M] x", "y = Pow(x, e)", {"e": exponent})


def test_an_exponent_may_add_axes_or_have_another_type():
    agrees_at(SIZES, "float[M] x", "y = Pow(x, e)", {"e": [[2.0]]})
    agrees_at(SIZES, "float[M] x, int64[M] n", "e = Abs(n) y0 = Pow(x, n) y1 = Pow(n, e)")


def test_a_cast_through_float16_rounds():
    body = "h = Cast<to=10>(x) y0 = Cast<to=1>(h) y1 = CastLike(x, h) y2 = Cast<to=9>(x)"
    x = np.float32([1 / 3, 0, 70000])
    y0, y1, y2 = Native(graph("float[3] x", body)).run({"x": x}).values()
    assert y0.tolist() == y1.tolist() == [float(np.float16(1 / 3)), 0, np.inf]
    assert (y1.dtype, y2.tolist()) == (np.float16, [True, False, True])


def test_old_opsets():
    body = "y0 = Clip<min=-1.0, max=2.0>(x) y1 = Dropout<ratio=0.3>(x) y2 = Sum(x, x, x)"
    agrees_at(SIZES, "float[N,M] x", body, opset=7)


@pytest.mark.parametrize("body", ["y = And(x, x)", "y = BitwiseNot(x)", "y = Where(x, x, x)"])
def test_a_wrong_type_is_a_model_error(body):
    with pytest.raises(ModelError, match="float"):
        Native(graph("float[3] x", body))


@pytest.mark.parametrize(
    ("call", "formula"),
    [
        ("Elu <alpha=0.5>", lambda x: 0.5 * np.expm1(x)),
        ("Selu", lambda x: 1.05070102214813 * 1.67326319217681 * np.expm1(x)),
        ("Celu <alpha=2.0>", lambda x: 2 * np.expm1(x / 2)),
    ],
)
def test_exponential_units_keep_their_digits_near_zero(call, formula):
    x = -np.logspace(-30, 2, 200, dtype=np.float32)
    found = Native(graph("float[N] x", f"y = {call} (x)")).run({"x": x})["y"]
    np.testing.assert_allclose(found, formula(x.astype(np.float64)), rtol=1e-6)


@pytest.mark.parametrize(("operator", "slope"), [("Elu", 1), ("Selu", 1.7580993), ("Celu", 1)])
def test_exponential_units_of_constants_keep_their_digits_near_zero(operator, slope):
    tiny = -np.float32([1e-7, 1e-8, 1e-30])
    model = graph("float[1] x", f"e = {operator}(c)  y = Mul(e, x)", {"c": tiny})
    y = Native(model).run({"x": np.float32([1])})["y"]
    np.testing.assert_allclose(y, slope * tiny, rtol=1e-6)
