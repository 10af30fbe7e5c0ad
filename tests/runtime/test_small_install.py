"""What was prepared elsewhere runs with onnxkiln, NumPy and xxhash alone."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xxhash

import onnxkiln
from tests.support.preparing import dense, save_external

LOAD = """
import sys, numpy, onnxkiln
try:
    with onnxkiln.load(sys.argv[1], cache_dir="cache", **eval(sys.argv[2])) as session:
        print(session.target, session.run({"x": numpy.ones((3, 32), "float32")})["y"].shape)
except onnxkiln.KilnError as error:
    print(type(error).__name__, error)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs an interpreter that sees only those three, beside a copy of a model and its cache."""
    built, shipped, packages = (tmp_path_factory.mktemp("small") for _ in range(3))
    model = save_external(dense(), built / "model.onnx")
    onnxkiln.prepare(model, built / "model.kiln", cache_dir=built / "cache")
    shutil.copytree(built, shipped, dirs_exist_ok=True)
    for package in (np, onnxkiln, xxhash):
        (packages / package.__name__).symlink_to(Path(package.__file__).parent)

    def python(*arguments):
        command, environment = [sys.executable, "-S", *arguments], {"PYTHONPATH": packages}
        done = subprocess.run(command, env=environment, cwd=shipped, capture_output=True, text=True)
        return done.stdout + done.stderr

    return python


@pytest.mark.parametrize("model", ["model.kiln", "model.onnx"])
@pytest.mark.parametrize("options", ["{}", "{'wait': False}", "{'prepare': False}"])
def test_a_kiln_file_and_a_filled_cache_load(python, model, options):
    assert python("-c", LOAD, model, options) == "native (3, 48)\n"


@pytest.mark.parametrize("model", ["model.kiln", "model.onnx"])
@pytest.mark.parametrize("wait", [True, False])
def test_a_miss_says_what_to_install(python, model, wait):
    printed = python("-c", LOAD, model, str({"tolerance": 0.5, "wait": wait}))
    assert printed.startswith("ModelError")
    assert "pip install filelock onnx onnx-ir onnxruntime llvmlite" in printed


def test_the_hub_and_the_commands_say_what_they_lack(python):
    assert "No module named 'huggingface_hub'" in python("-c", LOAD, "hf://no/such/m.onnx", "{}")
    assert python("-m", "onnxkiln", "doctor").startswith("error: this command needs the module")
