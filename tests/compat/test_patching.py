import copy
import gc
import pickle
import time
import weakref

import numpy as np
import onnxruntime
import pytest
from onnxruntime import InferenceSession, OrtValue, SessionOptions
from onnxruntime.capi import onnxruntime_pybind11_state as state

import onnxkiln
from onnxkiln import InputError, ModelError
from tests.support.models import build, normal, save
from tests.support.preparing import save_external
from tests.support.sessions import BIAS, lookup_answer, lookup_inputs, lookup_model, python

MODEL = lookup_model().SerializeToString()
INPUTS = lookup_inputs()


class Counting(InferenceSession):
    """A library's subclass, made before any patch."""

    def __init__(self, path):
        super().__init__(path, providers=["CPUExecutionProvider"])
        self.runs = 0

    def run(self, *arguments):
        self.runs += 1
        return super().run(*arguments)


@pytest.fixture
def patch():
    with onnxkiln.patch(wait=True, target="native") as patch:
        yield patch


def assert_right(session, inputs=INPUTS):
    [pooled] = session.run(["pooled"], inputs)
    np.testing.assert_allclose(pooled, lookup_answer(inputs)["pooled"], rtol=1e-4, atol=1e-4)


def test_names_and_subclasses_from_before_the_patch_give_our_sessions(patch):
    made = [InferenceSession(path_or_bytes=MODEL), Counting(MODEL)]
    for session in made:
        assert_right(session)
        assert (session.target, session.report.check.status) == ("native", "passed")
        assert isinstance(session, onnxruntime.InferenceSession)
        assert isinstance(session, onnxkiln.InferenceSession)
    assert patch.sessions == made
    assert type(made[1]) is Counting and made[1].runs == 1


def test_a_subclass_that_opens_models_in_its_own_way_is_left_alone(patch):
    class Custom(InferenceSession):
        def _create_inference_session(self, *arguments):
            self._model_bytes = MODEL
            super()._create_inference_session(*arguments)

    assert_right(Custom(b"a model that only the subclass can read"))


def test_habits_that_onnx_runtime_allows_go_on_working(patch):
    class Options(SessionOptions):
        device = property(lambda self: self.unset, lambda self, value: None)

    session = InferenceSession(MODEL, Options())
    assert session.target == InferenceSession(MODEL, {}).target == "native"
    for names in ((name for name in ["echo", "pooled"]), np.array(["echo", "pooled"])):
        assert len(session.run(names, INPUTS)) == 2
    edge = session.get_inputs()[0]
    assert {edge: 1}[session.get_inputs()[0]] == 1
    assert "%s" % edge == "NodeArg(name='ids', type='tensor(int64)', shape=['batch', 'length'])"  # noqa: UP031
    assert session._engines.runs_handed_over == 0
    with pytest.raises(TypeError):
        InferenceSession(MODEL, ["CPUExecutionProvider"])
    stopped = onnxruntime.RunOptions()
    stopped.terminate = True
    with pytest.raises(state.Fail, match="Exiting due to terminate flag"):
        session.run(None, INPUTS, stopped)


def test_undo_affects_only_later_sessions():
    before = InferenceSession(MODEL)
    with onnxkiln.patch(wait=True, target="native") as outer:
        with onnxkiln.patch(wait=True, target="ort") as inner:
            InferenceSession(MODEL)
        during = InferenceSession(MODEL)
    outer.undo()
    for session in (before, InferenceSession(MODEL)):
        assert_right(session)
        assert not isinstance(session, onnxkiln.InferenceSession)
        assert not hasattr(session, "target")
    assert_right(during)
    assert [each.target for each in outer.sessions] == ["ort", "native"]
    assert [each.target for each in inner.sessions] == ["ort"]


def test_the_patch_keeps_no_model_in_memory(patch):
    loaded = weakref.ref(InferenceSession(MODEL)._session)
    gc.collect()
    assert loaded() is None and patch.sessions[0].report.target == "native"


def test_our_own_sessions_of_onnx_runtime_are_left_alone(patch):
    with onnxkiln.load(MODEL, target="ort", threads=3) as session:
        session.run(INPUTS)
    assert patch.sessions == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_session_can_be_copied(patch, duplicate):
    session = duplicate(Counting(MODEL))
    assert_right(session)
    assert (type(session), session.target, session.runs) == (Counting, "native", 1)


def test_dimension_overrides_are_shown_and_enforced(patch):
    options = SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    session = InferenceSession(MODEL, options)
    assert_right(session)
    assert (session.target, session.get_inputs()[0].shape) == ("native", [2, "length"])
    with pytest.raises(state.InvalidArgument, match="invalid dimensions"):
        session.run(None, lookup_inputs(batch=3))


def test_an_added_initializer_is_honoured(patch):
    options, bias = SessionOptions(), OrtValue.ortvalue_from_numpy(np.full_like(BIAS, -1e3))
    options.add_initializer("bias", bias)
    session = InferenceSession(MODEL, options)
    assert not session.run(["tokens"], INPUTS)[0].any()
    assert session.target == "ort" and "add_initializer" in session.report.fallback


def test_options_that_the_patch_never_saw_go_to_onnx_runtime(tmp_path):
    code = """
        import sys, onnxruntime
        options = onnxruntime.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 2)
        import onnxkiln
        onnxkiln.patch()
        session = onnxruntime.InferenceSession(sys.argv[1], options)
        print(session.get_inputs()[0].shape, session.report.fallback)
    """
    printed = python(code, save(lookup_model(), tmp_path))
    assert printed.startswith("[2, 'length'] only ONNX Runtime can honour SessionOptions made")


