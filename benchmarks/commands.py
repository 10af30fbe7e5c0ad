"""Programs in other languages, as they are and under `onnxkiln exec`.

The programs are in `unchanged/`, and `.ci/exec-setup` installs what they need. Each prints the time
to open its model, the time of each run, its results, and some facts that must not change.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import contest
from benchmarks.contest import ORT, OURS
from benchmarks.figures import Figure
from benchmarks.suite import FOLDER, LIBRARIES_PYTHON, TOOLS, model_path
from onnxkiln.tools.bench.rounds import alternate

ROOT = Path(__file__).parent.parent
INSTALLED = TOOLS / "exec"
TITLES = {
    "node": "onnxruntime-node, MiniLM 1×128",
    "transformers": "transformers.js, 8 sentences",
    "sherpa": "sherpa-onnx, Silero on 6 s",
}
_RUNS = 20
_MAGIKA = "import magika; magika.Magika().identify_bytes(b'import os; print(os.sep)' * 9)"


class Trial(NamedTuple):
    printed: dict[str, Any]
    stderr: str


def trial(key: str, runs: int, *flags: str, is_launched: bool, **variables: str) -> Trial:
    """Run one of the programs. With `is_launched` it runs under `exec`, which gets the flags."""
    programs = Path(__file__).with_name("unchanged")
    paths = [INSTALLED / "sherpa", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {
        "NODE_PATH": str(INSTALLED / "node_modules"),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    if key == "sherpa":
        command = [sys.executable, programs / "sherpa.py", model_path("silero")]
    else:
        command = ["node", programs / f"{key}.cjs", _minilm_folder()]
    launcher = [sys.executable, "-m", "onnxkiln", "exec", *flags] if is_launched else []
    done = subprocess.run(
        [*launcher, *command, str(runs)], env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{key} failed: {done.stderr}")
    return Trial(json.loads(done.stdout), done.stderr)


def measure(key: str, quick: bool) -> list[Figure]:
    subprocess.run([ROOT / ".ci/exec-setup"], check=True)
    title, cache = TITLES[key], str(FOLDER / ".prepared/exec")
    first = trial(key, 1, "--wait", is_launched=True, ONNXKILN_CACHE=cache)
    if " ort " in first.stderr:
        raise RuntimeError(f"{key} fell back: {first.stderr}")
    openings: dict[str, list[float]] = {ORT: [], OURS: []}
    runs: dict[str, list[float]] = {ORT: [], OURS: []}
    python = []
    for _ in range(contest.rounds(quick)):
        for name in runs:
            printed = trial(key, _RUNS, is_launched=name == OURS, ONNXKILN_CACHE=cache).printed
            openings[name].append(printed["opening"])
            runs[name].append(statistics.median(printed["times"]))
        python += _time_in_python() if key == "node" else []
    figures = [
        *contest.milliseconds(title, runs),
        contest.ratio(title, "speed over ORT", runs[ORT], runs[OURS]),
        *contest.milliseconds(title, {f"{name} opens in": it for name, it in openings.items()}),
        contest.ratio(
            title, "opens sooner", openings[ORT], openings[OURS], "at least 5" * (key == "node")
        ),
    ]
    if python:
        figures.append(
            contest.ratio(title, "of Python's speed", python, runs[OURS], "at least 0.95")
        )
    return figures


def measure_short_script(quick: bool) -> list[Figure]:
    """The whole life of a process that calls Magika once, with a warm cache."""
    subprocess.run([ROOT / ".ci/libraries-setup"], check=True)
    title, launcher = "Magika, one call", [LIBRARIES_PYTHON, "-m", "onnxkiln", "exec"]
    command = [LIBRARIES_PYTHON, "-c", _MAGIKA]
    environment = os.environ | {
        "ONNXKILN_CACHE": str(FOLDER / ".prepared/libraries"),
        "PYTHONPATH": str(ROOT / "src"),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def seconds(*words: object) -> float:
        start = time.perf_counter()
        subprocess.run([*map(str, words)], env=environment, capture_output=True, check=True)
        return time.perf_counter() - start

    seconds(*launcher, "--wait", *command)
    pairs = [
        (seconds(*command), seconds(*launcher, *command)) for _ in range(2 * contest.rounds(quick))
    ]
    theirs, ours = zip(*pairs, strict=True)
    return [
        *contest.milliseconds(title, {ORT: theirs, OURS: ours}),
        contest.ratio(title, "of ORT's time", ours, theirs, "at most 1"),
    ]


def _minilm_folder() -> Path:
    names = ("onnx/model.onnx", "config.json", "tokenizer_config.json", "tokenizer.json")
    return [Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in names][-1].parent


def _time_in_python() -> list[float]:
    ids = 1000 + 7 * np.arange(128)[None]
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    with contest.load("minilm") as session:
        return list(alternate({"": lambda: session.run(inputs)}, 1)[""])
