import numpy as np
import pytest
from onnx import helper

from onnxkiln import DeviceError, InputError, UnsupportedError, backend
from scripts import operator_table
from tests.support.models import build, normal, save

MODEL = build(
    "(float[N,3] a, float[3] b) => (float[N,3] sum, float[N,3] gap) "
    "{ sum = Add(a, b) gap = Sub(a, b) }"
)
A, B = normal(2, 3), normal(3, seed=1)


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    prepared = backend.prepare(MODEL)
    for inputs in ([A, B], (np.asfortranarray(A), B), {"b": B, "a": A}):
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(outputs[0], A + B)
        np.testing.assert_array_equal(outputs["gap"], A - B)


def test_a_model_may_be_bytes_or_a_path(tmp_path):
    for model in (MODEL.SerializeToString(), save(MODEL, tmp_path), str(tmp_path / "model.onnx")):
        np.testing.assert_array_equal(backend.run_model(model, [A, B])[0], A + B)


def test_an_input_with_a_default_may_be_left_out():
    model = build("(float[2,3] a, float[3] b) => (float[2,3] y) { y = Mul(a, b) }", {"b": B})
    prepared = backend.prepare(model)
    np.testing.assert_array_equal(prepared.run(A)[0], A * B)
    np.testing.assert_array_equal(prepared.run([A, A[0]])[0], A * A[0])


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ([A], "1 inputs were given"),
        ([A, normal(4)], '"b"'),
        ([A.astype(np.int32), B], "int32"),
        ({"a": A, "c": B}, '"c"'),
    ],
)
def test_bad_inputs_are_named(inputs, complaint):
    with pytest.raises(InputError, match=complaint):
        backend.run_model(MODEL, inputs)


def test_one_node_runs_at_the_opset_asked_for():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    np.testing.assert_array_equal(backend.run_node(node, [A, np.float32(0)])[0], A.clip(None, 0))
    old = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    np.testing.assert_array_equal(backend.run_node(old, [A], opset_version=9)[0], A.clip(0))


def test_nothing_falls_back():
    model = build(
        "(float[3] x) => (float[3] y) { y = com.microsoft.Inverse(x) }",
        domains={"com.microsoft": 1},
    )
    assert backend.is_compatible(MODEL) and not backend.is_compatible(model)
    with pytest.raises(UnsupportedError, match="Inverse"):
        backend.prepare(model)


def test_only_the_cpu_is_a_device():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    with pytest.raises(DeviceError, match="CUDA"):
        backend.prepare(MODEL, "CUDA")


def test_the_operator_table_is_current():
    written = operator_table.PAGE.read_text(encoding="utf-8")
    assert written == operator_table.page(), "run `python scripts/operator_table.py`"
