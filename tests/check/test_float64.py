"""The exact formulas reach the nodes inside an If or a Loop."""

import numpy as np
import pytest

from onnxkiln.check.baseline import Baseline
from onnxkiln.graph.io.read import read_model
from tests.support.models import build

LARGE = np.array([2**61 + 1, 2**53 + 3])  # Their sum is beyond float64's digits.
TOTAL = sum(LARGE.tolist())

IN_IF = """y = If(c) <
    then_branch = summed () => (int64 s) { m = Mul(x, one)  s = ReduceSum <keepdims = 0> (m) },
    else_branch = none () => (int64 z) { z = Identity(one) }>"""
IN_LOOP = """last, y = Loop(two, c, one) <
    body = turn (int64 i, bool go, int64 before) => (bool on, int64 after, int64 each) {
        on = Identity(go)  s = ReduceSum <keepdims = 0> (x)
        after = Add(before, s)  each = Add(after, i)
    }>"""


@pytest.mark.parametrize(
    ("gives", "body", "exact"),
    [("int64", IN_IF, TOTAL), ("int64[2]", IN_LOOP, [TOTAL + 1, 2 * TOTAL + 2])],
    ids=["If", "Loop"],
)
def test_an_exact_sum_in_a_subgraph_passes_and_a_wrong_one_fails(gives, body, exact):
    model = build(f"(int64[2] x, bool c) => ({gives} y) {{ {body} }}", {"one": 1, "two": 2})
    source = Baseline(read_model(model), samples=[{"x": LARGE, "c": np.array(True)}])
    assert source.answers[0].outputs["y"].tolist() != exact
    assert source.judge(lambda _: {"y": np.array(exact)}).status == "passed"
    assert source.judge(lambda _: {"y": np.array(exact) + 1}).status == "failed"
