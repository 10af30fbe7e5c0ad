"""Each small rewrite, and the near misses that it must leave alone.

`cleaned` compares every result with its source on ONNX Runtime, here also on an empty batch.
"""

import numpy as np
import pytest

from tests.support.models import build, normal, ort_answer
from tests.support.rewriting import cleaned

CONSTANTS = {
    **{f"i{n}": [n] for n in range(7)},
    **{f"s{n}": n for n in range(3)},
    "back": [-1],
    "end": [2**63 - 1],
    "start": [-(2**63)],
    "zero": 0.0,
    "one": 1.0,
    "tiny": 1e-8,
    "almost": 1.000005,
    "ones4": np.ones((1, 1, 1, 1), np.float32),
    "yes": True,
    "flat": [-1, 24],
    "keep": [0, 0, 2, 3],
    "rows": [-1, 6],
    "tail": [4, 6],
    "upto4": [0, 1, 2, 3],
    "no_pads": [0] * 6,
    "w": normal(6, 6),
    "b": normal(6),
    "column": normal(4, 1),
}

# The body of a graph from x, which is [N, 4, 6], to y, and the operators that are left of it.
CASES = [
    # Nodes that do nothing.
    ("a = Identity(x) b1 = Dropout(a) c = Cast<to=1>(b1) y = Relu(c)", "Relu"),
    ("y = Cast<to=1>(x)", "Identity"),
    ("a = Add(x, zero) c = Mul(one, a) d = Div(c, one) e = Pow(d, one) y = Relu(e)", "Relu"),
    ("a = Add(x, tiny) y = Mul(a, almost)", "Add Mul"),
    ("a = Sub(zero, x) y = Div(one, a)", "Sub Div"),
    ("y = Mul(x, ones4)", "Mul"),
    ("a = Neg(x) c = Neg(a) d = Relu(c) y = Relu(d)", "Relu"),
    (
        "a = Slice(x, i0, end, i0) c = Pad(a, no_pads) d = Gather<axis=1>(c, upto4) y = Abs(d)",
        "Abs",
    ),
    ("y = Slice(x, back, start, i1, back)", "Slice"),
    ("y = Slice(x, i0, i6, i0)", "Slice"),
    ("s = Shape(x) a = Expand(x, s) c = Reshape(a, s) y = Abs(c)", "Abs"),
    ("a = Abs(x) y = Where(yes, a, x)", "Abs"),
    ("c = Less(x, one) n = Not(c) y = Where(n, x, b)", "Less Where"),
    ("e = Slice(x, i0, i0, i1) a = Concat<axis=1>(e, x) y = Abs(a)", "Abs"),
    ("s = Shape(x) e = Expand(b, s) y = Add(x, e)", "Add"),
    ("s = Shape(x) f = ConstantOfShape<value=float[1]{2}>(s) y = Mul(x, f)", "Mul"),
    ("s = Shape(x) e = Expand(b, s) y = Add(e, b)", "Shape Expand Add"),
    ("a = MaxPool<kernel_shape=[1]>(x) y = Abs(a)", "Abs"),
    ("y = MaxPool<kernel_shape=[1], strides=[2]>(x)", "MaxPool"),
    # Dead and duplicate nodes.
    ("dead = Exp(x) a = Add(x, b) c = Add(b, x) y = Mul(a, c)", "Add Mul"),
    ("a = Sub(x, b) c = Sub(b, x) y = Mul(a, c)", "Sub Sub Mul"),
    ("a = Softmax<axis=1>(x) c = Softmax<axis=2>(x) y = Mul(a, c)", "Softmax Softmax Mul"),
    # Constants and shapes.
    ("t = Transpose(w) e = Exp(t) c = Softmax(e) y = MatMul(x, c)", "MatMul"),
    ("s = Shape(x) g = Gather(s, s2) c = Cast<to=1>(g) r = Sqrt(c) y = Div(x, r)", "Div"),
    (
        "s = Shape(x) n = Slice(s, i0, i1) t = Concat<axis=0>(n, i6, i4) y = Reshape(x, t)",
        "Reshape",
    ),
    (
        "s = Shape(x) n = Slice(s, i0, i1) m = Mul(n, i4) "
        "t = Concat<axis=0>(m, i6) y = Reshape(x, t)",
        "Reshape",
    ),
    (
        "s = Shape(x) g = Gather(s, s0) u = Unsqueeze(g, i0) y = Expand(one, u)",
        "Shape Gather Expand",
    ),
    (
        "s = Shape(x) n = Slice(s, i0, i1) t = Concat<axis=0>(i2, n, tail) y = Expand(x, t)",
        "Expand",
    ),
    # Chains.
    ("a = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[0,2,1]>(a)", "Transpose"),
    ("a = Transpose<perm=[1,2,0]>(x) r = Relu(a) y = Transpose<perm=[2,0,1]>(r)", "Relu"),
    ("a = Transpose(x) r = Softmax(a) y = Transpose(r)", "Transpose Softmax Transpose"),
    ("a = Reshape(x, keep) y = Reshape(a, flat)", "Reshape"),
    ("a = Unsqueeze(x, i1) c = Squeeze(a, i1) y = Abs(c)", "Abs"),
    ("a = Unsqueeze(x, i1) y = Unsqueeze(a, back)", "Unsqueeze"),
    ("a = Slice(x, i1, end, i0) y = Slice(a, i1, i3, back)", "Slice"),
    ("a = Slice(x, back, start, i2, back) y = Slice(a, i1, end, back, i2)", "Slice"),
    ("a = Slice(x, i1, end, i0) y = Slice(a, i1, end, i0)", "Slice Slice"),
    ("p, q = Split<axis=1>(x) a = Concat<axis=-2>(p, q) y = Abs(a)", "Abs"),
    ("p, q = Split<axis=1>(x) y = Concat<axis=1>(q, p)", "Split Concat"),
    ("p, q = Split<axis=1>(x) y = Concat<axis=2>(p, q)", "Split Concat"),
    ("a = Concat<axis=1>(x, x) y = Concat<axis=-2>(a, x)", "Concat"),
    ("a = Cast<to=11>(x) c = Cast<to=1>(a) y = Abs(c)", "Abs"),
    ("a = Cast<to=6>(x) y = Cast<to=1>(a)", "Cast Cast"),
    ("y = CastLike(x, b)", "Identity"),
    # Gemm.
    ("r = Reshape(x, rows) m = MatMul(r, w) y = Add(b, m)", "Reshape Gemm"),
    ("m = MatMul(x, w) y = Add(m, b)", "MatMul Add"),
    ("r = Reshape(x, rows) t = Transpose(r) y = MatMul(t, r)", "Reshape Gemm"),
    ("r = Reshape(x, rows) m = MatMul(r, w) y = Add(m, m)", "Reshape MatMul Add"),
]


