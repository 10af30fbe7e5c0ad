import numpy as np
import pytest

from onnxkiln.graph.analysis.raw_inputs import layers_unfit_for_int8
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, normal

LAST = "[last] y = MatMul(h, w)"


def unfit(body, samples=(), w=None):
    text = f"(float[N,8] x, int64[N] ids, int64[N,8] counts) => (float[N,8] y) {{ {body} }}"
    constants = {"w": normal(8, 8) if w is None else w, "b": normal(8), "tall": normal(16, 8)}
    return layers_unfit_for_int8(read_model(build(text, constants)), samples)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("[first] p = MatMul(x, w)  h = Relu(p)", {"first"}),
        ("c = Sub(x, b)  n = LayerNormalization(c, b)  [first] h = Gemm(n, w, b)", {"first"}),
        ("f = Cast <to = 1> (counts)  [first] h = MatMul(f, w)", {"first"}),
        ("[first] p = MatMul(x, w)  h = Add(p, x)  [more] q = MatMul(p, w)", {"first", "last"}),
        ("[first] p = MatMul(x, w)  s = Add(p, x)  h = LayerNormalization(s, b)", {"first"}),
        (
            "e = Gather(w, ids)  j = Concat <axis = 1> (e, x)  [first] h = MatMul(j, tall)",
            {"first"},
        ),
        ("e = Gather(w, ids)  [first] h = MatMul(e, w)", set()),
    ],
)
def test_the_layers_that_raw_numbers_reach_are_unfit(body, expected):
    assert unfit(f"{body}  {LAST}") == expected


def test_samples_show_whether_the_columns_are_even():
    body, x = f"[first] h = MatMul(x, w)  {LAST}", normal(4, 8)
    assert unfit(body, [{"x": x, "ids": np.array([0, 1, 1, 7000])}]) == set()
    assert unfit(body, [{"x": x}, {"x": x * np.float32([1, 1, 1, 1e3, 1, 1, 1, 1])}]) == {"first"}


def test_a_model_of_one_layer_is_judged_by_its_weights():
    body, w = f"h = Identity(x)  {LAST}", normal(8, 8)
    assert unfit(body, w=w) == set()
    w[3] /= 1e4
    assert unfit(body, w=w) == {"last"}
    w[3] = 0
    assert unfit(body, w=w) == {"last"}
