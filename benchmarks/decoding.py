"""Greedy decoding with SmolLM2 and its key-value cache."""

import time
from collections.abc import Iterator
from unittest import mock

import numpy as np

from benchmarks import contest
from benchmarks.contest import ORT, OURS, THREADS
from benchmarks.figures import Figure
from benchmarks.suite import decoder_start, model_path
from onnxkiln.engine import frame
from onnxkiln.tools.bench.contenders import Run, open_onnxruntime
from onnxkiln.tools.bench.rounds import PAUSE_SECONDS

MODEL = "smollm2-kv"

# "The long history of the printing press begins with"
PROMPT = [504, 986, 1463, 282, 260, 7510, 1757, 5634, 351]


def measure(quick: bool) -> list[Figure]:
    count = 8 if quick else 256
    title = f"SmolLM2, {count} tokens"
    with contest.load(MODEL) as session:
        growths = _steps_that_grow(session.run, count)
        runs = {OURS: session.run, ORT: open_onnxruntime(str(model_path(MODEL)), threads=THREADS)}
        list(decode(runs[ORT], 2))
        times: dict[str, list[float]] = {name: [] for name in runs}
        tokens = {}
        for _ in range(1 if quick else 3):
            for name, run in runs.items():
                time.sleep(PAUSE_SECONDS)
                start = time.perf_counter()
                tokens[name] = list(decode(run, count))
                times[name].append(time.perf_counter() - start)
    same = sum(ours == theirs for ours, theirs in zip(*tokens.values(), strict=True))
    return [
        *(
            Figure.of(title, name, (count / t for t in ts), "tokens/s")
            for name, ts in times.items()
        ),
        contest.ratio(title, "speed over ORT", times[ORT], times[OURS], "at least 1"),
        Figure(title, "tokens equal to ORT's", same, goal=str(count)),
        Figure(title, "steps that grew the arena", growths, goal="few"),
    ]


def decode(run: Run, count: int) -> Iterator[int]:
    inputs = decoder_start(len(PROMPT)) | {"input_ids": np.array([PROMPT], np.int64)}
    for known in range(len(PROMPT), len(PROMPT) + count):
        outputs = dict(run(inputs))
        token = int(outputs.pop("logits")[0, -1].argmax())
        yield token
        inputs = {
            "input_ids": np.array([[token]], np.int64),
            "attention_mask": np.ones((1, known + 1), np.int64),
            "position_ids": np.array([[known]], np.int64),
        } | {name.replace("present", "past_key_values"): past for name, past in outputs.items()}


def _steps_that_grow(run: Run, count: int) -> int:
    """The steps after the first at which the engine maps a new block of memory."""
    with mock.patch.object(frame, "Block", wraps=frame.Block) as block:
        return len({block.call_count for _ in decode(run, count)}) - 1
