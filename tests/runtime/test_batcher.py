"""Every request gets its own answer, whatever the others in its batch do."""

import asyncio
import gc
import logging
import os
import queue
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import onnxkiln
from onnxkiln import Batcher, Cancelled, InputError, KilnError
from onnxkiln.runtime.session import executor_of
from tests.support.models import (
    MINILM,
    MINILM_INT8,
    assert_close,
    build,
    minilm_inputs,
    normal,
    ort_answer,
    save,
)

LONG = 600  # A wait that no test outlasts, so that only a full batch or a close sends one off.
WORDS = 50

LOOKUP = build(
    """(int64[N,L] ids, float[N,1,1] scale) => (float[N,L,8] y, float[N,8] pooled) {
        e = Gather(table, ids)
        p = MatMul(e, w)
        y = Mul(p, scale)
        pooled = ReduceMax<axes=[1], keepdims=0>(y)
    }""",
    {"table": normal(WORDS, 16), "w": normal(16, 8, seed=1)},
)
CENTRED = build(
    """(float[N,4] x) => (float[N,4] y) {
        mean = ReduceMean<axes=[0]>(x)
        y = Sub(x, mean)
    }"""
)
FIXED = build(
    "(float[4,6] x) => (float[4,3] y) { p = MatMul(x, w) y = Tanh(p) }", {"w": normal(6, 3)}
)


@pytest.fixture(scope="module", params=["native", "ort"])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def session(target):
    with onnxkiln.load(LOOKUP, target=target) as loaded:
        yield loaded


def lookup(rows=1, length=5, seed=0, scale=1.0):
    ids = np.random.default_rng(seed).integers(0, WORDS, (rows, length))
    return {"ids": ids, "scale": np.full((rows, 1, 1), scale, np.float32)}


@contextmanager
def held(session):
    """Keep the session's next run waiting, and give an event for when it has begun."""
    entered, release = threading.Event(), threading.Event()
    run_many = executor_of(session).run_many

    def waiting(requests):
        entered.set()
        release.wait()
        return run_many(requests)

    executor_of(session).run_many = waiting
    try:
        yield entered
    finally:
        release.set()
        del executor_of(session).run_many


def test_a_full_batch_leaves_at_once_and_runs_together(session):
    requests = [lookup(rows=1 + seed % 3, seed=seed) for seed in range(8)]
    with Batcher(session, max_batch=8, max_wait=LONG) as batcher:
        futures = [batcher.submit(request) for request in requests]
        for request, future in zip(requests, futures, strict=True):
            assert_close(future.result(), ort_answer(LOOKUP, request))
        stats = batcher.stats()
    assert batcher.reason is None
    assert (stats.batch_sizes, stats.requests, stats.batches, stats.queued) == ({8: 1}, 8, 1, 0)
    assert stats.waiting_seconds > 0
    assert stats.running_seconds > 0


@pytest.mark.parametrize("max_wait", [0, 0.02])
def test_a_lone_request_leaves_when_its_wait_is_over(session, max_wait):
    with Batcher(session, max_wait=max_wait) as batcher:
        assert_close(batcher.submit(lookup()).result(), ort_answer(LOOKUP, lookup()))
        assert batcher.stats().waiting_seconds >= max_wait


def test_only_native_runs_unlike_requests_together(session):
    requests = [lookup(), lookup(seed=1, scale=3), lookup(length=9), lookup(length=2)]
    with Batcher(session, max_batch=4, max_wait=LONG) as batcher:
        futures = [batcher.submit(request) for request in requests]
    for request, future in zip(requests, futures, strict=True):
        assert_close(future.result(), ort_answer(LOOKUP, request))
    assert batcher.stats().batch_sizes == ({4: 1} if session.target == "native" else {1: 2, 2: 1})