def test_options_that_only_tune_onnx_runtime_keep_the_model_native(patch, recwarn):
    options = SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = InferenceSession(MODEL, options)
    assert (session.target, session._session.threads, len(recwarn)) == ("native", 1, 0)
    with pytest.warns(UserWarning, match="not in available provider names"):
        session.set_providers(["QNNExecutionProvider", "CPUExecutionProvider"])
    assert session.target == "native"


def test_a_model_that_we_cannot_read_goes_to_onnx_runtime(patch, tmp_path):
    options = SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    InferenceSession(MODEL, options)
    session = InferenceSession(tmp_path / "model.ort")
    assert_right(session)
    assert session.target == "ort" and session.report.fallback


def test_a_miss_that_may_not_be_prepared_goes_to_onnx_runtime(empty_cache):
    with onnxkiln.patch(prepare=False):
        session = InferenceSession(MODEL)
    assert_right(session)
    assert session.target == "ort" and session.report.fallback


def test_errors_keep_onnx_runtimes_class_and_message(tmp_path):
    def errors():
        for fail in (
            lambda: InferenceSession(tmp_path / "absent.onnx"),
            lambda: InferenceSession(42),
            lambda: InferenceSession(MODEL).run(None, {}),
            lambda: InferenceSession(MODEL).run(None, INPUTS | {"mask": np.ones((2, 7))}),
        ):
            with pytest.raises(Exception, match=r"\w") as raised:
                fail()
            yield raised.value

    expected = list(errors())
    with onnxkiln.patch(wait=True, target="native"):
        actual = list(errors())
    kinds = [ModelError, ModelError, InputError, InputError]
    for ours, theirs, kind in zip(actual, expected, kinds, strict=True):
        assert isinstance(ours, type(theirs)) and isinstance(ours, kind)
        assert str(ours) == str(theirs)


def test_onnx_runtime_can_step_in_after_the_program_has_deleted_its_model(patch, tmp_path):
    path = save(lookup_model(), tmp_path)
    session = InferenceSession(path)
    path.unlink()
    assert len(session._sess.inputs_meta) == 2
    with pytest.raises(ValueError, match="Required inputs"):
        session.run(None, {})


def adding(weight):
    text = "(float[N,64] x, float[N,64] z) => (float[N,64] y) { p = MatMul(x, w) y = Add(p, z) }"
    return build(text, {"w": np.full((64, 64), weight, np.float32)})


@pytest.mark.parametrize("how", ["renamed over", "written over", "emptied"])
def test_runs_that_need_the_source_again_get_the_weights_that_were_loaded(patch, tmp_path, how):
    path = save_external(adding(1), tmp_path / "model.onnx")
    session = InferenceSession(path)
    weights = tmp_path / "weights.bin"
    if how == "renamed over":
        weights.unlink()
    weights.write_bytes(b"" if how == "emptied" else np.full((64, 64), 2, np.float32).tobytes())
    ones = np.ones((2, 64), np.float32)
    np.testing.assert_array_equal(session.run(None, {"x": ones, "z": ones[:1]}), [65 * ones])
    assert session._engines.runs_handed_over == 0
    np.testing.assert_array_equal(
        session._sess.run(["y"], {"x": ones, "z": ones}, None), [65 * ones]
    )


def test_without_the_patch_changed_weights_are_refused(tmp_path):
    path = save_external(adding(3), tmp_path / "model.onnx")
    session = onnxkiln.InferenceSession(path, target="native")
    save_external(adding(2), tmp_path / "model.onnx")
    ones = np.ones((2, 64), np.float32)
    with pytest.raises(ModelError, match="has changed"):
        session.run(None, {"x": ones, "z": ones[:1]})


@pytest.mark.parametrize("options", [{"target": "tpu"}, {"thraeds": 2}, {"threads": 0}])
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(InputError):
        onnxkiln.patch(**options)
    assert not hasattr(InferenceSession(MODEL), "target")


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 1], ids=["axes agree", "axes disagree"])
def test_by_default_it_answers_at_once_and_then_moves_to_the_native_engine(empty_cache, rows):
    inputs = INPUTS | {"mask": normal(rows, 7)}
    with onnxkiln.patch():
        session = InferenceSession(MODEL)
    assert "background" in session.report.fallback
    assert_right(session, inputs)
    deadline = time.monotonic() + 500
    while {session.target, (session._engines.unnamed or session).target} != {"native"}:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert_right(session, inputs)
    assert session._engines.runs_handed_over == 0


def test_an_unknown_provider_is_refused_as_before(patch):
    session = InferenceSession(MODEL)
    with pytest.raises(RuntimeError, match="Nonesuch"), pytest.warns(UserWarning, match="Nonesuch"):
        session.set_providers(["Nonesuch"])
    assert_right(session)


WORKERS = """
import multiprocessing, sys
from onnxruntime import InferenceSession

def work(session):
    session = session or InferenceSession(sys.argv[1])
    return session.target, session.run(["echo"], {"ids": [[1]], "mask": [[3]]})[0].item()

if __name__ == "__main__":
    import onnxkiln
    onnxkiln.patch(wait=True, target="native")
    session = InferenceSession(sys.argv[1])
    work(session)
    with multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
        print(pool.map(work, [None, session], chunksize=1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_are_patched_too(tmp_path, method):
    (tmp_path / "app.py").write_text(WORKERS)
    code = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
    printed = python(code, tmp_path / "app.py", save(lookup_model(), tmp_path), method)
    assert printed == "[('native', 3.0), ('native', 3.0)]\n"
