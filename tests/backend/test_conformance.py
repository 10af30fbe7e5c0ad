"""The operator cases that come with the onnx package: each passes, or is a listed refusal."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnxkiln import UnsupportedError, backend

_LINES = (Path(__file__).parent / "refused.txt").read_text().splitlines()
REFUSED = {line for line in _LINES if line and not line.startswith("#")}
# Lower this when a refusal goes. It rises only with the cases of a new release of onnx.
MOST_REFUSED = 41
SHARDS = 10


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def run(case):
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        results = prepared.run([as_array(value) for value in inputs])
        for got, want in zip(results, map(as_array, outputs), strict=True):
            assert_same(got, want, case)


def assert_same(got, want, case):
    if want is None or isinstance(want, list):
        assert type(got) is type(want)
        for pair in zip(got or (), want or (), strict=True):
            assert_same(*pair, case)
        return
    want = want.astype(object) if want.dtype.kind == "U" else want
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if case.name.startswith("test_bernoulli"):  # It expects one particular draw.
        assert np.isin(got, (0, 1)).all()
    elif "float" in want.dtype.name:
        # The standard's own runner allows bfloat16 two units in its last place.
        rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
        # These expect the 2e-7 that NumPy's float32 transform gives where the exact result is 0.
        atol = 1e-6 if case.name.startswith("test_dft_inverse") else case.atol
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)


def fault(case):
    try:
        run(case)
    except UnsupportedError as error:
        return None if case.name in REFUSED else f"newly refused: {error}"
    except Exception as error:
        return repr(error)
    return "it passes now, so take it out of refused.txt" if case.name in REFUSED else None


@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SHARDS))]
)
def test_each_case_passes_or_is_a_listed_refusal(cases, shard):
    faults = {case.name: found for case in cases[shard::SHARDS] if (found := fault(case))}
    assert faults == {}


@pytest.mark.slow
def test_the_list_of_refusals_only_shrinks(cases):
    assert len(cases) >= 2228
    assert {case.name for case in cases} >= REFUSED
    assert len(REFUSED) <= MOST_REFUSED