def test_rows_that_depend_on_each_other_are_neither_stacked_nor_split(target, caplog):
    requests = [{"x": normal(rows, 4, seed=seed)} for seed, rows in enumerate([3, 3, 9000])]
    with (
        caplog.at_level(logging.WARNING, "onnxkiln"),
        onnxkiln.load(CENTRED, target=target) as session,
        Batcher(session, max_batch=3, max_wait=LONG) as batcher,
    ):
        futures = [batcher.submit(request) for request in requests]
    for request, future in zip(requests, futures, strict=True):
        assert_close(future.result(), ort_answer(CENTRED, request))
    if target == "ort":
        assert "ReduceMean" in batcher.reason
        assert batcher.reason in caplog.text
        assert batcher.stats().batch_sizes == {1: 3}


def test_the_users_word_on_rows_overrules_the_graph():
    halves = [normal(2, 4), normal(2, 4, seed=1)]
    with (
        onnxkiln.load(CENTRED, target="ort") as session,
        Batcher(session, 2, LONG, independent_rows=True) as batcher,
    ):
        futures = [batcher.submit({"x": half}) for half in halves]
    stacked = np.concatenate([future.result()["y"] for future in futures])
    assert_close({"y": stacked}, ort_answer(CENTRED, {"x": np.concatenate(halves)}))

    with (
        onnxkiln.load(LOOKUP, target="ort") as session,
        Batcher(session, 2, LONG, independent_rows=False) as batcher,
    ):
        wait([batcher.submit(lookup()), batcher.submit(lookup())])
    assert batcher.stats().batch_sizes == {1: 2}


def test_inputs_without_rows_must_be_equal_to_be_stacked():
    model = build("(float[N,4] x, float k) => (float[N,4] y) { y = Mul(x, k) }")
    requests = [{"x": normal(2, 4, seed=i), "k": np.float32(k)} for i, k in enumerate((2, 3, 2))]
    with (
        onnxkiln.load(model, target="ort") as session,
        Batcher(session, 3, LONG, independent_rows=True) as batcher,
    ):
        futures = [batcher.submit(request) for request in requests]
    for request, future in zip(requests, futures, strict=True):
        assert_close(future.result(), {"y": request["x"] * request["k"]})
    assert batcher.stats().batch_sizes == {1: 1, 2: 1}


def test_merged_inputs_keep_their_requests_apart(target, tmp_path):
    model = build(
        """(float[N,1] a, float[N,1] b, float[N,1] c) => (float[N,2] y) {
            joined = Concat<axis=1>(a, b, c)
            y = MatMul(joined, w)
        }""",
        {"w": normal(3, 2)},
    )
    onnxkiln.optimize(save(model, tmp_path), tmp_path / "merged.onnx", merge_inputs=True)
    (merged,) = (each.name for each in onnx.load(tmp_path / "merged.onnx").graph.input)
    stacks = [normal(3, 2, 1, seed=seed) for seed in range(20)]
    with (
        onnxkiln.load(tmp_path / "merged.onnx", target=target) as session,
        Batcher(session, 8, LONG) as batcher,
    ):
        futures = [
            batcher.submit(dict(zip("abc", stack, strict=True)) if index % 4 else {merged: stack})
            for index, stack in enumerate(stacks)
        ]
    for stack, future in zip(stacks, futures, strict=True):
        assert_close(future.result(), ort_answer(model, dict(zip("abc", stack, strict=True))))


def test_a_large_request_is_split_and_put_together(session):
    request = lookup(rows=1001, length=64)
    out = {"pooled": np.empty((1001, 8), np.float32)}
    with Batcher(session, max_batch=8) as batcher:
        answer = batcher.submit(request, out=out).result()
    assert_close(answer, ort_answer(LOOKUP, request))
    assert answer["pooled"] is out["pooled"]
    assert batcher.stats().batches > 4


def test_a_fixed_batch_is_filled_up_and_trimmed(target):
    inputs = [normal(rows, 6, seed=rows) for rows in (1, 2, 4, 3, 11)]
    with onnxkiln.load(FIXED, target=target) as session, Batcher(session, 32, LONG) as batcher:
        futures = [batcher.submit({"x": x}) for x in inputs]
        with pytest.raises(InputError, match=r"shape \(1, 5\)"):
            batcher.submit({"x": normal(1, 5)}).result()
    for x, future in zip(inputs, futures, strict=True):
        assert_close(future.result(), {"y": np.tanh(x @ normal(6, 3))})


