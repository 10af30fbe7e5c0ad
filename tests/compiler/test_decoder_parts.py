"""The parts of a decoder as exporters spell them out."""

import numpy as np
import pytest

from tests.support.models import normal
from tests.support.native import agrees
from tests.support.operators import feed, graph

pytestmark = pytest.mark.usefixtures("guard_pages")

STEPS = [{"B": 2, "S": 19, "P": 0}, {"B": 1, "S": 1, "P": 101}, {"B": 1, "S": 3, "P": 4}]
ROTARY = "float[B,3,S,32] x, float[S,32] cos, float[S,32] sin"
TURN = "a = Mul(x, cos) b = Mul(turned, sin) y = Add(a, b)"
HALF_TURN = np.kron([[0, 1], [-1, 0]], np.eye(16)).astype(np.float32)
NEIGHBOUR_TURN = np.kron(np.eye(16), [[0, 1], [-1, 0]]).astype(np.float32)


def kernels(inputs, body, constants=None):
    model = graph(inputs, body, constants)
    feeds = [feed(model, sizes) for sizes in STEPS]
    return agrees(model, *feeds, tolerance=2e-5).kernels(feeds[0])


def test_rotary_by_slices_is_one_pass():
    body = f"""low = Slice(x, zero, half, last) high = Slice(x, half, end, last)
        flipped = Neg(high) turned = Concat <axis=-1> (flipped, low) {TURN}"""
    assert kernels(ROTARY, body, {"zero": [0], "half": [16], "end": [32], "last": [-1]}) == ["map"]


@pytest.mark.parametrize("matrix", [HALF_TURN, NEIGHBOUR_TURN, HALF_TURN[None, None]])
def test_rotary_by_a_signed_permutation_multiplies_no_matrices(matrix):
    assert kernels(ROTARY, f"turned = MatMul(x, matrix) {TURN}", {"matrix": matrix}) == ["reduce"]


@pytest.mark.parametrize("changes", [{(16, 0): -1.0001}, {(3, 0): 1}, {(3, 0): 1, (17, 1): 0}])
def test_a_matrix_that_is_nearly_a_signed_permutation_is_multiplied(changes):
    matrix = HALF_TURN.copy()
    for place, number in changes.items():
        matrix[place] = number
    assert kernels(ROTARY, "y = MatMul(x, matrix)", {"matrix": matrix}) == ["matmul"]


def test_a_normalized_gated_mlp_is_one_reduction_and_three_products():
    body = """squares = Pow(x, two) power = ReduceMean(squares, last) lifted = Add(power, epsilon)
        root = Sqrt(lifted) inverse = Reciprocal(root) unit = Mul(x, inverse) h = Mul(gain, unit)
        gate = MatMul(h, w1) soft = Sigmoid(gate) silu = Mul(gate, soft) up = MatMul(h, w2)
        gated = Mul(silu, up) down = MatMul(gated, w3) y = Add(x, down)"""
    constants = {"two": 2.0, "last": [-1], "epsilon": 1e-5, "gain": normal(24)}
    constants |= {"w1": normal(24, 70), "w2": normal(24, 70, seed=1), "w3": normal(70, 24)}
    assert kernels("float[B,S,24] x", body, constants) == ["reduce", *["matmul"] * 3]


def test_grouped_attention_copies_the_cache_once_and_not_for_each_head():
    repeat = """y{0} = Concat <axis=2> (p{1}, {1}) {1}5 = Unsqueeze(y{0}, two)
        {1}6 = Expand({1}5, thrice) {1}7 = Reshape({1}6, heads)"""
    body = f"""batch = Shape <end=1> (q) new = Shape <start=2, end=3> (q)
        old = Shape <start=2, end=3> (pk) all = Add(old, new)
        heads = Concat <axis=0> (batch, six, all, eight)
        {repeat.format(1, "k")} {repeat.format(2, "v")}
        square = Concat <axis=0> (new, all) hidden = Expand(lowest, square)
        next = Add(old, one) diagonal = Squeeze(next) mask = Trilu(hidden, diagonal)
        keys = Transpose <perm=[0, 1, 3, 2]> (k7) products = MatMul(q, keys)
        scaled = Mul(products, scale) scores = Add(scaled, mask) weights = Softmax(scores)
        y = MatMul(weights, v7)"""
    inputs = "float[B,6,S,8] q, " + ", ".join(
        f"float[B,2,S,8] {name}, float[B,2,P,8] p{name}" for name in "kv"
    )
    constants = {"one": [1], "two": [2], "six": [6], "eight": [8], "thrice": [1, 1, 3, 1, 1]}
    steps = kernels(inputs, body, constants | {"lowest": -np.inf, "scale": 0.35})
    # Each cache in two pieces, and the mask in the layout of each kernel.
    assert steps == [*["map"] * 5, "decode", "map", "attention"]
