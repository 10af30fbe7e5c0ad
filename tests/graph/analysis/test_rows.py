"""Whether the rows of a batch are independent. Every proof is also tried on ONNX Runtime."""

import numpy as np
import pytest

from onnxkiln.graph.analysis.rows import rows_dependent
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.support.models import assert_close, build, minilm_path, normal, ort_answer
from tests.support.traps import trap

CONSTANTS = {
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "s0": 0,
    "s1": 1,
    "back": [-1],
    "start": [-(2**62)],
    "rows": [-1, 4],
    "whole": [-1, 4, 4],
    "columns": [4, -1],
    "ones": [1, 1],
    "w": normal(4, 4),
    "kernel": normal(2, 4, 3),
    "token": normal(1, 1, 4),
    "cell": normal(1, 8, 4),
    "state": normal(1, 8, 2),
    "cube": normal(4, 4, 4),
    "wider": np.float32([1, 1, 2]),
    "taller": np.float32([1.125, 1, 2]),
}

INDEPENDENT = [
    "m = MatMul(x, w) a = Add(m, x) y = Softmax(a)",
    "t = Transpose <perm = [0, 2, 1]> (x) y = MatMul(x, t)",
    "y = MatMul(w, x)",
    "r = Reshape(x, rows) g = Gemm(r, w) y = Reshape(g, whole)",
    "c = Conv(x, kernel) p = GlobalAveragePool(c) y = Flatten(p)",
    "t = Transpose(x) s = ReduceSum <keepdims = 0> (t, i0) y = Transpose(s)",
    """s = Shape <end = 1> (x) t = Concat <axis = 0> (s, ones) e = Expand(token, t)
    y = Concat <axis = 1> (e, x)""",
    "a = ArgMax <axis = 1> (x) y = Gather(w, a)",
    "a = Slice(x, i0, i2, i1) y = CumSum(a, s1)",
    """t = Transpose <perm = [1, 0, 2]> (x) o, h = LSTM <hidden_size = 2> (t, cell, state)
    y = Squeeze(h, i0)""",
    'y = Einsum <equation = "bij,jk->bik"> (x, w)',
    'y = Resize(x, "", wider)',
]

DEPENDENT = [
    ("y = Softmax <axis = 0> (x)", "Softmax"),
    ("m = ReduceMean <axes = [0]> (x) y = Sub(x, m)", "ReduceMean"),
    ("m = ReduceMax(x) y = Div(x, m)", "ReduceMax"),
    ("y = CumSum(x, s0)", "CumSum"),
    ("y = Slice(x, back, start, i0, back)", "Slice"),
    ("s = Shape <end = 1> (x) n = Cast <to = 1> (s) y = Div(x, n)", "Cast"),
    ("f = Flatten(x) t = Transpose(f) y = MatMul(f, t)", "MatMul"),
    ("r = Reshape(x, columns) s = Softmax <axis = 0> (r) y = Reshape(s, whole)", "Reshape"),
    ("t = Transpose <perm = [1, 0, 2]> (x) y = Add(x, t)", "Add"),
    ("y = Concat <axis = 0> (x, x)", "Concat"),
    ("y = Reshape(x, rows)", 'output "y"'),
    ("y = Transpose <perm = [1, 0, 2]> (x)", 'output "y"'),
    ("n = RandomNormalLike(x) y = Add(x, n)", "random"),
]


def model_of(body, rows="N"):
    return build(f"(float[{rows},4,4] x) => (float[] y) {{ {body} }}", CONSTANTS)


def verdict(source):
    model = read_model(source)
    clean_up(model)
    return rows_dependent(model)


@pytest.mark.parametrize("body", INDEPENDENT, ids=range(len(INDEPENDENT)))
def test_independent_rows_are_proved(body):
    assert verdict(model_of(body)) is None
    assert verdict(model_of(body, rows=4)) is None
    x = normal(3, 4, 4)
    alone = [ort_answer(model_of(body), {"x": row[None]})["y"] for row in x]
    assert_close(ort_answer(model_of(body), {"x": x}), {"y": np.concatenate(alone)})


@pytest.mark.parametrize(("body", "cause"), DEPENDENT, ids=range(len(DEPENDENT)))
def test_the_node_that_mixes_rows_is_named(body, cause):
    assert cause in verdict(model_of(body))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, cube)",
        "y = Softmax <axis = 0> (x)",
        "y = Transpose(x)",
        'y = Resize(x, "", taller)',
    ],
)
def test_a_fixed_batch_is_not_mistaken_for_another_axis(body):
    assert verdict(model_of(body, rows=4)) is not None


def test_an_input_without_rows_is_shared():
    text = "(float[N,4] x, float[4] gain, float heat) => (float[N,4] y) { y = Sum(x, gain, heat) }"
    assert verdict(build(text)) is None


def test_dynamic_quantization_mixes_rows():
    assert "DynamicQuantizeLinear" in verdict(trap("batch_dependent_quantization").model)


def test_a_real_transformer_keeps_rows_apart():
    assert verdict(minilm_path()) is None
