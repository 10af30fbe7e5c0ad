"""Faults that are a small share of an output's largest value, and noise that looks like one."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from tests.support.faults import (
    beyond_rounding,
    faults,
    judged,
    random_graph_alarms,
    with_last_bits,
)
from tests.support.models import build, normal, ort_answer

PRECISIONS = ["f32", "f16", "bf16", "int8"]


def status(right, wrong, **options):
    """The verdict of a preparation whose engine computes `wrong`."""
    source = Baseline(read_model(right), samples=options.pop("samples", ()))
    return source.judge(lambda feed: ort_answer(wrong, feed), **options).status


def detector(score, shape="N,6", lies=(6,), box=1280):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ p = Sigmoid(x)  y = Mul(p, scale) }}"
    return build(text, {"scale": np.float32([box] * 4 + [score] * 2).reshape(lies)})


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("shape", "lies"), [("N,6", (6,)), ("1,6,50", (6, 1)), ("6,N", (6, 1)), ("6", (6,))]
)
def test_scores_are_judged_apart_from_boxes(shape, lies, precision):
    right, wrong = detector(1, shape, lies), detector(0, shape, lies)
    assert status(right, wrong, precision=precision) == "failed"
    assert status(wrong, right, precision=precision) == "failed"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_scores_are_judged_after_suppression_too(precision):
    def suppressing(gain):
        text = """(float[1,60,4] x, float[1,1,60] logits) => (float[K,5] y) {
            boxes = Mul(x, pixels)  scores = Sigmoid(logits)
            kept = NonMaxSuppression(boxes, scores, most, half, half)
            at = Gather <axis = 1> (kept, two)  row = Reshape(scores, column)  s = Mul(row, gain)
            b = Squeeze(boxes, zero)  both = Concat <axis = 1> (b, s)  y = Gather(both, at)
        }"""
        sizes = {"most": [60], "two": 2, "column": [-1, 1], "zero": [0]}
        return build(text, sizes | {"pixels": 640.0, "half": [0.5], "gain": gain})

    assert status(suppressing(1.0), suppressing(0.0), precision=precision) == "failed"


@pytest.mark.parametrize("opset", [7, 13, 23])
@pytest.mark.parametrize(("kind", "code"), [("float", 1), ("float16", 10), ("double", 11)])
def test_noise_is_measured_in_every_opset_and_float_type(kind, code, opset):
    def scaled(small):
        body = f"a = Add(x, hidden)  e = Exp(a)  m = Mul(e, scale)  y = Cast <to = {code}> (m)"
        constants = {"hidden": [0, 0, -np.inf], "scale": [100, small, 1]}
        constants = {name: np.float32(x) for name, x in constants.items()}
        return build(f"(float[9,3] x) => ({kind}[9,3] y) {{ {body} }}", constants, opset=opset)

    assert status(scaled(0.01), scaled(0.02)) == "failed"


def test_a_scalar_is_judged_too():
    def total(gain):
        body = "a = Abs(x)  s = ReduceSum <keepdims = 0> (a)  y = Mul(s, gain)"
        return build(f"(float[4] x) => (float y) {{ {body} }}", {"gain": gain})

    assert onnxkiln.verify(total(1.0), total(1 + 2e-7))
    assert not onnxkiln.verify(total(1.0), total(1.0005))


def test_verify_names_the_column_and_the_node():
    result = onnxkiln.verify(detector(1), detector(0))
    assert result.check.status == "failed" and "rounding does not explain" in result.check.reason
    assert result.first_divergence.op_type == "Mul"


def test_a_named_tolerance_holds_for_each_column():
    assert onnxkiln.verify(detector(1), detector(1.05), tolerance=0.06)
    assert not onnxkiln.verify(detector(1), detector(1.05), tolerance=0.01)
    assert status(detector(1e-6, box=1e6), detector(1.01e-6, box=1e6)) == "failed"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("hidden", [-1e4, -1e9])
def test_a_mask_hides_no_wrong_logits(hidden, precision):
    def masked(gain):
        text = "(float[8,8] x) => (float[8,8] y) { l = Mul(x, gain)  y = Add(l, mask) }"
        return build(text, {"gain": gain, "mask": np.triu(np.full((8, 8), hidden, "f4"), 1)})

    assert status(masked(1.0), masked(-50.0), precision=precision) == "failed"
    assert status(masked(1.0), masked(1.5), precision=precision) == "failed"
    assert status(masked(1.0), masked(1.0001), precision=precision) == "passed"


@pytest.mark.parametrize(("precision", "bits"), [("f32", 21), ("f16", 11), ("bf16", 8)])
@pytest.mark.parametrize("tail", ["Identity", "Relu", "Softmax", "Sigmoid"])
def test_a_column_that_is_small_by_cancellation_has_the_noise_of_its_terms(tail, precision, bits):
    x, w = normal(1, 64), normal(64, 500, seed=1) / 4
    w[:, :9] -= x.T @ (x @ w[:, :9]) / (x @ x.T)

    def rounded(array):
        fraction, exponent = np.frexp(array)
        return np.ldexp(np.rint(fraction * 2**bits) / 2**bits, exponent)

    text = f"(float[1,64] x) => (float[1,500] y) {{ p = MatMul(x, w)  y = {tail}(p) }}"
    source, narrow = Baseline(read_model(build(text, {"w": w})), samples=[{"x": x}]), rounded(w)
    answer = ort_answer(build(text, {"w": narrow}), {"x": rounded(x)})
    assert source.judge(lambda _: answer, precision=precision).status == "passed"


LEVELS = np.random.default_rng(0).integers(-127, 128, (16, 12), np.int8)
QUANTIZED = {
    "QDQ": """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, ws)  p = MatMul(d, v)
        r = QuantizeLinear(p, ys, z)  e = DequantizeLinear(r, ys, z)""",
    "QOperator": """q = QuantizeLinear(x, s, z)  r = QLinearMatMul(q, s, z, w, ws, wz, ys, z)
        e = DequantizeLinear(r, ys, z)""",
    "dynamic": """q, qs, qz = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, qz)
        c = Cast <to = 1> (i)  both = Mul(qs, ws)  e = Mul(c, both)""",
}


def quantized(form, tail="y = Mul(e, f)", gives="float[N,12]", **changes):
    text = (
        f"(float[N,16] given) => ({gives} y) {{ x = Add(given, nudge) {QUANTIZED[form]} {tail} }}"
    )
    constants = {"s": 0.03, "z": np.uint8(128), "w": LEVELS // 2, "ws": 0.01, "wz": np.int8(0)}
    return build(text, constants | {"ys": 0.04, "f": 1.0, "nudge": 0.0} | changes)


@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize(
    "fault",
    [
        {"f": 1.09},
        {"f": 0.98},
        {"ws": 0.0105},
        {"f": np.float32([1] * 11 + [1.09])},
        {"tail": "y = Add(e, ys)"},
    ],
)
def test_a_quantized_model_may_not_be_a_few_percent_or_a_level_off(form, fault):
    assert onnxkiln.verify(quantized(form), quantized(form, **fault)).check.status == "failed"


@pytest.mark.parametrize("form", QUANTIZED)
def test_a_quantized_model_may_move_by_a_level_but_not_lose_a_small_class(form):
    ties = {"given": np.float32((np.arange(320).reshape(20, 16) % 151 - 75.5) * 0.03)}
    moved = onnxkiln.verify(quantized(form), quantized(form, nudge=1e-6), samples=ties)
    assert moved.passed
    small, lost = (np.float32([1] * 11 + [last]) for last in (0.05, 0))
    assert not onnxkiln.verify(quantized(form, f=small), quantized(form, f=lost))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int64"])
def test_labels_must_be_equal(dtype):
    tail = "best = ArgMax <axis = 1, keepdims = 0> (e)  y = Gather(labels, best)"
    right = np.arange(100, 112, dtype=dtype)
    one_wrong = np.where(right == 103, right + 1, right)
    a, b, c = (
        quantized("QDQ", tail, f"{dtype}[N]", labels=x) for x in (right, right + 1, one_wrong)
    )
    assert onnxkiln.verify(a, b).check.status == "failed"
    assert onnxkiln.verify(a, c, samples={"given": normal(200, 16)}).check.status == "failed"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_class_that_is_held_as_a_float_is_a_label(precision):
    def classified(first):
        text = """(float[40,80] x) => (float[40,81] y) {
            best = ArgMax <axis = 1> (x)  number = Add(best, first)  label = Cast <to = 1> (number)
            boxes = Mul(x, pixels)  y = Concat <axis = 1> (boxes, label)
        }"""
        return build(text, {"first": first, "pixels": 640.0})

    assert status(classified(0), classified(1), precision=precision) == "failed"


@pytest.mark.parametrize("kind", ["uint8", "int16"])
def test_rounded_numbers_may_move_by_a_step_at_a_near_tie(kind):
    def pixels(gain):
        to = {"uint8": 2, "int16": 5}[kind]
        body = f"p = Sigmoid(x)  s = Mul(p, top)  y = Cast <to = {to}> (s)"
        return build(f"(float[5000] x) => ({kind}[5000] y) {{ {body} }}", {"top": 250 * gain})

    assert status(pixels(1.0), pixels(1.002), precision="bf16") == "passed"
    assert status(pixels(1.0), pixels(0.96), precision="bf16") == "failed"


def test_verify_catches_every_harmful_fault_in_a_small_network():
    text = """(float[N,3,8,8] x) => (float[N,10] y) {
        c = Conv(x, filters, bias)  r = Relu(c)  row = Gather <axis = 2> (r, second)
        f = Flatten(row)  n = LayerNormalization <epsilon = 1e-5> (f, gain, shift)
        l = Gemm(n, w, last)  s = Softmax(l)  y = Mul(s, units)
    }"""
    shapes = {"filters": (4, 3, 3, 3), "bias": (4,), "gain": (24,), "shift": (24,), "last": (10,)}
    weights = {name: normal(*shape, seed=len(name)) for name, shape in shapes.items()}
    others = {"second": 1, "w": normal(24, 10) / 5, "units": np.logspace(0, 3, 10, dtype="f4")}
    source, inputs = read_model(build(text, weights | others)), {"x": normal(16, 3, 8, 8, seed=9)}
    expected, baseline = Reference(source).run(inputs), Baseline(source)
    rounded = [Reference(with_last_bits(source, 0)).run(inputs)]
    verdicts = {
        f"{turn}: {what}": judged(baseline, damaged, same_engine=True)
        for turn, (what, damaged) in enumerate(faults(source, 70))
        if beyond_rounding(Reference(damaged).run(inputs), expected, rounded)
    }
    assert len(verdicts) > 50
    assert [what for what, verdict in verdicts.items() if verdict != "failed"] == []
    assert judged(baseline, with_last_bits(source, 1), same_engine=True) == "passed"


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)])
def test_no_random_graph_gets_a_false_alarm(seeds):
    assert list(random_graph_alarms(seeds)) == []
