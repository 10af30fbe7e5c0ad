import os
import signal
import sys
from pathlib import Path

import pytest

import onnxkiln
from onnxkiln.launching.shim import cache_root
from onnxkiln.store.cache import Cache
from tests.support.launching import execute, table_of
from tests.support.models import save
from tests.support.sessions import lookup_model

APP = """
import multiprocessing, sys
assert not {"numpy", "onnxruntime"} & sys.modules.keys()
import onnxruntime

def work():
    onnxruntime.InferenceSession("worker.onnx")

if __name__ == "__main__":
    session = onnxruntime.InferenceSession("model.onnx")
    print(session.run(["echo"], {"ids": [[1]], "mask": [[3]]})[0].item(), sys.argv[1:])
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 1)
    onnxruntime.InferenceSession("model.onnx", options)
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "program", [["app.py"], pytest.param(["-m", "app"], marks=pytest.mark.slow)]
)
def test_it_runs_the_program_and_ends_with_a_table(tmp_path, program):
    (tmp_path / "app.py").write_text(APP)
    save(lookup_model(), tmp_path, "worker.onnx")
    onnxkiln.prepare(save(lookup_model(), tmp_path), target="native")
    result = execute(tmp_path, "--target", "native", "--wait", *program, "--help", "-m", "x")
    assert (result.returncode, result.stdout) == (7, "3.0 ['--help', '-m', 'x']\n")
    assert table_of(result) == [
        ("model.onnx", "native", 1, ""),
        (
            "model.onnx",
            "ort",
            0,
            "only ONNX Runtime can honour add_free_dimension_override_by_denotation",
        ),
        ("worker.onnx", "native", 0, ""),
    ]


def test_a_failing_program_keeps_its_traceback_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "app.py").write_text("import sitecustomize\nraise KeyError(sitecustomize.WORD)")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("WORD = 'mine'")
    paths = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    result = execute(tmp_path, "app.py", PYTHONPATH=paths, TMPDIR=str(tmp_path))
    assert result.returncode == 1 and result.stderr.count('File "') == 1
    assert "KeyError: 'mine'\nonnxkiln: the program made no ONNX Runtime session" in result.stderr
    assert not list(tmp_path.glob("onnxkiln-*"))


def test_a_missing_script_is_wrong_usage(tmp_path):
    result = execute(tmp_path, "absent.py")
    assert result.returncode == 2 and "absent.py does not exist" in result.stderr


def test_a_file_that_needs_an_interpreter_is_wrong_usage(tmp_path):
    (tmp_path / "app.js").touch()
    result = execute(tmp_path, "app.js")
    assert result.returncode == 2 and "app.js is not executable" in result.stderr


def test_a_command_on_the_path_keeps_its_output_and_its_signals(tmp_path):
    # Python ignores SIGPIPE, and `yes` complains if it inherits that.
    result = execute(tmp_path, "sh", "-c", "yes | head -1; kill -TERM $$", TMPDIR=str(tmp_path))
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "y\n")
    assert "pipe" not in result.stderr


def test_python_on_the_path_counts_the_runs_of_a_worker_that_is_killed(tmp_path):
    onnxkiln.prepare(save(lookup_model(), tmp_path), target="native")
    code = """if True:
        import os, onnxruntime
        session = onnxruntime.InferenceSession("model.onnx")
        if not os.fork():
            for _ in range(3):
                session.run(None, {"ids": [[1]], "mask": [[3]]})
            os.kill(os.getpid(), 9)
        os.wait()
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = execute(tmp_path, "--target", "native", "python", "-c", code, PATH=path)
    assert table_of(result) == [("model.onnx", "native", 3, "")]


def test_starting_a_program_imports_nothing_slow(tmp_path):
    execute(tmp_path, "true")  # The first start may build the preloaded library.
    printed = execute(tmp_path, "true", PYTHONPROFILEIMPORTTIME="1").stderr
    ours = printed[printed.index("onnxkiln.base") :].partition("onnxkiln.launching.launch")[0]
    assert not {"numpy", "typer", "typing", "pathlib", "json"} & {*ours.split()}


@pytest.mark.parametrize("variables", [{}, {"XDG_CACHE_HOME": "/x"}, {"ONNXKILN_CACHE": "~/y"}])
def test_it_finds_the_same_cache_as_load(monkeypatch, variables):
    monkeypatch.delenv("ONNXKILN_CACHE")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for given in (None, "z"):
        assert cache_root(given) == str(Cache(given).root)