@pytest.mark.parametrize(("body", "left"), CASES, ids=range(len(CASES)))
def test_what_is_left(body, left):
    model = build(f"(float[N,4,6] x) => (float[] y) {{ {body} }}", CONSTANTS)
    assert cleaned(model, sizes=(0, 1, 7)).operators == left.split()


def test_a_float16_round_trip_is_not_removed():
    model = build("(float[N] x) => (float[N] y) { a = Cast<to=10>(x) y = Cast<to=1>(a) }")
    assert cleaned(model, feeds=[]).operators == ["Cast", "Cast"]


def test_a_bias_that_broadcasts_the_product_makes_no_gemm():
    text = "(float[1,6] x) => (float[4,6] y) { m = MatMul(x, w) y = Add(m, column) }"
    assert cleaned(build(text, CONSTANTS)).operators == ["MatMul", "Add"]


def test_axes_that_are_joined_only_to_be_transposed_stay_apart():
    text = """(float[N,3,4,6] x) => (float[N,3,6,4] y) {
        joined = Reshape(x, merged)
        flipped = Transpose <perm = [0, 2, 1]> (joined)
        y = Reshape(flipped, parted)
    }"""
    model = build(text, {"merged": [-1, 4, 6], "parted": [-1, 3, 6, 4]})
    assert cleaned(model, sizes=(0, 2)).operators == ["Transpose"]


def test_a_computed_size_of_zero_still_copies():
    text = """(float[A,B,C] x) => (float[3] y) {
        shape = Shape(x)
        swapped = Gather(shape, order)
        turned = Reshape(x, swapped)
        sizes = Shape(turned)
        y = Cast <to = 1> (sizes)
    }"""
    feeds = [{"x": normal(*shape)} for shape in [(2, 3, 4), (0, 3, 0)]]
    result = cleaned(build(text, {"order": [1, 0, 2]}), feeds=feeds)
    assert ort_answer(result.proto, feeds[1])["y"].tolist() == [3, 3, 0]


def test_an_empty_batch_still_runs_where_only_the_runtime_allowed_it():
    text = """(float[N,M,4] x) => (float[] y) {
        n = Shape <end = 1> (x)
        target = Concat <axis = 0> (n, back)
        y = Reshape <allowzero = 1> (x, target)
    }"""
    assert not cleaned(build(text, CONSTANTS), feeds=[{"x": normal(0, 2, 4)}]).reasons


def test_old_opsets_keep_their_spelling():
    text = """(float[N,4] x) => (float[N,1,4,1] y) {
        a = Unsqueeze <axes = [1]> (x)
        y = Unsqueeze <axes = [3]> (a)
    }"""
    assert cleaned(build(text, opset=7)).operators == ["Unsqueeze"]


def test_a_division_by_zero_is_left_for_the_run():
    text = "(int64[1] x) => (int64[1] y) { q = Div(i1, i0) y = Add(x, q) }"
    assert cleaned(build(text, CONSTANTS), feeds=[]).operators == ["Div", "Add"]


def test_quantized_weights_stay_quantized():
    text = "(float[N,6] x) => (float[N,6] y) { d = DequantizeLinear(q, one) y = MatMul(x, d) }"
    model = build(text, {"q": np.ones((6, 6), np.int8), "one": 0.5})
    assert cleaned(model).operators == ["DequantizeLinear", "MatMul"]
