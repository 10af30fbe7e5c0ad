import math

import numpy as np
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
}


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vector_functions_stay_within_their_error_bound(name, cpu):
    every_exponent = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(np.float32)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.9, 1e-45]
    x = np.concatenate([every_exponent, np.linspace(-10, 10, 100_001), special], dtype=np.float32)
    native = Native(build(f"(float[N] x) => (float[N] y) {{ y = {name}(x) }}"), cpu)
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](x.astype(np.float64))
        exact = np.where(np.isinf(exact.astype(np.float32)), exact * np.inf, exact)
    np.testing.assert_allclose(native.run({"x": x})["y"], exact, rtol=4e-7, atol=3e-45)
