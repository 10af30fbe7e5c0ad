"""Differences that near ties or the reference's own rounding explain, and the rest."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.float64 import Float64Reference
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, normal, ort_answer
from tests.support.native import Native
from tests.support.operators import graph

# Scores that are a few roundings apart, and a nudge that turns their order round.
TIED = (1 + np.arange(12) * 2.0**-22).astype(np.float32)[None]
NUDGE = (-np.arange(12) * 2.0**-20).astype(np.float32)
# Pairs of boxes that overlap, so that the order decides which of each pair stays.
BOXES = np.float32([[[0, n // 2 * 9, 5, n // 2 * 9 + 5 + n % 2] for n in range(12)]])

CHOICES = {
    "TopK": "top, at = TopK(scores, three)",
    "ArgMax": "at = ArgMax <axis = 1> (scores)",
    "NonMaxSuppression": """each = Unsqueeze(scores, first)
        at = NonMaxSuppression(boxes, each, three, half)""",
}


def detector(choice, nudge=0 * NUDGE, gain=1.0):
    text = f"""(float[1,12] x) => (float[A,B,5] y) {{
        scores = Add(x, nudge)  {choice}  rows = Gather(table, at)  y = Mul(rows, gain)
    }}"""
    constants = {"three": [3], "first": [0], "half": [0.5], "boxes": BOXES, "table": normal(12, 5)}
    return build(text, constants | {"nudge": nudge, "gain": gain})


@pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
def test_near_ties_may_fall_either_way_but_hide_no_error(choice):
    def against(**changes):
        return onnxkiln.verify(detector(choice), detector(choice, **changes), samples={"x": TIED})

    tied = against(nudge=NUDGE)
    assert tied.passed and tied.check.error < 1e-4 and "near ties" in tied.check.reason
    assert against(nudge=NUDGE * 1e4).check.status == "failed"
    assert against(nudge=NUDGE, gain=1.01).check.status == "failed"


def test_masked_scores_do_not_make_every_gap_a_near_tie():
    x = np.where(np.arange(12) == 5, np.float32(-1e9), TIED)
    models = detector(CHOICES["TopK"]), detector(CHOICES["TopK"], NUDGE * 1e4)
    assert onnxkiln.verify(*models, samples={"x": x}).check.status == "failed"


def test_a_wrong_choice_among_equal_scores_is_no_near_tie():
    last = "at = ArgMax <axis = 1, select_last_index = 1> (scores)"
    models = detector(CHOICES["ArgMax"]), detector(last)
    assert not onnxkiln.verify(*models, samples={"x": np.ones((1, 12), np.float32)})


def test_an_unsorted_top_k_may_come_in_any_order():
    def top(attributes):
        text = "(float[N,300] x) => (float[N,20] top, int64[N,20] at)"
        return build(f"{text} {{ top, at = TopK <{attributes}> (x, k) }}", {"k": [20]})

    assert onnxkiln.verify(top("sorted = 0"), top("sorted = 1"))
    assert not onnxkiln.verify(top("sorted = 1"), top("sorted = 0"))
    assert not onnxkiln.verify(top("sorted = 0"), top("sorted = 0, largest = 0"))

    def backwards(feed):
        x = feed["x"]
        at = np.argsort(x)[:, -20:]
        values = np.take_along_axis(x, at, 1)
        return {
            "top": values,
            "at": at,
            "@choice0/in0": x,
            "@choice0/out0": values,
            "@choice0/out1": at,
        }

    source = Baseline(read_model(top("sorted = 0")))
    assert source.judge(backwards, rebuild=lambda edit: backwards).status == "passed"


@pytest.mark.parametrize("gain", [1.005, 1.1])
def test_the_order_of_an_unsorted_top_k_excuses_no_error(gain):
    body = "top, at = TopK <sorted = 0> (x, k)  y = Identity(top)"
    source = Baseline(read_model(graph("float[N,300] x", body, {"k": [20]})))

    def judged(gain):
        return source.judge(lambda feed: {"y": -np.sort(-feed["x"])[:, :20] * np.float32(gain)})

    assert judged(1).status == "passed" and "any order" in judged(1).reason
    assert judged(gain).status == "failed"


def test_float16_passes_over_near_ties_once_they_are_explained(tmp_path):
    text = """(float[400,16] x) => (float[100,16] y) {
        scores = MatMul(x, w)  top, at = TopK(scores, k)  y = Gather(x, at)
    }"""
    w = normal(16, seed=1)
    model = build(text, {"w": w, "k": [100]})
    sample = {"x": normal(400, 16)}
    sample["x"][1::2] = sample["x"][::2] + np.outer(normal(200), [w[1], -w[0], *[0] * 14])
    check = onnxkiln.optimize(model, tmp_path / "half.onnx", fp16=True, samples=sample).check
    assert check.status == "passed" and check.error < 0.02 and "near ties" in check.reason


def test_a_lower_precision_is_not_kept_over_an_unexplained_difference(tmp_path):
    text = "(float[N,64] x) => (float[N,64] y) { p = MatMul(x, w)  q = Mul(p, large)  y = Sin(q) }"
    chaotic = build(text, {"w": normal(64, 64), "large": 1e5})
    source = Baseline(read_model(chaotic))

    def nudged(feed):
        return ort_answer(chaotic, {"x": feed["x"] * np.float32(1 + 2**-20)})

    own = source.judge(nudged)
    assert (own.status, own.unseen) == ("not checked", ("y",)) and "is off by" in own.reason
    for precision in ("f16", "bf16", "int8"):
        assert source.judge(nudged, precision=precision).status == "failed"
    assert source.judge(nudged, precision="f16", tolerance=3).status == "passed"


def test_a_quantized_model_is_checked_level_by_level():
    def network(offset, scale=1.0):
        layers, constants = ["h0 = Add(x, offset)"], {"offset": offset, "step": 0.25}
        for n in range(12):
            layers.append(
                f"q{n} = QuantizeLinear(h{n}, step, zero)"
                f"  d{n} = DequantizeLinear(q{n}, step, zero)"
                f"  p{n} = MatMul(d{n}, w{n})  h{n + 1} = Sin(p{n})"
            )
            constants[f"w{n}"] = normal(64, 64, seed=n) * (scale if n == 9 else 1) / 2
        text = f"(float[N,64] x) => (float[N,64] h12) {{ {'  '.join(layers)} }}"
        return build(text, constants | {"zero": np.int8(0)})

    x = normal(8, 64)
    x[0, 0] = 0.125  # Halfway between two levels.
    right = onnxkiln.verify(network(0.0), network(1e-6), samples={"x": x})
    assert right.passed and "near ties" in right.check.reason
    wrong = onnxkiln.verify(network(0.0), network(1e-6, scale=1.5), samples={"x": x})
    assert wrong.check.status == "failed"


LONG_SUMS = {
    "y = GlobalAveragePool(x)": lambda x: x.mean((2, 3), keepdims=True),
    "y = AveragePool <kernel_shape = [1024, 1024]> (x)": lambda x: x.mean((2, 3), keepdims=True),
    "a = Abs(x)  m = GlobalAveragePool(a)  y = Sub(x, m)": lambda x: x - x.mean(),
    "c = CumSum(x, two)  y = Neg(c)": lambda x: -x.cumsum(2),
    "y = ReduceSum(x, inner)": lambda x: x.sum((2, 3), keepdims=True),
    "y = InstanceNormalization(x, one, one)": lambda x: (
        (x - x.mean()) / (x.var() + 1e-5) ** 0.5 + 1
    ),
}


@pytest.mark.parametrize(("body", "exact"), LONG_SUMS.items(), ids=LONG_SUMS)
def test_the_float64_evaluation_rounds_each_node_once(body, exact):
    constants = {"two": 2, "inner": [2, 3], "one": [1.0]}
    model = build(f"(float[1,1,1024,1024] x) => (float[A,B,C,D] y) {{ {body} }}", constants)
    x = np.full((1, 1, 1024, 1024), 0.7, np.float32)
    x[0, 0, 0] = 0.9
    y = Float64Reference(read_model(model)).run({"x": x})["y"]
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, exact(x.astype(np.float64)), rtol=2e-7, atol=1e-7)


def test_float64_decides_who_is_the_less_exact():
    model = build("(float[1,1,1024,1024] x) => (float[1,1,1,1] y) { y = GlobalAveragePool(x) }")
    source = Baseline(
        read_model(model), samples=[{"x": np.full((1, 1, 1024, 1024), 0.7, np.float32)}]
    )

    def answering(mean, **options):
        return source.judge(lambda _: {"y": np.full((1, 1, 1, 1), mean, np.float32)}, **options)

    exact = answering(0.7)
    assert (exact.status, exact.error) == ("passed", 0) and "float64" in exact.reason
    assert answering(0.7, tolerance=1e-6).status == "passed"
    assert answering(0.71).status == answering(0.69).status == "failed"


def test_float64_does_not_excuse_dropping_a_deliberate_rounding():
    text = "(float[N] x) => (float[N] y) {{ {} }}"
    rounding = build(text.format("up = Add(x, big)  y = Sub(up, big)"), {"big": 1.5 * 2**23})
    assert not onnxkiln.verify(rounding, build(text.format("y = Identity(x)")))


def test_a_lower_precision_says_when_its_inputs_were_only_generated(tmp_path):
    model = build("(float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", {"w": normal(8, 8)})
    path = tmp_path / "half.onnx"
    assert "only on generated inputs" in onnxkiln.optimize(model, path, fp16=True).check.reason
    assert not onnxkiln.optimize(model, path, fp16=True, samples={"x": normal(2, 8)}).check.reason
    assert not onnxkiln.optimize(model, path).check.reason


BIG = 2**62 + 1
TINY = -np.float32([1e-8, 1e-7, 1e-30])
# The body, its input, and the true result.
INEXACT_ON_RUNTIME = [
    ("y = Pow(x, many)", np.int64([7, -3]), [7**21, -(3**21)]),
    ("p = Pow(x, many)  y = Mod(p, many)", np.int64([6, 5]), [6**21 % 21, 5**21 % 21]),
    ("y = ReduceMean(x)", np.int64([-BIG, -BIG - 1]), [-BIG]),
    ("y = ReduceSum <keepdims = 0> (x, last)", np.int64([[BIG, 2], [1, 2]]), [BIG + 2, 3]),
    ("y = ReduceProd(x, last)", np.int64([[3**20, 3**19]]), [[3**39]]),
    ("y = ReduceL1 <keepdims = 0> (x)", np.int64([-BIG, 2]), BIG + 2),
    ("y = ReduceL2(x)", np.int64([3, 4]) * (2**53 + 1), [5 * (2**53 + 1)]),
    ("y = ReduceSumSquare(x)", np.int64([3**19, 2]), [3**38 + 4]),
    ("s = SequenceConstruct(x)  t = ReduceSum(x)  u = SequenceAt(s, zero)  y = Sub(t, u)",
     np.int64([BIG, 2]), [2, BIG]),
    ("y = ArgMax(x)", np.float32([1, np.nan, 3]), [1]),
    ("y = ArgMin <select_last_index = 1> (x)", np.float32([1, np.nan, np.nan, 0]), [2]),
    ("y = Elu <alpha = 2.0> (x)", TINY, 2 * TINY),
    ("y = Selu(x)", TINY, TINY * np.float32(1.7580993)),
    ("y = Celu <alpha = 2.0> (x)", TINY, TINY),
]  # fmt: skip


@pytest.mark.parametrize(("body", "x", "true"), INEXACT_ON_RUNTIME)
def test_the_true_result_passes_where_onnx_runtime_misses_it(body, x, true):
    declared = f"{'float' if x.dtype.kind == 'f' else 'int64'}{list(x.shape)} x"
    model = graph(declared, body, {"many": 21, "last": [-1], "zero": 0})
    source, true = Baseline(read_model(model), samples=[{"x": x}]), np.asarray(true)
    assert source.judge(lambda _: {"y": true}).status == "passed"
    assert source.judge(Native(model).run).status == "passed"
    assert source.judge(lambda _: {"y": np.asarray(true + 7)}).status == "failed"


@pytest.mark.parametrize("opset", [13, 18])
def test_float64_decides_inside_a_branch_too(opset):
    body = """y = If(c) <then_branch = a () => (float[1,1,1,1] t) { t = GlobalAveragePool(x) },
        else_branch = b () => (float[1,1,1,1] e) { e = GlobalMaxPool(x) }>"""
    model = graph("float[1,1,1024,1024] x, bool c", body, opset=opset)
    sample = {"x": np.full((1, 1, 1024, 1024), 0.7, np.float32), "c": np.array(True)}
    source = Baseline(read_model(model), samples=[sample])
    check = source.judge(lambda _: {"y": sample["x"][..., :1, :1]})
    assert (check.status, check.error) == ("passed", 0)
