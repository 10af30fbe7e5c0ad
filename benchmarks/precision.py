"""The lower precisions: against the peers, against each other, and against our own float32."""

import dataclasses
import statistics
import tempfile
import time
from contextlib import ExitStack

import onnxkiln
from benchmarks import contest
from benchmarks.contest import OPENVINO, ORT, OURS, THREADS
from benchmarks.figures import ALL, Figure, geometric_mean
from benchmarks.latency import OVER_BEST, errors, peers, variations
from benchmarks.sections import BF16_ROWS, INT16_ROWS
from benchmarks.suite import OUTLIER_ROWS, ROWS, Row, model_path
from onnxkiln.tools.bench.contenders import Run, open_onnxruntime, open_openvino

OVER_OPENVINO = "speed over OpenVINO"

# The errors are reported, not bounded: OpenVINO keeps no layer in float32 to meet a tolerance.
ANY_ERROR = float("inf")


def measure_int16(key: str, quick: bool) -> list[Figure]:
    """The peers compute in float32."""
    row = ROWS[key]
    inputs = row.inputs()
    with contest.load(row.model, precision="int16") as session:
        times = contest.race({OURS: session.run, **peers(row.model, inputs)}, inputs, quick)
        found = errors(row.title, {OURS: session.run}, [inputs], row.model, "under 0.001")
    best = min((name for name in times if name != OURS), key=lambda n: statistics.median(times[n]))
    speed = contest.ratio(row.title, OVER_BEST, times[best], times[OURS])
    return [*contest.milliseconds(row.title, times), speed, *found]


def summarize_int16(figures: list[Figure]) -> list[Figure]:
    titles = {ROWS[key].title for key in INT16_ROWS}
    return geometric_mean(ALL, figures, titles, OVER_BEST, "1.7 on AVX2, and 2.2 with VNNI")


def measure_formats(key: str, quick: bool) -> list[Figure]:
    """Each precision at its default tolerance, against our own float32."""
    row = (ROWS | OUTLIER_ROWS)[key]
    inputs, goals = row.inputs(), {"auto": "under 0.001", "int8": "under 0.03"}
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(contest.load(row.model, precision=name)).run
            for name in ("f32", *goals)
        }
        times = contest.race(runs, inputs, quick)
        figures = contest.milliseconds(row.title, {"f32": times["f32"]})
        for name, goal in goals.items():
            speed = contest.ratio(row.title, f"{name} speed", times["f32"], times[name], "over 1")
            (error,) = errors(row.title, {name: runs[name]}, variations(inputs)[:4], row.model, "")
            figures += [speed, dataclasses.replace(error, goal=goal)]
    return figures


def measure_preparing(key: str, quick: bool) -> list[Figure]:
    row, seconds = (ROWS | OUTLIER_ROWS)[key], {}
    path = model_path(row.model)
    for name in ("f32", "auto"):
        with tempfile.TemporaryDirectory() as cache:
            start = time.perf_counter()
            onnxkiln.prepare(path, target="native", precision=name, cache_dir=cache)
            seconds[name] = time.perf_counter() - start
    ratio = Figure(
        row.title, "auto over f32", seconds["auto"] / seconds["f32"], "×", goal="at most 3"
    )
    return [*(Figure(row.title, name, each, "s") for name, each in seconds.items()), ratio]


def measure_bf16(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    peer = open_openvino(str(model_path(row.model)), threads=THREADS, precision="bf16")
    return _against(row, "bf16", OPENVINO, peer, "", "at most OpenVINO's", quick)


def summarize_bf16(figures: list[Figure]) -> list[Figure]:
    titles = {ROWS[key].title for key in BF16_ROWS if ROWS[key].in_mean}
    return geometric_mean(ALL, figures, titles, OVER_OPENVINO, "at least 1.1")


def measure_int8(key: str, quick: bool) -> list[Figure]:
    peer = open_onnxruntime(str(model_path("minilm-int8")), threads=THREADS)
    return _against(ROWS[key], "int8", ORT, peer, "at least 1.3", "below ORT's", quick)


def _against(
    row: Row, precision: str, name: str, peer: Run, speed_goal: str, error_goal: str, quick: bool
) -> list[Figure]:
    inputs = row.inputs()
    with contest.load(row.model, precision=precision, tolerance=ANY_ERROR) as session:
        if session.report.precision != precision:
            raise RuntimeError(f"the model stayed in float32: {session.report.warnings}")
        runs = {OURS: session.run, name: peer}
        times = contest.race(runs, inputs, quick)
        return [
            *contest.milliseconds(row.title, times),
            contest.ratio(row.title, f"speed over {name}", times[name], times[OURS], speed_goal),
            *errors(row.title, runs, variations(inputs), row.model, error_goal),
        ]
