"""The Batcher on MiniLM requests of mixed length, against ORT's ways of running them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import onnxkiln
from benchmarks import contest
from benchmarks.contest import THREADS
from benchmarks.figures import Figure
from benchmarks.suite import Inputs, model_path, sentences
from onnxkiln.check.compare import largest_error
from onnxkiln.tools.bench.contenders import open_onnxruntime
from onnxkiln.tools.bench.rounds import alternate

BATCHER = "Batcher"


def measure(quick: bool = False) -> list[Figure]:
    with contest.load("minilm") as session:
        return [*_throughput(session, quick), *_lone_request(session, quick)]


def mixed_requests(count: int) -> list[Inputs]:
    """Lengths are log-normal, with a median of 30 and none above 256."""
    lengths = np.random.default_rng(0).lognormal(np.log(30), 0.8, count).round().clip(2, 256)
    return [sentences(1, int(length)) for length in lengths]


def run_all(batcher: onnxkiln.Batcher, requests: Sequence[Inputs]) -> list[Inputs]:
    return [future.result() for future in [batcher.submit(request) for request in requests]]


def _throughput(session: onnxkiln.Session, quick: bool) -> list[Figure]:
    requests = mixed_requests(16 if quick else 256)
    by_length = sorted(requests, key=lambda request: request["input_ids"].shape[1])
    ort = open_onnxruntime(str(model_path("minilm")), threads=THREADS)
    ways = {
        "ORT, one by one": partial(_run_each, ort, requests),
        "ORT, padded batches of 32": partial(_run_each, ort, _padded(requests, 32)),
        **{
            f"ORT, sorted batches of {size}": partial(_run_each, ort, _padded(by_length, size))
            for size in (4, 8, 16)
        },
    }
    with onnxkiln.Batcher(session) as batcher:
        ours = {
            "onnxkiln, one by one": partial(_run_each, session.run, requests),
            BATCHER: partial(run_all, batcher, requests),
        }
        times = alternate(ways | ours, 1 if quick else 5)
        answers = run_all(batcher, requests)
    error = max(map(largest_error, answers, map(session.run, requests)))

    title = f"{len(requests)} requests"
    best = min((times[name] for name in ways), key=np.median)
    return [
        *(
            Figure.of(f"{title}, {name}", "throughput", (len(requests) / t for t in each), "/s")
            for name, each in times.items()
        ),
        contest.ratio(
            f"{title}, {BATCHER}", "speed over ORT's best", best, times[BATCHER], "at least 1.5"
        ),
        Figure(f"{title}, {BATCHER}", "error against a run alone", error, goal="at most 1e-6"),
    ]


def _lone_request(session: onnxkiln.Session, quick: bool) -> list[Figure]:
    with onnxkiln.Batcher(session, max_wait=0) as batcher:
        runs = {"run": session.run, BATCHER: lambda inputs: batcher.submit(inputs).result()}
        times = contest.race(runs, sentences(1, 128), quick)
    row = "a lone request, 1×128"
    return [
        *contest.milliseconds(row, {"latency": times[BATCHER]}),
        contest.ratio(row, "time over session.run", times[BATCHER], times["run"], "at most 1.1"),
    ]


def _run_each(run: Callable[[Inputs], object], batches: Sequence[Inputs]) -> None:
    for batch in batches:
        run(batch)


def _padded(requests: Sequence[Inputs], size: int) -> list[Inputs]:
    """Padding is done beforehand, so that ORT is not charged for it."""
    batches = []
    for start in range(0, len(requests), size):
        group = requests[start : start + size]
        longest = max(request["input_ids"].shape[1] for request in group)
        batch = {name: np.zeros((len(group), longest), np.int64) for name in group[0]}
        for row, request in enumerate(group):
            for name, array in request.items():
                batch[name][row, : array.shape[1]] = array[0]
        batches.append(batch)
    return batches
