import gc
import warnings

import numpy as np
import onnxruntime
import pytest

import onnxkiln
from onnxkiln import Cancelled, InputError
from tests.support.models import build, normal
from tests.support.sessions import TARGETS, lookup_inputs, lookup_model

MODEL = lookup_model().SerializeToString()


def described(edges):
    return [(edge.name, edge.type, edge.shape) for edge in edges]


def assert_same(actual, expected):
    assert type(actual) is list and len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)


@pytest.fixture(scope="module", params=TARGETS)
def pair(request):
    providers = onnxruntime.get_available_providers()
    ours = onnxkiln.InferenceSession(MODEL, providers=providers, target=request.param)
    return ours, onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])


def test_it_describes_the_model_as_onnx_runtime_does(pair):
    ours, theirs = pair
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    assert described(ours.get_outputs()) == described(theirs.get_outputs())
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()
    for field in (name for name in dir(theirs.get_modelmeta()) if not name.startswith("_")):
        if field != "version":  # ONNX Runtime makes one up.
            assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


@pytest.mark.parametrize("names", [None, [], ["echo", "tokens"], ["pooled", "pooled"]])
def test_outputs_come_as_a_list(pair, names):
    assert_same(*(each.run(names, lookup_inputs()) for each in pair))


def test_it_takes_lists_and_ort_values(pair):
    mask = onnxruntime.OrtValue.ortvalue_from_numpy(normal(1, 2))
    assert_same(*(each.run(None, {"ids": [[1, 2]], "mask": mask}) for each in pair))
    with pytest.raises(InputError, match='"mask" is float64'):
        pair[0].run(None, {"ids": [[1, 2]], "mask": np.ones((1, 2))})


def test_run_options_can_terminate(pair):
    options = onnxruntime.RunOptions()
    assert_same(*(each.run(None, lookup_inputs(), options) for each in pair))
    options.terminate = True
    with pytest.raises(Cancelled):
        pair[0].run(None, lookup_inputs(), options)


@pytest.mark.slow
def test_axes_that_share_a_name_may_differ(pair):
    inputs = lookup_inputs(3, 7) | {"mask": normal(1, 7)}
    assert_same(*(each.run(None, inputs) for each in pair))
    with pytest.raises(InputError):
        pair[0].run(None, inputs | {"mask": normal(2, 7)})


def test_the_usual_options_are_taken_in_silence_and_nothing_needs_closing():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = onnxkiln.InferenceSession(
            MODEL, options, ["CPUExecutionProvider"], [{}], target="ort"
        )
        session = ours._session
        del ours
        gc.collect()
    assert not [each for each in caught if "test_inference_session" in each.filename]
    assert session.threads == 1 and "closed" in repr(session)


def test_an_option_that_cannot_be_honoured_is_reported():
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    expected = "disabled_optimizers, enable_profiling, execution_mode=ORT_PARALLEL, .*denormal"
    with pytest.warns(RuntimeWarning, match=expected):
        onnxkiln.InferenceSession(MODEL, options, disabled_optimizers=["Any"], target="ort")


def test_a_missing_provider_falls_back_as_in_onnx_runtime():
    with pytest.warns(RuntimeWarning, match="QNNExecutionProvider"):
        ours = onnxkiln.InferenceSession(MODEL, providers=[("QNNExecutionProvider", {})])
    assert ours.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_scalars_and_overridable_initializers(target):
    model = build(
        "(float[3] x, float gain, float[3] bias) => (float[3] y)"
        "{ p = Mul(x, gain) y = Add(p, bias) }",
        {"bias": [1.0, 2.0, 3.0]},
    ).SerializeToString()
    pair = ours, theirs = (
        onnxkiln.InferenceSession(model, target=target),
        onnxruntime.InferenceSession(model),
    )
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    assert described(ours.get_overridable_initializers()) == [("bias", "tensor(float)", [3])]
    inputs = {"x": normal(3), "gain": np.float32([2])}
    for feed in (inputs, inputs | {"bias": normal(3, seed=1)}):
        assert_same(*(each.run(None, feed) for each in pair))


@pytest.mark.system
def test_rapidocr_reads_the_same_text_with_one_import_changed(monkeypatch):
    from pathlib import Path

    import cv2
    import rapidocr
    from rapidocr.inference_engine.onnxruntime import main as engine

    lines = ["Prepare once", "run it 2048 times"]
    image = np.full((160, 640, 3), 255, np.uint8)
    for row, line in enumerate(lines):
        cv2.putText(image, line, (20, 60 + 60 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.3, (0, 0, 0), 2)
    models = Path(rapidocr.__file__).parent / "models"  # Named, so that nothing is downloaded.
    paths = {
        f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    expected = rapidocr.RapidOCR(params=paths)(image)

    monkeypatch.setattr(engine, "InferenceSession", onnxkiln.InferenceSession)
    reader = rapidocr.RapidOCR(params=paths)
    found = reader(image)
    assert isinstance(reader.text_rec.session.session, onnxkiln.InferenceSession)
    assert list(found.txts) == list(expected.txts) == lines
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1)