def test_a_request_without_rows_is_answered(session):
    with Batcher(session, 2, LONG) as batcher:
        empty, other = batcher.submit(lookup(rows=0)), batcher.submit(lookup())
    assert empty.result()["y"].shape == (0, 5, 8)
    assert_close(other.result(), ort_answer(LOOKUP, lookup()))


@pytest.mark.parametrize("timeout", [None, LONG])
@pytest.mark.parametrize("count", [1, 3])
def test_outputs_go_to_the_callers_buffers(session, count, timeout):
    buffers = [np.empty((1, 5, 8), np.float32) for _ in range(count)]
    with Batcher(session, count + 1, LONG) as batcher:
        futures = [
            batcher.submit(lookup(seed=seed), {"y": buffer}, timeout)
            for seed, buffer in enumerate(buffers)
        ]
        wrong = batcher.submit(lookup(length=6), {"y": np.empty((1, 7, 8), np.float32)}, timeout)
    for seed, future in enumerate(futures):
        assert future.result()["y"] is buffers[seed]
        assert_close(future.result(), ort_answer(LOOKUP, lookup(seed=seed)))
    assert isinstance(wrong.exception(), InputError)


def test_callers_may_reuse_their_inputs_and_keep_their_outputs(session):
    reused, futures = lookup(), []
    with Batcher(session, 4, LONG) as batcher:
        for seed in range(24):
            reused["ids"][...] = lookup(seed=seed)["ids"]
            futures.append(batcher.submit(reused))
    for seed, future in enumerate(futures):
        assert_close(future.result(), session.run(lookup(seed=seed)), 1e-6)


def test_bad_requests_fail_alone(session):
    out_of_range = {**lookup(), "ids": np.full((1, 5), WORDS)}
    bad = [out_of_range, {"ids": lookup()["ids"]}, {**lookup(), "ids": normal(1, 5)}, {"z": 1}, 7]
    with Batcher(session, 32, LONG) as batcher:
        futures = [batcher.submit(request) for request in (lookup(), *bad, lookup(seed=1))]
    assert all(isinstance(future.exception(), KilnError) for future in futures[1:-1])
    assert_close(futures[0].result(), ort_answer(LOOKUP, lookup()))
    assert_close(futures[-1].result(), ort_answer(LOOKUP, lookup(seed=1)))


def test_a_full_queue_refuses_or_blocks(session):
    with Batcher(session, 32, LONG, max_queue=2) as batcher, ThreadPoolExecutor(1) as pool:
        first, _ = batcher.submit(lookup()), batcher.submit(lookup())
        with pytest.raises(queue.Full) as refusal:
            batcher.submit(lookup(), block=False)
        assert isinstance(refusal.value, KilnError)
        assert isinstance(batcher.submit(lookup(), timeout=0.01).exception(), Cancelled)

        blocked = pool.submit(batcher.submit, lookup(seed=1))
        assert not wait([blocked], timeout=0.05).done
        assert first.cancel()
        admitted = blocked.result()
        assert batcher.stats().queued == 2
    assert_close(admitted.result(), ort_answer(LOOKUP, lookup(seed=1)))


def test_a_cancelled_request_never_runs(session):
    with Batcher(session, 32, LONG) as batcher:
        dropped, kept = batcher.submit(lookup()), batcher.submit(lookup())
        assert dropped.cancel()
        assert wait([dropped]).done
    assert kept.exception() is None
    assert batcher.stats().requests == 1


