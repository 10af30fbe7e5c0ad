import numpy as np
import pytest

from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, Native, agrees

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("depth", "columns"), [(1, 5), (7, 17), (64, 48), (16, 384), (1100, 130)])
def test_a_product_with_bias_activation_and_residual_is_one_kernel(cpu, depth, columns):
    model = build(
        f"""(float[B,N,{depth}] x, float[B,N,{columns}] skip) => (float[B,N,{columns}] y) {{
            product = MatMul(x, w)
            biased = Add(product, b)
            active = Tanh(biased)
            y = Add(active, skip)
        }}""",
        {"w": normal(depth, columns) / np.float32(depth**0.5), "b": normal(columns)},
    )
    sizes = [(1, 1), (2, 7), (0, 3), (3, 101)]
    feeds = [{"x": normal(b, n, depth), "skip": normal(b, n, columns)} for b, n in sizes]
    assert agrees(model, *feeds, cpu=cpu).kernels(feeds[0]) == ["matmul"]


def test_both_operands_may_have_free_sizes_and_broadcast():
    model = build("(float[A,B,M,K] a, float[C,K,N] b) => (float[A,?,M,N] y) { y = MatMul(a, b) }")
    sizes = [(2, 3, 3, 5, 9, 70), (2, 1, 4, 1, 900, 3), (1, 2, 1, 13, 0, 2), (1, 1, 1, 2, 3, 0)]
    native = Native(model)
    for a, b, c, m, k, n in sizes:
        left, right = normal(a, b, m, k), normal(c, k, n, seed=1)
        np.testing.assert_allclose(
            native.run({"a": left, "b": right})["y"], left @ right, atol=2e-4
        )


def test_weights_on_the_left_and_vectors_work():
    model = build(
        "(float[B,5,N] x) => (float[B,3,N] y, float[B,N] z) { y = MatMul(w, x) z = MatMul(v, x) }",
        {"w": normal(3, 5), "v": normal(5)},
    )
    agrees(model, {"x": normal(2, 5, 19)}, {"x": normal(1, 5, 1)})


def test_a_row_does_not_depend_on_its_neighbours_or_on_threads():
    model = build(
        "(float[N,900] x) => (float[N,70] y) { y = MatMul(x, w) }", {"w": normal(900, 70)}
    )
    native, x = Native(model), normal(301, 900)
    together = native.run({"x": x}, threads=3)["y"]
    for row in (0, 5, 6, 300):
        alone = native.run({"x": x[row : row + 1]}, threads=1)["y"]
        np.testing.assert_array_equal(alone[0], together[row])


CONVOLUTIONS = {
    "pointwise": ((24, 32, 1, 1), ""),
    "few channels": ((20, 3, 5, 5), "strides=[2,2], pads=[2,1,2,3]"),
    "padded": ((40, 33, 3, 3), "pads=[1,1,1,1]"),
    "winograd": ((50, 49, 3, 3), "pads=[1,0,2,1]"),
    "many taps": ((16, 200, 3, 3), "pads=[1,1,1,1], strides=[2,1]"),
    "dilated": ((8, 16, 3, 2), "dilations=[2,3], pads=[3,3,0,1]"),
    "same": ((8, 16, 4, 3), 'auto_pad="SAME_LOWER", strides=[2,3]'),
    "grouped": ((18, 5, 3, 3), "group=3, pads=[1,0,1,0]"),
    "depthwise": ((35, 1, 3, 3), "group=35, pads=[1,1,1,1]"),
    "strided depthwise": ((16, 1, 5, 5), 'group=16, strides=[2,2], auto_pad="SAME_UPPER"'),
    "multiplied depthwise": ((12, 1, 2, 3), "group=4, dilations=[1,2]"),
    "one dimension": ((17, 20, 7), "dilations=[3], pads=[9,9]"),
    "one-dimensional depthwise": ((20, 1, 15), "group=20, pads=[14,0]"),
    "three dimensions": ((6, 4, 2, 3, 2), "pads=[0,1,1,1,1,0]"),
}


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_agree_at_any_size(name, cpu):
    shape, attributes = CONVOLUTIONS[name]
    group = int(attributes.partition("group=")[2].partition(",")[0] or 1)
    channels, axes = shape[1] * group, len(shape) - 2
    free = ",".join("HWD"[:axes])
    model = build(
        f"""(float[N,{channels},{free}] x) => (float[N,{shape[0]},{",".join("?" * axes)}] y) {{
            sums = Conv {f"<{attributes}>" if attributes else ""} (x, w, b)
            y = Relu(sums)
        }}""",
        {"w": normal(*shape), "b": normal(shape[0])},
    )
    sizes = [(1, (5, 6, 2)), (3, (23, 11, 4))]
    agrees(model, *({"x": normal(n, channels, *size[:axes])} for n, size in sizes), cpu=cpu)
