import numpy as np
import pytest

from onnxkiln import Cancelled, InputError
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.reference import Reference
from onnxkiln.check.tolerance import default_tolerance
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, normal


def baseline(body, constants=None, *, gives="float[N,8]", domains=None, **options):
    text = f"(float[N,8] x) => ({gives} y) {{ {body} }}"
    return Baseline(read_model(build(text, constants, domains=domains)), **options)


def test_a_right_engine_passes_with_its_error():
    check = baseline("y = Neg(x)").judge(lambda feed: {"y": feed["x"] * np.float32(-1.0001)})
    assert (check.status, check.tolerance, check.reason) == ("passed", 1e-3, None)
    assert check.error == pytest.approx(1e-4, rel=0.01)


def test_a_wrong_engine_fails_unless_the_tolerance_or_the_precision_allows_it():
    def off(feed):
        return {"y": feed["x"] * np.float32(-1.01)}

    source = baseline("y = Neg(x)")
    assert source.judge(off).status == "failed"
    assert 'output "y" is off by 0.01' in source.judge(off).reason
    assert source.judge(off, tolerance=0.02).status == "passed"
    assert source.judge(off, precision="bf16").status == "passed"
    assert source.judge(off, precision="bf16", tolerance=0).status == "failed"


def test_an_engine_that_is_right_at_one_shape_only_fails():
    check = baseline("y = Neg(x)").judge(lambda feed: {"y": np.resize(-feed["x"], (2, 8))})
    assert (check.status, check.error) == ("failed", None)
    assert "shape (2, 8) instead of (1, 8)" in check.reason


def test_an_engine_that_raises_fails_but_a_cancel_is_no_verdict():
    def raising(error):
        def run(feed):
            raise error

        return run

    source = baseline("y = Neg(x)")
    check = source.judge(raising(RuntimeError("lost the plot")))
    assert check.status == "failed" and "lost the plot" in check.reason
    with pytest.raises(Cancelled):
        source.judge(raising(Cancelled()))


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ("z = Sub(x, x)  y = Div(z, z)", lambda x: x * np.nan),
        ("y = Slice(x, zero, zero)", lambda x: x[:0]),
    ],
)
def test_agreeing_on_nothing_is_not_a_pass(body, answer):
    source = baseline(body, {"zero": [0]}, gives="float[M,8]")
    check = source.judge(lambda feed: {"y": answer(feed["x"])})
    assert check.status == "not checked" and "empty, NaN" in check.reason
    assert source.judge(lambda feed: {"y": feed["x"]}).status == "failed"


def test_a_model_that_the_reference_cannot_run_is_not_checked():
    check = baseline("y = acme.Magic(x)", domains={"acme": 1}).judge(dict)
    assert check.status == "not checked" and "Magic" in check.reason
    check = baseline("y = Reshape(x, s)", {"s": [1001, 8]}, gives="float[M,8]").judge(dict)
    assert check.status == "not checked" and "Reshape" in check.reason


def test_the_users_samples_replace_generated_ones():
    x = normal(5, 8)
    assert [s["x"].shape for s in baseline("y = Neg(x)", samples=[{"x": x}]).samples] == [(5, 8)]
    with pytest.raises(InputError, match="sample 2"):
        baseline("y = Neg(x)", samples=[{"x": x}, {"x": x.T}])


def test_a_random_model_is_judged_with_fixed_noise():
    assert baseline("y = Neg(x)").derandomized() is None
    source = baseline("z = RandomNormalLike(x)  y = Add(x, z)")
    assert source.judge(Reference(source.derandomized()).run).status == "passed"
    wrong = source.derandomized()
    wrong.graph[-1].op_type = "Sub"
    assert source.judge(Reference(wrong).run).status == "failed"


def test_a_model_that_amplifies_rounding_neither_passes_nor_fails():
    def in_float64(feed):
        return {"y": np.sin(feed["x"].astype(float) * 1e6).astype(np.float32)}

    source = baseline("z = Mul(x, large)  y = Sin(z)", {"large": 1e6})
    check = source.judge(in_float64)
    assert check.status == "not checked" and "last bit" in check.reason
    assert source.judge(in_float64, tolerance=1e-3).status == "failed"


def test_an_accurate_sigmoid_passes_where_all_probabilities_are_tiny():
    def exact(feed):
        return {"y": 1 / (1 + np.exp(16 - feed["x"]))}

    source = baseline("z = Sub(x, far)  y = Sigmoid(z)", {"far": 16.0})
    assert source.judge(exact).status == "passed"
    assert source.judge(lambda feed: {"y": exact(feed)["y"] + 1e-5}).status == "failed"


def test_integer_arithmetic_must_be_exact_and_a_threshold_may_flip_only_at_a_near_tie():
    def one_wrong(y):
        y.flat[0] = not y.flat[0]
        return {"y": y}

    compared = "({0}[5000] x) => (bool[5000] y) {{ y = Greater(x, two) }}"
    for kind, two, first, status in [
        ("int64", 2, 2, "failed"),
        ("float", 2.0, 2.000001, "passed"),
        ("float", 2.0, 2.1, "failed"),
    ]:
        x = np.r_[first, normal(4999)].astype("f4" if kind == "float" else kind)
        model = read_model(build(compared.format(kind), {"two": two}))
        check = Baseline(model, samples=[{"x": x}]).judge(lambda feed: one_wrong(feed["x"] > 2))
        assert check.status == status


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Neg(x)", 1e-3),
        ("y = DequantizeLinear(levels, step)", 1e-3),
        ("h = Cast <to = 10> (x)  y = Cast <to = 1> (h)", 2e-2),
        ("q = QuantizeLinear(x, step)  y = DequantizeLinear(q, step)", 1e-1),
    ],
)
def test_the_default_tolerance_follows_the_models_own_arithmetic(body, expected):
    constants = {"levels": np.ones(8, np.int8), "step": 0.1}
    model = build(f"(float[8] x) => (float[8] y) {{ {body} }}", constants)
    assert default_tolerance(read_model(model)) == expected


def test_the_rounding_of_small_weights_counts_too():
    table = normal(50)
    model = build(
        "(int64[N] i) => (float[N] y) { x = Gather(table, i)  z = Mul(x, large)  y = Sin(z) }",
        {"table": table, "large": 1e6},
    )
    exact = np.sin(table.astype(float) * 1e6).astype(np.float32)
    check = Baseline(read_model(model)).judge(lambda feed: {"y": exact[feed["i"]]})
    assert check.status == "not checked"
