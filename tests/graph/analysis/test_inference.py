"""Inferred facts are held against what really comes out: unknown is allowed, wrong is not."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.io.read import read_model
from onnxkiln.sizes.dims import as_atom, substitution
from tests.support.models import build, normal, ort_answer

CONSTANTS = {
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "i3": [3],
    "i5": [5],
    "s0": 0,
    "s2": 2,
    "back": [-1],
    "minus3": [-3],
    "start": [-(2**63)],
    "huge": [2**62],
    "pads": [0, 0, 2, 0, 0, -1],
    "kernel": normal(4, 2, 3),
    "square": normal(2, 2, 3),
    "scales": [1.0, 1.0, 1.5],
}
LENGTH = "n = Shape <start = 2> (x)"

# From x, which is [N, 2, L], to a y whose shape, or integer elements, must be a formula of those.
BODIES = [
    "y = Slice(x, i0, i5, i2)",
    "y = Slice(x, minus3, huge, i2, i2)",
    "y = Slice(x, i3, start, i2, back)",
    "y = Conv <strides = [2], pads = [2, 1]> (x, kernel)",
    'y = Conv <strides = [3], auto_pad = "SAME_UPPER"> (x, kernel)',
    "y = ConvTranspose <strides = [2], output_padding = [1]> (x, square)",
    "y = MaxPool <kernel_shape = [3], pads = [1, 1]> (x)",
    'y = Resize(x, "", scales)',
    "y = Pad(x, pads)",
    "f = Flatten <axis = 2> (x) y = Concat <axis = 0> (f, f)",
    f"{LENGTH} m = Squeeze(n, i0) r = Range(s2, m, s2) y = Cast <to = 1> (r)",
    f"{LENGTH} a = Sub(n, i5) y = Div(a, i2)",
    f"{LENGTH} y = Mod(n, i3)",
    f"{LENGTH} c = Less(n, i3) y = Where(c, n, i5)",
    "s = Shape(x) y = ReduceProd(s)",
]


def evaluator(model, facts, inputs):
    sizes = {}
    for value in model.graph.inputs:
        for size, actual in zip(
            facts[value].shape or (), np.shape(inputs.get(value.name, ())), strict=False
        ):
            if not isinstance(size, int):
                sizes[as_atom(size)] = actual
    return substitution(sizes)


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
def test_formulas_give_the_real_sizes(body):
    source = build(f"(float[N,2,L] x) => (float[] y) {{ {body} }}", CONSTANTS)
    source.graph.output[0].ClearField("type")
    model = read_model(source)
    facts = infer_model(model)
    fact = facts[model.graph.outputs[0]]
    for batch, length in [(1, 1), (2, 2), (1, 4), (3, 9)]:
        inputs = {"x": normal(batch, 2, length)}
        actual, evaluate = ort_answer(source, inputs)["y"], evaluator(model, facts, inputs)
        assert (fact.dtype.numpy(), tuple(map(evaluate, fact.shape))) == (
            actual.dtype,
            actual.shape,
        )
        if actual.dtype == np.int64:
            assert list(map(evaluate, fact.elements.flat)) == actual.ravel().tolist()


def test_arithmetic_that_may_overflow_is_not_simplified():
    text = f"(float[N,2,L] x) => (int64[1] y) {{ {LENGTH} m = Mul(n, huge) y = Div(m, huge) }}"
    model = read_model(build(text, CONSTANTS))
    facts = infer_model(model)
    assert facts[model.graph.outputs[0]].vector != [facts[model.graph.inputs[0]].dims[2]]


def test_unnamed_sizes_are_not_equal():
    model = read_model(build("(float[?] a, float[?] b) => (float[?] y) { y = Add(a, b) }"))
    facts = infer_model(model)
    assert len({facts[value].dims for value in (*model.graph.inputs, *model.graph.outputs)}) == 3


def variant(case, free):
    """The case with its small inputs as constants, and with or without sizes for the others."""
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    inputs = dict(
        zip([info.name for info in proto.graph.input], case.data_sets[0][0], strict=False)
    )
    for info in list(proto.graph.input)[1:]:
        array = inputs.get(info.name)
        if isinstance(array, np.ndarray) and array.size <= 16 and array.dtype.kind in "biuf":
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
            proto.graph.input.remove(info)
    for info in proto.graph.input if free else ():
        for axis in info.type.tensor_type.shape.dim:
            axis.Clear()
    return read_model(proto), inputs


@pytest.mark.slow
@pytest.mark.parametrize("free", [False, True])
def test_no_fact_contradicts_the_standards_own_cases(free):
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    wrong, exact = [], 0
    for case in cases:
        if not all(isinstance(each, np.ndarray | np.generic) for each in case.data_sets[0][0]):
            continue
        model, inputs = variant(case, free)
        facts = infer_model(model)
        evaluate = evaluator(model, facts, inputs)
        for value, actual in zip(model.graph.outputs, case.data_sets[0][1], strict=True):
            fact = facts[value]
            if not isinstance(actual, np.ndarray) or fact.shape is None:
                continue
            pairs = [(fact.rank, actual.ndim), *zip(fact.shape, actual.shape, strict=False)]
            if fact.elements is not None:
                pairs += zip(fact.elements.flat, actual.flat, strict=False)
            known = [(evaluate(a), b) for a, b in pairs if isinstance(evaluate(a), int)]
            exact += len(known) == len(pairs)
            if any(a != b for a, b in known) or (fact.dtype and fact.dtype.numpy() != actual.dtype):
                wrong.append(case.name)
    assert wrong == []
    assert exact > 1200
