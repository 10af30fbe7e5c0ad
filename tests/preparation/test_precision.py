"""Lower precision is measured, and gives way layer by layer to a tolerance."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.base.cpu import host_cpu
from onnxkiln.base.formats import Format
from onnxkiln.base.options import Options
from onnxkiln.base.report import Check
from onnxkiln.check.reference import Sample
from onnxkiln.preparation.sensitivity import THOROUGH, fewest_to_keep, rank_layers
from onnxkiln.targets.job import Job
from tests.support.models import assert_close, build, normal, ort_answer, save
from tests.support.native import has_format
from tests.support.preparing import assert_dense, dense

SAMPLE = {"x": normal(16, 64)}
LAYERS = ["faint", "loud", "soft"]


def three_branches(opset=17):
    """The branches add up, so the one with the largest weights makes most of the error."""
    text = """(float[N,64] x) => (float[N,64] y) {
        [faint] a = MatMul(x, u)  [loud] b = Gemm<transB=1>(t, v)  [soft] c = MatMul(r, w)
        t = Tanh(x)  r = Relu(x)  ab = Add(a, b)  y = Add(ab, c) }"""
    scales = {"u": 1e-3, "v": 1.0, "w": 1e-2}
    weights = {name: normal(64, 64, seed=ord(name)) * scale for name, scale in scales.items()}
    return build(text, weights, opset=opset)


def error_of(session):
    expected = ort_answer(three_branches(), SAMPLE)["y"]
    return np.abs(session.run(SAMPLE)["y"] - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(("precision", "opset"), [("bf16", 11), ("int8", 11), ("int8", 18)])
def test_the_ranking_finds_the_sensitive_layers(tmp_path, precision, opset):
    source = save(three_branches(opset), tmp_path)
    job = Job(source, Options(), lambda _: None)
    layers = dict.fromkeys(LAYERS, Format(precision))
    errors = rank_layers(source, job, layers, [Sample(SAMPLE, ort_answer(source, SAMPLE))])
    assert list(errors) == ["loud", "soft", "faint"]
    assert 5e-4 < errors["loud"] < 2e-2


@pytest.mark.parametrize("needed", [1, 2, 7, 39, 40])
def test_the_search_takes_few_builds_and_ends_on_a_choice_that_passes(needed):
    tried = []
    errors = [0.9**rank for rank in range(40)]
    count = fewest_to_keep(
        errors, Check("failed", 1.0, 0.5), lambda n: tried.append(n) or n >= needed
    )
    assert needed <= count <= needed + 4
    assert len(tried) <= THOROUGH.builds


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_tolerance_keeps_only_the_sensitive_layer_in_float32(precision):
    def load(**options):
        return onnxkiln.load(
            three_branches(), target="native", precision=precision, samples=[SAMPLE], **options
        )

    if not has_format(precision):
        with pytest.warns(RuntimeWarning, match="staying in float32"), load() as session:
            assert error_of(session) < 1e-5
        return
    with load() as session:
        assert (session.report.precision, session.report.kept_in_float32) == (precision, ())
        assert session.report.check.error == pytest.approx(error_of(session), rel=0.01)
        assert error_of(session) > 5e-4
    with load(tolerance=3e-4) as session:
        assert (session.report.precision, session.report.kept_in_float32) == (precision, ("loud",))
        assert 1e-6 < error_of(session) <= 3e-4
    with pytest.raises(onnxkiln.CheckError):
        load(tolerance=1e-12)


@pytest.mark.slow
def test_a_cpu_without_the_instructions_warns_and_stays_in_float32():
    cpu = "x86-64-v3" if "x86" in host_cpu().triple else "armv8-a"
    with pytest.warns(RuntimeWarning, match="no bf16"):
        session = onnxkiln.load(dense(), target="native", precision="bf16", cpu=cpu)
    with session:
        assert session.report.precision == "f32"
        assert_dense(session)


@pytest.mark.slow
def test_int8_survives_an_unscaled_column_that_the_check_never_saw():
    scales = np.ones(64, np.float32)
    scales[5] = 5e4
    text = """(float[N,64] x) => (float[N,64] y) {
        [first] p = MatMul(x, u)  h = Relu(p)  [second] y = MatMul(h, v) }"""
    model = build(text, {"u": normal(64, 64) / scales[:, None], "v": normal(64, 64, seed=1)})
    rows = {"x": normal(16, 64, seed=2) * scales}
    with onnxkiln.load(model, target="native", precision="int8") as session:
        report = session.report
        assert (report.precision, report.kept_in_float32) == ("int8", ("first",))
        assert "only on generated inputs" in report.check.reason
        assert_close(session.run(rows), ort_answer(model, rows), 0.02)


@pytest.mark.slow
def test_int8_survives_an_outlying_channel_between_layers():
    first, second = normal(64, 256) / 8, normal(256, 64, seed=1) / 16
    first[:, 0] *= 60
    second[0] = 0
    model = build(
        "(float[N,64] x) => (float[N,64] y) { wide = MatMul(x, first) y = MatMul(wide, second) }",
        {"first": first, "second": second},
    )
    report = onnxkiln.prepare(model, target="native", precision="int8")
    assert (report.precision, report.check.status) == ("int8", "passed")
    assert report.check.error <= report.check.tolerance == 0.03
