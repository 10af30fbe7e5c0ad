"""The safety rules that the driver keeps for every rewrite."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln import InputError
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import PASSES, check_skip, clean_up
from tests.support.models import build, normal
from tests.support.rewriting import cleaned

CONV = {"w": normal(32, 32, 3, 3), "two": 2.0, "three": 3.0}
IMAGE = "float[N,32,4,4] x"


def test_a_value_that_a_branch_captures_is_not_absorbed():
    text = f"""({IMAGE}, bool flag) => (float[] y) {{
        c = Conv(x, w)
        m = Mul(c, two)
        y = If(flag) <then_branch = t () => (float[] p) {{ p = Relu(c) }},
                      else_branch = e () => (float[] q) {{ q = Relu(m) }}>
    }}"""
    result = cleaned(build(text, CONV))
    assert "Mul" in result.operators
    assert "in a subgraph" in result.reasons


def test_a_shared_weight_is_not_copied():
    text = f"""({IMAGE}) => (float[] y) {{
        a = Conv <pads = [1, 1, 1, 1]> (x, w)  m = Mul(a, two)  c = Conv(m, w)  y = Mul(c, three)
    }}"""
    source = build(text, CONV)
    result = cleaned(source)
    assert "shared weight" in result.reasons
    assert result.proto.ByteSize() < 1.05 * source.ByteSize()


def test_only_the_native_compiler_gets_a_shared_weight_transposed():
    text = """(int64[N,1] i) => (float[N,1,64] y) {
        e = Gather(table, i)  t = Transpose(table)  y = MatMul(e, t)
    }"""
    source = build(text, {"table": normal(64, 64)})
    assert "Transpose" in cleaned(source).operators
    assert "Transpose" not in cleaned(source, portable=False).operators


def test_equal_weights_are_stored_once():
    text = "(float[N,8] x) => (float[N,8] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    result = cleaned(build(text, {"v": normal(8, 8), "w": normal(8, 8)}))
    assert len(result.proto.graph.initializer) == 1


def test_defaults_are_neither_merged_nor_removed():
    text = (
        "(float[2] x, float[2] a, float[2] b, float[2] idle) => (float[2] y) { y = Sum(x, a, b) }"
    )
    source = build(text, dict.fromkeys(["a", "b", "idle"], np.ones(2, np.float32)))
    result = cleaned(source, feeds=[{"x": normal(2), "b": normal(2, seed=1)}])
    assert [info.name for info in result.proto.graph.input] == ["x", "a", "b", "idle"]


def test_outputs_keep_their_names_whatever_they_turn_out_to_be():
    text = """(float[N,2] x) => (float[] same, float[] a, float[] twin, float fixed, int64[1] n) {
        same = Identity(x)
        a = Relu(x)
        twin = Relu(x)
        fixed = Neg(two)
        n = Shape <start = 1> (x)
    }"""
    assert cleaned(build(text, CONV)).operators.count("Relu") == 1


def test_rules_apply_inside_loops_without_trusting_carried_shapes():
    text = """(float[2] x) => (float[?] y, int64[3,1] sizes) {
        y, sizes = Loop(count, yes, x) <body = b (int64 i, bool go, float[?] row)
                => (bool on, float[?] longer, int64[1] size) {
            on = Identity(go)
            same = Mul(row, one)
            longer = Concat <axis = 0> (same, x)
            size = Shape(row)
        }>
    }"""
    result = cleaned(build(text, {"count": 3, "yes": True, "one": 1.0}))
    assert result.operators == ["Loop", "Identity", "Concat", "Shape"]


@pytest.mark.parametrize(("width", "left"), [(2, ["Add"]), (3, ["Identity"])])
def test_pinning_a_shape_decides_a_branch(width, left):
    text = """(float[N] x) => (float[N] y) {
        n = Size(x)
        flag = Equal(n, two)
        y = If(flag) <then_branch = t () => (float[] p) <float k = {5}> { p = Add(x, k) },
                      else_branch = e () => (float[] q) { q = Identity(x) }>
    }"""
    result = cleaned(build(text, {"two": 2}), sizes=[width], shapes={"x": (width,)})
    assert result.operators == left


def test_random_nodes_on_constants_and_in_training_stay():
    text = """(float[2] x) => (float[2] y) {
        a = RandomNormalLike(c)  b = RandomNormalLike(c)
        d = Dropout(x, half, yes)  e = Dropout(x, half, yes)
        y = Sum(a, b, d, e)
    }"""
    result = cleaned(build(text, {"c": normal(2), "half": 0.5, "yes": True}), feeds=[])
    assert result.operators == ["RandomNormalLike"] * 2 + ["Dropout"] * 2 + ["Sum"]


def test_foreign_operators_are_left_alone():
    text = """(float[2] x) => (float[2] y) {
        a = mine.Identity(c)  b = mine.Identity(c)  y = Sum(a, b, x)
    }"""
    result = cleaned(build(text, {"c": normal(2)}, domains={"mine": 1}), feeds=[])
    assert result.operators == ["Identity", "Identity", "Sum"]


def test_a_pass_is_reported_with_its_nodes_and_can_be_skipped():
    source = build(
        f"({IMAGE}) => (float[] y) {{ [conv] c = Conv(x, w) [mul] y = Mul(c, two) }}", CONV
    )
    (made,) = cleaned(source).rewrites
    assert (made.name, made.nodes) == ("fold_scale_and_shift", ("conv", "mul"))
    assert cleaned(source, skip={made.name}).operators == ["Conv", "Mul"]


def test_skipping_every_pass_changes_no_node():
    text = (
        "(float[N] x) => (float[N] y) { z = Exp(x) a = Identity(x) b = Identity(x) y = Add(a, b) }"
    )
    assert cleaned(build(text), skip=PASSES).operators == ["Exp", "Identity", "Identity", "Add"]


def test_an_unknown_pass_is_refused():
    with pytest.raises(InputError, match='Did you mean "fuse_gelu"'):
        check_skip(["fuse_glu"])


def test_a_second_clean_up_finds_nothing():
    text = f"({IMAGE}) => (float[] y) {{ c = Conv(x, w) i = Identity(c) y = Mul(i, two) }}"
    assert not cleaned(cleaned(build(text, CONV)).proto).rewrites


def test_each_node_is_visited_a_bounded_number_of_times(monkeypatch):
    visits, infer = [], Facts.infer
    monkeypatch.setattr(Facts, "infer", lambda facts, node: visits.append(infer(facts, node)))
    steps = " ".join(f"t{i} = Transpose(v{i}) v{i + 1} = Mul(t{i}, one)" for i in range(1000))
    model = read_model(build(f"(float[N,3] v0) => (float[] v1000) {{ {steps} }}", {"one": 1.0}))
    clean_up(model)
    assert len(visits) < 4000
    onnx.checker.check_model(ir.to_proto(model))
    assert [node.op_type for node in model.graph] == ["Identity"]
