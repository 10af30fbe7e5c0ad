import gc
import json
import pickle
import queue
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as state

import onnxkiln
from onnxkiln import Cancelled, InputError, ModelError
from tests.support.models import build, normal, save
from tests.support.preparing import entries
from tests.support.sessions import TARGETS, lookup_inputs, lookup_model, python

MODEL = lookup_model().SerializeToString()


def described(edges):
    return [(edge.name, edge.type, edge.shape) for edge in edges]


def assert_same(actual, expected):
    assert type(actual) is list and len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)


@pytest.fixture(scope="module", params=TARGETS)
def pair(request):
    providers = ["AzureExecutionProvider", "CPUExecutionProvider"]  # All that a CPU build has.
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


def test_an_option_that_cannot_be_honoured_is_reported(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    expected = "disabled_optimizers, enable_profiling, execution_mode=ORT_PARALLEL, .*denormal"
    with pytest.warns(RuntimeWarning, match=expected):
        ours = onnxkiln.InferenceSession(MODEL, options, disabled_optimizers=["Any"])
    ours.run(None, lookup_inputs())
    assert json.loads(Path(ours.end_profiling()).read_text())
    assert ours.target == "ort" and "enable_profiling" in ours.report.fallback


def test_added_initializers_and_overrides_are_honoured():
    stand_in, options = onnxkiln.InferenceSession, onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("length", 7)
    assert stand_in(MODEL, options, target="ort").get_inputs()[0].shape == ["batch", 7]
    bias = onnxruntime.OrtValue.ortvalue_from_numpy(np.full(35, -1e3, np.float32))
    options.add_initializer("bias", bias)
    with pytest.warns(RuntimeWarning, match="add_initializer"):
        assert not stand_in(MODEL, options).run(["tokens"], lookup_inputs())[0].any()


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


def test_every_method_and_the_private_attributes_that_libraries_read_are_there(pair):
    ours, theirs = pair
    assert [name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)] == []
    for name in ("_model_path", "_model_bytes", "_providers", "_enable_fallback"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert described(ours._inputs_meta) == described(theirs._inputs_meta)
    assert type(ours._sess) is type(theirs._sess)
    assert ours.end_profiling() == theirs.end_profiling()
    assert not hasattr(ours, "no_such_thing")


def test_names_of_axes_that_mean_nothing_are_still_shown(tmp_path):
    model = build("(float[1,N,N] x) => (float[1,N,N] y) { y = Relu(x) }")
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim[1:]:
            dim.dim_param = "?"
    path = save(model, tmp_path)
    ours = onnxkiln.InferenceSession(path, target="ort", keyword_of_a_later_release=1)
    assert ours.get_inputs()[0].shape == ours.get_outputs()[0].shape == [1, "?", "?"]
    assert ours._model_path == str(path)


def test_run_async_calls_back_with_the_outputs_or_the_error(pair):
    (ours, theirs), calls = pair, queue.Queue()
    ours.run_async(None, lookup_inputs(), lambda *given: calls.put(given), "mine")
    outputs, data, error = calls.get(timeout=60)
    assert_same(outputs, theirs.run(None, lookup_inputs()))
    assert (data, error) == ("mine", "")
    ours.run_async(["unknown"], lookup_inputs(), lambda *given: calls.put(given), None)
    assert "unknown" in calls.get(timeout=60)[2]
    with pytest.raises(ValueError, match="missing"):
        ours.run_async(None, {}, print, None)


def test_it_can_be_pickled_with_its_options():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours = onnxkiln.InferenceSession(MODEL, options, target="ort")
    copy = pickle.loads(pickle.dumps(ours))
    assert (copy.target, copy.get_session_options().intra_op_num_threads) == ("ort", 1)
    assert_same(copy.run(None, lookup_inputs()), ours.run(None, lookup_inputs()))


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {"ids": lookup_inputs()["ids"]}),
        (None, lookup_inputs() | {"extra": normal(1)}),
        (None, lookup_inputs() | {"mask": normal(2)}),
        (None, lookup_inputs() | {"mask": np.ones((2, 7))}),
        (None, lookup_inputs() | {"ids": np.full((2, 7), 999)}),
        (["unknown"], lookup_inputs()),
    ],
)
def test_an_error_of_a_run_has_our_class_and_onnx_runtimes(pair, names, feed):
    ours, theirs = pair
    with pytest.raises((ValueError, state.InvalidArgument)) as expected:
        theirs.run(names, feed)
    with pytest.raises(InputError) as raised:
        ours.run(names, feed)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, expected.type) and isinstance(error, InputError)


def test_an_error_of_loading_has_our_class_and_onnx_runtimes(tmp_path):
    for model, kind in (
        (tmp_path / "absent.onnx", state.NoSuchFile),
        (b"not a model", state.InvalidProtobuf),
    ):
        with pytest.raises(kind) as raised:
            onnxkiln.InferenceSession(model)
        assert isinstance(raised.value, ModelError)


