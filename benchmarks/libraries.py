"""Libraries that call ONNX Runtime, end to end, as they are and under `onnxkiln.patch`.

`trial` runs this module again in the libraries' own environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import onnxkiln
from benchmarks import contest, programs
from benchmarks.contest import ORT, OURS
from benchmarks.figures import ALL, Figure, geometric_mean
from benchmarks.programs import LIBRARIES
from benchmarks.suite import FOLDER, LIBRARIES_PYTHON
from onnxkiln.tools.bench.rounds import alternate

ROOT = Path(__file__).parent.parent

NO_TELEMETRY = {
    "ANONYMIZED_TELEMETRY": "False",  # Chroma's
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}

SKIPPING = "skipping padding"
SPEED, SPEED_SKIPPING = "speed over ORT", 'with padding="skip"'


def measure(key: str, quick: bool) -> list[Figure]:
    subprocess.run([ROOT / ".ci/libraries-setup"], check=True)
    found = trial(key, contest.rounds(quick), ONNXKILN_CACHE=str(FOLDER / ".prepared/libraries"))
    title, times = LIBRARIES[key].title, found["times"]
    if found["fallbacks"]:
        raise RuntimeError(f"{key} fell back: {found['fallbacks'][0]}")
    skipping = times.get(SKIPPING, times[OURS])
    return [
        *contest.milliseconds(title, times),
        contest.ratio(title, SPEED, times[ORT], times[OURS]),
        contest.ratio(title, SPEED_SKIPPING, times[ORT], skipping),
        Figure(title, "difference", found["difference"]),
    ]


def summarize(figures: list[Figure]) -> list[Figure]:
    titles = {library.title for library in LIBRARIES.values()}
    return [
        *geometric_mean(ALL, figures, titles, SPEED, "at least 1.4"),
        *geometric_mean(ALL, figures, titles, SPEED_SKIPPING, ""),
    ]


def trial(key: str, rounds: int, **variables: str) -> dict[str, Any]:
    """The targets of a library's sessions, how far its results moved, and its times."""
    paths = os.pathsep.join([str(Path(onnxkiln.__file__).parents[1]), str(ROOT)])
    environment = os.environ | NO_TELEMETRY | variables | {"PYTHONPATH": paths}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling PyTorch each time takes long.
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [LIBRARIES_PYTHON, "-m", "benchmarks.libraries", key, str(rounds), result]
        subprocess.run(command, env=environment, cwd=folder, check=True)
        return json.loads(result.read_text())


def _trial_here(key: str, rounds: int) -> dict[str, Any]:
    set_up = getattr(programs, key)
    runs = {ORT: set_up()}
    expected, differences = runs[ORT](), []
    with onnxkiln.patch() as patch:
        for name, padding in [(OURS, "keep"), (SKIPPING, "skip")][: 1 + LIBRARIES[key].pads]:
            with onnxkiln.patch(padding=padding, wait=True):
                runs[name] = set_up()
                actual = runs[name]()
            differences += [_difference(actual[each], expected[each]) for each in expected]
    return {
        "targets": [session.target for session in patch.sessions],
        "fallbacks": [each.report.fallback for each in patch.sessions if each.report.fallback],
        "runs_handed_over": sum(session._engines.runs_handed_over for session in patch.sessions),
        "difference": max(differences),
        "times": alternate(runs, rounds) if rounds else {},
    }


def _difference(actual: object, expected: object) -> float:
    """As a share of the largest value. What is not a float is either equal or wholly wrong."""
    ours, theirs = np.asarray(actual), np.asarray(expected)
    if theirs.size == 0 or ours.shape != theirs.shape:
        return np.inf
    if theirs.dtype.kind != "f":
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    return float(np.nan_to_num(np.abs(ours - theirs).max() / np.abs(theirs).max(), nan=np.inf))


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(_trial_here(sys.argv[1], int(sys.argv[2]))))
