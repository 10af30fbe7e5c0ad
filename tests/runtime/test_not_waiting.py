"""`load(wait=False)` answers at once, prepares in the background, and switches between runs."""

import os
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import onnxkiln
from onnxkiln import InputError, ModelError
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.signature import input_specs, pin_shapes
from onnxkiln.runtime.session import executor_of
from tests.support.models import build, normal, save
from tests.support.preparing import (
    X,
    assert_dense,
    dense,
    entries,
    output_of,
    run_first_in_children,
    save_external,
    start_python,
)

pytestmark = pytest.mark.usefixtures("empty_cache")


class Gate:
    """Background processes note their ids, and then wait until this is opened."""

    def __init__(self, folder):
        self._ids, self.preparations = folder / "ids", folder / "preparations"
        self._ids.touch()
        self.hook = f"""
            import os, sys, time
            if "onnxkiln.runtime.background" in sys.orig_argv:
                print(os.getpid(), file=open("{self._ids}", "a"), flush=True)
                while not os.path.exists("{self.preparations}"):
                    time.sleep(0.01)
            if "onnxkiln.preparation.child" in sys.orig_argv:
                print(os.nice(0), file=open("{self.preparations}", "a"), flush=True)
        """

    def open(self):
        self.preparations.touch()

    def started(self):
        return list(map(int, self._ids.read_text().split()))

    def running(self):
        return [pid for pid in self.started() if Path(f"/proc/{pid}/exe").exists()]


@pytest.fixture
def gate(tmp_path, monkeypatch, empty_cache):
    gate = Gate(tmp_path)
    run_first_in_children(gate.hook, tmp_path, monkeypatch)
    yield gate
    empty_cache.rename(tmp_path / "removed")  # Which ends those that are left.
    gate.open()


def wait_until(condition):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_it_answers_at_once_and_switches_under_running_threads(gate, tmp_path, empty_cache):
    def run_until_native(session):
        while session.target != "native":
            assert_dense(session)
            time.sleep(0.01)
        assert_dense(session)

    model = save(dense(), tmp_path)
    with onnxkiln.load(model, wait=False) as session, onnxkiln.load(model, wait=False) as other:
        assert_dense(session)
        assert session.target == "ort" and "background" in session.report.fallback
        with executor_of(session).handle as first:
            first = weakref.ref(first.runner)
        before = session.inputs, session.outputs
        wait_until(gate.started)
        (pid,) = gate.started()  # Its niceness counts only within our session.
        assert os.getsid(pid) == os.getsid(0) and os.getpgid(pid) != os.getpgid(0)
        gate.open()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(run_until_native, [session, session, other]))
        assert (session.report.check.status, session.report.fallback) == ("passed", None)
        assert (session.inputs, session.outputs) == before and first() is None
    assert gate.preparations.read_text() == f"{min(os.nice(0) + 10, 19)}\n"
    wait_until(lambda: not gate.running())
    with onnxkiln.load(model, wait=False) as warm:
        assert warm.target == "native" and len(gate.started()) == 1


def test_one_process_prepares_all_the_models_of_a_program(gate):
    with ExitStack() as stack:
        sessions = [stack.enter_context(onnxkiln.load(dense(n), wait=False)) for n in range(8)]
        wait_until(gate.started)
        gate.open()
        wait_until(lambda: sessions[1].target == "native")  # They are prepared in order.
        assert sessions[0].target == "native" and len(gate.started()) == 1
        assert_dense(sessions[1], seed=1)


def test_until_then_it_takes_what_the_prepared_model_will(gate):
    model = build(
        """(float[N,M] a, float[N,?] b, float scale, float[] any, int64[2] given)
        => (float[N,M] y, float[N,?] z, float[] same, int64[2] kept) {
            y = Mul(a, scale)  z = Neg(b)  same = Identity(any)  kept = Identity(given)
        }""",
        {"given": [1, 2]},
    )
    shapes, pinned = {"a": (2, None)}, read_model(model)
    pin_shapes(pinned, shapes)
    inputs = {"a": normal(2, 3), "b": normal(2, 5), "scale": 2.0, "any": normal(4)}
    with onnxkiln.load(model, wait=False, shapes=shapes) as session:
        assert session.inputs == input_specs(pinned)
        np.testing.assert_array_equal(session.run(inputs)["y"], 2 * inputs["a"])
        assert session.profile(inputs, runs=1).kernels and session.constant("given").tolist() == [
            1,
            2,
        ]
        with pytest.raises(InputError, match='"b" has shape'):
            session.run(inputs | {"b": normal(3, 5)})


def test_mistakes_are_still_raised_by_the_load():
    with pytest.raises(ModelError, match="Git LFS pointer"):
        onnxkiln.load(b"version https://git-lfs.github.com/spec/v1\n", wait=False)
    with pytest.raises(ModelError, match="prepare=False"):
        onnxkiln.load(dense(), wait=False, prepare=False)
    with pytest.raises(onnxkiln.DeviceError, match="QNN"):
        onnxkiln.load(dense(), wait=False, providers=["QNNExecutionProvider"], require_device=True)


