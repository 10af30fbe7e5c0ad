"""A command whose extra is missing says what to install."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from onnxkiln import UnsupportedError
from onnxkiln.base.extras import MODULES, library


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("starlette", "serve", ["serve", "."]),
        ("ray", "ray", ["map", "m.onnx", "in.parquet", "out"]),
        ("ziglang", "export", ["export", "m.onnx", "-o", "out"]),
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


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UnsupportedError, match=r'pyarrow: pip install "onnxkiln\[tables\]"'):
        library("pyarrow.parquet")


def test_each_extra_installs_the_modules_that_it_is_named_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for extra, modules in MODULES.items():
        required = project["optional-dependencies"][extra]
        names = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in required}
        assert set(modules) - names <= {"pandas"}  # Ray brings that.
