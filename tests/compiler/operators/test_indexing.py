import numpy as np
import pytest

from onnxkiln import InputError
from tests.support.native import Native, agrees
from tests.support.operators import EMPTY, SIZES, agrees_at, feed, graph

X = "float[N,M,5] x"
SHAPE = {"N": 4, "M": 4}


def indices(*shape):
    return np.random.default_rng(1).integers(-4, 4, shape)


@pytest.mark.parametrize(
    ("inputs", "body", "shape"),
    [
        ("int64[2,9] i", "y = Gather<axis=1>(x, i)", (2, 9)),
        ("int32[19] i", "t = Transpose<perm=[2,0,1]>(x) y = Gather<axis=-1>(t, i)", (19,)),
        ("int64 i", "y = Gather(x, i)", ()),
        ("int64[3,7,5] i", "y = GatherElements<axis=1>(x, i)", (3, 7, 5)),
        ("int64[6,2] i", "y = GatherND(x, i)", (6, 2)),
        ("int64[4,6,2] i", "y = GatherND<batch_dims=1>(x, i)", (4, 6, 2)),
        ("int64[3,7,5] i, float[3,7,5] u", "y = ScatterElements<axis=1>(x, i, u)", (3, 7, 5)),
        (
            "int64[9,3,2] i, float[9,3,2] u",
            'y = ScatterElements<reduction="add">(x, i, u)',
            (9, 3, 2),
        ),
        ("int64[30,2] i, float[30,5] u", 'y = ScatterND<reduction="max">(x, i, u)', (30, 2)),
        ("int64[30,3] i, float[30] u", 'y = ScatterND<reduction="mul">(x, i, u)', (30, 3)),
    ],
)
def test_indices_may_be_negative_but_not_outside(inputs, body, shape):
    model = graph(f"{X}, {inputs}", body)
    native = agrees(model, feed(model, SHAPE, i=indices(*shape)))
    for outside in (5, -6):
        wrong = np.array(indices(*shape))
        wrong.flat[-1] = outside
        with pytest.raises(InputError, match=f'"i" is {outside}, outside'):
            native.run(feed(model, SHAPE, i=wrong))


def test_a_constant_index_is_checked_against_a_free_size():
    model = graph(X, "y0 = Gather<axis=1>(x, i) y1 = Gather(x, j)", {"i": -2, "j": [[0]]})
    native = agrees(model, feed(model, SHAPE))
    with pytest.raises(InputError, match="index -2 lies outside an axis of size 1"):
        native.run(feed(model, {"N": 2, "M": 1}))


def test_indices_larger_than_the_data_on_another_axis_fail():
    model = graph(f"{X}, int64[3,7,5] i", "y = GatherElements<axis=1>(x, i)")
    native = agrees(model, feed(model, SHAPE, i=indices(3, 7, 5)))
    with pytest.raises(InputError, match="size 3 on an axis where the data has size 2"):
        native.run(feed(model, {"N": 2, "M": 4}, i=indices(3, 7, 5)))


def test_sizes_that_depend_on_data_flow_on():
    body = (
        "hit = Greater(x, zero) z = NonZero(hit) i = Transpose(z) picked = GatherND(x, i) "
        "y0 = Neg(picked) y1 = ScatterND(x, i, y0) flat = Reshape(hit, row) y2 = Compress(x, flat)"
    )
    agrees_at((*SIZES, EMPTY[0]), X, body, {"zero": 0.0, "row": [-1]})


def test_sequences_are_reversed_up_to_their_lengths():
    model = graph(f"{X}, int64[M] n", "y = ReverseSequence(x, n)")
    native = agrees(model, feed(model, SHAPE, n=[4, 0, 1, 3]))
    for bad in (5, -1):
        with pytest.raises(InputError, match="outside"):
            native.run(feed(model, SHAPE, n=[1, 1, 1, bad]))


@pytest.mark.parametrize("kind", ["float", "int64"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_index(kind, largest):
    model = graph(f"{kind}[N,M] x, int64[1] k", f"y0, y1 = TopK<axis=0, largest={largest}>(x, k)")
    sizes = [({"N": 700, "M": 3}, 50), ({"N": 700, "M": 1}, 0), ({"N": 9, "M": 2}, 9)]
    native = agrees(model, *(feed(model, each, k=[k]) for each, k in sizes))
    with pytest.raises(InputError, match="k is 5"):
        native.run(feed(model, SHAPE, k=[5]))


@pytest.mark.parametrize("length", [6, 700])
def test_top_k_ranks_nan_above_infinity(length):
    body = "top, y0 = TopK(x, k) bottom, y1 = TopK<largest=0>(x, k)"
    x = np.float32([1, np.inf, np.nan, -np.inf, -np.nan, 2] + [np.nan] * (length - 6))
    found = Native(graph("float[N] x", body, {"k": [length - 1]})).run({"x": x})
    assert found["y0"].tolist() == [2, 4, *range(6, length), 1, 5, 0]
    assert found["y1"].tolist() == [3, 0, 5, 1, 2, 4, *range(6, length)][:-1]


def test_running_totals():
    body = "y0 = CumSum(x, axis) y1 = CumSum<exclusive=1, reverse=1>(x, axis)"
    agrees_at(SIZES + EMPTY, X, body, {"axis": -2})


@pytest.mark.parametrize("attributes", ["<sorted=0>", "<axis=0>", "<axis=-1, sorted=0>"])
def test_unique(attributes):
    agrees_at(SIZES, "int64[N,M] x", f"s = Sign(x) y0, y1, y2, y3 = Unique{attributes}(s)")