def test_if_preparing_is_killed_it_stays_and_says_so_once(gate):
    with onnxkiln.load(dense(), wait=False) as session:
        wait_until(gate.started)
        os.kill(*gate.started(), 9)
        with pytest.warns(RuntimeWarning, match="staying on ONNX Runtime") as caught:
            wait_until(lambda: "background" not in session.report.fallback)
            assert_dense(session)
        assert len(caught) == 1 and "status -9" in session.report.fallback


@pytest.mark.slow
def test_the_cause_of_a_failure_is_reported():
    with onnxkiln.load(dense(), wait=False, samples=[{"x": X[:, :5]}]) as session:
        with pytest.warns(RuntimeWarning, match="sample 1 does not suit"):
            wait_until(lambda: "background" not in session.report.fallback)
        assert_dense(session)


@pytest.mark.slow
def test_workers_that_end_at_once_fill_the_cache_once(gate, tmp_path, empty_cache):
    code = """
        import sys, numpy as np, onnxkiln
        sys.path.insert(0, sys.argv[2])
        session = onnxkiln.load(open(sys.argv[1], "rb").read(), wait=False)
        session.run({"x": np.ones((1, 32), np.float32)})
        print(session.target, "onnx" in sys.modules)
    """
    model = save(dense(), tmp_path)
    workers = [start_python(code, model, tmp_path / "hook") for _ in range(3)]
    assert [output_of(worker) for worker in workers] == ["ort False"] * 3  # The gate is still shut.
    wait_until(lambda: len(gate.started()) == 3)
    gate.open()
    wait_until(lambda: not gate.running())
    assert len(gate.preparations.read_text().split()) == len(entries(empty_cache)) == 1
    assert not list(empty_cache.glob("building/*"))
    with onnxkiln.load(model, prepare=False) as session:
        assert_dense(session)


@pytest.mark.slow
def test_a_script_that_deletes_its_folder_at_exit_fills_the_cache(gate, tmp_path):
    code = """
        import os, shutil, sys, onnxkiln
        sys.path.insert(0, sys.argv[2])
        os.chdir(sys.argv[1])
        print(onnxkiln.load("model.onnx", wait=False).target)
        shutil.rmtree(sys.argv[1])
    """
    (tmp_path / "kept/data").mkdir(parents=True)
    model = save_external(dense(), tmp_path / "kept/model.onnx", "data/weights.bin")
    folder = shutil.copytree(model.parent, tmp_path / "temporary")
    assert output_of(start_python(code, folder, tmp_path / "hook")) == "ort"
    wait_until(gate.started)
    gate.open()
    wait_until(lambda: not gate.running())
    with onnxkiln.load(model, prepare=False) as session:
        assert_dense(session)
        assert (session.target, session.report.check.status) == ("native", "passed")


@pytest.mark.slow
def test_a_file_that_was_written_over_is_still_prepared_as_it_was(gate, tmp_path):
    with onnxkiln.load(save(dense(), tmp_path), wait=False) as session:
        save(dense(seed=1), tmp_path)
        gate.open()
        wait_until(lambda: session.report.fallback is None)
        assert session.target == "native"
        assert_dense(session)


def test_until_the_switch_it_keeps_weights_that_are_written_over(gate, tmp_path):
    model = save_external(dense(), tmp_path / "model.onnx")
    with onnxkiln.load(model, wait=False, threads=1) as session:
        weights = tmp_path / "weights.bin"
        weights.write_bytes(bytes(weights.stat().st_size))
        assert_dense(session)
        model.write_bytes(b"")
        session.threads = 2  # ONNX Runtime opens the model again.
        assert_dense(session)
        assert session.target == "ort"


@pytest.mark.slow
def test_a_forked_child_switches_too_though_the_file_has_gone(tmp_path):
    code = """
        import os, sys, time, numpy as np, onnxkiln
        x = {"x": np.ones((1, 32), np.float32)}
        session = onnxkiln.load(sys.argv[1], wait=False)
        os.unlink(sys.argv[1])
        expected, pid = session.run(x)["y"], os.fork()
        while session.target != "native" and "background" in session.report.fallback:
            assert np.allclose(session.run(x)["y"], expected, atol=1e-4)
            time.sleep(0.05)
        assert np.allclose(session.run(x)["y"], expected, atol=1e-4)
        if pid:
            assert os.waitpid(pid, 0)[1] == 0
        print(session.target, flush=True)
    """
    assert output_of(start_python(code, save(dense(), tmp_path))).split() == ["native"] * 2


@pytest.mark.slow
def test_a_stream_waits_for_the_prepared_model(gate):
    model = build(
        """(float[2] x, float[2] h_in) => (float[2] y, float[2] h_out) {
            y = Add(x, h_in)
            h_out = Identity(y)
        }"""
    )
    with onnxkiln.load(model, wait=False) as session, session.stream() as stream:
        sums = [stream.run({"x": [1, 2]})["y"].tolist() for _ in range(2)]
        assert (session.target, sums) == ("native", [[1, 2], [2, 4]])
