"""The operator cases that come with the onnx package: each passes, or is a listed refusal."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnxkiln import UnsupportedError, backend

REFUSED = set((Path(__file__).parent / "refused.txt").read_text().split())
# Lower this when a refusal goes. It never rises.
MOST_REFUSED = 19
SHARDS = 10
PLAIN_TYPES = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code))
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if is_plain(case.model.graph)]


def is_plain(graph):
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return types <= PLAIN_TYPES and not any(node.domain for node in graph.node)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run(case):
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        results = prepared.run([as_array(value) for value in inputs])
        for got, want in zip(results, map(as_array, outputs), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if case.name.startswith("test_bernoulli"):  # It expects one particular draw.
                assert np.isin(got, (0, 1)).all()
            elif "float" in want.dtype.name:
                # The standard's own runner allows bfloat16 two units in its last place.
                rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol)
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
    assert len(cases) >= 1948
    assert {case.name for case in cases} >= REFUSED
    assert len(REFUSED) <= MOST_REFUSED
