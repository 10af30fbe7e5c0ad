"""Bounds on activations hold the answers of ONNX's own test cases, and of deeper graphs."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnxkiln import ModelError
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.analysis.padding.magnitudes import Magnitudes, of_numbers
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, normal, ort_answer


def bounds_of(source, inputs):
    """The interval of each output that is said to hold no NaN."""
    model = read_model(source)
    limits = {value: of_numbers(inputs[value.name]) for value in model.graph.inputs}
    found = Magnitudes(infer_model(model), {value: each for value, each in limits.items() if each})
    return {
        value.name: found[value] for value in model.graph.outputs if not found.may_be_nan(value)
    }


def holds(interval, array):
    return ((interval.low <= array) & (array <= interval.high)).all()


@pytest.mark.slow
def test_they_hold_the_answers_of_onnxs_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    wrong, bounded = [], 0
    for case in cases:
        given, answers = case.data_sets[0]
        arrays = [each for each in (*given, *answers) if isinstance(each, np.ndarray | np.generic)]
        if sum(each.dtype.kind in "biuf" for each in arrays) < len(given) + len(answers):
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        names = [value.name for value in model.graph.input]
        for name, array in list(zip(names, given, strict=True))[1:]:  # They become weights.
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        del model.graph.input[1:]
        try:
            found = bounds_of(model, dict(zip(names, map(np.asarray, given), strict=True)))
        except ModelError:
            continue
        for value, answer in zip(model.graph.output, answers, strict=True):
            if value.name in found:
                bounded += 1
                wrong += [] if holds(found[value.name], np.asarray(answer)) else [case.name]
    assert not wrong and bounded > 800


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_bounded_closely_by_the_norms_of_their_heads(seed):
    weights = {"gain": normal(16, seed=seed), "bias": normal(16, seed=4) / 100}
    weights |= {"w": normal(16, 16, seed=seed + 1), "heads": [-1, 2, 8]}
    model = build(
        """(float[32,16] x) => (float[] y) {
            n = LayerNormalization(x, gain, bias) p = MatMul(n, w) r = Reshape(p, heads)
            q = Transpose<perm = [1, 0, 2]>(r) k = Transpose<perm = [1, 2, 0]>(r) y = MatMul(q, k)
        }""",
        weights,
        opset=18,
    )
    # The directions that each head stretches the most.
    stretched = weights["gain"][:, None] * weights["w"]
    x = np.concatenate([np.linalg.svd(head)[0].T for head in np.split(stretched, 2, axis=1)])
    scores, bound = ort_answer(model, {"x": x})["y"], bounds_of(model, {"x": x})["y"]
    assert holds(bound, scores) and bound.high < 1.5 * scores.max()
