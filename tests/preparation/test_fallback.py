"""What happens when the first choice cannot take a model, or fails the check."""

import warnings

import numpy as np
import pytest

import onnxkiln
from onnxkiln import CheckError, DeviceError, UnsupportedError
from tests.support.models import build, normal
from tests.support.preparing import assert_dense, dense, run_first_in_children

pytestmark = pytest.mark.usefixtures("empty_cache")

ONLY_ON_ORT = build("(float[] x) => (float[] y) { y = Neg(x) }").SerializeToString()

WRONG_ENGINE = """
    from onnxkiln.engine.program import Program
    right = Program.run
    Program.run = lambda *args, **named: {n: x + 1 for n, x in right(*args, **named).items()}
"""
CRASHING_ENGINE = """
    import os
    from onnxkiln.engine.program import Program
    Program.run = lambda *args, **keywords: os.abort()
"""


@pytest.mark.slow
def test_an_unsupported_model_raises_on_native_and_quietly_moves_auto_to_ort():
    with pytest.raises(UnsupportedError, match="rank"):
        onnxkiln.load(ONLY_ON_ORT, target="native")
    with warnings.catch_warnings(action="error"), onnxkiln.load(ONLY_ON_ORT) as session:
        assert session.target == "ort"
        assert "rank" in session.report.fallback.lower()
        assert session.run({"x": np.float32([1])})["y"].tolist() == [-1]


@pytest.mark.slow
def test_a_failed_check_raises_on_a_named_target(tmp_path, monkeypatch):
    run_first_in_children(WRONG_ENGINE, tmp_path, monkeypatch)
    with pytest.raises(CheckError, match='output "y"'):
        onnxkiln.load(dense(), target="native")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [(WRONG_ENGINE, "check failed"), (CRASHING_ENGINE, "SIGABRT")],
    ids=["wrong", "crash"],
)
def test_auto_falls_back_with_a_warning_and_remembers(tmp_path, monkeypatch, fault, words):
    run_first_in_children(fault, tmp_path, monkeypatch)
    with pytest.warns(RuntimeWarning, match=words):
        onnxkiln.prepare(dense())
    with pytest.warns(RuntimeWarning, match=words):
        session = onnxkiln.load(dense(), prepare=False)
    with session:
        assert_dense(session)
        assert (session.target, session.report.check.status) == ("ort", "passed")
        assert words in session.report.fallback


ONLY_NAN = build("(float[N] x) => (float[N] y) { z = Sub(x, x)  y = Div(z, z) }")


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "used"), [("native", "native"), ("auto", "ort")])
def test_unchecked_native_code_runs_only_by_name_and_either_warns_once(caplog, asked, used):
    with pytest.warns(RuntimeWarning, match="not checked") as caught:
        for _ in range(2):
            with onnxkiln.load(ONLY_NAN, target=asked) as session:
                report = session.report
                assert (session.target, report.check.status) == (used, "not checked")
    assert len(caught) == len(caplog.records) == 1
    assert asked == used or ("NaN" in report.fallback and "samples" in report.fallback)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not checked")
def test_samples_bring_back_native_where_no_generated_input_suits(tmp_path):
    text = "(float[N] x) => (float[7,143] y) { r = Reshape(x, s)  y = Tanh(r) }"
    model, x = build(text, {"s": [7, 143]}), normal(1001)
    assert onnxkiln.prepare(model, tmp_path / "m.kiln").target == "ort"
    with onnxkiln.load(tmp_path / "m.kiln") as session:
        assert session.target == "ort"
        np.testing.assert_allclose(session.run({"x": x})["y"].ravel(), np.tanh(x), atol=1e-6)
    report = onnxkiln.prepare(model, samples=[{"x": x}])
    assert (report.target, report.check.status) == ("native", "passed")


@pytest.mark.slow
def test_auto_keeps_native_for_a_model_that_onnx_runtime_cannot_load():
    model = build("(double[N] x) => (double[N] y) { y = Atanh(x) }")
    with pytest.warns(RuntimeWarning, match="cannot load"), onnxkiln.load(model) as session:
        assert (session.target, session.report.check.status) == ("native", "not checked")
        np.testing.assert_allclose(session.run({"x": np.array([0.5])})["y"], np.arctanh([0.5]))


@pytest.mark.slow
def test_auto_finds_the_inputs_on_which_a_shifted_exponential_is_finite():
    text = (
        "(float[N,4] x) => (float[N,4] y) { a = Sub(x, s) p = Exp(a) m = MatMul(p, w) y = Log(m) }"
    )
    report = onnxkiln.prepare(build(text, {"s": 1000.0, "w": np.full((4, 4), 0.25, np.float32)}))
    assert (report.target, report.check.status, report.check.unseen) == ("native", "passed", ())


@pytest.mark.slow
def test_a_random_model_is_checked_with_equal_noise():
    model = build("(float[N,8] x) => (float[N,8] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    with onnxkiln.load(model, target="native") as session:
        assert session.report.check.status == "passed"
        first, second = (session.run({"x": np.zeros((2, 8), np.float32)})["y"] for _ in range(2))
        assert (first != second).any()


@pytest.mark.slow
def test_a_missing_device_falls_back_unless_required():
    missing = ["QNNExecutionProvider"]
    with pytest.raises(DeviceError, match="QNN"):
        onnxkiln.load(dense(), providers=missing, require_device=True)
    with pytest.warns(RuntimeWarning, match="QNN"):
        session = onnxkiln.load(dense(), providers=missing)
    with session, onnxkiln.load(dense(), target="ort", prepare=False) as plain:
        assert_dense(session)
        assert "QNN" in session.report.fallback
        assert plain.report.fallback is None
