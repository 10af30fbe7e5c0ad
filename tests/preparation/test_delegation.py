"""With `auto`, nodes that the native engine lacks become steps that call ONNX Runtime."""

import io
import mmap

import numpy as np
import pytest

import onnxkiln
from onnxkiln import InputError, UnsupportedError
from onnxkiln.base.cpu import host_cpu
from onnxkiln.compiler.build import compile_model
from onnxkiln.engine.program import Program
from onnxkiln.graph.io.read import read_model
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import request

MICROSOFT = {"com.microsoft": 1}
SQUARE = "(float[N,4,4] x) => (float[N,4,4] y)"
GRAPHS = {
    "one node": (f"{SQUARE} {{ a = Abs(x) b = com.microsoft.Inverse(a) y = Add(b, x) }}", [1]),
    "two apart": (
        f"{SQUARE} {{ a = com.microsoft.Inverse(x) b = Neg(a) y = com.microsoft.Inverse(b) }}",
        [1, 1],
    ),
    "float16": (
        f"""{SQUARE} {{ a = Cast<to = 10>(x) b = com.microsoft.Inverse(a) y = Cast<to = 1>(b) }}""",
        [1],
    ),
    "a weight and sizes that ONNX Runtime does not infer": (
        """(float[N,4,4] x) => (float[A,B] y) { a = Flatten<axis = 2>(x)
        b = com.microsoft.CDist<metric = "sqeuclidean">(a, w) y = Relu(b) }""",
        [2],
    ),
    "inside a branch": (
        f"""{SQUARE} {{ total = ReduceSum<keepdims = 0>(x) test = Greater(total, zero)
        y = If(test) <then_branch = t () => (float[N,4,4] a) {{ a = com.microsoft.Inverse(x) }},
            else_branch = e () => (float[N,4,4] b) {{ b = Neg(x) }}> }}""",
        [1],
    ),
    "a loop that carries a sequence": (
        """(float[N,4,4] x) => (float[A,4,4] y) { e = SequenceEmpty() a = Abs(x)
        all = Loop(three, "", e) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t)
            { d = Identity(c) t = SequenceInsert(s, a) }>
        joined = ConcatFromSequence<axis = 0>(all) y = Neg(joined) }""",
        [3],
    ),
}
WEIGHTS = {"w": normal(5, 4), "zero": np.float32(0), "three": np.int64(3)}


def compiled(model):
    file = io.BytesIO()
    compilation = compile_model(read_model(model), file, cpu=host_cpu(), delegates=True)
    image = mmap.mmap(-1, file.tell())
    image.write(file.getvalue())
    return Program(memoryview(image)), compilation


@pytest.mark.parametrize("case", GRAPHS)
def test_the_steps_give_what_onnx_runtime_gives(case):
    text, group_sizes = GRAPHS[case]
    model = build(text, {name: w for name, w in WEIGHTS.items() if name in text}, domains=MICROSOFT)
    program, compilation = compiled(model)
    assert [len(step.nodes) for step in compilation.delegated] == group_sizes
    for x in (normal(3, 4, 4) + 4 * np.eye(4, dtype="f4"), -np.eye(4, dtype="f4")[None]):
        assert_close(program.run(request({"x": x}), 2), ort_answer(model, {"x": x}), 2e-3)


def test_an_error_of_a_step_names_its_node():
    text = "(float[N] x, int32 axis) => (float[A,B] y) { y = com.microsoft.ExpandDims(x, axis) }"
    program, _ = compiled(build(text, domains=MICROSOFT))
    with pytest.raises(InputError, match="ExpandDims"):
        program.run(request({"x": normal(3), "axis": np.int32(7)}), 2)


def test_what_onnx_runtime_lacks_too_is_refused():
    model = build(f"{SQUARE} {{ y = com.microsoft.Unheard(x) }}", domains=MICROSOFT)
    with pytest.raises(UnsupportedError, match="Unheard: the operator is not supported"):
        compiled(model)


@pytest.mark.slow
def test_auto_keeps_the_rest_native_and_names_the_step(empty_cache, tmp_path):
    model = build(
        """(float[2048,1024] x) => (float[4,4] y) {
            a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) d = Tanh(c) e = MatMul(d, thin)
            f = Transpose(e) g = MatMul(f, e) y = com.microsoft.Inverse(g) }""",
        {"w": normal(1024, 1024) / 32, "thin": normal(1024, 4)},
        domains=MICROSOFT,
    )
    inputs = {"x": normal(2048, 1024)}
    report = onnxkiln.prepare(model, tmp_path / "model.kiln")
    assert (report.target, report.check.status) == ("native", "passed")
    assert [step.name for step in report.delegated] == ["com.microsoft.Inverse"]
    with onnxkiln.load(tmp_path / "model.kiln", prepare=False) as session:
        assert session.report.delegated == report.delegated
        assert_close(session.run(inputs), ort_answer(model, inputs), 1e-4)
    for whole in (model, tmp_path / "model.kiln"):
        with pytest.raises(UnsupportedError, match="Inverse"):
            onnxkiln.load(whole, target="native")


@pytest.mark.slow
def test_auto_uses_ort_where_the_steps_take_most_of_the_time(empty_cache):
    text = (
        "(float[8,200,200] x) => (float[8,200,200] y) { a = com.microsoft.Inverse(x) y = Neg(a) }"
    )
    with onnxkiln.load(build(text, domains=MICROSOFT), tolerance=1.0) as session:
        assert session.target == "ort"
        assert "most of the time" in session.report.fallback
        assert "Inverse" in session.report.fallback
