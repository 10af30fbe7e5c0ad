"""A small model with a NumPy answer, and ways to watch and disturb its preparation."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest

import onnxkiln
from tests.support.models import build, normal

X = normal(3, 32, seed=100)


def dense(seed: int = 0, width: int = 48) -> onnx.ModelProto:
    text = f"(float[N,32] x) => (float[N,{width}] y) {{ p = MatMul(x, w)  y = Relu(p) }}"
    return build(text, {"w": normal(32, width, seed=seed)})


def assert_dense(session: onnxkiln.Session, seed: int = 0, width: int = 48) -> None:
    expected = np.maximum(X @ normal(32, width, seed=seed), 0)
    np.testing.assert_allclose(session.run({"x": X})["y"], expected, atol=1e-4)


def save_external(model: onnx.ModelProto, path: Path, location: str = "weights.bin") -> Path:
    (path.parent / location).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def entries(cache: Path) -> list[Path]:
    return sorted(cache.glob("entries/*"))


def record_children(monkeypatch: pytest.MonkeyPatch) -> list["subprocess.Popen[bytes]"]:
    """Give a list to which every preparing process is added as it starts."""
    children = []

    class Recorded(subprocess.Popen[bytes]):
        def __init__(self, command: list[str], **keywords: Any) -> None:
            super().__init__(command, **keywords)
            if "onnxkiln.preparation.child" in command:
                children.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return children


def run_first_in_children(code: str, folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (folder / "hook").mkdir()
    (folder / "hook/sitecustomize.py").write_text(textwrap.dedent(code))
    monkeypatch.syspath_prepend(folder / "hook")


def start_python(code: str, *arguments: object, **environment: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    )


def output_of(process: "subprocess.Popen[str]") -> str:
    try:
        printed, complaints = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, complaints
    return printed.strip()
