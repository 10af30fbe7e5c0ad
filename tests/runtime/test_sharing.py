"""Sessions of one process share a model, and give it back."""

import gc
import itertools
import os
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import onnxkiln
from onnxkiln.runtime.session import executor_of
from tests.support.models import build, save
from tests.support.preparing import X, assert_dense, dense, output_of, record_children, start_python

WIDTH = 20_000  # Wide enough that ONNX Runtime maps the weights too.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(dense(width=WIDTH), tmp_path_factory.mktemp("sharing"))


@pytest.fixture(params=["native", "ort"])
def target(request):
    return request.param


def mappings(cache):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(cache) in line]


def runner_of(session):
    with executor_of(session).handle as loaded:
        return loaded.runner


def test_simultaneous_loads_make_one_model(model, target, monkeypatch):
    children = record_children(monkeypatch)
    sources = [model, model.read_bytes()] * 3
    with ThreadPoolExecutor(len(sources)) as pool:
        sessions = list(pool.map(lambda source: onnxkiln.load(source, target=target), sources))
    assert len(children) <= 1
    assert len({id(runner_of(session)) for session in sessions}) == 1
    for session in sessions:
        assert_dense(session, width=WIDTH)
        session.close()
        session.close()
        with pytest.raises(onnxkiln.KilnError, match="closed"):
            session.run({"x": X})


def test_each_session_of_a_seeded_model_has_its_own_series(target):
    source = build("(float[N] x) => (float[N] y) { y = RandomNormalLike <seed = 5.0> (x) }")
    inputs = {"x": np.zeros(4, np.float32)}
    with onnxkiln.load(source, target=target) as one, onnxkiln.load(source, target=target) as other:
        ones, others = ([each.run(inputs)["y"].tolist() for _ in range(2)] for each in (one, other))
    assert ones == others
    assert ones[0] != ones[1]


def test_the_last_close_unmaps_the_weights(model, target, shared_cache):
    gc.collect()
    before = mappings(shared_cache)
    first, second = (onnxkiln.load(model, target=target) for _ in range(2))
    assert_dense(first, width=WIDTH)
    first.close()
    assert len(mappings(shared_cache)) > len(before)
    second.close()
    assert mappings(shared_cache) == before


def test_a_second_load_allocates_next_to_nothing(model, target):
    with onnxkiln.load(model, target=target):
        tracemalloc.start()
        with onnxkiln.load(model, target=target):
            added = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert added < 100_000


def test_a_close_during_a_run_takes_effect_after_it(model, target):
    session = onnxkiln.load(model, target=target)
    with executor_of(session).handle as loaded:  # What a run does.
        closer = threading.Thread(target=session.close)
        closer.start()
        closer.join()
        assert loaded.runner.run(executor_of(session).request({"x": X}), 1)["y"].shape == (3, WIDTH)
    assert not hasattr(loaded, "runner")


def test_a_leaked_session_is_closed_and_says_where_it_was_opened(model, shared_cache):
    gc.collect()
    before = mappings(shared_cache)
    with pytest.warns(ResourceWarning, match=rf"opened at {__file__}:\d+"):
        onnxkiln.load(model, target="native")
        gc.collect()
    assert mappings(shared_cache) == before


def test_a_session_left_open_warns_at_exit(model):
    code = "import sys, onnxkiln; kept = onnxkiln.load(sys.argv[1], target='native')"
    process = start_python(code, model, PYTHONWARNINGS="always::ResourceWarning")
    assert "opened at <string>:1 was never closed" in process.communicate(timeout=300)[1]
    assert process.returncode == 0


def test_a_forked_child_runs_loads_and_closes_without_harming_its_parent(model, target):
    code = """
        import os, sys, numpy as np, onnxkiln
        x = {"x": np.ones((64, 32), np.float32)}
        session = onnxkiln.load(sys.argv[1], target=sys.argv[2], threads=2)
        expected = session.run(x)["y"]
        if (pid := os.fork()) == 0:
            with session, onnxkiln.load(sys.argv[1], target=sys.argv[2], threads=2) as again:
                sys.exit(any((each.run(x)["y"] != expected).any() for each in (session, again)))
        print(os.waitpid(pid, 0)[1], (session.run(x)["y"] == expected).all())
    """
    assert output_of(start_python(code, model, target)) == "0 True"


@pytest.mark.slow
def test_a_thousand_loads_leave_nothing_behind(model, target):
    def cycle(count):
        for _ in range(count):
            with onnxkiln.load(model, target=target) as session:
                session.run({"x": X})
        resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        held = [len(list(Path("/proc/self", part).iterdir())) for part in ("fd", "task")]
        return held, len(mappings("")), (resident - shared) * os.sysconf("SC_PAGESIZE")

    held, mapped, private = cycle(50)
    held_after, mapped_after, private_after = cycle(1000)
    assert held_after <= held
    assert mapped_after < mapped + 20
    assert private_after < private + 16 * 2**20


@pytest.mark.slow
def test_an_open_session_outlives_its_cache(model, target, tmp_path):
    code = """
        import os, shutil, sys, numpy as np, onnxkiln
        x = {"x": np.ones((4, 32), np.float32)}
        source = open(sys.argv[1], "rb").read()
        session = onnxkiln.load(source, target=sys.argv[2], threads=1, cache_dir=sys.argv[3])
        expected = session.run(x)["y"]
        shutil.rmtree(sys.argv[3])
        if (pid := os.fork()) == 0:
            sys.exit(not np.allclose(session.run(x)["y"], expected))
        session.threads = 2
        print(os.waitpid(pid, 0)[1], np.allclose(session.run(x)["y"], expected, atol=1e-5))
        print(len(session.profile(x, runs=1).kernels) > 0, session.constant("w").shape)
    """
    assert output_of(start_python(code, model, target, tmp_path)) == f"0 True\nTrue (32, {WIDTH})"


def test_ctrl_c_at_any_point_of_a_load_leaves_nothing_mapped(model, target, shared_cache):
    def load(calls):
        def interrupt(frame, event, _):
            nonlocal calls
            if event in ("call", "c_return") and "onnxkiln/runtime" in frame.f_code.co_filename:
                calls -= 1
                if not calls:
                    raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            return onnxkiln.load(model, target=target, threads=1)
        except KeyboardInterrupt:
            return None
        finally:
            sys.setprofile(None)

    onnxkiln.prepare(model, target=target)
    gc.collect()
    before = mappings(shared_cache)
    with warnings.catch_warnings(action="ignore"):
        for calls in itertools.count(1):
            if session := load(calls):
                break
        session.close()
        gc.collect()
    assert calls > 50 and mappings(shared_cache) == before
