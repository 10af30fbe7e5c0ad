"""A small encoder whose parts can be swapped, for the tests of skipping padding."""

import numpy as np

from tests.support.models import build, normal

ADDED = "hidden = Sub(one, weights) bias = Mul(hidden, low) masked = Add(scores, bias)"
FIRST_TOKEN = "y = Gather<axis = 1>(states, zero)"
MEAN = """
    column = Unsqueeze(real, axis2) shown = Mul(states, column)
    total = ReduceSum<keepdims = 0>(shown, axis1) count = ReduceSum<keepdims = 0>(column, axis1)
    y = Div(total, count)
"""
EVERY_TOKEN = "y = Identity(states)"

_WEIGHTS = {
    "table": normal(40, 8),
    "places": normal(64, 8, seed=1),
    "wq": normal(8, 8, seed=2),
    "kernel": normal(8, 8, 3, seed=3),
    "wqkv": normal(8, 24, seed=4),
    "bqkv": normal(24, seed=5),
    "gain": normal(8, seed=6),
    "one": 1.0,
    "nought": 0.0,
    "low": -10000.0,
    "mild": -5.0,
    "lowest": np.finfo(np.float32).min,
    "never": -np.inf,
    "zero": 0,
    "unit": 1,
    "last": -1,
    "axis0": [0],
    "axis1": [1],
    "axis2": [2],
}


def encoder(
    hide=ADDED, head=FIRST_TOKEN, embed="x = Identity(placed)", outputs="float[] y", opset=18
):
    """`embed` makes `x` from `placed`, `hide` makes `masked` from `scores`, and `head` ends."""
    return build(
        f"""(int64[batch,length] ids, int64[batch,length] attention_mask) => ({outputs}) {{
            sizes = Shape<start = 1>(ids)
            length = Squeeze(sizes)
            words = Gather(table, ids)
            positions = Slice(places, axis0, sizes)
            placed = Add(words, positions)
            real = Cast<to = 1>(attention_mask)
            weights = Unsqueeze(real, axis1)
            truths = Cast<to = 9>(weights)
            {embed}
            q = MatMul(x, wq)
            k = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(q, k)
            {hide}
            shares = Softmax(masked)
            mixed = MatMul(shares, x)
            states = Add(mixed, x)
            {head}
        }}""",
        _WEIGHTS,
        opset=opset,
        domains={"com.microsoft": 1},
    )


def on_features(hide=ADDED):
    """Like `encoder`, on a float input."""
    return build(
        f"""(float[batch,length,8] features, int64[batch,length] attention_mask) => (float[] y) {{
            real = Cast<to = 1>(attention_mask)
            weights = Unsqueeze(real, axis1)
            truths = Cast<to = 9>(weights)
            q = MatMul(features, wq)
            k = Transpose<perm = [0, 2, 1]>(features)
            scores = MatMul(q, k)
            {hide}
            shares = Softmax(masked)
            states = MatMul(shares, features)
            {FIRST_TOKEN}
        }}""",
        _WEIGHTS,
    )


def batch(*rows):
    """Inputs whose mask is given by rows such as "1100"."""
    mask = np.array([list(map(int, row)) for row in rows])
    return {"ids": np.random.default_rng(0).integers(0, 40, mask.shape), "attention_mask": mask}
