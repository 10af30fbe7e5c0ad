"""`precision="auto"` gives each layer the fastest format that holds the tolerance."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.formats import Format, Precision
from onnxkiln.compiler.select.formats import plan_formats
from onnxkiln.graph.io.read import read_model
from tests.support import decoders
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import Native, has_format

only_on_x86 = pytest.mark.skipif(not has_format("int16"), reason="int16 is for x86")

SAMPLE = {"x": normal(16, 256)}
# The branches add up, so the one with the largest weights makes most of the error.
BRANCHES = build(
    """(float[N,256] x) => (float[N,256] y, float[N,8] z) {
        [faint] a = MatMul(x, u)  t = Tanh(x)  [loud] b = MatMul(t, v)  y = Add(a, b)
        [small] z = MatMul(x, w) }""",
    {"u": normal(256, 256) / 1000, "v": normal(256, 256, seed=1), "w": normal(256, 8)},
)


@pytest.mark.parametrize(
    ("cpu", "samples", "tolerance", "first"),
    [
        ("x86-64-v3", [SAMPLE], 0.1, "int16"),
        ("x86-64-v4-bf16", [], 0.1, "int16"),
        ("x86-64-v4-bf16", [SAMPLE], None, "int16"),
        ("x86-64-v4-bf16", [SAMPLE], 0.1, "int8"),
        ("armv8.2-a", [SAMPLE], 0.1, "int8"),
        ("armv8.2-a", [], 0.1, "f32"),
        ("armv8.6-a", [], None, "bf16"),
    ],
)
def test_int8_is_tried_only_with_samples_and_where_it_is_faster(cpu, samples, tolerance, first):
    plan = plan_formats(read_model(BRANCHES), resolve_cpu(cpu), Precision.AUTO, samples, tolerance)
    assert plan.default is Format(first)


@only_on_x86
def test_layers_that_are_faster_in_float32_stay_so():
    model = build(
        """(float[1,64,32,32] x) => (float[1,?,?,?] y) {
            [winograd] a = Conv <pads = [1, 1, 1, 1]> (x, u)  b = Relu(a)
            [wide] c = Conv(b, v)  d = Relu(c)  [thin] y = Conv(d, w) }""",
        {"u": normal(64, 64, 3, 3), "v": normal(512, 64, 1, 1), "w": normal(16, 512, 1, 1)},
    )
    for precision in ("auto", "int16"):
        formats = Native(model, precision=precision).compilation.formats
        assert formats == {"winograd": "f32", "wide": "int16", "thin": "f32"}


@pytest.mark.slow
@only_on_x86
@pytest.mark.parametrize(
    ("tolerance", "faint", "loud"), [(None, "int16", "int16"), (1e-5, "int16", "f32")]
)
def test_each_layer_keeps_16_bits_if_the_tolerance_allows(tmp_path, tolerance, faint, loud):
    path = tmp_path / "model.kiln"
    report = onnxkiln.prepare(BRANCHES, path, precision="auto", tolerance=tolerance)
    assert (report.precision, report.check.tolerance) == ("auto", tolerance or 1e-3)
    assert report.formats == {"faint": faint, "loud": loud, "small": "f32"}
    with onnxkiln.load(path) as session:
        assert session.report == report
        assert_close(session.run(SAMPLE), ort_answer(BRANCHES, SAMPLE), tolerance or 1e-3)


@pytest.mark.slow
@only_on_x86
def test_auto_is_int16_throughout_if_that_only_just_holds_the_tolerance():
    error = onnxkiln.prepare(BRANCHES, target="native", precision="int16").check.error
    report = onnxkiln.prepare(BRANCHES, target="native", precision="auto", tolerance=1.15 * error)
    assert report.formats == {"faint": "int16", "loud": "int16", "small": "f32"}


@pytest.mark.slow
@only_on_x86
def test_with_samples_and_vnni_the_formats_mix_and_a_kiln_file_repeats_them(tmp_path):
    path, cpu = tmp_path / "model.kiln", "x86-64-v3-vnni"
    options = {"precision": "auto", "samples": [SAMPLE], "tolerance": 5e-3, "cpu": cpu}
    report = onnxkiln.prepare(BRANCHES, path, target="native", **options)
    assert report.formats == {"faint": "int8", "loud": "int16", "small": "f32"}
    assert onnxkiln.prepare(path.read_bytes(), cpu="x86-64-v3").formats == report.formats


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_model_in_which_nothing_can_drop_stays_in_float32_without_a_warning():
    loud = build(
        "(float[N,256] x) => (float[N,256] y) { y = MatMul(x, v) }", {"v": normal(256, 256)}
    )
    report = onnxkiln.prepare(loud, target="native", precision="auto", tolerance=1e-5)
    assert (report.precision, report.check.status) == ("f32", "passed")


@pytest.mark.slow
def test_int16_warns_on_a_cpu_where_it_gains_nothing():
    with pytest.warns(
        RuntimeWarning, match="staying in float32 instead of int16: armv8.2-a has no"
    ):
        report = onnxkiln.prepare(BRANCHES, target="native", precision="int16", cpu="armv8.2-a")
    assert report.precision == "f32"


@only_on_x86
def test_int16_leaves_a_layer_whose_weights_show_an_unscaled_input_column():
    scales = np.where(np.arange(64) == 5, 1e6, 1).astype(np.float32)
    text = """(float[N,64] x) => (float[N,64] y) {
        [first] p = MatMul(x, u)  h = Relu(p)  [second] y = MatMul(h, v) }"""
    model = build(text, {"u": normal(64, 64) / scales[:, None], "v": normal(64, 64, seed=1)})
    native, rows = Native(model, precision="int16"), {"x": normal(16, 64, seed=2) * scales}
    assert native.narrowed == ["second"]
    assert_close(native.run(rows), ort_answer(model, rows), 3e-4)


@pytest.mark.slow
@only_on_x86
def test_a_decoder_meets_a_tolerance_in_a_stream_too():
    model, tokens = decoders.decoder(), np.arange(9)[None]
    with onnxkiln.load(model, target="native", precision="int16", tolerance=1e-4) as session:
        report, stream = session.report, session.stream()
        assert report.kept_in_float32 and report.check.error <= 1e-4
        stream.run(decoders.step_inputs(tokens[:, :8]))
        last = stream.run(decoders.step_inputs(tokens[:, 8:], 8))["logits"]
    assert_close({"logits": last}, {"logits": decoders.logits_of(tokens)[:, 8:]}, 2e-4)
