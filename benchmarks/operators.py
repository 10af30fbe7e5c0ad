"""Each operator alone, against ONNX Runtime with all its optimizations.

The nodes are compiled in this process, since a preparation for each would take far longer than
the timing.
"""

import functools
import statistics
import time
from collections.abc import Callable

from benchmarks import contest
from benchmarks.contest import ORT, OURS, THREADS
from benchmarks.figures import ALL, Figure
from benchmarks.operator_cases import FAMILIES, Case
from onnxkiln.base.cpu import host_cpu
from onnxkiln.base.ort import new_session, session_options
from onnxkiln.base.runner import Request
from onnxkiln.compiler.build import compile_and_open
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.tools.bench.rounds import PAUSE_SECONDS

OVER_ORT = "time over ORT's"
LIMIT = 1.3
TURN_SECONDS = 0.02


def contenders(case: Case) -> dict[str, Callable[[], object]]:
    model = read_model(case.model())
    clean_up(model, portable=False)
    program, _ = compile_and_open(model, host_cpu())
    session = new_session(case.model().SerializeToString(), session_options(THREADS, optimize=True))
    return {
        OURS: functools.partial(program.run, Request(case.inputs), THREADS),
        ORT: functools.partial(session.run, None, case.inputs),
    }


def measure(family: str, quick: bool) -> list[Figure]:
    return [figure for case in FAMILIES[family]() for figure in measure_case(case, quick)]


def measure_case(case: Case, quick: bool) -> list[Figure]:
    turns, times = 1 if quick else 3, {}
    for name, call in contenders(case).items():
        time.sleep(PAUSE_SECONDS)  # ONNX Runtime's threads spin once they start, and after a run.
        times[name] = [_turn(call) for _ in range(turns)]
    ratio = contest.ratio(case.title, OVER_ORT, times[OURS], times[ORT], f"at most {LIMIT}")
    return [*contest.milliseconds(case.title, times), ratio]


def _turn(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def summarize(figures: list[Figure]) -> list[Figure]:
    ratios = {figure.row: figure.value for figure in figures if figure.name == OVER_ORT}
    slow = sorted((row for row in ratios if ratios[row] > LIMIT), key=lambda row: -ratios[row])
    mean = statistics.geometric_mean(ratios.values())
    return [
        Figure(f"{ALL} of {len(ratios)} cases", OVER_ORT, mean, "×"),
        *(Figure(f"Over {LIMIT}: {row}", OVER_ORT, ratios[row], "×") for row in slow),
    ]
