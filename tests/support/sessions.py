"""Small models that the tests of sessions and commands share, so that each is prepared once."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx

from onnxkiln.base.specs import Array
from tests.support.models import build, normal

TARGETS = ("native", "ort")

# The odd sizes leave every weight unaligned unless someone aligns it.
TABLE, WEIGHT, BIAS = normal(51, 33, seed=1), normal(33, 35, seed=2), normal(35, seed=3)


def lookup_model() -> onnx.ModelProto:
    model = build(
        """(int64[batch,length] ids, float[batch,length] mask)
        => (float[batch,length,35] tokens, float[batch,35] pooled, float[batch,length] echo) {
            [lookup] vectors = Gather(table, ids)
            [product] projected = MatMul(vectors, weight)
            [shift] shifted = Add(projected, bias)
            [rectify] tokens = Relu(shifted)
            [last_axis] last = Constant<value = int64[1] {2}>()
            [widen] column = Unsqueeze(mask, last)
            [hide] masked = Mul(tokens, column)
            [pool] pooled = ReduceSum<keepdims = 0>(masked, middle)
            [copy] echo = Identity(mask)
        }""",
        {"table": TABLE, "weight": WEIGHT, "bias": BIAS, "middle": [1]},
    )
    model.producer_name = "tests"
    model.metadata_props.add(key="labels", value="cat\ndog")
    return model


def lookup_inputs(batch: int = 2, length: int = 7, seed: int = 0) -> dict[str, Array]:
    ids = np.random.default_rng(seed).integers(0, len(TABLE), (batch, length))
    return {"ids": ids, "mask": normal(batch, length, seed=seed)}


def lookup_answer(inputs: dict[str, Array]) -> dict[str, Array]:
    tokens = np.maximum(TABLE[inputs["ids"]] @ WEIGHT + BIAS, 0)
    pooled = (tokens * inputs["mask"][..., None]).sum(axis=1)
    return {"tokens": tokens, "pooled": pooled, "echo": np.array(inputs["mask"])}


def python(code: str, *arguments: object, **environment: object) -> str:
    """Run code in a fresh interpreter, and return what it printed."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
