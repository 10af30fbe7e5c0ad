"""An export's NAME.onnx runs in ONNX Runtime, with the library as a custom operator library."""

import shutil
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxkiln
from tests.support.exports import TINY, assert_identical, opened, tiny_inputs
from tests.support.models import build, save
from tests.support.wine import windows_path, windows_python

pytestmark = pytest.mark.system


def session_of(made, library=None, **entries):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    for key, value in entries.items():
        options.add_session_config_entry(f"onnxkiln.{key}", value)
    options.register_custom_ops_library(str(library or made.library))
    return onnxruntime.InferenceSession(made.onnx, options)


def description(session):
    edges = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    about = session.get_modelmeta()
    return (
        [[(each.name, each.type, each.shape) for each in side] for side in edges],
        {name: getattr(about, name) for name in dir(about) if name[0] != "_"},
    )


def test_it_answers_as_the_library_does(tiny):
    session = session_of(tiny, threads="1")
    assert description(session) == description(
        onnxruntime.InferenceSession(TINY.SerializeToString())
    )
    names = [each.name for each in session.get_outputs()]
    with opened(tiny) as library:
        for inputs in (tiny_inputs(), tiny_inputs(0) | {"bias": np.ones(256, np.float32)}):
            answer = dict(zip(names, session.run(None, inputs), strict=True))
            assert_identical(answer, library.run(inputs))
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*index"):
        session.run(None, tiny_inputs() | {"ids": np.array([1, 2, 99])})


def test_mistakes_in_the_set_up_are_named(tiny, tmp_path):
    with pytest.raises(Exception, match=r"onnxkiln\.threads must be a whole number"):
        session_of(tiny, threads="two")
    with pytest.raises(Exception, match=r"tiny\.weights: No such file"):
        session_of(tiny, shutil.copy(tiny.library, tmp_path))


def test_strings_maps_metadata_and_an_echoed_input_are_kept(tmp_path):
    model = build(
        """(float[N,2] x, string[M] word) => (string[N] label, float[N,2] x, int64[M] code) {
            code = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "bc"], values_int64s = [1, 2]>(word)
            label, scores = ai.onnx.ml.LinearClassifier<
                classlabels_strings = ["yes", "no"], coefficients = [1.0, 2.0, 3.0, -4.0],
                intercepts = [0.0, 0.5]>(x)
            maps = ai.onnx.ml.ZipMap<classlabels_strings = ["yes", "no"]>(scores)
        }"""
    )
    helper = onnx.helper
    scores = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, []))
    model.graph.output.append(
        helper.make_value_info("maps", helper.make_sequence_type_proto(scores))
    )
    helper.set_model_props(model, {"sample_rate": "16000"})
    model.producer_name, model.doc_string, model.model_version = "maker", "about it", 7
    path = save(model, tmp_path)
    ours = session_of(onnxkiln.export(path, tmp_path / "out", cpu="native"))
    theirs, inputs = onnxruntime.InferenceSession(path), {"x": np.float32([[1, 2], [3, -4]])}
    inputs["word"] = np.array(["bc", "", "a", "é"], object)
    assert description(ours) == description(theirs)
    np.testing.assert_equal(ours.run(None, inputs), theirs.run(None, inputs))


def test_an_export_beside_its_source_does_not_replace_it(tmp_path):
    path = save(TINY, tmp_path)
    made = onnxkiln.export(path, tmp_path, cpu="native")
    assert made.onnx == tmp_path / "model.op.onnx"
    assert path.read_bytes() == TINY.SerializeToString()


ON_WINDOWS = """
import sys, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
session = onnxruntime.InferenceSession(sys.argv[2], options)
inputs = {"ids": [2], "x": [[1, 0, 0, 0]], "length": np.array(3, "i8"), "turns": np.array(4, "i8")}
y, ramp, total = session.run(["y", "ramp", "total"], inputs)
print(y[0, 5], ramp.tolist(), total)
"""


def test_it_runs_on_windows(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        made = onnxkiln.export(TINY, tmp_path / "modèle", "tiny", "windows", cpu="x86-64-v3")
    status, printed = windows_python(
        "-c", ON_WINDOWS, *map(windows_path, (made.library, made.onnx))
    )
    assert status == 0 and "133.0 [0.0, 1.0, 2.0] 2.0" in printed, printed
