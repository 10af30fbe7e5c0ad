"""The native engine on Windows' own builds of Python and of our dependencies, under Wine."""

import shutil

import numpy as np
import pytest

import onnxkiln
from tests.support.exports import MATHS, maths_inputs
from tests.support.models import assert_close, minilm_inputs, minilm_path, ort_answer, save
from tests.support.preparing import X, dense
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

WRITE_OVER_A_KILN_FILE = """
import numpy, onnxkiln, pathlib
kiln, inputs = pathlib.Path("model.kiln"), dict(numpy.load("inputs.npz"))
onnxkiln.prepare("model.onnx", kiln, cache_dir="cache")
onnxkiln.load(kiln, cache_dir="cache").close()
(copy,) = pathlib.Path("cache").glob("copies/*/files/program")
copy.write_bytes(bytes(copy.stat().st_size))
with onnxkiln.load(kiln, cache_dir="cache", prepare=False) as session:
    onnxkiln.prepare(kiln, kiln, cache_dir="cache")
    kiln.write_bytes(b"")
    numpy.savez("outputs.npz", **session.run(inputs))
"""

CALL_THE_LIBRARY = """
import numpy, onnxkiln, pathlib
from onnxkiln.exporting.binding import ExportedModel
inputs, folder = dict(numpy.load("inputs.npz")), pathlib.Path("größer 模型")
session = onnxkiln.load("model.onnx", target="native", cpu="x86-64-v3", cache_dir="cache")
with ExportedModel(folder / "maths.dll", folder / "maths.weights") as model:
    numpy.testing.assert_equal(model.run(inputs), session.run(inputs))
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


def test_a_session_outlasts_a_damaged_copy_and_its_kiln_file(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=X)
    path = save(dense(), tmp_path)
    status, printed = windows_python("-c", WRITE_OVER_A_KILN_FILE, cwd=tmp_path)
    assert status == 0, printed
    assert_close(dict(np.load(tmp_path / "outputs.npz")), ort_answer(path, {"x": X}))


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_a_dll_from_linux_answers_as_python_does_on_windows(tmp_path):
    np.savez(tmp_path / "inputs.npz", **maths_inputs())
    path = save(MATHS, tmp_path)
    onnxkiln.export(path, tmp_path / "größer 模型", "maths", "windows", cpu="x86-64-v3")
    status, printed = windows_python("-c", CALL_THE_LIBRARY, cwd=tmp_path)
    assert status == 0, printed
