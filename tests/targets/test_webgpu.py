"""`target="webgpu"`, on ORT's plugin with a software adapter that has real float16."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxkiln
from tests.support import traps, webgpu
from tests.support.models import assert_close, minilm_inputs, minilm_path, normal, ort_answer, save
from tests.support.webgpu_graphs import deformable_block, wide_split


def test_another_provider_is_refused() -> None:
    with pytest.raises(onnxkiln.InputError, match="CUDA"):
        onnxkiln.load(wide_split(), target="webgpu", providers=["CUDAExecutionProvider"])


@pytest.mark.slow
def test_a_missing_plugin_is_an_error_unless_the_device_is_optional(tmp_path: Path) -> None:
    (tmp_path / "onnxruntime_ep_webgpu.py").write_text("raise ImportError")
    script = f"""
import onnxkiln, pytest
path = {str(save(wide_split(), tmp_path))!r}
with pytest.raises(onnxkiln.DeviceError, match="pip install"):
    onnxkiln.load(path, target="webgpu")
with pytest.warns(RuntimeWarning), onnxkiln.load(path, target="webgpu", require_device=False) as s:
    assert s.target == "ort" and s.report.fallback
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True
    )


@pytest.mark.system
def test_the_deformable_block_runs_on_the_plugin() -> None:
    webgpu.software_gpu()
    source, inputs = deformable_block("N", size=6), {"x": normal(3, 3, 6, 144)}
    with onnxkiln.load(source, target="webgpu") as session:
        assert (session.target, session.report.check.status) == ("webgpu", "passed")
        assert "flatten_gather_nd" in {rewrite.name for rewrite in session.report.rewrites}
        assert_close(session.run(inputs), ort_answer(source, inputs))


@pytest.mark.system
@pytest.mark.parametrize("name", ["fp16_variance_overflow", "fp16_mask_minimum"])
def test_float16_keeps_variances_and_masks(name: str) -> None:
    webgpu.software_gpu()
    trap = traps.trap(name)
    with onnxkiln.load(trap.model, target="webgpu", precision="f16") as session:
        assert session.report.precision == "f16" and session.report.kept_in_float32
        for inputs, expected in trap.data:
            assert_close(session.run(inputs), expected, 3e-3)


@pytest.mark.system
def test_minilm_in_float16_is_half_the_size_and_keeps_its_token_vectors(tmp_path: Path) -> None:
    source, half = minilm_path(), tmp_path / "half.onnx"
    assert onnxkiln.optimize(source, half, target="webgpu", fp16=True).check.status == "passed"
    assert half.stat().st_size <= 0.52 * source.stat().st_size

    inputs = minilm_inputs(3, 16, padded=True)
    (got,) = webgpu.run_on_plugin(onnx.load(half), inputs).outputs.values()
    (want,) = ort_answer(source, inputs).values()
    cosines = (got * want).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)
    assert cosines.min() >= 0.999
