"""What preparing once buys: a quick start, and weights that processes and sessions share."""

import itertools
import os
import tempfile
import time
from contextlib import ExitStack
from typing import Any

from benchmarks import contest
from benchmarks.contest import OPENVINO, ORT, THREADS
from benchmarks.figures import Figure
from benchmarks.suite import ROWS, model_path
from onnxkiln.tools.bench.contenders import open_onnxruntime
from onnxkiln.tools.bench.processes import memory_of, started, time_start

MIB = 2**20
PROCESSES = 4
TARGETS = ("native", "ort")


def measure_start(key: str, quick: bool) -> list[Figure]:
    """From import to first answer, in a fresh process that has imported NumPy."""
    row = ROWS[key]
    contenders = _contenders(row.model)
    cache = str(contest.options_for(f"{row.model}-openvino")["cache_dir"])
    contenders[OPENVINO] = "openvino", {"threads": THREADS, "cache": cache}
    path, inputs = str(model_path(row.model)), row.inputs()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    private: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(1 + contest.rounds(quick)):
        for name, (runtime, options) in contenders.items():
            seconds, memory = time_start(runtime, path, options, inputs)
            if number:  # The first round fills the caches.
                times[name].append(seconds)
                private[name].append(memory.private / MIB)
    goals = {"native": "at least 2.5" if row.model == "minilm" else "", "ort": "at least 1.25"}
    figures = []
    for name in contenders:
        title = f"{row.title}, {name}"
        figures += [
            *contest.milliseconds(title, {"warm start": times[name]}),
            contest.ratio(title, "speed over ORT", times[ORT], times[name], goals.get(name, "")),
            Figure.of(title, "private memory", private[name], "MiB"),
        ]
    return figures


def measure_first_answer(key: str, quick: bool) -> list[Figure]:
    """The same on an empty cache, with `wait=False`. Removing the cache ends the preparation."""
    row = ROWS[key]
    path, inputs = str(model_path(row.model)), row.inputs()
    times: dict[str, list[float]] = {"onnxkiln": [], ORT: []}
    for _ in range(contest.rounds(quick)):
        times[ORT].append(time_start("onnxruntime", path, {"threads": THREADS}, inputs)[0])
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            options = {"threads": THREADS, "cache_dir": cache, "wait": False}
            times["onnxkiln"].append(time_start("onnxkiln", path, options, inputs)[0])
        time.sleep(0.5)
    return [
        *contest.milliseconds(row.title, times),
        contest.ratio(row.title, "of ORT's time", times["onnxkiln"], times[ORT], "at most 1.3"),
    ]


def measure_memory(key: str, quick: bool) -> list[Figure]:
    """The summed PSS of four processes, and what a second load adds to one."""
    row = ROWS[key]
    path, inputs = str(model_path(row.model)), row.inputs()
    contenders = _contenders(row.model)
    sums: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 if quick else 3):
        for name, (runtime, options) in contenders.items():
            with ExitStack() as stack:
                processes = [
                    stack.enter_context(started(runtime, path, options, inputs))
                    for _ in range(PROCESSES)
                ]
                sums[name].append(sum(memory_of(p.pid).proportional for p in processes) / MIB)
    figures = [Figure.of(f"{row.title}, {n}", "PSS of four", s, "MiB") for n, s in sums.items()]
    for target in TARGETS:
        title = f"{row.title}, {target}"
        figures += [
            contest.ratio(title, "of ORT's", sums[target], sums[ORT], "at most 0.45"),
            Figure.of(title, "second load", _further_loads(key, target), "MiB", "under 1"),
        ]
    return figures


def measure_ort_target(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    plain = open_onnxruntime(str(model_path(row.model)), threads=THREADS)
    with contest.load(row.model, target="ort") as session:
        times = contest.race({"ort target": session.run, ORT: plain}, row.inputs(), quick)
    speed = contest.ratio(row.title, "speed over ORT", times[ORT], times["ort target"], "about 1")
    return [*contest.milliseconds(row.title, times), speed]


def _contenders(model: str) -> dict[str, tuple[str, dict[str, Any]]]:
    for target in TARGETS:
        contest.load(model, target=target).close()
    ours = {target: ("onnxkiln", contest.options_for(model, target=target)) for target in TARGETS}
    return ours | {ORT: ("onnxruntime", {"threads": THREADS})}


def _further_loads(key: str, target: str) -> list[float]:
    """The growth of this process at each further load and run of a model that it has open."""
    row = ROWS[key]
    inputs, sizes = row.inputs(), []
    with ExitStack() as stack:
        for _ in range(4):
            session = stack.enter_context(contest.load(row.model, target=target))
            for _ in range(2):  # ORT lays its memory out anew at its second run.
                session.run(inputs)
            sizes.append(memory_of(os.getpid()).proportional / MIB)
    return [after - before for before, after in itertools.pairwise(sizes)]
