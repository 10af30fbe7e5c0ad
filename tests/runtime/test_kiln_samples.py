"""A .kiln file holds what was decided from the samples, and not the samples."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxkiln
from onnxkiln import ModelError
from onnxkiln.base.options import Options, checked_options
from onnxkiln.compiler.select.blocks import hadamard
from onnxkiln.runtime.lookup.origin import Origin
from onnxkiln.store.archive import Archive, write_archive
from onnxkiln.store.cache import Cache
from tests.support.models import build, normal, ort_answer

VERSION_2 = Path(__file__).with_name("format-2.kiln")


def archive_of(path):
    return Archive(memoryview(path.read_bytes()), path.name)


def error_of(session, model, sample):
    expected = ort_answer(model, sample)["y"]
    return np.abs(session.run(sample)["y"] - expected).max() / np.abs(expected).max()


def test_neither_the_file_nor_the_cache_holds_samples(tmp_path, empty_cache):
    text = "(float[N,64] x, string[N] s) => (float[N,64] y, string[N] t) {"
    model = build(text + "y = MatMul(x, w)  t = Identity(s) }", {"w": normal(64, 64)})
    samples = [{"x": normal(1, 64, seed=1), "s": np.array(["a patient's name"])}]
    onnxkiln.prepare(model, tmp_path / "m.kiln", samples=samples)
    for given in (None, samples):
        onnxkiln.load(tmp_path / "m.kiln", samples=given, prepare=False).close()
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert samples[0]["x"].tobytes() not in path.read_bytes()
        assert b"patient" not in path.read_bytes()


@pytest.mark.parametrize(
    ("given", "is_kept"),
    [
        ({}, True),
        ({"precision": "int8", "tolerance": 0.05, "shapes": {"x": (1, 32)}}, True),
        ({"precision": "bf16"}, False),
        ({"tolerance": 0.001}, False),
        ({"samples": [{"x": normal(1, 32)}]}, False),
    ],
)
def test_the_formats_hold_only_for_what_they_were_decided_for(given, is_kept):
    formats = Origin(VERSION_2, checked_options(**given), Cache()).options.formats
    assert formats == ({"first": "int8", "second": "int8"} if is_kept else None)


def test_an_unknown_format_is_refused(tmp_path):
    archive = archive_of(VERSION_2)
    content = {**archive.content, "formats": {"first": "int3"}}
    write_archive(tmp_path / "m.kiln", content, {"source": archive.files("source")})
    with pytest.raises(ModelError, match=r"int3.*Upgrade"):
        Origin(tmp_path / "m.kiln", Options(), Cache())


@pytest.mark.slow
def test_writing_a_version_1_file_again_drops_its_samples(tmp_path):
    path = Path(shutil.copy(VERSION_2.with_name("format-1-samples.kiln"), tmp_path))
    for _ in range(2):  # The second time, there are no samples to decide from.
        onnxkiln.prepare(path, path)
        assert archive_of(path).content["formats"] == {"first": "int8", "second": "int8"}
        assert archive_of(path).names("options") == []


@pytest.mark.slow
def test_preparing_again_keeps_the_sensitive_layer_in_float32(tmp_path):
    text = """(float[N,64] x) => (float[N,64] y) {
        [faint] a = MatMul(x, u)  b = MatMul(t, v)  t = Tanh(x)  y = Add(a, b) }"""
    model = build(text, {"u": normal(64, 64) * 1e-2, "v": normal(64, 64, seed=1)})
    sample, path = {"x": normal(16, 64, seed=2)}, tmp_path / "m.kiln"
    first = onnxkiln.prepare(model, path, precision="int8", samples=[sample], tolerance=1e-3)
    formats = archive_of(path).content["formats"]
    assert formats["MatMul"] == "f32" and formats["faint"].startswith("int8")
    with onnxkiln.load(path.read_bytes()) as session:  # From bytes, its code is not used.
        again = session.report
        assert (again.precision, again.kept_in_float32) == ("int8", first.kept_in_float32)
        assert "generated inputs" in again.check.reason
        assert error_of(session, model, sample) == pytest.approx(first.check.error, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("shift", ["within the default", "beyond the default"])
def test_generated_inputs_may_give_more_error_than_the_samples(tmp_path, shift):
    """Rows with one element are exact in int8, as are weights that rotate into whole levels."""
    last = "Identity" if shift == "within the default" else "Sin"
    weights = np.random.default_rng(0).integers(-127, 128, (64, 64)).astype(np.float32)
    weights[0], rows = 127, np.eye(64, dtype=np.float32)
    text = f"(float[N,64] x) => (float[N,64] y) {{ p = MatMul(x, w)  y = {last}(p) }}"
    model, sample = build(text, {"w": hadamard(64) @ weights / 64}), {"x": rows / 2**10}
    path = tmp_path / "m.kiln"
    options = {"target": "native", "precision": "int8", "tolerance": 1e-5}
    assert onnxkiln.prepare(model, path, samples=[sample], **options).precision == "int8"
    if shift == "within the default":
        report = onnxkiln.prepare(path.read_bytes())
        assert report.precision == "int8" and 1e-5 < report.check.error < report.check.tolerance
        assert "1e-05 was set for samples" in report.check.reason
    else:
        with pytest.warns(RuntimeWarning, match="staying in float32.*on generated inputs"):
            report = onnxkiln.prepare(path.read_bytes())
        assert (report.precision, report.check.status) == ("f32", "passed")
