"""Published models from the PyTorch and Paddle exporters, held to unoptimized ONNX Runtime."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.suite import ROWS, model_path
from tests.support.models import assert_close, normal, ort_answer
from tests.support.native import Native, agrees


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("PP-OCRv6_det_small", [(1, 3, 96, 160), (2, 3, 32, 32)]),
        ("PP-OCRv6_rec_small", [(2, 3, 48, 200), (1, 3, 48, 17)]),
        ("ch_ppocr_mobile_v2.0_cls_mobile", [(3, 3, 48, 192)]),
    ],
)
def test_text_is_found_turned_and_read(name, shapes):
    folder = Path(importlib.util.find_spec("rapidocr").origin).parent / "models"
    agrees(folder / f"{name}.onnx", *({"x": normal(*shape)} for shape in shapes), tolerance=1e-3)


@pytest.mark.system
def test_voice_detection_stays_native_at_both_sample_rates():
    wide = ROWS["silero"].inputs()
    narrow = {"input": normal(3, 288) / 10, "state": normal(2, 3, 128), "sr": np.array(8000)}
    native = agrees(model_path("silero"), wide, narrow, tolerance=1e-4)
    assert "host" not in native.kernels(wide)
    assert len(native.kernels(wide)) <= 20


@pytest.mark.slow
def test_piper_speaks_sentences_of_any_length():
    long = ROWS["piper"].inputs()
    short = long | {"input": long["input"][:, :3], "input_lengths": np.array([3])}
    agrees(model_path("piper"), long, short, tolerance=1e-3)


@pytest.mark.slow
def test_kokoro_agrees_before_and_after_it_takes_the_phase_of_noise():
    """The phases are chaotic, so the second half of the model is given the reference's spectrum."""
    model, inputs = onnx.load(model_path("kokoro")), ROWS["kokoro"].inputs()
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    spectrum = stft.output[0]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(spectrum))
    expected = ort_answer(model, inputs)

    for node in model.graph.node:
        node.input[:] = ["given" if name == spectrum else name for name in node.input]
    given = onnx.helper.make_tensor_value_info("given", onnx.TensorProto.FLOAT, [1, "T", 11, 2])
    model.graph.input.append(given)
    found = Native(model).run(inputs | {"given": expected[spectrum]})
    # The spectrum is that of sines whose angles have grown to many thousands in float32.
    assert_close({spectrum: found.pop(spectrum)}, {spectrum: expected.pop(spectrum)}, 2e-2)
    assert_close(found, expected, 1e-3)
