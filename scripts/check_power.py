"""Measure the check's power: damage the benchmark's models, and count what `verify` catches.

    python scripts/check_power.py                      # every model of the suite
    python scripts/check_power.py silero ppocr -n 50   # some models, 50 damages each
    python scripts/check_power.py -n 0 --graphs 500    # only look for false alarms

A damage counts if it changes an output beyond rounding. That is decided without the check, on the
benchmark's inputs: the change must be over 1e-4 of the output's largest value, which is what the
benchmark allows a correct engine, and over 3 times what changing the last bit of every weight does.
The check sees only inputs that it generates. The status is 1 below 99%, or after a false alarm.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.suite import ROWS, model_path
from onnxkiln import KilnError, verify
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.derandomize import derandomized
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.support.faults import (
    beyond_rounding,
    faults,
    judged,
    random_graph_alarms,
    with_last_bits,
)

GOAL = 0.99
MODELS = list(dict.fromkeys(row.model for row in ROWS.values()))


def measure(name: str, source: ir.Model, varied: Baseline, count: int, seed: int) -> Counter[str]:
    """Prints each miss. `engine` counts what the looser check of a preparation catches."""
    inputs = next(row for row in ROWS.values() if row.model == name).inputs()
    expected = Reference(source).run(inputs)
    rounded = [Reference(with_last_bits(source, turn)).run(inputs) for turn in range(2)]
    prepared, tally = Baseline(source), Counter[str]()
    for what, damaged in faults(source, count, seed):
        try:
            run = Reference(damaged).run
            change = beyond_rounding(run(inputs), expected, rounded)
        except KilnError:
            continue  # It does not run at all, which any check notices.
        if change:
            by_engine = judged(prepared, damaged, same_engine=False, run=run) != "passed"
            # `verify` has the same samples and more, and limits that are no looser.
            is_caught = by_engine or judged(varied, damaged, same_engine=True, run=run) != "passed"
            tally.update(harmful=1, caught=is_caught, engine=by_engine)
            if not is_caught:
                print(f"  missed in {name}: {what}, a change of {change:.2g}", flush=True)
    return tally


def false_alarms(name: str, source: ir.Model, varied: Baseline, *, native: bool) -> Iterator[str]:
    """Correct forms of the model that the check fails."""
    cleaned = source.clone()
    clean_up(cleaned)
    for what, model in [("cleaned up", cleaned), ("last bits", with_last_bits(source, 0))]:
        if judged(varied, model, same_engine=True) == "failed":
            yield f"{name}, {what}"
    if native and verify(model_path(name), targets="native").check.status == "failed":
        yield f"{name}, native"


def describe(tally: Counter[str]) -> str:
    harmful = tally["harmful"]
    shares = [f"{tally[key]} ({tally[key] / max(harmful, 1):.1%})" for key in ("caught", "engine")]
    return f"{harmful} harmful, verify catches {shares[0]}, a preparation's check {shares[1]}"


def main() -> int:
    parser = argparse.ArgumentParser(description="Count the damage that the check catches.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("-n", "--count", type=int, default=100, help="damages for each model")
    parser.add_argument("--graphs", type=int, default=0, help="random graphs that must pass")
    parser.add_argument("--no-native", action="store_true", help="prepare no model")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if unknown := [name for name in given.models if name not in MODELS]:
        parser.error(f"the benchmark has no row for {unknown[0]}")
    total, alarms = Counter[str](), list(random_graph_alarms(range(given.graphs)))
    for name in given.models or MODELS:
        source = derandomized(read_model(model_path(name)))
        varied = Baseline(source)
        varied.vary()
        alarms += false_alarms(name, source, varied, native=not given.no_native)
        total.update(tally := measure(name, source, varied, given.count, given.seed))
        print(f"{name}: {describe(tally)}", flush=True)
    print(f"in all: {describe(total)}")
    print(f"false alarms: {len(alarms)}", *alarms, sep="\n  ")
    return int(bool(alarms) or total["caught"] < GOAL * total["harmful"])


if __name__ == "__main__":
    sys.exit(main())
