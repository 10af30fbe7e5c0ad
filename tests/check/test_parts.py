"""A model that amplifies rounding is checked in parts, and a fault in any of them fails it."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.parts import NOISES, find_cuts
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, normal

STEPS = {
    "the sine of a large angle": "q = Mul(h, large)  s = Sin(q)",
    "a fraction of a large number": "q = Mul(h, large)  f = Floor(q)  s = Sub(q, f)",
    "the sign of rounding noise": """q = Mul(h, large)  u = Div(q, large)  d = Sub(u, h)
        n = Sign(d)  s = Add(n, h)""",
    "a chaotic map": "  ".join(
        f"a{n} = Mul({f's{n - 1}' if n else 'h'}, gain)  s{n if n < 19 else ''} = Sin(a{n})"
        for n in range(20)
    ),
}


def chaotic(step, before=1.0, after=1.0):
    text = f"""(float[N,32] x) => (float[N,32] y) {{
        p = MatMul(x, w)  h = Add(p, b)  {STEPS[step]}  m = MatMul(s, v)  y = Tanh(m) }}"""
    weights = {"w": normal(32, 32) / 4 * before, "v": normal(32, 32, seed=1) / 4 * after}
    return build(text, weights | {"b": normal(32), "large": 1.3e6, "gain": 7.0})


def judged(source, candidate):
    """The candidate's inputs are off by a rounding, as if it were another engine."""

    def rebuild(edit):
        run = Reference(edit(read_model(candidate))).run
        return lambda inputs: run(inputs | {"x": inputs["x"] * np.float32(1 + 2**-22)})

    return Baseline(read_model(source)).judge(rebuild(lambda model: model), rebuild=rebuild)


@pytest.mark.parametrize("step", STEPS)
def test_a_right_engine_passes_in_parts(step):
    check = judged(chaotic(step), chaotic(step))
    assert (check.status, check.unseen) == ("passed", ()) and "in parts" in check.reason
    assert check.error < check.tolerance == 1e-3


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("damage", [{"before": 1.0005}, {"before": 1.1}, {"after": 1.01}], ids=str)
def test_a_fault_on_either_side_of_the_sensitive_step_fails(step, damage):
    assert judged(chaotic(step), chaotic(step, **damage)).status == "failed"


def test_a_fault_in_the_sensitive_step_itself_fails():
    step = "the sine of a large angle"
    wrong = chaotic(step)
    next(node for node in wrong.graph.node if node.op_type == "Sin").op_type = "Cos"
    assert judged(chaotic(step), wrong).status == "failed"


def test_the_cut_lies_before_the_node_that_amplifies_and_a_calm_model_has_none():
    def cuts(model):
        return list(find_cuts(read_model(model), [{"x": normal(3, 32)}], NOISES[0], 1e-3))

    assert cuts(chaotic("the sine of a large angle")) == ["q"]
    assert cuts(build("(float[N,32] x) => (float[N,32] y) { e = Exp(x)  y = Sin(e) }")) == []


def test_a_model_that_lacks_the_tensor_at_the_cut_is_not_checked():
    step = "the sine of a large angle"
    renamed = chaotic(step)
    for node in renamed.graph.node:
        for names in (node.input, node.output):
            names[:] = ["angle" if name == "q" else name for name in names]
    assert judged(chaotic(step), renamed).status == "not checked"


@pytest.mark.slow
def test_a_sensitive_model_stays_native_under_auto_and_verifies():
    model = chaotic("a chaotic map")
    report = onnxkiln.prepare(model)
    assert (report.target, report.check.status) == ("native", "passed")
    assert "in parts" in report.check.reason
    assert onnxkiln.verify(model).passed
