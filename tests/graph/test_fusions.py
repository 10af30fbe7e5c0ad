"""Fusions in the forms that exporters write, and their near misses."""

import math

import numpy as np
import pytest

from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.support.models import build, normal
from tests.support.rewriting import cleaned

CONSTANTS = {
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "zero": 0.0,
    "root": math.sqrt(2),
    "inverse": math.sqrt(0.5),
    "rough": 1.414,
    "minus_half": -0.5,
    "cubic": 0.044715,
    "slope": math.sqrt(2 / math.pi),
    "epsilon": 1e-2,
    "last": [-1],
    "middle": [1],
    "both": [1, 2],
    "scale": normal(4),
    "bias": normal(1, 1, 4, seed=1),
    "column": normal(4, 1),
    "deep_half": np.full((1, 1, 1, 1), 0.5, np.float32),
}


def fused(body, opset=23, outputs="float[] y"):
    text = f"(float[N,4,4] x) => ({outputs}) {{ {body} }}"
    return cleaned(build(text, CONSTANTS, opset=opset, ir_version=10))


def centered(axes="last", second=None, square="Pow(c, two)"):
    return f"""m = ReduceMean(x, {axes})  c = Sub(x, m)  s = {square}
        v = ReduceMean(s, {second or axes})  g = Add(epsilon, v)"""


DIVIDED = "d = Sqrt(g)  u = Div(c, d)"
MEAN_SQUARE = "s = Pow(x, two)  v = ReduceMean(s, last)  g = Add(v, epsilon)"
ERF = "a = Div(x, root)  e = Erf(a)  g = Add(e, one)"
TANH = "t = Tanh(i)  g = Add(one, t)  h = Mul(half, x)  y = Mul(h, g)"

FORMS = [
    (f"{centered()} {DIVIDED} t = Mul(u, scale) y = Add(t, bias)", "LayerNormalization"),
    (f"{centered(square='Mul(c, c)')} d = Sqrt(g) y = Div(c, d)", "LayerNormalization"),
    (f"{centered()} r = Pow(g, minus_half) u = Mul(r, c) y = Add(bias, u)", "LayerNormalization"),
    (f"{centered('both')} {DIVIDED} y = Mul(u, two)", "LayerNormalization"),
    (
        f"""{centered()} d = Sqrt(g) r = Reciprocal(d) k = Mul(r, scale) p = Mul(x, k)
        q = Mul(m, k) o = Sub(bias, q) y = Add(p, o)""",
        "LayerNormalization",
    ),
    (f"{centered()} {DIVIDED} y = Mul(u, column)", "LayerNormalization Mul"),
    (f"{centered()} {DIVIDED} t = Add(u, bias) y = Mul(t, scale)", "LayerNormalization Mul"),
    (
        f"{MEAN_SQUARE} d = Sqrt(g) r = Reciprocal(d) u = Mul(x, r) y = Mul(scale, u)",
        "RMSNormalization",
    ),
    (f"{MEAN_SQUARE} d = Sqrt(g) r = Div(one, d) y = Mul(r, x)", "RMSNormalization"),
    (f"{MEAN_SQUARE} d = Sqrt(g) u = Div(x, d) y = Add(u, bias)", "RMSNormalization Add"),
    (f"{ERF} p = Mul(x, g) y = Mul(p, half)", "Gelu"),
    (f"{ERF} h = Mul(x, half) y = Mul(h, g)", "Gelu"),
    ("a = Mul(inverse, x) e = Erf(a) g = Add(one, e) h = Div(g, two) y = Mul(h, x)", "Gelu"),
    (f"p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) i = Mul(slope, r) {TANH}", "Gelu"),
    (
        f"a = Mul(x, slope) p = Mul(cubic, x) q = Mul(p, x) r = Add(q, one) i = Mul(a, r) {TANH}",
        "Gelu",
    ),
    ("a = Add(x, three) c = Clip(a, zero, six) p = Mul(x, c) y = Div(p, six)", "HardSwish"),
    ("h = HardSigmoid <alpha = 0.16666667> (x) y = Mul(x, h)", "HardSwish"),
]

NEAR_MISSES = [
    f"{centered('middle')} d = Sqrt(g) y = Div(c, d)",
    f"{centered(square='Pow(c, six)')} d = Sqrt(g) y = Div(c, d)",
    f"{centered('last', 'middle')} d = Sqrt(g) y = Div(c, d)",
    f"{centered()} d = Sqrt(g) y = Div(x, d)",
    f"{MEAN_SQUARE.replace('Mean(', 'Mean <keepdims = 0> (')} d = Sqrt(g) y = Div(x, d)",
    f"{ERF.replace('root', 'rough')} p = Mul(x, g) y = Mul(p, half)",
    f"{ERF} p = Mul(x, g) y = Mul(p, deep_half)",
    f"{ERF} p = Mul(a, g) y = Mul(p, half)",
    "h = HardSigmoid(x) y = Mul(x, h)",
]


