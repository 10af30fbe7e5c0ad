"""Denormals, NaN and infinity count in the kernels that skip terms or rescale them."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.models import assert_close, normal, ort_answer
from tests.support.native import RUNNABLE_CPUS, Native, agrees
from tests.support.operators import graph
from tests.support.ort_operators import ort_graph

HEADS = "float[1,1,Q,8] q, float[1,1,K,8] k, float[1,1,K,8] v"
SPELLED_OUT = """t = Transpose <perm=[0, 1, 3, 2]> (k) p = MatMul(q, t) s = Add(p, mask)
    w = Softmax(s) {} y = MatMul({}, v)"""
PLAIN = SPELLED_OUT.format("", "w")
NAN_AS_ZERO = SPELLED_OUT.format("bad = IsNaN(w) kept = Where(bad, zero, w)", "kept")
KEYS = 200
QUERIES = (2, 40)  # One for each of the two kernels.


def test_a_forward_step_keeps_log_probabilities_near_minus_90():
    body = "p = Exp(x) s = MatMul(p, w) y = Log(s)"
    native = Native(graph("float[N,4] x", body, {"w": np.full((4, 4), 0.25, "f")}))
    np.testing.assert_allclose(native.run({"x": np.full((1, 4), -90, "f")})["y"], -90, atol=1e-4)


def test_denormal_weights_count_against_large_inputs():
    w, x = normal(6, 5), normal(4, 6, seed=1)
    w[2] *= 1e-40  # An unused input,
    w[:, 3] = 1e-40 * normal(6)  # an unused output,
    w[4, 1] = 1e-40  # and a stray weight.
    x[1], x[2, 2], x[3, 2] = 1e38 * np.eye(6)[2], 1e-40, np.inf
    found = Native(graph("float[N,6] x", "y = MatMul(x, w)", {"w": w})).run({"x": x})["y"]
    np.testing.assert_allclose(found, x.astype(float) @ w, rtol=1e-5, atol=3e-45)


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize(("inputs", "weights"), [(1e-40, 1), (1, 1e-40), (1e-20, 1e-20)])
def test_denormals_count_in_a_convolution(group, inputs, weights):
    x, w = normal(1, 4, 6, 6) * inputs, normal(4, 4 // group, 3, 3) * weights
    model = graph("float[1,4,6,6] x", f"y = Conv <group={group}> (x, w)", {"w": w})
    agrees(model, {"x": x}, tolerance=1e-4)


def operands(queries):
    """The mask hides most keys from every query, and all of them from the first."""
    mask = np.tile(np.where(np.arange(KEYS) < 50, 0, -np.inf).astype("f"), (queries, 1))
    mask[0] = -np.inf
    k, v = (normal(1, 1, KEYS, 8, seed=seed) for seed in (1, 2))
    return {"q": normal(1, 1, queries, 8), "k": k, "v": v, "mask": mask}


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_attention_keeps_tiny_weights_and_values_of_any_size(cpu):
    native = Native(graph(f"{HEADS}, float[Q,K] mask", PLAIN), cpu)
    for queries in QUERIES:
        for peak_key in (0, KEYS - 1):
            for size, penalty in (1, -90), (1e30, -80), (1e37, -1), (1e-40, 0):
                feed = operands(queries)
                feed["q"][:], feed["mask"][:], feed["v"][:] = 0, penalty, size / 8
                feed["mask"][:, peak_key] = feed["v"][:, :, peak_key] = 0
                others = (KEYS - 1) * np.exp(penalty)
                expected = size / 8 * others / (1 + others)
                np.testing.assert_allclose(native.run(feed)["y"], expected, rtol=1e-3)


def spoiled(feed):
    """Copies with one NaN or infinity: in a query, or in a key or value that is seen or hidden."""
    for name, position in ("q", 0), ("q", 1), ("k", 3), ("k", -1), ("v", 3), ("v", -1):
        for number in (np.nan, np.inf):
            changed = feed[name].copy()
            changed[..., position, 2] = number
            yield feed | {name: changed}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("body", [PLAIN, NAN_AS_ZERO, "y = Attention(q, k, v, mask)"])
def test_attention_passes_on_nan_as_the_standard_does(body):
    model = graph(f"{HEADS}, float[Q,K] mask", body, {"zero": 0.0}, opset=23)
    native, reference = Native(model), ReferenceEvaluator(model)
    assert "attention" in native.kernels(operands(2))
    for queries in QUERIES:
        for feed in spoiled(operands(queries)):
            assert_close(native.run(feed), {"y": reference.run(None, feed)[0]})


@pytest.mark.parametrize(
    "call",
    [
        "y = ms.MultiHeadAttention <num_heads=1, unidirectional=1> (q, k, v)",
        """y, pk, pv = ms.GroupQueryAttention <num_heads=1, kv_num_heads=1, local_window_size=4>
            (q, k, v, , , last, total)""",
    ],
)
def test_onnx_runtimes_attention_operators_pass_on_nan(call):
    inputs = ", ".join(f"float[1,20,8] {name}" for name in "qkv")
    model = ort_graph(inputs, call, {"last": np.int32([19]), "total": np.int32(20)})
    native = Native(model)
    for name in "qkv":
        feed = {each: normal(1, 20, 8, seed=seed) for seed, each in enumerate("qkv")}
        feed[name][0, 9, 2] = np.nan
        expected = ort_answer(model, feed)
        if name == "q":  # ONNX Runtime's GroupQueryAttention gives that query zeros.
            expected["y"][0, 9] = np.nan
        assert_close(native.run(feed), expected)


def test_a_product_that_picks_columns_spreads_nan_along_its_row():
    x, turn = normal(4, 6), np.roll(np.diag(np.float32([1, 1, 1, -1, -1, -1])), 3, 0)
    x[1, 2], x[2, 4], x[3, :2] = np.nan, np.inf, -np.inf
    native = agrees(graph("float[N,6] x", "y = MatMul(x, turn)", {"turn": turn}), {"x": x})
    assert "matmul" not in native.kernels({"x": x})
