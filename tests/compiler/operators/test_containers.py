"""Sequences and optional values at a model's edges, and through its branches."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.base.runner import Request
from onnxkiln.check.compare import difference
from tests.support.models import build, normal, ort_answer
from tests.support.native import Native

pytestmark = pytest.mark.usefixtures("guard_pages")

DEFAULTED = """(float[N,3] x, optional(float[N,3]) bias) => (float[N,3] y) {
    given = OptionalHasElement(bias)
    y = If(given) <
        then_branch = a () => (float[N,3] t) { b = OptionalGetElement(bias) t = Add(x, b) },
        else_branch = b () => (float[N,3] e) { e = Neg(x) }>
}"""
EDITED = """(seq(float[?,2]) xs, float[?,2] x, int64 at)
    => (seq(float[?,2]) ys, float[?,2] y, int64 n) {
    longer = SequenceInsert(xs, x, at)
    y = SequenceAt(longer, last)
    ys = SequenceErase(longer, first)
    n = SequenceLength(longer)
}"""


def assert_agrees(source, *feeds):
    program = Native(source).program
    for inputs in feeds:
        got = program.run(Request(inputs), 1)
        for name, want in ort_answer(source, inputs).items():
            assert difference(got[name], want).error < 1e-6, name


def test_an_optional_input_may_be_given_left_out_or_none():
    x, bias = normal(2, 3), normal(2, 3, seed=1)
    with onnxkiln.load(build(DEFAULTED), target="native") as session:
        np.testing.assert_array_equal(session.run({"x": x, "bias": bias})["y"], x + bias)
        for inputs in ({"x": x}, {"x": x, "bias": None}):
            np.testing.assert_array_equal(session.run(inputs)["y"], -x)
        for wrong, fault in [(bias[0], "rank 1"), (bias.astype(int), "int64"), ([1], "array or")]:
            with pytest.raises(onnxkiln.InputError, match=fault):
                session.run({"x": x, "bias": wrong})


def test_a_branch_may_give_a_value_or_none():
    source = build("""(float16[N] x, bool c) => (optional(float16[N]) y) {
        y = If(c) <
            then_branch = a () => (optional(float16[N]) t) { r = Neg(x) t = Optional(r) },
            else_branch = b () => (optional(float16[N]) e) {
                e = Optional <type: type_proto = float16[N]> ()
            }>
    }""")
    program, x = Native(source).program, np.float16([1, 2])
    given, none = (program.run(Request({"x": x, "c": np.array(c)}), 1)["y"] for c in (True, False))
    assert (given.dtype, given.tolist(), none) == (x.dtype, [-1, -2], None)


def test_reading_an_empty_optional_is_an_error():
    source = build("(optional(float[3]) x) => (float[3] y) { y = OptionalGetElement(x) }")
    with pytest.raises(onnxkiln.InputError, match="empty"):
        Native(source).program.run(Request({}), 1)


def test_a_given_sequence_is_edited_and_read():
    source, xs = build(EDITED, {"first": 0, "last": -1}), [normal(n, 2, seed=n) for n in (3, 0, 5)]
    feeds = [{"xs": xs, "x": normal(4, 2), "at": np.array(at)} for at in (0, 2, 3, -1)]
    assert_agrees(source, *feeds, {"xs": xs[:1], "x": normal(0, 2), "at": np.array(0)})
    with pytest.raises(onnxkiln.InputError, match="position 4 lies outside a sequence of 3"):
        Native(source).program.run(Request(feeds[0] | {"at": np.array(4)}), 1)


def test_a_mapped_sequence_is_an_output():
    source = build("""(float[N,3] x) => (seq(float[N,1]) ys) {
        parts = SplitToSequence <axis = 1> (x)
        ys = SequenceMap(parts) <body = f (float[N,1] p) => (float[N,1] q) { q = Relu(p) }>
    }""")
    assert_agrees(source, {"x": normal(4, 3)})
    assert onnxkiln.prepare(source, target="native").check.status == "passed"
