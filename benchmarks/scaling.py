"""How the native engine scales with threads, processes and the batch, and what it costs at rest."""

import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from threading import Barrier

import numpy as np

import onnxkiln
from benchmarks import contest
from benchmarks.contest import THREADS
from benchmarks.figures import Figure
from benchmarks.suite import ROWS, Inputs
from onnxkiln.base.runner import Request
from onnxkiln.runtime.session import executor_of
from onnxkiln.tools.bench.rounds import alternate

PROCESSES = 4


def measure_threads(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    with contest.load(row.model, threads=1) as one, contest.load(row.model, threads=2) as two:
        times = contest.race({"1 thread": one.run, "2 threads": two.run}, row.inputs(), quick)
    goal = "at least 1.8" if min(times["2 threads"]) > 0.010 else ""
    gain = contest.ratio(row.title, "gain", times["1 thread"], times["2 threads"], goal)
    return [*contest.milliseconds(row.title, times), gain]


def measure_division(key: str, quick: bool) -> list[Figure]:
    """What the plan allows on more threads: a step takes as long as its busiest thread's part.

    It leaves out memory's bandwidth and the cost of waiting for each other.
    """
    row = ROWS[key]
    with contest.load(row.model, threads=1) as session, executor_of(session).handle as model:
        request = Request(row.inputs())
        runs = [model.runner.profile(request, 1) for _ in range(2 if quick else 3)]
    steps = [min(each, key=lambda step: step.seconds) for each in zip(*runs, strict=True)]
    total = sum(step.seconds for step in steps)
    figures = []
    for threads in (16, 64):
        shared = sum(s.seconds * math.ceil(s.parts / threads) / s.parts for s in steps)
        figures.append(Figure(row.title, f"gain on {threads} threads", total / shared, "×"))
    serial = sum(step.seconds for step in steps if step.parts == 1)
    return [*figures, Figure(row.title, "time in serial steps", 100 * serial / total, "%")]


def measure_processes(key: str, quick: bool) -> list[Figure]:
    """Four busy processes of two threads against one. On more cores, pin this to two."""
    row = ROWS[key]
    contest.load(row.model).close()
    context = multiprocessing.get_context("spawn")
    rates: dict[int, list[float]] = {1: [], PROCESSES: []}
    with context.Manager() as manager, ProcessPoolExecutor(PROCESSES, context) as pool:
        for _ in range(1 if quick else 3):
            for count, found in rates.items():
                work = partial(_runs_a_second, key, manager.Barrier(count), 0.2 if quick else 1.5)
                found.append(sum(job.result() for job in [pool.submit(work) for _ in range(count)]))
    shares = [100 * four / one for one, four in zip(*rates.values(), strict=True)]
    return [
        Figure.of(row.title, "one process", rates[1], "runs/s"),
        Figure.of(row.title, "four in all", rates[PROCESSES], "runs/s"),
        Figure.of(row.title, "share", shares, "%", "at least 85"),
    ]


def measure_batch(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    small = row.inputs()
    large = {name: np.repeat(array, 10, axis=0) for name, array in small.items()}
    with contest.load(row.model) as session:
        batches = {"batch": small, "ten times": large}
        calls = {name: partial(session.run, inputs) for name, inputs in batches.items()}
        times = alternate(calls, contest.rounds(quick))
        arena = arena_bytes(session, large) / arena_bytes(session, small)
    return [
        *contest.milliseconds(row.title, times),
        contest.ratio(row.title, "time", times["ten times"], times["batch"], "at most 11"),
        Figure(row.title, "arena", arena, "×", goal="at most 10"),
    ]


def measure_idle(quick: bool) -> list[Figure]:
    row = ROWS["minilm-1x128"]
    shares = []
    with contest.load(row.model) as session:
        for _ in range(1 if quick else 3):
            session.run(row.inputs())
            time.sleep(0.1)  # The pool spins briefly before it sleeps.
            used, start = time.process_time(), time.perf_counter()
            time.sleep(1)
            shares.append(100 * (time.process_time() - used) / (time.perf_counter() - start))
    return [Figure.of(f"{row.title}, {THREADS} threads", "of one core", shares, "%", "0")]


def arena_bytes(session: onnxkiln.Session, inputs: Inputs) -> int:
    with executor_of(session).handle as model:
        return model.runner.arena_bytes(inputs)


def _runs_a_second(key: str, barrier: Barrier, seconds: float) -> float:
    inputs = ROWS[key].inputs()
    with contest.load(ROWS[key].model) as session:
        session.run(inputs)
        barrier.wait(timeout=120)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            session.run(inputs)
            count += 1
    return count / elapsed
