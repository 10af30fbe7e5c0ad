"""Under `exec`, a program that uses ONNX Runtime's C API prints exactly what it printed before."""

import os
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from benchmarks.commands import INSTALLED
from onnxkiln.cli.app import status_of
from tests.support.exports import run
from tests.support.launching import execute, table_of
from tests.support.models import build, save
from tests.support.preparing import save_external

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not (INSTALLED / "complete").exists(), reason="run .ci/exec-setup"),
]


def model_of(seed=0):
    """Small whole numbers make every sum exact."""
    model = build(
        """(float[N,256] x, float[N,1] scale, int64 turns) => (float[?,?] y, float total) {
            product = MatMul(x, w)
            y = Mul(product, scale)
            total = Loop(turns, , start) <body = step (int64 i, bool go, float sum)
                => (bool on, float next) {
                on = Identity(go)
                next = Add(sum, half)
            }>
        }""",
        {
            "w": np.random.default_rng(seed).integers(-3, 4, (256, 256)).astype(np.float32),
            "start": 0.0,
            "half": 0.5,
        },
    )
    onnx.helper.set_model_props(model, {"voice": "alto"})
    return model


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """The program, linked with ONNX Runtime and without it."""
    folder, cpp = tmp_path_factory.mktemp("programs"), INSTALLED / "cpp"
    headers = next(cpp.glob("include/**/onnxruntime_cxx_api.h")).parent
    source = Path(__file__).with_name("program.cpp")
    run("g++", "-std=c++17", "-c", f"-I{headers}", source, "-o", folder / "program.o")
    link = "g++", folder / "program.o", "-pthread", "-ldl", "-o"
    run(*link, folder / "linked", f"-L{cpp}/lib", "-lonnxruntime", f"-Wl,-rpath,{cpp}/lib")
    run(*link, folder / "loading", "-Wl,--defsym=OrtGetApiBase=0")
    return folder / "linked", folder / "loading"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save(model_of(), tmp_path_factory.mktemp("model"))


def compare(program, model, steps, flags=("--wait",), **environment):
    """Run the steps with and without `exec`. Return the table's rows, without the model's name."""
    command = program, model.name, *steps.split()
    expected = run(*command, cwd=model.parent, env=os.environ | environment)
    result = execute(model.parent, *flags, *command, **environment)
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
    assert result.stderr.startswith("onnxkiln:\n")
    return [row[1:] for row in table_of(result)]


@pytest.mark.parametrize("version", ["linked", "oldest", "newest"])
def test_every_kind_of_run_answers_as_before(programs, model, version):
    environment = {}
    if version != "linked":
        import onnxruntime

        home = (
            INSTALLED / "oldest" if version == "oldest" else Path(onnxruntime.__file__).parents[1]
        )
        environment["ORT_PATH"] = str(next(home.glob("onnxruntime/capi/libonnxruntime.so*")))
    steps = "add-cpu path describe run bind async cancel run broadcast bind-broadcast mistake"
    rows = compare(programs[version != "linked"], model, steps, **environment)
    assert [row[:2] for row in rows] == [("native", 4), ("ort", 2)]
    assert rows[1][2].startswith("onnxkiln refused these runs") and '"scale"' in rows[1][2]


def test_the_programs_thread_count_holds(programs, model):
    for threads in ("one-thread", "three-threads"):
        rows = compare(programs[0], model, f"{threads} path run count-threads")
        assert rows == [("native", 1, "")]


@pytest.mark.parametrize(
    ("step", "cause"), [("add-weights", "added initializers"), ("add-entry", "disable_quant_qdq")]
)
def test_options_that_we_cannot_honour_go_to_onnx_runtime(programs, model, step, cause):
    first, second = compare(programs[0], model, f"path run {step} one-thread path run")
    assert first == ("native", 1, "") and second[:2] == ("ort", 1) and cause in second[2]


def test_changed_weights_and_a_deleted_file_and_a_damaged_entry_do_no_harm(
    programs, tmp_path, shared_cache
):
    model = save_external(model_of(), tmp_path / "model.onnx")
    assert compare(programs[0], model, "path run") == [("native", 1, "")]
    weights = tmp_path / "weights.bin"
    weights.write_bytes(weights.read_bytes().replace(np.float32(3).tobytes(), bytes(4)))
    assert compare(programs[0], model, "path run") == [("native", 1, "")]

    [entry] = (
        index.parent
        for index in shared_cache.glob("entries/*/index")
        if bytes(model) in index.read_bytes()
    )
    expected = run(programs[0], model, "path", "broadcast")
    kept = model.read_bytes()
    assert execute(tmp_path, programs[0], model, "path", "delete", "broadcast").stdout == expected

    model.write_bytes(kept)
    assert compare(programs[0], model, "path run") == [("native", 1, "")]
    assert not entry.exists()
    for packed in shared_cache.glob("entries/*/model.weights"):
        if bytes(model) in packed.with_name("index").read_bytes():
            packed.write_bytes(packed.read_bytes()[::-1])
    [(target, runs, remark)] = compare(programs[0], model, "path run")
    assert (target, runs) == ("ort", 1) and "damaged" in remark


def workers_for(cache):
    listed = psutil.process_iter(["cmdline"])
    return [each for each in listed if str(cache / "queue") in " ".join(each.info["cmdline"] or ())]


def test_misses_are_prepared_by_one_process_for_the_next_start(programs, tmp_path, capsys):
    """A cache with a space in its path needs another way to preload."""
    cache, model = tmp_path / "my cache", save(model_of(1), tmp_path)
    steps, environment = "path run bytes run path run", {"ONNXKILN_CACHE": str(cache)}
    rows = compare(programs[0], model, steps, flags=(), **environment)
    assert [row[:2] for row in rows] == [("ort", 2), ("ort", 1)] and "next start" in rows[0][2]
    workers = workers_for(cache)
    assert len(workers) <= 1
    while workers_for(cache):
        time.sleep(0.2)
    assert compare(programs[0], model, steps, flags=(), **environment) == [
        ("native", 2, ""),
        ("native", 1, ""),
    ]
    assert status_of(["cache", "list", "--cache-dir", str(cache)]) == 0
    assert capsys.readouterr().out.count("library") == 2
    assert status_of(["cache", "clear", "--cache-dir", str(cache)]) == 0
    assert not [*cache.glob("entries/*"), *cache.glob("queue/*")]


def test_a_model_that_cannot_be_exported_stays_on_onnx_runtime(programs, tmp_path):
    model = build("(float[N,N] x) => (float[N,N] y) { y = com.microsoft.Inverse(x) }")
    [(target, _, remark)] = compare(programs[0], save(model, tmp_path), "path")
    assert target == "ort" and "Inverse" in remark


def test_a_shell_gets_the_table_and_a_missing_model_its_own_error(programs, model):
    script = f"{programs[0]} model.onnx path run; {programs[0]} absent.onnx path; exit 3"
    plain = subprocess.run(["sh", "-c", script], cwd=model.parent, capture_output=True, text=True)
    result = execute(model.parent, "--wait", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (3, plain.stdout)
    assert result.stderr.startswith(plain.stderr) and "absent.onnx" in plain.stderr
    assert table_of(result) == [("model.onnx", "native", 1, "")]
