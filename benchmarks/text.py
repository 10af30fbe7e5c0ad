"""scikit-learn's pipelines for text, beside ONNX Runtime. Words are drawn by Zipf's law."""

import collections
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import onnxkiln
from benchmarks import contest
from benchmarks.contest import ORT, OURS, THREADS
from benchmarks.figures import Figure
from benchmarks.suite import Inputs, made_once
from onnxkiln.tools.bench.contenders import open_onnxruntime
from onnxkiln.tools.bench.rounds import alternate
from tests.support.tabular import as_tensors
from tests.support.training import converted

TITLES = {"tfidf": "TF-IDF of 5,000 words", "columns": "A ColumnTransformer with text"}
WORDS, WORDS_IN_A_TEXT = 5000, 30


def columns(rows: int, seed: int) -> Inputs:
    letters = np.random.default_rng(0).choice([*"abcdefghijklmnopqrstuvwxyz"], (WORDS, 6))
    words, rng = np.array(["".join(word) for word in letters]), np.random.default_rng(seed)
    chances = 1 / np.arange(1, WORDS + 1)
    texts = rng.choice(words, (rows, WORDS_IN_A_TEXT), p=chances / chances.sum())
    return {
        "age": rng.uniform(18, 90, rows).astype(np.float32),
        "income": rng.lognormal(10, 1, rows).astype(np.float32),
        "city": rng.choice(words[:40], rows).astype(object),
        "plan": rng.choice(words[:4], rows).astype(object),
        "review": np.array([" ".join(text).capitalize() + "." for text in texts], object),
    }


def inputs(key: str, rows: int, seed: int = 1) -> Inputs:
    feed = {name: cells[:, None] for name, cells in columns(rows, seed).items()}
    return feed if key == "columns" else {"review": feed["review"]}


def train(key: str, path: Path) -> None:
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    frame, reader = pd.DataFrame(columns(3000, seed=0)), TfidfVectorizer()
    labels, example = np.arange(len(frame)) % 3, frame
    if key == "columns":
        parts = [
            ("numbers", StandardScaler(), ["age", "income"]),
            ("categories", OneHotEncoder(handle_unknown="ignore"), ["city", "plan"]),
            ("text", reader, "review"),
        ]
        reader = ColumnTransformer(parts)
    else:
        frame, example = frame["review"], frame[["review"]]
    pipeline = make_pipeline(reader, LogisticRegression(tol=0.01)).fit(frame, labels)
    onnx.save(converted(pipeline, example, options={TfidfVectorizer: {"locale": "C.UTF-8"}}), path)


def measure(key: str, quick: bool) -> list[Figure]:
    path, figures = made_once(f"text-{key}", partial(train, key)), []
    with onnxkiln.load(path, **contest.options_for(f"text-{key}")) as session:
        runs = {OURS: session.run, ORT: open_onnxruntime(str(path), threads=THREADS)}
        for rows in (1000, 1):
            row = f"{TITLES[key]}, {rows:,} row{'s' * (rows > 1)}"
            calls = {name: partial(run, inputs(key, rows)) for name, run in runs.items()}
            times = collections.defaultdict(list)
            for _ in range(contest.rounds(quick)):
                for name, seconds in alternate(calls, 1).items():
                    times[name] += seconds
            ours, theirs = ([*as_tensors(calls[name]()).values()][-1] for name in (OURS, ORT))
            figures += [
                *contest.milliseconds(row, times),
                contest.ratio(row, "speed over ORT", times[ORT], times[OURS], "at least 1.2"),
                Figure(row, "error", float(np.abs(ours - theirs).max())),
            ]
    return figures
