"""What a record says about an axis is tried: a run on some of its places must give those places."""

from contextlib import suppress

import numpy as np
import pytest

from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.fact import Unknown
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.operators import operator
from tests.support.models import build, normal, ort_answer

CONSTANTS = {"one": [1], "last": -1, "twice": [1, 2, 1], "pads": [0, 1, 0, 0, 1, 0], "depth": 6}
CONSTANTS |= {"levels": np.float32([0, 1])}
CUBE = normal(3, 4, 5)


def places(*shape):
    return np.random.default_rng(0).integers(0, 3, shape)


# The node, its inputs, and for each axis of its result: + if places are apart, < if causal.
CASES = [
    ("Add(a, b)", [CUBE, normal(4, 1)], "+++"),
    ("Transpose<perm = [1, 2, 0]>(a)", [CUBE], "+++"),
    ("Concat<axis = 1>(a, b)", [CUBE, normal(3, 2, 5)], "+-+"),
    ("Tile(a, twice)", [CUBE], "+-+"),
    ("Pad(a, pads)", [CUBE], "+-+"),
    ("Trilu(a)", [CUBE], "+<<"),
    ("CumSum(a, last)", [CUBE], "++<"),
    ("CumSum<reverse = 1>(a, last)", [CUBE], "++-"),
    ("Softmax<axis = 1>(a)", [CUBE], "+-+"),
    ("ReduceSum<keepdims = 0>(a, one)", [CUBE], "++"),
    ("LayerNormalization<axis = 1>(a, b)", [CUBE, normal(4, 5)], "+--"),
    ("Gather<axis = 1>(a, b)", [CUBE, places(2, 6)], "++++"),
    ("GatherElements<axis = 1>(a, b)", [CUBE, places(3, 6, 2)], "++<"),
    ("OneHot<axis = 1>(a, depth, levels)", [places(3, 4)], "+-+"),
    ("MatMul(a, b)", [CUBE, normal(3, 5, 2)], "+++"),
    ("MatMul(a, b)", [CUBE, normal(5)], "++"),
    ("Gemm<transA = 1>(a, b, c)", [normal(3, 4), normal(3, 5), normal(4, 5)], "+-"),
    ('Einsum<equation = "ijk,kl->lij">(a, b)', [CUBE, normal(5, 2)], "+++"),
    ("Conv(a, b)", [CUBE, normal(2, 4, 3)], "+--"),
]


def model_of(node, arrays):
    kinds = {"f": "float", "i": "int64"}
    inputs = [
        f"{kinds[x.dtype.kind]}{list(x.shape)} {name}"
        for name, x in zip("abc", arrays, strict=False)
    ]
    return build(f"({', '.join(inputs)}) => (float[] y) {{ y = {node} }}", CONSTANTS)


def answer(node, arrays):
    return ort_answer(model_of(node, arrays), dict(zip("abc", arrays, strict=False)))["y"]


@pytest.mark.parametrize(("node", "arrays", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_mapped_axis_can_be_cut(node, arrays, expected):
    model = read_model(model_of(node, arrays))
    op, whole = operator(model.graph[0], infer_model(model)), answer(node, arrays)
    found = ["-"] * whole.ndim
    for axis in range(-whole.ndim, 0):
        with suppress(Unknown):
            sources, causal = op.axis_map(op.node.outputs[0], axis)
            found[axis] = "<" if causal else "+"
            size = whole.shape[axis]
            kept = range(size - 1) if causal else range(size - 1, 0, -1)
            cut = [
                x.take(kept, sources[at])
                if at in sources and x.ndim >= -sources[at] and x.shape[sources[at]] > 1
                else x
                for at, x in enumerate(arrays)
            ]
            np.testing.assert_allclose(answer(node, cut), whole.take(kept, axis), atol=1e-5)
    assert "".join(found) == expected
