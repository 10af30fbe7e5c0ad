"""What a program puts into ONNX Runtime's options counts, whatever the order of its imports."""

import numpy as np
import onnxruntime
import pytest

import onnxkiln
from tests.support.models import build, save
from tests.support.preparing import save_external
from tests.support.sessions import lookup_model, python

MODEL = lookup_model().SerializeToString()
STEPS = {
    "package": "import onnxkiln",
    "class": "from onnxkiln import InferenceSession",
    "runtime": "import onnxruntime",
    "options": "options = onnxruntime.SessionOptions(); fill(options)",
}


def scaling(factor, size=1):
    text = f"(float[{size}] x) => (float[{size}] y) {{ y = Mul(x, w) }}"
    return build(text, {"w": np.full(size, factor, np.float32)})


@pytest.mark.parametrize(
    "order",
    [
        "class runtime options",
        "package runtime options class",
        "runtime package options class",
        "runtime options class",
    ],
)
def test_an_added_initializer_counts_in_any_order(tmp_path, order):
    code = f"""
        import sys, numpy as np
        def fill(options):
            fill.value = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5]))
            options.add_initializer("w", fill.value)
        {"; ".join(STEPS[step] for step in order.split())}
        print(InferenceSession(sys.argv[1], options).run(None, {{"x": np.float32([1])}})[0][0])
    """
    assert python(code, save(scaling(2), tmp_path)) == "5.0\n"


def test_plain_options_from_before_the_class_was_named_keep_the_model_native(tmp_path):
    code = """
        import sys, onnxkiln, onnxruntime
        options = onnxruntime.SessionOptions()
        print(onnxkiln.InferenceSession(sys.argv[1], options, target="native").target)
    """
    assert python(code, save(lookup_model(), tmp_path)) == "native\n"


def test_a_named_target_refuses_an_option_that_would_change_the_answer():
    options = onnxruntime.SessionOptions()
    weight = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5]))
    options.add_initializer("w", weight)
    with pytest.raises(onnxkiln.UnsupportedError, match="add_initializer"):
        onnxkiln.InferenceSession(scaling(2).SerializeToString(), options, target="native")


def test_external_weights_come_from_where_onnx_runtime_takes_them(tmp_path):
    for name, factor in (("beside", 1), ("elsewhere", 2)):
        (tmp_path / name).mkdir()
        save_external(scaling(factor, 512), tmp_path / name / "model.onnx", "w.bin")
    options = onnxruntime.SessionOptions()
    entry = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(entry, str(tmp_path / "elsewhere"))
    path, feed = str(tmp_path / "beside/model.onnx"), {"x": np.ones(512, np.float32)}
    with pytest.warns(RuntimeWarning, match=entry):
        ours = onnxkiln.InferenceSession(path, options)
    theirs = onnxruntime.InferenceSession(path, options)
    np.testing.assert_array_equal(ours.run(None, feed), theirs.run(None, feed))


@pytest.mark.parametrize(("asked", "expected"), [(0, 3), (1, 1)])
def test_the_variable_for_threads_counts_unless_the_options_name_some(monkeypatch, asked, expected):
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "3")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = asked
    assert onnxkiln.InferenceSession(MODEL, options, target="native")._session.threads == expected
    with onnxkiln.patch(wait=True, target="native"):
        assert onnxruntime.InferenceSession(MODEL, options)._session.threads == expected


def test_a_variable_for_threads_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "many")
    with pytest.raises(onnxkiln.InputError, match="ORT_INTRA_OP_NUM_THREADS"):
        onnxkiln.InferenceSession(MODEL)
