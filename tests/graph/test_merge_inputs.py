"""Merging inputs in the graph."""

import onnx
import onnx_ir as ir
import pytest

from onnxkiln import InputError
from onnxkiln.base.merged import decode_mapping, stack_inputs
from onnxkiln.graph.analysis.rows import rows_dependent
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.input_groups import parse_group, tie_free_axes
from onnxkiln.graph.passes.merge_inputs import merge_inputs
from onnxkiln.graph.signature import input_specs, pin_shapes
from tests.support.many_inputs import LARGE, SMALL, recommender, recommender_inputs
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.rewriting import inputs_for


def merged(source, *groups, feeds=None):
    model, wanted = read_model(source), [parse_group(group) for group in groups]
    tie_free_axes(model, wanted)
    merge_inputs(model, wanted)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    for inputs in feeds or [inputs_for(source, size) for size in (0, 1, 3)]:
        actual = ort_answer(proto, stack_inputs(model.metadata_props, inputs))
        assert_close(actual, ort_answer(source, inputs), 1e-6)
    return model


def shapes(model):
    return [spec.shape for spec in input_specs(model)]


def operators(model):
    return [node.op_type for node in model.graph]


@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        (SMALL, [(60, 512, 1), (2, 512, 5), (512, 50)]),
        (LARGE, [(600, 512, 1), (100, 512, 5), (2, 512, 50)]),
    ],
)
def test_the_split_cancels_against_the_concat(widths, expected):
    model = merged(recommender(widths), feeds=[recommender_inputs(widths)])
    assert shapes(model) == expected
    assert not {"Split", "Gather", "Slice"} & {*operators(model)}
    assert operators(model).count("Concat") == 1


@pytest.mark.parametrize("group", ["float32:512,1:50", "float:512x1:50", ("float32", (512, 1), 50)])
def test_a_cap_makes_several_groups(group):
    model = merged(recommender(), group, feeds=[recommender_inputs()])
    assert shapes(model) == [(50, 512, 1), (10, 512, 1), (512, 5), (512, 5), (512, 50)]


@pytest.mark.parametrize("rows", ["N", "?"])
def test_free_rows_are_merged_and_stay_independent(rows):
    model = merged(recommender(rows=rows))
    assert len(model.graph.inputs) == 3
    assert rows_dependent(model) is None
    pin_shapes(model, {"f0_7": (9, 1), "f1_0": (9, 5)})
    assert shapes(model) == [(60, 9, 1), (2, 9, 5), (9, 50)]


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("shape", ["[2,3]", "[N,3]", "[N,M]", "[N,2,M]"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Concat <axis = 0> (c, a, b)",
        "y = Concat <axis = 1> (a, b, c, b)",
        "j = Concat <axis = 1> (b, a) k = Concat <axis = 1> (c, c) y = Sub(j, k)",
        "s = Sub(a, b) y = Div(s, c)",
        "y = Neg(b)",
    ],
    ids=range(5),
)
def test_any_use_of_the_members_gives_the_same_answers(body, shape, opset):
    rank = ",".join("?" * (shape.count(",") + 1))
    text = f"(float{shape} a, float{shape} b, float{shape} c) => (float[{rank}] y) {{ {body} }}"
    assert len(merged(build(text, opset=opset)).graph.inputs) == 1


def test_scalars_and_members_that_branches_capture_are_merged():
    text = """(float a, float b, bool flag) => (float y) {
        y = If(flag) <then_branch = t () => (float p) { p = Neg(a) },
                      else_branch = e () => (float q) { q = Abs(b) }>
    }"""
    assert shapes(merged(build(text))) == [(2,), ()]


def test_free_sizes_that_may_differ_are_merged_only_when_asked():
    source = build("(float[?] a, float[?] b) => (float[?] y) { y = Concat <axis = 0> (a, b) }")
    assert shapes(merged(source, feeds=[{"a": normal(2), "b": normal(5)}])) == [(None,), (None,)]
    assert len(merged(source, "float32:?").graph.inputs) == 1


def test_defaults_outputs_and_other_types_stay_apart():
    text = """(float[2] a, float[2] b, float[2] c, int64[2] d) => (float[2] y, float[2] b) {
        y = Add(a, c)
    }"""
    model = merged(build(text, {"c": normal(2)}))
    assert [spec.name for spec in input_specs(model)] == ["a", "b", "c", "d"]


def test_merging_twice_keeps_the_first_mapping():
    feeds = [recommender_inputs()]
    once = merged(recommender(), "float32:512,1", feeds=feeds)
    twice = merged(ir.to_proto(once), feeds=[stack_inputs(once.metadata_props, feeds[0])])
    groups, order = decode_mapping(twice.metadata_props)
    assert [len(members) for members in groups.values()] == [60, 2]
    assert order == list(feeds[0])


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ("float32", "a dtype, a shape"),
        ("real:512,1", "a dtype, a shape"),
        ("float32:512,1:1", "at least 2"),
        ("int64:512,1", "fewer than two"),
    ],
)
def test_a_wrong_group_is_refused(group, cause):
    with pytest.raises(InputError, match=cause):
        merged(recommender(), group)
