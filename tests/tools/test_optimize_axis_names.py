"""Other runtimes do not hold axes of one name to one size, so `optimize` must not."""

import pytest

import onnxkiln
from tests.support.models import assert_close, build, normal, ort_answer

BODIES = {
    "a difference of sizes": """s = Shape(a)  t = Shape(b)  d = Sub(t, s)  e = Add(d, ones)
        y = Cast <to = 1> (e)""",
    "an Expand": "t = Shape(b)  y = Expand(a, t)",
    "a slice to the other's length": """s = Shape <end = 1> (a)  y = Slice(b, zero, s)""",
    "a Reshape to the other's rows": """s = Shape <end = 1> (a)  t = Concat <axis = 0> (s, rest)
        y = Reshape(b, t)""",
    "a branch": """s = Size(a)  t = Size(b)  c = Equal(s, t)  y = If(c) <
        then_branch = same () => (float[] p) { p = Neg(b) },
        else_branch = other () => (float[] q) { q = Abs(b) }>""",
}
FLAVOURS = {"plain": {}, "webgpu": {"target": "webgpu"}, "fp16": {"fp16": True}}


@pytest.mark.parametrize("flavour", FLAVOURS.values(), ids=FLAVOURS)
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_the_result_answers_as_the_source_where_axes_of_one_name_differ(tmp_path, body, flavour):
    gives = "float[2]" if "Sub" in body else "float[P,Q]"
    text = f"(float[N,4] a, float[N,4] b) => ({gives} y) {{ {body} }}"
    source = build(text, {"ones": [1, 1], "zero": [0], "rest": [-1]})
    result = onnxkiln.optimize(source, tmp_path / "out.onnx", **flavour)
    inputs = {"a": normal(1, 4), "b": normal(3, 4, seed=1)}
    assert_close(ort_answer(result.path, inputs), ort_answer(source, inputs), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "ort"])
def test_a_default_keeps_its_own_size_beside_an_input_of_the_same_name(target):
    text = "(float[N] x, float[N] w) => (float[M] y) { s = Shape(w)  y = Slice(x, zero, s) }"
    source, x = build(text, {"w": normal(2), "zero": [0]}), normal(5)
    with onnxkiln.load(source, target=target, samples=[{"x": x[:2]}]) as session:
        assert session.run({"x": x})["y"].tolist() == x[:2].tolist()
