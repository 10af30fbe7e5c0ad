import numpy as np
import pytest

from onnxkiln import InputError, UnsupportedError
from tests.support.native import Native, agrees
from tests.support.operators import EMPTY, SIZES, agrees_at, feed, graph

X = "float[N,M] x"


def with_values(inputs, body, *givens, constants=None, opset=18):
    """Compare at each set of values for the inputs that steer the operator."""
    model = graph(inputs, body, constants, opset)
    native = agrees(model, *(feed(model, {"N": 3, "M": 6}, **given) for given in givens))
    return lambda **given: native.run(feed(model, {"N": 3, "M": 6}, **given))


@pytest.mark.parametrize(
    "body",
    [
        "y0 = Flatten<axis=0>(x) y1 = Flatten<axis=2>(x) y2 = Size(x)",
        "t = Transpose(x) y = Tile(t, twice)",
        "u = Unsqueeze(x, zero) y = Expand(u, wider)",
        "y0 = Trilu(x, two) y1 = Trilu<upper=0>(x) y2 = EyeLike<k=-1>(x)",
        "s = Shape(x) y = ConstantOfShape<value=int32[1] {7}>(s)",
        "n = Size(x) y0 = Range(two, n, two) y1 = Range(n, two, back)",
        "n = Size(x) f = Cast<to=1>(n) y0 = Range(one, f, one) y1 = Range(one, f, half)",
        "y = Slice(x, ends, starts, both, steps)",
        "y = Concat<axis=1>(x, x, x, x, x, x)",
    ],
)
def test_shapes_follow_free_sizes(body):
    constants = {"twice": [2, 3], "zero": [0], "wider": [2, 1, 1], "two": 2, "back": -3}
    constants |= {"one": 1.0, "half": 0.5, "ends": [-1, 1], "starts": [-99, 99]}
    agrees_at(SIZES + EMPTY, X, body, constants | {"both": [1, 0], "steps": [-2, 3]})


def test_old_opsets_take_attributes():
    body = (
        "u = Unsqueeze<axes=[0, 3]>(x) y0 = Squeeze<axes=[3]>(u) "
        "y1 = Slice<starts=[1], ends=[-1], axes=[0]>(x) y2, y3 = Split<axis=1, split=[1, 3]>(x)"
    )
    agrees_at(SIZES, "float[N,4] x", body, opset=9)


def test_split_leaves_the_last_part_short():
    agrees_at(
        [{"N": 2, "M": m} for m in (3, 7, 9)], X, "y0, y1, y2 = Split<axis=1, num_outputs=3>(x)"
    )


def test_split_sizes_may_be_inputs():
    body = "y0, y1 = Split<axis=1>(x, s)"
    run = with_values(f"{X}, int64[2] s", body, {"s": [2, 4]}, {"s": [6, 0]})
    for bad, complaint in (([2, 2], "add up to 4"), ([7, -1], "size -1")):
        with pytest.raises(InputError, match=complaint):
            run(s=bad)


def test_axes_may_be_inputs():
    body = "y0 = Unsqueeze(x, a) y1 = Squeeze(y0, a)"
    run = with_values(f"{X}, int64[2] a", body, {"a": [0, 1]}, {"a": [-1, 1]}, {"a": [2, 0]})
    for bad, complaint in (([0, 4], "axis 4 does not exist"), ([3, -1], "named 2 times")):
        with pytest.raises(InputError, match=complaint):
            run(a=bad)


def test_everything_about_a_slice_may_be_an_input():
    run = with_values(
        f"{X}, int64[1] b, int64[1] e, int64[1] a, int64[1] s",
        "y = Slice(x, b, e, a, s)",
        {"b": [1], "e": [2**63 - 1], "a": [-1], "s": [2]},
        {"b": [-1], "e": [-(2**63)], "a": [0], "s": [-1]},
        {"b": [5], "e": [2], "a": [1], "s": [1]},
        {"b": [0], "e": [6], "a": [1], "s": [2**31]},
    )
    with pytest.raises(InputError, match="step cannot be 0"):
        run(b=[0], e=[1], a=[0], s=[0])


@pytest.mark.parametrize("body", ["y = Tile(x, s)", "y = Expand(x, s)", "y = ConstantOfShape(s)"])
def test_a_negative_or_absurd_size_fails_the_run(body):
    run = with_values(f"{X}, int64[2] s", body, {"s": [3, 1]})
    for bad in ([3, -2], [2**40, 2**40]):
        with pytest.raises(InputError):
            run(s=bad)


@pytest.mark.parametrize("kind", ["float", "int32"])
def test_a_range_may_be_given_by_inputs(kind):
    givens = [dict(zip("abd", v, strict=True)) for v in ((1, 9, 3), (9, 1, -2), (4, 1, 1))]
    run = with_values(f"{kind} a, {kind} b, {kind} d", "y = Range(a, b, d)", *givens)
    with pytest.raises(InputError, match="step of 0"):
        run(a=0, b=5, d=0)


def test_squeeze_without_axes_drops_what_is_1_in_this_run():
    body = "s = Squeeze(x) e = Exp(s) y0 = ReduceSum<keepdims=0>(e) d = Shape(s) y1 = Size(d)"
    agrees_at([*SIZES, {"N": 1, "M": 4}, {"N": 4, "M": 1}], "float[N,1,M] x", body)


def test_an_output_of_unsteady_rank_is_refused():
    with pytest.raises(UnsupportedError, match="rank of an output"):
        Native(graph(X, "y = Squeeze(x)"))


def test_one_hot_wraps_negative_indices_and_ignores_far_ones():
    inputs, constants = "int64[4] i, int64 depth", {"values": [2.0, 5.0]}
    givens = ({"i": [0, -1, 7, -9], "depth": depth} for depth in (3, 20))
    with_values(inputs, "y = OneHot<axis=0>(i, depth, values)", *givens, constants=constants)


def test_shape_arithmetic_leaves_no_kernel():
    body = (
        "s = Shape(x) n = Gather(s, one) r = Mod(n, two) k = Sub(n, r) e = Unsqueeze(k, zero) "
        "cut = Slice(x, zero, e, last) y = Relu(cut)"
    )
    native = agrees_at(SIZES, X, body, {"one": 1, "two": 2, "zero": [0], "last": [1]})
    assert len(native.kernels({"x": np.ones((2, 5), np.float32)})) == 1