def test_a_native_session_imports_no_onnx_runtime(tmp_path):
    path = save(lookup_model(), tmp_path)
    onnxkiln.prepare(path, target="native")
    code = """
        import sys, onnxkiln
        session = onnxkiln.InferenceSession(sys.argv[1], target="native")
        session.run(None, {"ids": [[1]], "mask": [[1]]})
        print(len(session.get_inputs()), {"onnxruntime", "onnx"} & sys.modules.keys())
    """
    assert python(code, path) == "2 set()\n"


@pytest.mark.parametrize("kind", ["S", "V", "U", object])
def test_strings_may_come_as_bytes(kind):
    model = build("(string[N] x) => (string[N] y) { y = Identity(x) }").SerializeToString()
    words = ["\u00e9tat", "state"]
    feed = {"x": np.array([w.encode() for w in words] if kind in ("S", "V") else words, kind)}
    assert onnxkiln.InferenceSession(model).run(None, feed)[0].tolist() == words


def test_a_missing_input_is_named_in_onnx_runtimes_words_too(pair):
    messages = []
    for session in pair:
        with pytest.raises(ValueError, match="missing") as raised:
            session.run(None, {"ids": [[1]]})
        messages.append(str(raised.value))
    assert messages[1] in messages[0]


def test_a_provider_that_does_not_exist_cannot_be_set(pair):
    with pytest.raises(RuntimeError, match="Nonesuch") as raised, pytest.warns(UserWarning):
        pair[0].set_providers(["Nonesuch"])
    assert isinstance(raised.value, InputError)
    assert_same(*(each.run(None, lookup_inputs()) for each in pair))


def test_options_inside_the_model_are_read_when_that_is_asked_for(monkeypatch):
    model, config = lookup_model(), {"session_options": {"inter_op_num_threads": 5}}
    model.metadata_props.add(key="ort_config", value=json.dumps(config))
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    with pytest.warns(RuntimeWarning, match="ORT_LOAD_CONFIG_FROM_MODEL"):
        ours = onnxkiln.InferenceSession(model.SerializeToString())
    assert ours.get_session_options().inter_op_num_threads == 5


def test_a_model_in_onnx_runtimes_own_format_runs_there(tmp_path):
    options, path = onnxruntime.SessionOptions(), tmp_path / "model.ort"
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    expected = onnxruntime.InferenceSession(MODEL, options).run(None, lookup_inputs())
    for model in (path, path.read_bytes()):
        ours = onnxkiln.InferenceSession(model)
        assert_same(ours.run(None, lookup_inputs()), expected)
        assert ours.target == "ort" and "own format" in ours.report.fallback


@pytest.mark.slow
def test_a_file_that_only_onnx_runtime_reads_runs_there():
    model = build("(float[3] x) => (float[3] y) { c = Constant<value_int = 0>()  y = Add(x, c) }")
    parts = (numpy_helper.from_array(each) for each in (np.float32([5]), np.int64([1])))
    # The standard wants a sparse tensor under "sparse_value".
    sparse = helper.make_attribute("value", helper.make_sparse_tensor(*parts, [3]))
    model.graph.node[0].attribute[0].CopyFrom(sparse)
    with pytest.warns(RuntimeWarning, match="only ONNX Runtime can read"):
        ours = onnxkiln.InferenceSession(model.SerializeToString())
    assert (ours.target, ours.run(None, {"x": [1, 1, 1]})[0].tolist()) == ("ort", [1, 6, 1])
    with pytest.raises(ModelError, match="wrong type"):
        onnxkiln.InferenceSession(model.SerializeToString(), target="native")


@pytest.mark.slow
def test_axes_that_differ_keep_to_the_cache_and_the_leave_to_prepare(tmp_path, empty_cache):
    inputs, folder = lookup_inputs(3, 7) | {"mask": normal(1, 7)}, tmp_path / "own"
    expected = onnxruntime.InferenceSession(MODEL).run(None, inputs)
    onnxkiln.prepare(MODEL, cache_dir=folder)
    for prepare, count in ((False, 1), (True, 2)):
        ours = onnxkiln.InferenceSession(MODEL, cache_dir=folder, prepare=prepare)
        assert_same(ours.run(None, inputs), expected)
        assert (len(entries(folder)), entries(empty_cache)) == (count, [])


def test_it_can_be_assigned_over_onnx_runtimes_class(monkeypatch):
    expected = onnxruntime.InferenceSession(MODEL).run(None, lookup_inputs())
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxkiln.InferenceSession)
    assert_same(
        onnxruntime.InferenceSession(MODEL, target="ort").run(None, lookup_inputs()), expected
    )
