"""Preparing happens in a child process, and every way in which that can end is accounted for."""

import multiprocessing
import signal
import threading
import time
from pathlib import Path

import pytest

import onnxkiln
from onnxkiln import Cancelled, InputError, KilnError, ModelError
from onnxkiln.preparation import supervisor
from tests.support.models import normal, save
from tests.support.preparing import (
    assert_dense,
    dense,
    entries,
    output_of,
    record_children,
    run_first_in_children,
    start_python,
)

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def children(monkeypatch):
    return record_children(monkeypatch)


@pytest.fixture
def stuck(tmp_path, monkeypatch):
    """Children do nothing at all."""
    run_first_in_children("import time; time.sleep(600)", tmp_path, monkeypatch)


def once_started(children, action):
    def wait_and_act():
        while not children:
            time.sleep(0.01)
        action()

    threading.Thread(target=wait_and_act, daemon=True).start()


def assert_nothing_is_left(cache, children):
    assert all(child.poll() is not None for child in children)
    assert not [*cache.glob("building/*"), *entries(cache)]


def test_a_process_that_was_upgraded_under_is_told_to_restart(children, empty_cache, monkeypatch):
    monkeypatch.setattr(supervisor, "code_digest", lambda: "earlier")
    with pytest.raises(KilnError, match=r"upgraded while this process ran: restart"):
        onnxkiln.load(dense())
    assert_nothing_is_left(empty_cache, children)


def test_cancelling_ends_the_child(stuck, children, empty_cache):
    cancel = threading.Event()
    once_started(children, cancel.set)
    with pytest.raises(Cancelled):
        onnxkiln.load(dense(), cancel=cancel)
    assert_nothing_is_left(empty_cache, children)


def test_a_killed_child_is_reported(stuck, children, empty_cache):
    once_started(children, lambda: children[0].kill())
    with pytest.raises(KilnError, match="killed by signal SIGKILL"):
        onnxkiln.load(dense())
    assert_nothing_is_left(empty_cache, children)


def test_a_crash_is_reported_with_its_last_words(tmp_path, monkeypatch):
    code = "import os, sys; print('last words', file=sys.stderr, flush=True); os.abort()"
    run_first_in_children(code, tmp_path, monkeypatch)
    with pytest.raises(KilnError, match=r"(?s)crashed with signal SIGABRT.*last words"):
        onnxkiln.load(dense(), target="native")


def test_a_hung_child_is_reported(stuck, children, empty_cache, monkeypatch):
    monkeypatch.setattr(supervisor, "LONGEST_STALL", 0.3)
    with pytest.raises(KilnError, match="hung"):
        onnxkiln.load(dense())
    assert_nothing_is_left(empty_cache, children)


@pytest.mark.parametrize(("limit", "value"), [("TIMEOUT", "0.2"), ("MEMORY", "1M")])
def test_time_and_memory_are_capped(stuck, monkeypatch, limit, value):
    monkeypatch.setenv(f"ONNXKILN_PREPARE_{limit}", value)
    with pytest.raises(KilnError, match=f"ONNXKILN_PREPARE_{limit} sets that limit"):
        onnxkiln.load(dense())


def test_errors_keep_their_class_and_the_users_name_for_the_model(children):
    with pytest.raises(ModelError, match=r"^the model is a Git LFS pointer"):
        onnxkiln.load(b"version https://git-lfs.github.com/spec/v1\n")
    assert len(children) == 1  # No other target could do better.


@pytest.mark.slow
def test_a_sample_that_does_not_suit_is_the_users_error():
    with pytest.raises(InputError, match=r'sample 1 .*"x"'):
        onnxkiln.load(dense(), samples=[{"x": normal(2, 5)}])


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch, children, empty_cache):
    model = save(dense(width=5000), tmp_path)
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    run_first_in_children(code, tmp_path, monkeypatch)
    with pytest.raises(KilnError, match="File too large"):
        onnxkiln.load(model)
    assert_nothing_is_left(empty_cache, children)


@pytest.mark.slow
def test_a_source_that_changes_meanwhile_is_not_published(tmp_path, empty_cache):
    def change(share):
        if share > 0:
            save(dense(1), tmp_path, "new.onnx").replace(model)

    model = save(dense(), tmp_path)
    with pytest.raises(KilnError):
        onnxkiln.load(model, target="native", progress=change)
    assert entries(empty_cache) == []


def load_and_run():
    shares = []
    with onnxkiln.load(dense(), target="native", progress=shares.append) as session:
        assert_dense(session)
    assert shares == sorted(set(shares))
    assert len(shares) > 3 and shares[-1] == 1.0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_daemonic_process_can_prepare_and_sees_progress():
    process = multiprocessing.get_context("fork").Process(target=load_and_run, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode == 0


LOAD = """
    import sys, onnxkiln
    sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("prepares", flush=True))
    onnxkiln.load(sys.argv[1], target="native").close()
    assert not {"onnx", "onnx_ir", "onnxruntime"} & set(sys.modules)
"""


@pytest.mark.slow
def test_of_many_processes_one_prepares(tmp_path, empty_cache):
    model = save(dense(), tmp_path)
    processes = [start_python(LOAD, model) for _ in range(4)]
    assert sorted(map(output_of, processes)) == ["", "", "", "prepares"]
    assert len(entries(empty_cache)) == 1


@pytest.mark.slow
def test_a_killed_parent_leaves_no_child_no_lock_and_no_debris(tmp_path, empty_cache):
    model = save(dense(), tmp_path)
    code = """
        import os, sys, onnxkiln
        def die(share):
            if share > 0:
                print(open(f"/proc/self/task/{os.getpid()}/children").read(), flush=True)
                os.kill(os.getpid(), 9)
        onnxkiln.load(sys.argv[1], target="native", progress=die)
    """
    parent = start_python(code, model)
    orphan = int(parent.communicate(timeout=300)[0])
    assert parent.returncode == -signal.SIGKILL
    with onnxkiln.load(model, target="native") as session:
        assert_dense(session)
    assert not Path(f"/proc/{orphan}/exe").exists()
    assert not list(empty_cache.glob("building/*"))
