"""Mixtures of experts, against ONNX Runtime."""

import numpy as np
import pytest

from onnxkiln import UnsupportedError
from tests.support.models import assert_close, normal, ort_answer
from tests.support.native import Native, agrees, request
from tests.support.ort_operators import levels, ort_graph

pytestmark = pytest.mark.usefixtures("guard_pages")

EXPERTS, WIDTH, HIDDEN = 5, 64, 96
INPUTS = f"float[B,S,{WIDTH}] x, float[T,{EXPERTS}] scores"
SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1'


def feeds():
    """One token, a few, enough for several groups an expert, and all with the same experts."""
    found = [
        {"x": normal(b, s, WIDTH, seed=1), "scores": normal(b * s, EXPERTS, seed=2)}
        for b, s in ((1, 1), (2, 3), (1, 150))
    ]
    return [*found, found[-1] | {"scores": found[-1]["scores"] / 99 + np.float32([0, 1, 0, 0, 2])}]


def float_model(attributes, hidden=HIDDEN):
    columns = hidden * (2 if "swiglu" in attributes else 1)
    weights = {
        "up": normal(EXPERTS, columns, WIDTH) / 8,
        "up_bias": normal(EXPERTS, columns),
        "down": normal(EXPERTS, WIDTH, hidden) / 8,
        "down_bias": normal(EXPERTS, WIDTH),
    }
    node = f"y0 = ms.MoE<{attributes}>(x, scores, up, up_bias, down, down_bias)"
    return ort_graph(INPUTS, node, weights)


@pytest.mark.parametrize(
    "attributes",
    [
        f"k = 2, normalize_routing_weights = 1, {SWIGLU}",
        f"k = 3, activation_alpha = 1.7, activation_beta = 1.0, swiglu_limit = 1.5, {SWIGLU}",
        'k = 1, activation_type = "gelu"',
        'k = 5, activation_type = "silu"',
    ],
)
def test_float_experts(attributes):
    agrees(float_model(attributes, hidden=37), *feeds())


def quantized_model(bits, block, zeros, more="", shares=False):
    weights = {}
    for name, columns, depth in (("up", 2 * HIDDEN, WIDTH), ("down", WIDTH, HIDDEN)):
        shape = (EXPERTS, columns, depth // block) if block else (EXPERTS, columns)
        weights[name] = levels(np.uint8, EXPERTS, columns, depth * bits // 8)
        weights[f"{name}_scales"] = (2 + normal(*shape) / 4) / 2**bits / 8
        weights[f"{name}_zeros"] = levels(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8))
        weights[f"{name}_bias"] = normal(EXPERTS, columns)
    operands = "x, scores, up, up_scales, up_bias, down, down_scales, down_bias"
    operands += ', "", "", "", up_zeros, down_zeros' if zeros else ""
    operands += ', "", shares' if shares else ""
    attributes = f"k = 2, expert_weight_bits = {bits}, {SWIGLU}{more}"
    attributes += f", block_size = {block}" if block else ""
    used = {name: x for name, x in weights.items() if name in operands.split(", ")}
    inputs = f"{INPUTS}, float[T,{EXPERTS}] shares" if shares else INPUTS
    return ort_graph(inputs, f"y0 = ms.QMoE<{attributes}>({operands})", used)


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "more", "tolerance"),
    [
        (4, 32, False, ", normalize_routing_weights = 1", 1e-5),
        (4, 16, True, "", 1e-5),
        (4, 0, True, "", 1e-5),
        (8, 0, False, "", 1e-5),
        (2, 32, False, "", 1e-5),
        (4, 32, False, ", accuracy_level = 4", 2e-2),
        (8, 32, True, "", 2e-2),
    ],
)
def test_quantized_experts(bits, block, zeros, more, tolerance):
    agrees(quantized_model(bits, block, zeros, more), *feeds(), tolerance=tolerance)


@pytest.mark.parametrize("normalizes", [0, 1])
def test_the_shares_may_be_given_apart_from_the_scores(normalizes):
    model = quantized_model(4, 32, True, f", normalize_routing_weights = {normalizes}", shares=True)
    agrees(model, feeds()[1] | {"shares": np.abs(normal(6, EXPERTS, seed=3))})


def test_float_experts_can_run_in_int8():
    model, inputs = float_model(f"k = 2, {SWIGLU}"), feeds()[2]
    model.graph.node[0].name = "experts"
    native = Native(model, precision="int8")
    assert native.narrowed == ["experts"]
    assert_close(native.run(inputs), ort_answer(model, inputs), 2e-2)


@pytest.mark.parametrize("model", [float_model("k = 2"), quantized_model(4, 32, False)], ids="fq")
def test_a_token_does_not_depend_on_the_others_and_costs_only_its_experts(model):
    native, many = Native(model), feeds()[2]
    one = {"x": many["x"][:, 7:8], "scores": many["scores"][7:8]}
    assert np.array_equal(native.run(one)["y0"][0, 0], native.run(many)["y0"][0, 7])
    steps = native.program.profile(request(one), 1)
    down = [step.flops for step in steps if step.kernel.startswith("matmul")][-1]
    assert down == 2 * (2 * WIDTH * HIDDEN)


def test_no_tokens_give_no_rows():
    empty = {"x": normal(1, 0, WIDTH), "scores": normal(0, EXPERTS)}
    assert Native(float_model("k = 2")).run(empty)["y0"].shape == (1, 0, WIDTH)


def test_a_router_that_is_not_read_is_refused():
    with pytest.raises(UnsupportedError, match="use_sparse_mixer"):
        Native(float_model("k = 2, use_sparse_mixer = 1"))
