"""Padded batches. onnxkiln runs each row at its own length, and the peers run them whole."""

import statistics
from typing import NamedTuple

import numpy as np

from benchmarks import contest
from benchmarks.contest import ORT, OURS
from benchmarks.figures import Figure
from benchmarks.latency import OVER_BEST, peers
from benchmarks.suite import Inputs, sentences


class Batch(NamedTuple):
    model: str
    title: str
    lengths: list[int]
    padded_to: int
    padding: str
    goal: str

    def inputs(self) -> Inputs:
        mask = np.arange(self.padded_to) < np.array(self.lengths)[:, None]
        whole = sentences(len(self.lengths), self.padded_to)
        return {name: array * mask for name, array in whole.items()}


def evenly(count: int, shortest: int, longest: int) -> list[int]:
    return np.linspace(shortest, longest, count).round().astype(int).tolist()


BATCHES = {
    "reranker": Batch(
        "reranker", "Reranker, 8 rows of 35 to 180", evenly(8, 35, 180), 180, "keep", "at least 2.5"
    ),
    "minilm": Batch(
        "minilm",
        'MiniLM, 8 rows of 15 to 60 padded to 256, `padding="skip"`',
        evenly(8, 15, 60),
        256,
        "skip",
        "at least 5",
    ),
}


def measure(key: str, quick: bool) -> list[Figure]:
    batch = BATCHES[key]
    inputs = batch.inputs()
    with contest.load(batch.model, padding=batch.padding) as session:
        runs = {OURS: session.run, **peers(batch.model, inputs)}
        times = contest.race(runs, inputs, quick)
        [ours], [theirs] = session.run(inputs).values(), runs[ORT](inputs).values()
    if batch.padding == "skip":
        theirs = theirs * inputs["attention_mask"][..., None]
    best = min((name for name in times if name != OURS), key=lambda n: statistics.median(times[n]))
    return [
        *contest.milliseconds(batch.title, times),
        contest.ratio(batch.title, OVER_BEST, times[best], times[OURS], batch.goal),
        Figure(
            batch.title, "difference", float(np.abs(ours - theirs).max() / np.abs(theirs).max())
        ),
    ]
