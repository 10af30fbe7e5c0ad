import math

import numpy as np
import onnx
import pytest

from tests.support.models import build
from tests.support.native import RUNNABLE_CPUS, Native

FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sin": np.sin,
    "Cos": np.cos,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Expm1": np.expm1,
}


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vector_functions_stay_within_their_error_bound(name, cpu):
    every_exponent = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(np.float32)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.9, 1e-45]
    x = np.concatenate([every_exponent, np.linspace(-10, 10, 100_001), special], dtype=np.float32)
    native = Native(
        build(
            f"(float[N] x) => (float[N] y) {{ y = {name}(x) }}",
            opset=onnx.defs.get_schema(name).since_version,
        ),
        cpu,
    )
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](x.astype(np.float64))
        exact = np.where(np.isinf(exact.astype(np.float32)), exact * np.inf, exact)
    np.testing.assert_allclose(native.run({"x": x})["y"], exact, rtol=4e-7, atol=3e-45)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_sigmoid_has_the_bits_of_its_formula_down_to_the_denormals(cpu):
    special = [0, np.inf, -np.inf, np.nan, 1e-45, 3e38, -3e38]
    x = np.concatenate([np.linspace(-110, 110, 200_001), special], dtype=np.float32)
    text = """(float[N] x) => (float[N] y, float[N] e) {
        y = Sigmoid(x) minus = Neg(x) e = Exp(minus)
    }"""
    found = Native(build(text), cpu).run({"x": x})
    y, finite = found["y"], x > -88.72
    with np.errstate(all="ignore"):
        exact = 1 / (1 + np.exp(-x.astype(np.float64)))
        np.testing.assert_array_equal(y[x < -20], (1 / found["e"])[x < -20])
    np.testing.assert_allclose(y[finite], exact[finite], 4e-7, 3e-45)
    assert (y[finite] > 0).all() and (y[x > 20] == 1).all() and np.isnan(y[np.isnan(x)]).all()


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_powers_and_remainders_are_those_of_c(cpu):
    body = "power = Pow(a, b)  rest = Mod <fmod = 1> (a, b)"
    native = Native(
        build(f"(float[N] a, float[N] b) => (float[N] power, float[N] rest) {{ {body} }}"), cpu
    )
    special = [0, -0.0, 1, -1, 2, 3, 10, 0.1, 0.3, 1 + 2**-23, np.inf, -np.inf, np.nan, 1e-45, 3e38]
    spread = np.arange(0, 2**32, 20_000_003, dtype=np.uint32).view(np.float32)
    values = np.concatenate(
        [special, spread[~np.isnan(spread)], np.linspace(-30, 30, 150)], dtype=np.float32
    )
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    found = native.run({"a": a, "b": b})
    with np.errstate(all="ignore"):
        power, rest = np.power(a, b, dtype=np.float64).astype(np.float32), np.fmod(a, b)
    np.testing.assert_allclose(found["power"], power, rtol=1.2e-7, atol=2e-45)
    np.testing.assert_array_equal(found["power"][power == 1000], 1000)
    np.testing.assert_array_equal(found["rest"], rest)