@pytest.mark.parametrize(("body", "left"), FORMS, ids=range(len(FORMS)))
def test_spelled_out_forms_are_recognised(body, left):
    assert fused(body).operators == left.split()


@pytest.mark.parametrize("body", NEAR_MISSES, ids=range(len(NEAR_MISSES)))
def test_near_misses_are_left_alone(body):
    text = f"(float[4,4,4] x) => (float[] y) {{ {body} }}"
    result = cleaned(build(text, CONSTANTS, opset=23, ir_version=10))
    assert not {"LayerNormalization", "RMSNormalization", "Gelu", "HardSwish"} & {*result.operators}


def test_an_old_opset_is_kept_except_for_the_native_compiler():
    body = f"{ERF} p = Mul(x, g) y = Mul(p, half)"
    assert "Gelu needs opset 20" in fused(body, opset=11).reasons
    model = read_model(build(f"(float[N] x) => (float[N] y) {{ {body} }}", CONSTANTS, opset=11))
    clean_up(model, portable=False)
    assert [node.op_type for node in model.graph] == ["Gelu"]


def test_an_inner_value_that_is_an_output_stops_the_fusion():
    result = fused(f"{ERF} p = Mul(x, g) y = Mul(p, half)", outputs="float[] y, float[] e")
    assert "Gelu" not in result.operators
    assert '"e" is also an output' in result.reasons


IMAGE = {
    **{name: normal(4, seed=seed) for seed, name in enumerate(["b", "gain", "shift", "mean"])},
    "variance": np.float32([1, 2, 3, 4]),
    "w": normal(4, 4, 3, 3),
    "grouped": normal(4, 2, 3, 3),
    "channel": normal(4, 1, 1),
    "row": normal(4),
    "matrix": normal(144, 4),
    "two": 2.0,
    "holes": np.float32([1, 0, 1, 1]).reshape(4, 1, 1),
    "lowest": -np.inf,
    "pads": [0, 0, 1, 2, 0, 0, 1, 0],
    "crop": [0, 0, -1, 0, 0, 0, 0, 0],
    "deeper": [0, 1, 0, 0, 0, -1, 0, 0],
    "two_pads": [1, 2],
    "last": [-1],
}
NORM = "y = BatchNormalization <epsilon = 0.1> (c, gain, shift, mean, variance)"
POOL = "kernel_shape = [3, 3]"

IMAGE_CASES = [
    (f"c = Conv(x, w, b) {NORM}", "Conv"),
    (f"c = Conv <group = 2> (x, grouped) {NORM}", "Conv"),
    (f"c = ConvTranspose <group = 2> (x, grouped, b) {NORM}", "ConvTranspose"),
    (f"f = Flatten(x) c = Gemm <alpha = 2.0, beta = 3.0> (f, matrix, b) {NORM}", "Flatten Gemm"),
    (
        "c = Conv(x, w) m = Mul(channel, c) d = Div(m, two) s = Sub(two, d) y = Add(s, channel)",
        "Conv",
    ),
    ("c = Conv(x, w) y = Mul(c, row)", "Conv Mul"),
    ("c = Conv(x, w) y = Div(two, c)", "Conv Div"),
    ("c = Conv(x, w) y = Div(c, holes)", "Conv Div"),
    ("c = Conv(x, w) m = Mul(c, two) y = Add(m, c)", "Conv Mul Add"),
    ("p = Pad(x, pads) y = Conv <pads = [1, 0, 0, 1], strides = [2, 2]> (p, w)", "Conv"),
    ('p = Pad(x, two_pads, "", last) y = Conv(p, w)', "Conv"),
    ("p = Pad(x, pads, two) y = Conv(p, w)", "Pad Conv"),
    ('p = Pad <mode = "reflect"> (x, pads) y = Conv(p, w)', "Pad Conv"),
    ("p = Pad(x, crop) y = Conv(p, w)", "Pad Conv"),
    ("p = Pad(x, deeper) y = Conv(p, w)", "Pad Conv"),
    ('p = Pad(x, pads) y = Conv <auto_pad = "SAME_UPPER"> (p, w)', "Pad Conv"),
    (f"p = Pad(x, pads) y = AveragePool <{POOL}> (p)", "AveragePool"),
    (f"p = Pad(x, pads) y = AveragePool <{POOL}, pads = [1, 0, 0, 0]> (p)", "Pad AveragePool"),
    (f"p = Pad(x, pads, lowest) y = MaxPool <{POOL}> (p)", "MaxPool"),
    (f"p = Pad(x, pads) y = MaxPool <{POOL}> (p)", "Pad MaxPool"),
    (f"p = Pad(x, pads, lowest) m, i = MaxPool <{POOL}> (p) y = Cast<to=1>(i)", "Pad MaxPool Cast"),
]


@pytest.mark.parametrize(("body", "left"), IMAGE_CASES, ids=range(len(IMAGE_CASES)))
def test_what_is_folded_into_convolutions_and_pools(body, left):
    model = build(f"(float[N,4,6,6] x) => (float[] y) {{ {body} }}", IMAGE, opset=18)
    assert cleaned(model).operators == left.split()
