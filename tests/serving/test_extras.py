"""A command whose extra is missing says what to install."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("starlette", "serve", ["serve", "."]),
        ("ray", "ray", ["map", "m.onnx", "in.parquet", "out"]),
    ],
)
def test_a_missing_extra_is_named(module, extra, arguments):
    program = (
        f"import sys; sys.modules[{module!r}] = None; from onnxkiln.cli.app import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f'pip install "onnxkiln[{extra}]"' in done.stderr
    assert "Traceback" not in done.stderr
