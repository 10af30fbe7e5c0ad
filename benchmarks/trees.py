"""Tree ensembles on 40 features, beside ONNX Runtime, their own libraries and lleaves.

The classifiers are as their converters write them by default, so the times of onnxkiln and ONNX
Runtime include making a label and, except for XGBoost, a dict for each row.
"""

import collections
import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxkiln
from benchmarks import contest
from benchmarks.contest import ORT, OURS, THREADS
from benchmarks.figures import Figure
from benchmarks.preparing import prepare
from benchmarks.suite import FOLDER, made_once, noise
from onnxkiln.tools.bench.contenders import open_onnxruntime
from onnxkiln.tools.bench.rounds import alternate
from tests.support.tabular import as_tensors
from tests.support.training import converted, table

FEATURES = 40
LIBRARY = "its library"

# The title, the module, the class and its settings.
ESTIMATORS = {
    "forest": (
        "Random forest, 100 trees of depth 12",
        "sklearn.ensemble",
        "RandomForestClassifier",
        {"n_estimators": 100, "max_depth": 12},
    ),
    "xgboost": ("XGBoost, 300 trees", "xgboost", "XGBClassifier", {"n_estimators": 300}),
    "lightgbm": (
        "LightGBM, 300 trees",
        "lightgbm",
        "LGBMClassifier",
        {"n_estimators": 300, "verbose": -1},
    ),
    "many": (
        "LightGBM, 5,000 trees",
        "lightgbm",
        "LGBMRegressor",
        {"n_estimators": 5000, "verbose": -1, "max_bin": 63, "learning_rate": 0.02},
    ),
}


def trained(key: str) -> tuple[Any, Path]:
    """The estimator and its ONNX file, which are made only once."""
    _, module, name, settings = ESTIMATORS[key]
    folder = FOLDER / f"trees-{key}"
    if not (folder / "estimator.pickle").exists():
        x, y = table(4000, FEATURES, 0) if key == "many" else table(20_000, FEATURES)
        estimator = getattr(importlib.import_module(module), name)(
            random_state=0, n_jobs=1, **settings
        )
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(converted(estimator.fit(x, y), x), folder / "model.onnx")
        (folder / "estimator.pickle").write_bytes(pickle.dumps(estimator))
    return pickle.loads((folder / "estimator.pickle").read_bytes()), folder / "model.onnx"


def measure(key: str, quick: bool) -> list[Figure]:
    (estimator, path), title = trained(key), ESTIMATORS[key][0]
    if key == "many":
        with tempfile.TemporaryDirectory() as cache:
            return [Figure(title, "preparing", prepare(path, Path(cache))[0], "s", goal="under 30")]
    figures = []
    with onnxkiln.load(path, **contest.options_for(f"trees-{key}")) as session:
        runs = {OURS: session.run, ORT: open_onnxruntime(str(path), threads=THREADS)}
        for rows, goal in ((2000, "at least 5"), (1, "at least 2")):
            x, row = noise(rows, FEATURES), f"{title}, {rows:,} row{'s' * (rows > 1)}"
            threads = THREADS if rows > 1 else 1  # Starting threads costs more than a row.
            calls = {name: partial(run, {"X": x}) for name, run in runs.items()}
            calls[LIBRARY] = partial(estimator.set_params(n_jobs=threads).predict_proba, x)
            times = collections.defaultdict(list)
            for _ in range(contest.rounds(quick)):
                for name, seconds in alternate(calls, 1).items():
                    times[name] += seconds
                if key == "lightgbm":
                    times["lleaves"].append(_lleaves(estimator, rows, threads))
            *_, ours = as_tensors(calls[OURS]()).values()
            figures += [
                *contest.milliseconds(row, times),
                contest.ratio(row, "speed over ORT", times[ORT], times[OURS], goal),
                Figure(row, "error", float(np.abs(ours - calls[LIBRARY]()).max())),
            ]
    return figures


def _lleaves(estimator: Any, rows: int, threads: int) -> float:
    """Its median seconds. It needs an older llvmlite, and so an environment of its own."""

    def install(path: Path) -> None:
        packages = ["--target", path.with_name("packages"), "lleaves", "llvmlite<0.45"]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", *packages], check=True)
        estimator.booster_.save_model(path.with_name("booster.txt"))

    folder = made_once("lleaves", install).parent
    arguments = map(json.dumps, ("lleaves", threads, str(folder), [rows, FEATURES]))
    command = [sys.executable, "-P", Path(__file__).with_name("peer_process.py"), *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder / "packages")}
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)
