import numpy as np
import pytest

from onnxkiln import InputError
from tests.support.native import Native, agrees
from tests.support.operators import EMPTY, SIZES, agrees_at, feed, graph

X = "float[N,6,M] x"
REDUCTIONS = ["Sum", "Mean", "Min", "Max", "SumSquare", "L1", "L2", "LogSumExp"]


def reductions(attributes, arguments, names=REDUCTIONS):
    return " ".join(f"y{n} = Reduce{op}{attributes}({arguments})" for n, op in enumerate(names))


@pytest.mark.parametrize("axes", [[-1], [0], [0, 2]])
def test_reductions_along_any_axes(axes):
    agrees_at(SIZES, X, reductions("<keepdims=0>", "x, axes"), {"axes": axes})


def test_old_opsets_and_integers():
    names = [*REDUCTIONS[:-1], "Prod"]
    agrees_at(SIZES, "int32[N,6,M] x", reductions("<axes=[1]>", "x", names), opset=11)


def test_an_empty_axis_gives_the_identity():
    body = reductions("", "x, axes", ["Sum", "Prod", "Max", "Min", "LogSumExp"])
    model = graph(X, body, {"axes": [2]})
    results = Native(model).run(feed(model, EMPTY[1])).values()
    assert [set(y.flat) for y in results] == [{0}, {1}, {-np.inf}, {np.inf}, {-np.inf}]


@pytest.mark.parametrize("keep", [0, 1])
def test_axes_may_be_inputs(keep):
    model = graph(f"{X}, int64[2] a", reductions(f"<keepdims={keep}>", "x, a", ["Mean", "Max"]))
    native = agrees(model, *(feed(model, SIZES[0], a=a) for a in ([0, 1], [-1, 0], [1, 2])))
    with pytest.raises(InputError, match="axis 3 does not exist"):
        native.run(feed(model, SIZES[0], a=[0, 3]))


@pytest.mark.parametrize("shape", [(1, 2_000_000), (2_000_000, 4)])
def test_a_long_sum_keeps_its_digits(shape):
    axis = int(np.argmax(shape))
    x = np.random.default_rng(0).uniform(0.1, 0.11, shape).astype(np.float32)
    y = Native(graph("float[N,M] x", "y = ReduceMean(x, axes)", {"axes": [axis]})).run({"x": x})[
        "y"
    ]
    np.testing.assert_allclose(y, x.mean(axis, np.float64, keepdims=True), rtol=2e-5)


@pytest.mark.parametrize("kind", ["float", "int32"])
def test_the_first_or_last_extreme_is_found(kind):
    body = (
        "y0 = ArgMax<axis=-1>(x) y1 = ArgMin<keepdims=0>(x) "
        "y2 = ArgMax<axis=2, select_last_index=1>(x) y3 = ArgMin<axis=1, select_last_index=1>(x)"
    )
    native = agrees_at(SIZES, f"{kind}[N,6,M] x", body)
    with pytest.raises(InputError, match="empty axis"):
        native.run({"x": np.zeros((2, 6, 0), np.float32 if kind == "float" else kind)})


@pytest.mark.parametrize("opset", [11, 13])
def test_the_softmax_family_changed_its_axis_at_opset_13(opset):
    body = "y0 = Softmax<axis=1>(x) y1 = LogSoftmax<axis=1>(x) y2 = Hardmax<axis=1>(x)"
    agrees_at((*SIZES, EMPTY[0]), X, body, opset=opset)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("v = Abs(s) y = BatchNormalization(x, s, b, b, v)", 9),
        ("y = InstanceNormalization(x, s, b)", 17),
        ("y = GroupNormalization<num_groups=3>(x, s, b)", 21),
        ("t = Transpose<perm=[0,2,1]>(x) y = RMSNormalization(t, s)", 23),
        ("y0 = LpNormalization<axis=1>(x) y1 = LpNormalization<p=1>(x)", 17),
        ("y = MeanVarianceNormalization<axes=[0,1]>(x)", 13),
    ],
)
def test_normalizations(body, opset):
    agrees_at(SIZES, f"{X}, float[6] s, float[6] b", body, opset=opset, tolerance=5e-5)


@pytest.mark.parametrize(
    ("inputs", "equation"),
    [
        ("float[N,2,M,8] a, float[N,2,5,8] b", "bhqd,bhkd->bhqk"),
        ("float[N,1,M,3] a, float[1,4,3,2] b", "...ij,...jk"),
        ("float[N,M] a, float[3] b", "ij,k->kji"),
        ("float[M,N,M] a, float[N,4] b", "iji,jk->ik"),
        ("float[N,M] a, float[4,5] b, float[M,4] c", "ij,kl,jk->li"),
        ("int64[N,M] a, int64[M,3] b", "kj,ja"),
    ],
)
def test_einsum(inputs, equation):
    names = ", ".join("abc"[: equation.count(",") + 1])
    agrees_at(SIZES, inputs, f'y = Einsum<equation="{equation}">({names})')


def test_attention_spelled_with_einsum_is_fused():
    body = (
        's = Einsum<equation="bqhd,bkhd->bhqk">(q, k) p = Softmax(s) '
        'y = Einsum<equation="bhqk,bkhd->bqhd">(p, v)'
    )
    model = graph(", ".join(f"float[N,M,2,16] {name}" for name in "qkv"), body)
    inputs = feed(model, SIZES[0])
    assert "attention" in agrees(model, inputs, tolerance=1e-4).kernels(inputs)


@pytest.mark.usefixtures("guard_pages")
def test_determinants_of_any_size_and_of_singular_matrices():
    native = Native(graph("float[B,2,N,N] x", "y = Det(x)"))
    for side in (0, 1, 3, 8, 21):
        x = np.random.default_rng(side).standard_normal((3, 2, side, side), np.float32)
        x[0, 0, :, :1] = 0
        x[1, 0, :1, -1:] = np.nan
        with np.errstate(invalid="ignore"):
            expected = np.linalg.det(x.astype(float))
        np.testing.assert_allclose(native.run({"x": x})["y"], expected, rtol=1e-6)


def test_rows_that_are_whole_groups_of_vectors():
    """Their kernels take several vectors at once."""
    body = """y0 = ReduceSum(x, inner) y1 = Softmax<axis = 1>(x) y2 = Tanh(x)
        y3 = And(flags, flags) y4 = ReduceMax(x, inner)"""
    model = graph("float[N,5,192] x, bool[N,192] flags", body, {"inner": [1]})
    x = np.random.default_rng(0).standard_normal((3, 5, 192), np.float32)
    agrees(model, {"x": x, "flags": x[:, 0] > 0})
