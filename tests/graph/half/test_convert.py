"""Float16 models are judged on `onnx.reference`, whose arithmetic really is float16."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxkiln import InputError, audit, optimize
from onnxkiln.base.specs import Array
from onnxkiln.graph.half.rounding import with_real_rounding
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.operators.indexing import Scatter
from tests.support import traps
from tests.support.fitting import fitted, halved
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.webgpu_graphs import deformable_block, wide_split


def in_float16(model: onnx.ModelProto, inputs: dict[str, Array]) -> dict[str, Array]:
    names = [output.name for output in model.graph.output]
    return dict(zip(names, ReferenceEvaluator(model).run(None, inputs), strict=True))


def weight_bytes(model: onnx.ModelProto) -> int:
    return sum(
        v.const_value.nbytes for g in ir.from_proto(model).graphs() for v in g.initializers.values()
    )


def test_weights_are_halved_behind_float32_inputs_and_outputs() -> None:
    text = """(float[N,64] x) => (float[N,64] h, float[N,64] y) {
        h = MatMul(x, w) r = Relu(h) y = MatMul(r, w)
    }"""
    source, inputs = build(text, {"w": normal(64, 64)}), {"x": normal(3, 64)}
    result, kept = halved(source, [inputs])
    assert kept == {}
    assert weight_bytes(result) * 2 == weight_bytes(source)
    assert (result.graph.input, result.graph.output) == (source.graph.input, source.graph.output)
    assert [node.op_type for node in result.graph.node].count("Cast") == 3
    assert_close(in_float16(result, inputs), ort_answer(source, inputs), 3e-3)


@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize("name", ["fp16_variance_overflow", "fp16_mask_minimum"])
def test_variances_and_masks_survive_although_the_samples_were_harmless(
    name: str, cleaned: bool
) -> None:
    trap = traps.trap(name)
    harmless = {
        key: normal(*array.shape) if array.dtype.kind == "f" else np.ones_like(array)
        for key, array in trap.data[0][0].items()
    }
    result, kept = halved(fitted(trap.model)[0] if cleaned else trap.model, [harmless])
    assert kept
    for inputs, expected in trap.data:
        assert_close(in_float16(result, inputs), expected, 3e-3)


@pytest.mark.parametrize(("gain", "word"), [(300.0, "reaches"), (1e-4, "vanish")])
def test_what_is_measured_out_of_range_stays_float32(gain: float, word: str) -> None:
    text = """(float[8] x) => (float[8] y) {
        [up] a = Mul(x, gain) [again] b = Mul(a, gain) [down] c = Div(b, gain)
        [back] d = Div(c, gain) [last] y = Tanh(d)
    }"""
    source, inputs = build(text, {"gain": gain}), {"x": 2 * normal(8)}
    result, kept = halved(source, [{"x": np.zeros(8, np.float32)}, inputs])
    assert word in kept["again"] and word in kept["down"] and "last" not in kept
    assert_close(in_float16(result, inputs), ort_answer(source, inputs), 5e-3)


def test_an_epsilon_still_guards_a_row_of_zeros() -> None:
    text = """(float[2,4] x) => (float[2,4] y) {
        squares = Mul(x, x) mean = ReduceMean<axes=[1]>(squares) guarded = Add(mean, epsilon)
        root = Sqrt(guarded) inverse = Reciprocal(root) y = Mul(x, inverse)
    }"""
    source = build(text, {"epsilon": 1e-12})
    result, _ = halved(source, [{"x": normal(2, 4)}])
    inputs = {"x": normal(2, 4) * np.float32([[0], [1e-4]])}
    assert_close(in_float16(result, inputs), ort_answer(source, inputs), 3e-3)


def test_positions_stay_exact_beyond_2048() -> None:
    text = """(int64[N] at) => (float[N,2] y) {
        f = Cast<to=1>(at) column = Unsqueeze(f, one) phase = MatMul(column, rates) y = Sin(phase)
    }"""
    source = build(text, {"one": [1], "rates": [[1.0, 0.37]]})
    result, _ = halved(source, [{"at": np.arange(4)}])
    inputs = {"at": np.arange(5000, 5004)}
    assert_close(in_float16(result, inputs), ort_answer(source, inputs), 2e-3)


def test_slots_that_must_be_float32_are() -> None:
    text = """(float[1,1,3,3] x, float[2] extra) => (float[1,1,?,?] y, float[?] r) {
        scales = Concat<axis=0>(ones, extra) big = Resize(x, , scales) y = Relu(big)
        r = Range(zero, ten, step)
    }"""
    source = build(text, {"ones": [1.0, 1.0], "zero": 0.0, "ten": 10.0, "step": 0.1})
    inputs = {"x": normal(1, 1, 3, 3), "extra": np.float32([2, 4 / 3 + 1e-4])}
    assert_close(ort_answer(halved(source, [inputs])[0], inputs), ort_answer(source, inputs), 2e-3)


def test_what_decides_a_size_stays_float32() -> None:
    text = """(float[1,8] x) => (float[?] y) {
        [layer] h = MatMul(x, w) s = Squeeze(h) e = Exp(s) c = Ceil(e) n = Cast<to=7>(c)
        r = Range(zero, n, one) f = Cast<to=1>(r) [free] y = Tanh(f)
    }"""
    _, kept = halved(build(text, {"w": normal(8, 1), "zero": 0, "one": 1}), [{"x": normal(1, 8)}])
    assert "size" in kept["layer"] and "free" not in kept


def test_weights_inside_branches_are_stored_in_half() -> None:
    text = """(float[2,64] x, bool flag) => (float[2,64] y) {
        h = Relu(x)
        y = If(flag) <then_branch = a () => (float[2,64] p) { [inner] p = MatMul(h, w) },
                      else_branch = b () => (float[2,64] q) { q = Neg(h) }>
    }"""
    source, inputs = (
        build(text, {"w": normal(64, 64)}),
        {"x": normal(2, 64), "flag": np.array(True)},
    )
    result, kept = halved(source, [inputs])
    assert "subgraph" in kept["inner"]
    assert weight_bytes(result) * 2 == weight_bytes(source)
    assert_close(in_float16(result, inputs), ort_answer(source, inputs), 3e-3)


def test_a_node_can_be_kept_by_name() -> None:
    source = build("(float[4] x) => (float[4] y) { [only] y = Tanh(x) }")
    result, kept = halved(source, [{"x": normal(4)}], keep={"only"})
    assert list(kept) == ["only"]
    assert [node.op_type for node in result.graph.node] == ["Tanh"]


def test_no_samples_is_an_error() -> None:
    with pytest.raises(InputError, match="sample"):
        halved(build("(float[4] x) => (float[4] y) { y = Tanh(x) }"), [])


def test_a_model_fitted_to_webgpu_stays_there_with_exact_indices() -> None:
    for source in (wide_split(), deformable_block(size=5)):
        inputs = {
            "x": normal(
                *(axis.dim_value for axis in source.graph.input[0].type.tensor_type.shape.dim)
            )
        }
        result, _ = halved(fitted(source)[0], [inputs], webgpu=True)
        assert audit(result).findings == ()
        assert_close(in_float16(result, inputs), ort_answer(source, inputs), 2e-2)


@pytest.mark.parametrize("name", traps.NAMES)
def test_the_traps_keep_their_answers(name: str) -> None:
    trap = traps.trap(name)
    result, _ = halved(fitted(trap.model)[0], [inputs for inputs, _ in trap.data])
    rounding = ir.to_proto(with_real_rounding(read_model(result)))
    for inputs, expected in trap.data:
        assert_close(ort_answer(rounding, inputs), expected, 2e-2)


def test_real_rounding_shows_the_overflow_that_the_cpu_provider_hides() -> None:
    text = """(float[3] x) => (float[3] y) {
        h = Cast<to=10>(x) s = Mul(h, h) r = Sqrt(s) y = Cast<to=1>(r)
    }"""
    model, inputs = build(text), {"x": np.float32([900, 1e-4, 1.2345])}
    rounding = ir.to_proto(with_real_rounding(read_model(model)))
    with np.errstate(over="ignore"):
        expected = np.sqrt(inputs["x"].astype(np.float16) ** 2).astype(np.float32)
    assert expected[:2].tolist() == [np.inf, 0]
    np.testing.assert_array_equal(ort_answer(rounding, inputs)["y"], expected)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("operator", ["ScatterND", "ScatterElements"])
def test_a_scatter_with_a_reduction_stays_in_float32(operator, reduction, tmp_path):
    body = f'h = MatMul(x, w) y = {operator} <reduction = "{reduction}"> (h, at, x)'
    at = [[1], [1], [0]] if operator == "ScatterND" else [[1] * 8, [1] * 8, [0] * 8]
    text = f"(float[3,8] x) => (float[3,8] y) {{ {body} }}"
    source = build(text, {"w": normal(8, 8), "at": at}, opset=18)
    result = optimize(source, tmp_path / "half.onnx", fp16=True)
    assert (list(result.kept_in_float32), result.check.status) == ([operator], "passed")


def test_a_form_that_fails_in_float16_is_found_by_trial(monkeypatch):
    monkeypatch.setattr(Scatter, "replaces", lambda _: True)
    body = """h = MatMul(x, w) a = ScatterND(h, at, x) r = Relu(a)
        y = ScatterND <reduction = "add"> (r, at, x)"""
    text = f"(float[3,8] x) => (float[3,8] y) {{ {body} }}"
    source, inputs = build(text, {"w": normal(8, 8), "at": [[1], [2], [0]]}), {"x": normal(3, 8)}
    result, kept = halved(source, [inputs])
    assert list(kept.values()) == ["ONNX Runtime lacks this form of ScatterND in float16"]
    assert_close(ort_answer(result, inputs), ort_answer(source, inputs), 3e-3)
