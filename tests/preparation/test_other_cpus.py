"""Code that this machine cannot run is vouched for by a build that it can run."""

import numpy as np
import pytest

from onnxkiln import CheckError
from onnxkiln.base.cpu import host_cpu
from onnxkiln.base.options import checked_options
from onnxkiln.engine.program import Program
from onnxkiln.preparation.build import prepare_and_check
from onnxkiln.preparation.supervisor import Unchecked
from onnxkiln.targets.job import Job
from tests.support.models import build, normal, save
from tests.support.preparing import X, dense

PLAIN, WITH_BF16 = (
    ("x86-64-v3", "x86-64-v4-bf16") if host_cpu().is_arm else ("armv8-a", "armv8.6-a")
)


@pytest.fixture
def prepare(tmp_path):
    def prepare(model, **options):
        (folder := tmp_path / "built").mkdir()
        job = Job(save(model, tmp_path), checked_options(**options), lambda _: None)
        return prepare_and_check("native", job, folder).report

    return prepare


def test_the_report_says_which_build_was_compared(prepare):
    check = prepare(dense(), cpu=PLAIN).check
    assert check.status == "passed" and check.error < 1e-5
    assert f"cannot run code for {PLAIN}" in check.reason and host_cpu().name in check.reason


def test_a_wrong_build_for_this_machine_stops_the_other(prepare, monkeypatch):
    right = Program.run
    monkeypatch.setattr(Program, "run", lambda *a, **k: {"y": right(*a, **k)["y"] + 1})
    with pytest.raises(CheckError, match='output "y"'):
        prepare(dense(), cpu=PLAIN)


def test_auto_refuses_code_whose_stand_in_was_compared_on_nothing(prepare):
    model = build("(float[N] x) => (float[N] y) { z = Sub(x, x)  y = Div(z, z) }")
    with pytest.raises(Unchecked):
        prepare(model, cpu=PLAIN)


def test_the_error_of_bf16_is_measured_whatever_this_machine_has(prepare):
    def rounded(x):
        return ((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)

    report = prepare(dense(), cpu=WITH_BF16, precision="bf16", samples=[{"x": X}])
    exact, coarse = (np.maximum(f(X) @ f(normal(32, 48)), 0) for f in (np.array, rounded))
    assert (report.precision, report.check.status) == ("bf16", "passed")
    assert report.check.error >= 0.9 * np.abs(coarse - exact).max() / exact.max()


def test_a_tolerance_keeps_layers_in_float32_for_the_other_cpu_too(prepare):
    report = prepare(dense(), cpu=WITH_BF16, precision="bf16", samples=[{"x": X}], tolerance=1e-4)
    assert (report.precision, report.check.status) == ("f32", "passed")
    assert "no layer can drop" in report.warnings[0]


def test_a_precision_that_the_other_cpu_lacks_is_not_measured(prepare):
    report = prepare(dense(), cpu=PLAIN, precision="bf16")
    assert report.precision == "f32" and report.check.error < 1e-5