def test_deadlines_pass_while_the_session_is_busy_and_leave_buffers_alone(session):
    buffer = np.zeros((1, 5, 8), np.float32)
    with Batcher(session, max_batch=1) as batcher:
        with held(session) as entered:
            first = batcher.submit(lookup())
            entered.wait()
            late = [batcher.submit(lookup(), {"y": buffer}, timeout=0.02) for _ in range(3)]
            for future in late:
                with pytest.raises(Cancelled, match=r"timeout of 0\.02 s"):
                    future.result()
        with held(session):
            assert isinstance(batcher.submit(lookup(), {"y": buffer}, 0.05).exception(), Cancelled)
    assert first.exception() is None
    assert not buffer.any()


def test_the_next_batch_is_staged_while_one_runs():
    with onnxkiln.load(LOOKUP, target="ort") as session, Batcher(session, 2, LONG) as batcher:
        staged, addresses = threading.Semaphore(0), []
        check = executor_of(session).request

        def spy(inputs, *arguments):
            addresses.append(inputs["ids"].base)
            staged.release()
            return check(inputs, *arguments)

        executor_of(session).request = spy
        with held(session):
            futures = [batcher.submit(lookup(seed=seed)) for seed in range(40)]
            assert staged.acquire(timeout=60)
            assert staged.acquire(timeout=60)
            assert not any(future.done() for future in futures)
        wait(futures)
    ring = {id(base) for base in addresses if base is not None}
    assert 1 <= len(ring) <= 2
    assert sum(base is None for base in addresses) <= 2


def test_closing_drains_or_fails_what_is_queued(session):
    drained, dropped = Batcher(session, 32, LONG), Batcher(session, 32, LONG)
    kept, lost = drained.submit(lookup()), dropped.submit(lookup())
    drained.close()
    dropped.close(drain=False)
    assert kept.exception(0) is None
    assert isinstance(lost.exception(0), Cancelled)
    with pytest.raises(KilnError, match="closed"):
        drained.submit(lookup())
    drained.close()


def test_closing_the_session_first_fails_the_requests():
    session = onnxkiln.load(LOOKUP, target="ort")
    with Batcher(session, 32, LONG) as batcher:
        futures = [batcher.submit(lookup()) for _ in range(3)]
        session.close()
    assert all("closed" in str(future.exception(0)) for future in futures)


def test_callbacks_may_submit_and_close(session):
    batcher, later = Batcher(session, 1, 0, max_queue=1), queue.Queue()

    def follow_up(_):
        futures = [batcher.submit(lookup()) for _ in range(4)]
        batcher.close()
        later.put(futures)

    with held(session):
        batcher.submit(lookup()).add_done_callback(follow_up)
    assert all(future.exception() is None for future in later.get())
    batcher.close()


def test_an_answer_is_freed_without_the_cycle_collector(session):
    gc.disable()
    try:
        with Batcher(session) as batcher:
            answer = weakref.ref(batcher.submit(lookup()).result()["y"])
        assert answer() is None
    finally:
        gc.enable()


def test_a_forgotten_batcher_answers_and_its_threads_end(session):
    before = set(threading.enumerate())
    future = Batcher(session, 32, LONG).submit(lookup(), timeout=LONG)
    gc.collect()
    assert future.exception() is None
    for thread in set(threading.enumerate()) - before:
        if thread.name in ("onnxkiln-batcher", "onnxkiln-deadlines"):
            thread.join()


def test_awaiting_leaves_the_event_loop_free(session):
    async def main(batcher):
        with held(session):
            tasks = [asyncio.create_task(batcher.run(lookup(seed=seed))) for seed in range(12)]
            await asyncio.sleep(0.05)
            assert batcher.stats().queued <= 2
            with pytest.raises(queue.Full):
                while True:
                    batcher.submit(lookup(), block=False)
            tasks.pop().cancel()
        return await asyncio.gather(*tasks)

    with Batcher(session, max_batch=2, max_queue=2) as batcher:
        for seed, answer in enumerate(asyncio.run(main(batcher))):
            assert_close(answer, session.run(lookup(seed=seed)), 1e-6)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_batcher_works_after_fork(session):
    expected = ort_answer(LOOKUP, lookup())
    with Batcher(session, 2, LONG) as batcher:
        wait([batcher.submit(lookup()), batcher.submit(lookup())])
        pending = batcher.submit(lookup())
        if (child := os.fork()) == 0:
            status = 1
            try:
                assert isinstance(pending.exception(30), Cancelled)
                for future in [batcher.submit(lookup()), batcher.submit(lookup())]:
                    assert_close(future.result(30), expected)
                batcher.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
    assert_close(pending.result(), expected)


