"""A Slice or Gather passes back through what works row by row, on native."""

import numpy as np
import pytest

from tests.support.models import build, normal
from tests.support.native import agrees, request

WIDTH = 8
LAYER = """(float[B,S,8] x, float[B,1,S,S] mask) => (float[] y%s) {
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    sizes = Shape<end = 2>(q)
    target = Concat<axis = 0>(sizes, heads)
    q4 = Reshape(q, target)
    k4 = Reshape(k, target)
    qt = Transpose<perm = [0, 2, 1, 3]>(q4)
    kt = Transpose<perm = [0, 2, 3, 1]>(k4)
    vt = Transpose<perm = [0, 2, 1, 3]>(k4)
    scores = MatMul(qt, kt)
    masked = Add(scores, mask)
    weights = Softmax<axis = %d>(masked)
    mixed = MatMul(weights, vt)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(back, flat)
    out = MatMul(joined, wo)
    sum = Add(out, x)
    last = LayerNormalization(sum, gain)
    y = %s
}"""
CONSTANTS = {name: normal(WIDTH, WIDTH, seed=n) / 3 for n, name in enumerate(("wq", "wk", "wo"))}
CONSTANTS |= {"heads": [2, 4], "flat": [0, 0, WIDTH], "gain": normal(WIDTH), "axis": [1]}
CONSTANTS |= {"first": 0, "final": -1, "both": [0, -1], "two": [2], "less": [-2], "end": [2**62]}
ONE_ROW = 2 * WIDTH * WIDTH


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize(
    ("ending", "softmax_axis", "also", "rows"),
    [
        ("Gather<axis = 1>(last, first)", -1, "", 9 + 1 + 1),
        ("Gather<axis = 1>(last, final)", -1, "", 9 + 1 + 1),
        ("Slice(last, less, end, axis)", -1, "", 9 + 2 + 2),
        ("Slice(last, axis, two, axis)", -1, "", 9 + 2 + 2),
        ("Gather<axis = 1>(last, first)", 2, "", 9 + 9 + 1),
        ("Gather<axis = 1>(last, both)", -1, "", 3 * 9),
        ("Gather<axis = 2>(last, first)", -1, "", 3 * 9),
        ("Gather<axis = 1>(last, first)", -1, ", float[] sum", 3 * 9),
    ],
)
def test_only_the_rows_that_are_taken_are_multiplied(ending, softmax_axis, also, rows):
    model = build(LAYER % (also, softmax_axis, ending), CONSTANTS)
    feeds = [{"x": normal(b, s, WIDTH), "mask": normal(b, 1, s, s)} for b, s in ((1, 9), (2, 1))]
    steps = agrees(model, *feeds).program.profile(request(feeds[0]), 1)
    by_weights = [
        step.flops for step in steps if step.flops % ONE_ROW == 0 and step.operator == "MatMul"
    ]
    assert np.sum(by_weights) == rows * ONE_ROW
