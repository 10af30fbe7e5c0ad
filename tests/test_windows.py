"""The native engine on Windows' own builds of Python and of our dependencies, under Wine."""

import shutil

import numpy as np
import pytest

from tests.support.models import assert_close, minilm_inputs, minilm_path, ort_answer
from tests.support.wine import windows_python

pytestmark = pytest.mark.system

TESTS = [
    "tests/base/test_system.py",
    "tests/engine",
    "tests/store",
    "tests/runtime/test_session.py",
]
# Windows has neither fork nor POSIX's owners. The last test uses the command line, whose parser
# needs a system library that Wine 8 lacks.
NOT_THERE = ["forked_child", "stranger_owns", "flipped_bit"]

LOAD_AND_RUN = """
import sys, numpy, onnxkiln
session = onnxkiln.load("model.onnx", target="native", cache_dir="cache", prepare={prepare})
assert session.report.check.status == "passed", session.report
assert not {{"llvmlite.binding", "onnx", "onnxruntime"}} & sys.modules.keys() or {prepare}
numpy.savez("outputs.npz", **session.run(dict(numpy.load("inputs.npz"))))
"""


def test_the_tests_of_the_engine_the_cache_and_the_session_pass():
    status, printed = windows_python(
        *["-m", "pytest", "-q", "--no-skips", "--tb=short", "-p", "no:cacheprovider", *TESTS],
        *["-m", "not slow and not system", "-k", f"not ({' or '.join(NOT_THERE)})"],
    )
    assert status == 0, printed


def test_minilm_is_prepared_and_then_starts_without_llvm(tmp_path):
    inputs = minilm_inputs(2, 37, padded=True)
    np.savez(tmp_path / "inputs.npz", **inputs)
    shutil.copy(minilm_path(), tmp_path / "model.onnx")
    for prepare in (True, False):
        status, printed = windows_python("-c", LOAD_AND_RUN.format(prepare=prepare), cwd=tmp_path)
        assert status == 0, printed
    assert_close(dict(np.load(tmp_path / "outputs.npz")), ort_answer(minilm_path(), inputs))