def test_a_program_may_end_with_requests_in_flight(tmp_path):
    program = f"""
import numpy as np, onnxkiln
session = onnxkiln.load({str(save(CENTRED, tmp_path))!r}, target="ort")
batcher = onnxkiln.Batcher(session, max_wait={LONG}, independent_rows=False)
batcher.submit({{"x": np.ones((2, 4), "float32")}}).add_done_callback(
    lambda future: print(future.result()["y"].shape)
)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "(2, 4)\n"), done.stderr


@pytest.mark.parametrize(
    "options", [{"max_batch": 0}, {"max_queue": 1.5}, {"max_wait": -1}, {"max_wait": "1"}]
)
def test_wrong_options_are_named(session, options):
    with pytest.raises(InputError, match=next(iter(options))):
        Batcher(session, **options)


@pytest.mark.parametrize("seed", range(6))
def test_many_threads_with_bad_requests_cancellations_and_a_close_in_flight(session, seed):
    rng = random.Random(seed)
    batcher = Batcher(session, rng.choice([2, 8, 32]), rng.choice([0, 0.001]), rng.choice([4, 64]))
    halfway = threading.Semaphore(0)

    def client(number):
        rng, records = random.Random(seed * 100 + number), []
        for step in range(60):
            if step == 30:
                halfway.release()
            rows, length = rng.choice([(1, 3), (1, 7), (2, 7), (3, 3), (1, 20), (90, 300)])
            request = lookup(rows, length, rng.getrandbits(32), rng.choice([1, 2]))
            fate = rng.choice(["good"] * 5 + ["bad", "cancel", "hurry", "buffer", "refusable"])
            if fate == "bad":
                request["ids"][-1, -1] = WORDS
            out = {"pooled": np.empty((rows, 8), np.float32)} if fate == "buffer" else None
            timeout = rng.random() / 500 if fate == "hurry" else None
            try:
                future = batcher.submit(request, out, timeout, block=fate != "refusable")
            except (queue.Full, Cancelled):
                continue
            if fate == "cancel":
                future.cancel()
            records.append((request, fate, future))
        return records

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, number) for number in range(8)]
        for _ in range(5):
            halfway.acquire()
        drain = seed % 2 == 0
        batcher.close(drain)
        records = [record for each in clients for record in each.result()]

    assert not wait([future for *_, future in records], timeout=60).not_done
    answered = 0
    for request, fate, future in records:
        try:
            answer = future.result()
        except CancelledError:
            assert fate == "cancel"
        except Cancelled:
            assert fate == "hurry" or not drain
        except KilnError:
            assert fate == "bad"
        else:
            assert fate != "bad"
            assert_close(answer, session.run(request), 1e-6)
            answered += 1
    assert answered > 20


@pytest.mark.slow
@pytest.mark.parametrize("model", [MINILM, MINILM_INT8])
def test_minilm_requests_of_any_lengths_equal_their_runs_alone(model, target):
    lengths = [1, 7, 30, 30, 30, 31, 64, 129]
    requests = [minilm_inputs(1, length, seed=seed) for seed, length in enumerate(lengths)]
    with onnxkiln.load(model, target=target) as session:
        with Batcher(session, len(requests), LONG) as batcher:
            futures = [batcher.submit(request) for request in requests]
        for request, future in zip(requests, futures, strict=True):
            assert_close(
                future.result(), session.run(request), 1e-6 if target == "native" else 1e-5
            )
    largest = max(batcher.stats().batch_sizes)
    assert largest == (len(requests) if target == "native" else 3 if model == MINILM else 1)
