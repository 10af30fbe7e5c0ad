import numpy as np
import pytest

from onnxkiln import InputError, ModelError, UnsupportedError
from tests.support.models import normal
from tests.support.native import Native, agrees
from tests.support.operators import SIZES, agrees_at, feed, graph

X = "float[N,M] x"


def test_scan_takes_axes_and_directions():
    body = """
        y0, y1, y2 = Scan<num_scan_inputs=2, scan_input_axes=[1, -1], scan_input_directions=[0, 1],
            scan_output_axes=[1, 0], scan_output_directions=[1, 0],
            body=g(float[N] total, float[N] a, float[N] b) => (float[N] n, float[N] o, float[N] p)
            { n = Add(total, a) o = Mul(n, b) p = Sub(a, first) }>(first, x, x)
    """
    agrees_at(SIZES, f"{X}, float[N] first", body)


def test_scan_of_opset_8_has_a_batch_axis():
    body = """
        y0, y1 = Scan<num_scan_inputs=1, directions=[1],
            body=g(float[2] total, float[2] a) => (float[2] n, float[2] o)
            { n = Add(total, a) o = Neg(n) }>("", first, x)
    """
    agrees_at(SIZES, "float[N,M,2] x, float[N,2] first", body, opset=8)


def test_a_loop_reads_rows_by_its_counter_and_grows_what_it_carries():
    body = """
        y0, y1 = Loop<
            body=g(int64 i, bool go, float[K] kept) => (bool on, float[L] more, float[M] r)
            { on = Identity(go) r = Gather(x, i) more = Concat<axis=0>(kept, r) }>(n, "", seed)
    """
    model = graph(f"{X}, int64 n", body, {"seed": [1.0]})
    native = agrees(model, *(feed(model, SIZES[0], n=n) for n in (1, 3)))
    with pytest.raises(InputError, match="index 3 lies outside"):
        native.run(feed(model, SIZES[0], n=4))


def test_weights_that_a_loop_hands_on_are_packed_once():
    body = """
        y0, y1 = Loop<body=g(int64 i, bool go, float[?,8] h, float[8,8] k) => (on, next, same)
            { on = Identity(go) next = MatMul(h, k) same = Identity(k) }>(n, "", x, w)
    """
    model = graph("float[N,8] x, int64 n", body, {"w": normal(8, 8)})
    feeds = [{"x": normal(3, 8), "n": np.array(n)} for n in (0, 1, 2)]
    native = agrees(model, *feeds)
    one, two = (native.kernels(inputs) for inputs in feeds[1:])
    assert len(two) - len(one) <= 2  # The product, and a copy of what it carries.


def test_values_that_a_loop_swaps_are_carried():
    body = """
        y0, y1 = Loop<body=g(int64 i, bool go, float[3] a, float[3] b) => (on, c, d)
            { on = Identity(go) c = Identity(b) d = Identity(a) }>(n, "", x, w)
    """
    model = graph("float[3] x, int64 n", body, {"w": normal(3, seed=1)})
    agrees(model, *({"x": normal(3), "n": np.array(n)} for n in (0, 1, 2)))


def test_nested_branches_of_different_ranks():
    body = """
        v = If<then_branch=t() => (inner) {
                inner = If<then_branch=tt() => (flat) { flat = Reshape(x, row) },
                           else_branch=te() => (minus) { minus = Neg(x) }>(d) },
               else_branch=e() => (deep) { deep = Unsqueeze(x, zero) }>(c)
        s = Shape(v) y0 = Size(s) y1 = Reshape(v, row)
    """
    model = graph(f"{X}, bool c, bool d", body, {"row": [-1], "zero": [0]})
    native = Native(model)
    for c, d, rank, sign in ((1, 1, 1, 1), (1, 0, 2, -1), (0, 1, 3, 1), (0, 0, 3, 1)):
        inputs = feed(model, SIZES[0], c=c, d=d)
        y0, y1 = native.run(inputs).values()
        assert y0 == rank
        np.testing.assert_array_equal(y1, sign * inputs["x"].ravel())


def test_sequences_of_known_length_are_unrolled():
    body = """
        parts = SplitToSequence<axis=1, keepdims=0>(x) last = SequenceAt(parts, back)
        fewer = SequenceErase(parts, one) more = SequenceInsert(fewer, last, one)
        y0 = ConcatFromSequence<axis=-1, new_axis=1>(more) y1 = SequenceLength(fewer)
        chunks = SplitToSequence<axis=1>(x, three) y2 = SequenceAt(chunks, i)
    """
    model = graph("float[N,7,M] x, int64 i", body, {"back": -1, "one": 1, "three": 3})
    native = agrees(model, *(feed(model, SIZES[0], i=i) for i in (0, 1, -1)))
    with pytest.raises(InputError, match="position 3 lies outside"):
        native.run(feed(model, SIZES[0], i=3))


def test_a_split_into_a_free_number_of_parts_is_refused():
    with pytest.raises(UnsupportedError, match="number of parts"):
        Native(graph(X, "s = SplitToSequence(x) y = SequenceLength(s)"))


def test_a_function_body_takes_free_sizes_and_left_out_inputs():
    model = graph(f"{X}, int64[N] t", 'y0, y1 = SoftmaxCrossEntropyLoss<reduction="sum">(x, t)')
    agrees(model, *(feed(model, sizes, t=[0] * sizes["N"]) for sizes in SIZES))


def test_a_failure_inside_a_function_body_names_the_node():
    model = graph("float[2,3] a, float[2,4] b", "[gate] y = SwiGLU(a, b)", opset=28)
    with pytest.raises(ModelError, match=r'"gate" \(SwiGLU\)'):
        Native(model)
