import numpy as np
import onnxruntime
import pytest
from onnxruntime import OrtValue
from onnxruntime.capi.onnxruntime_pybind11_state import SessionIOBinding

import onnxkiln
from onnxkiln import InputError
from tests.support.sessions import TARGETS, lookup_answer, lookup_inputs, lookup_model

MODEL = lookup_model().SerializeToString()
INPUTS = lookup_inputs()
EXPECTED = lookup_answer(INPUTS)


@pytest.fixture(params=[*TARGETS, "patched"])
def session(request):
    if request.param != "patched":
        return onnxkiln.InferenceSession(MODEL, target=request.param)
    with onnxkiln.patch(wait=True, target="native"):
        return onnxruntime.InferenceSession(MODEL)


def bound_to_inputs(binding):
    binding.bind_cpu_input("ids", INPUTS["ids"])
    binding.bind_ortvalue_input("mask", OrtValue.ortvalue_from_numpy(INPUTS["mask"]))
    return binding


def bind_buffer(binding, name, buffer):
    binding.bind_output(name, "cpu", 0, buffer.dtype.type, buffer.shape, buffer.ctypes.data)


def assert_right(actual, name):
    np.testing.assert_allclose(actual, EXPECTED[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [lambda each: each.io_binding(), onnxruntime.IOBinding])
def test_bound_outputs_are_written_in_place(session, make):
    binding = bound_to_inputs(make(session))
    pooled = np.zeros((2, 35), np.float32)
    tokens = OrtValue.ortvalue_from_shape_and_type((2, 7, 35), np.float32)
    bind_buffer(binding, "pooled", pooled)
    binding.bind_output("echo")
    binding.bind_ortvalue_output("tokens", tokens)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()

    assert isinstance(binding, onnxruntime.IOBinding)
    assert_right(pooled, "pooled")
    assert_right(tokens.numpy(), "tokens")
    values, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
    for name, value, copy in zip(["pooled", "echo", "tokens"], values, copies, strict=True):
        assert_right(value.numpy(), name)
        assert_right(copy, name)
    assert values[0].data_ptr() == pooled.ctypes.data
    assert len(binding.get_outputs_as_ortvaluevector()) == 3
    assert not session._engines._original._sessions  # ONNX Runtime never had to open the model.


def test_each_run_reads_the_bound_memory_as_it_is_then(session):
    binding, mask = bound_to_inputs(session.io_binding()), np.zeros((2, 7), np.float32)
    binding.bind_input("mask", "cpu", 0, np.float32, mask.shape, mask.ctypes.data)
    binding.bind_output("pooled")
    session.run_with_iobinding(binding)
    assert not binding.copy_outputs_to_cpu()[0].any()
    mask[...] = INPUTS["mask"]
    session.run_with_iobinding(binding)
    assert_right(binding.copy_outputs_to_cpu()[0], "pooled")


def test_an_output_may_be_bound_over_an_input(session):
    memory = np.zeros(2 * 35, np.float32)
    mask = memory[:14].reshape(2, 7)
    mask[...] = INPUTS["mask"]
    binding = bound_to_inputs(session.io_binding())
    binding.bind_cpu_input("mask", mask)
    bind_buffer(binding, "pooled", memory.reshape(2, 35))
    session.run_with_iobinding(binding)
    assert_right(memory.reshape(2, 35), "pooled")


def test_mistakes_are_refused(session):
    binding, small = bound_to_inputs(session.io_binding()), np.zeros((1, 35), np.float32)
    with pytest.raises(InputError):
        session.run_with_iobinding(binding)
    bind_buffer(binding, "pooled", small)
    with pytest.raises(InputError):
        session.run_with_iobinding(binding)
    assert not small.any()
    with pytest.raises(RuntimeError, match="unknown"):
        session.io_binding().bind_cpu_input("unknown", small)


def test_a_binding_whose_insides_are_read_goes_on_in_onnx_runtime(session):
    binding = bound_to_inputs(session.io_binding())
    assert isinstance(binding._iobinding, SessionIOBinding)
    binding.bind_output("pooled")
    session.run_with_iobinding(binding)
    assert_right(binding.get_outputs()[0].numpy(), "pooled")


def test_ort_values_go_in_and_come_out(session):
    feed = {name: OrtValue.ortvalue_from_numpy(array) for name, array in INPUTS.items()}
    assert_right(session.run_with_ort_values(["pooled"], feed)[0].numpy(), "pooled")
    assert len(session.run_with_ort_values(None, feed)) == 3
