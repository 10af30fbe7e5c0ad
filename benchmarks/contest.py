"""What the sections share: equal settings for every runtime, and figures from timed rounds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnxkiln
from benchmarks.figures import Figure
from benchmarks.suite import FOLDER, Inputs, model_path
from onnxkiln.tools.bench.rounds import alternate

THREADS = 2
OURS, ORT, OPENVINO = "onnxkiln", "ORT", "OpenVINO"
PEERS = {"onnxruntime": ORT, "openvino": OPENVINO}

Times = Mapping[str, Sequence[float]]


def options_for(model: str, **changes: Any) -> dict[str, Any]:
    """Each model has a cache of its own, so that one can be emptied to time its preparation."""
    cache = FOLDER / ".prepared" / model
    return {"target": "native", "threads": THREADS, "cache_dir": cache} | changes


def load(model: str, **changes: Any) -> onnxkiln.Session:
    return onnxkiln.load(model_path(model), **options_for(model, **changes))


def rounds(quick: bool) -> int:
    return 1 if quick else 7


def race(runs: Mapping[str, Callable[[Inputs], object]], inputs: Inputs, quick: bool) -> Times:
    return alternate({name: partial(run, inputs) for name, run in runs.items()}, rounds(quick))


def milliseconds(row: str, times: Times) -> list[Figure]:
    return [Figure.of(row, name, (1e3 * t for t in each), "ms") for name, each in times.items()]


def ratio(
    row: str, name: str, above: Sequence[float], below: Sequence[float], goal: str = ""
) -> Figure:
    """The ratio is taken in each round, since a machine's speed drifts between rounds."""
    return Figure.of(row, name, (a / b for a, b in zip(above, below, strict=True)), "×", goal)
