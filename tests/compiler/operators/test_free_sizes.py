"""Forms in which even the sizes of weights, or the length of a list, are known only in the run."""

import numpy as np
import pytest

from onnxkiln import InputError
from tests.support.models import build, normal
from tests.support.native import Native, agrees

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Conv", "strides = [2, 1], pads = [1, 0, 2, 1], dilations = [1, 2], group = 2"),
        ("Conv", 'auto_pad = "SAME_LOWER", group = 2'),
        ("ConvTranspose", "strides = [2, 3], pads = [1, 0, 0, 1], dilations = [2, 1], group = 2"),
    ],
)
def test_the_weights_of_a_convolution_may_have_any_shape(operator, attributes):
    signature = "(float[N,C,H,W] x, float[F,D,A,B] w, float[G] b) => (float[] y)"
    model = build(f"{signature} {{ y = {operator} <{attributes}> (x, w, b) }}")
    feeds = []
    for channels, filters, kernel in [(4, 6, (3, 2)), (2, 2, (1, 1)), (36, 40, (2, 4))]:
        first, second = (filters, channels) if operator == "Conv" else (channels, filters)
        w = normal(first, second // 2, *kernel)
        feeds.append({"x": normal(2, channels, 7, 9), "w": w, "b": normal(filters)})
    native = agrees(model, *feeds)
    with pytest.raises(InputError, match="channels"):
        native.run(feeds[0] | {"x": feeds[1]["x"]})


def test_a_convolution_may_be_in_float64():
    model = build("(double[1,1,L] x, double[1,1,3] w) => (double[] y) { y = Conv(x, w) }")
    x, w = np.linspace(0, 1, 9), np.array([1e-9, 1, 3])
    y = Native(model).run({"x": x[None, None], "w": w[None, None]})["y"]
    np.testing.assert_allclose(y[0, 0], np.correlate(x, w), rtol=1e-14)


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean(x, axes)",
        "y = ReduceMax <noop_with_empty_axes = 1> (x, axes)",
        "r = ReduceSum <keepdims = 0> (x, axes) y = Flatten <axis = 0> (r)",
    ],
)
def test_the_list_of_reduced_axes_may_have_any_length(body):
    model = build(f"(float[N,3,L] x, int64[A] axes) => (float[] y) {{ {body} }}", opset=18)
    lists = [[], [1], [-1, 0], [2, 1, 0]]
    x = normal(2, 3, 5)
    native = agrees(model, *({"x": x, "axes": np.array(axes, np.int64)} for axes in lists))
    with pytest.raises(InputError, match="axes exist"):
        native.run({"x": x, "axes": np.array([0, 3])})


def test_a_size_of_another_input_that_comes_to_0_copies():
    body = "s = Shape(like) r = Reshape(x, s) y = MatMul(r, w)"
    model = build(
        f"(float[A,B] x, float[C,4] like) => (float[] y) {{ {body} }}", {"w": normal(4, 2)}
    )
    shapes = [((3, 4), (0, 4)), ((2, 6), (3, 4))]
    agrees(model, *({"x": normal(*x), "like": normal(*like)} for x, like in shapes))


@pytest.mark.parametrize("size", ["n = Mul(b, s)", "n = Sub(s, b)", "n = Div(s, two)"])
def test_a_size_of_the_data_that_comes_to_0_copies(size):
    body = f"""b = Shape <end = 1> (x) s = Shape <start = 1, end = 2> (x) {size}
        t = Concat <axis = 0> (n, rest) r = Reshape(x, t) y = Relu(r)"""
    model = build(f"(float[B,S,6] x) => (float[] y) {{ {body} }}", {"rest": [-1], "two": [2]})
    empty = [(2, 0, 6)] if "Sub" not in size else []
    agrees(model, *({"x": normal(*shape)} for shape in [(1, 1, 6), (2, 2, 6), (2, 4, 6), *empty]))
