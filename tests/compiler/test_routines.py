"""The kernels that scan, rank and pick, on every type and across their blocks and vectors."""

import numpy as np
import pytest

from onnxkiln import InputError
from tests.support.models import normal
from tests.support.native import RUNNABLE_CPUS, Native, agrees
from tests.support.operators import graph

pytestmark = pytest.mark.usefixtures("guard_pages")
each_cpu = pytest.mark.parametrize("cpu", RUNNABLE_CPUS)


@each_cpu
def test_running_totals_along_an_axis_that_the_run_names(cpu):
    body = "y0 = CumSum(x, axis) y1 = CumSum<exclusive=1>(x, axis) y2 = CumSum<reverse=1>(x, axis)"
    model = graph("float[A,B,C] x, int64 axis", body)
    shapes = (3, 5, 530), (2, 40, 7), (4, 3, 1), (2, 0, 3)
    feeds = [{"x": normal(*shape), "axis": np.array(n)} for shape in shapes for n in (0, 1, -1)]
    native = agrees(model, *feeds, cpu=cpu)
    assert set(native.kernels(feeds[0])) == {"scan"}
    with pytest.raises(InputError, match="axis 3 does not exist"):
        native.run(feeds[0] | {"axis": np.array(3)})


TYPES = {"float": "f4", "double": "f8", "int8": "i1", "uint8": "u1", "uint32": "u4", "uint64": "u8"}


@pytest.mark.parametrize(("kind", "dtype"), TYPES.items())
def test_top_k_orders_the_whole_range_of_each_type(kind, dtype):
    body = "y0, y1 = TopK(x, k) y2, y3 = TopK<largest=0>(x, k)"
    native = Native(graph(f"{kind}[N,M] x, int64[1] k", body))
    x = np.random.default_rng(0).integers(0, 256, 3 * 211 * 8, np.uint8).view(dtype)[:633]
    if x.dtype.kind == "f":
        x = np.where(np.isnan(x), np.inf, x)
        x[:4] = 0.0, -0.0, -np.inf, 0.0
    x = x.reshape(3, 211)
    x[:, 100:150] = x[:, :50]
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    for k in (1, 7, 211):
        found = native.run({"x": x, "k": np.array([k])})
        for values, places, keys in (("y0", "y1", -ranks), ("y2", "y3", ranks)):
            expected = np.argsort(keys, kind="stable")[:, :k]
            np.testing.assert_array_equal(found[places], expected)
            np.testing.assert_array_equal(found[values], np.take_along_axis(x, expected, 1))


@each_cpu
def test_nonzero_elements_are_found_across_blocks(cpu):
    model = graph("float[A,B,C] x", "r = Relu(x) y = NonZero(r)")
    inputs = normal(3, 7, 601) - 1, normal(5000, 2, 1), -np.ones((2, 3, 4), "f"), normal(2, 0, 3)
    agrees(model, *({"x": x} for x in inputs), cpu=cpu)


def test_compress_takes_a_shorter_condition():
    model = graph("float[N,3] x, bool[M] c", "y = Compress<axis=0>(x, c)")
    agrees(model, *({"x": normal(9, 3), "c": normal(count) > 0} for count in (9, 4, 0)))


def detections(images, classes, count, most, overlap=0.4):
    corners = np.abs(normal(images, count, 2)) * 6
    return {
        "boxes": np.concatenate([corners, corners + normal(images, count, 2, seed=1) * 2], 2),
        "scores": normal(images, classes, count, seed=2).round(1),
        "most": np.array([most]),
        "overlap": np.float32([overlap]),
    }


@each_cpu
def test_suppression_with_limits_that_the_run_gives(cpu):
    inputs = "float[B,N,4] boxes, float[B,C,N] scores, int64[1] most, float[1] overlap"
    model = graph(inputs, "y = NonMaxSuppression(boxes, scores, most, overlap)")
    sizes = (2, 21, 70, 2**63 - 1), (1, 1, 500, 37), (1, 2, 0, 5), (1, 2, 9, 0), (0, 2, 9, 3)
    native = agrees(model, *(detections(*each) for each in sizes), cpu=cpu)
    assert "host" not in native.kernels(detections(1, 2, 9, 3))
    with pytest.raises(InputError, match="between 0 and 1"):
        native.run(detections(1, 2, 9, 3, overlap=1.5))


@each_cpu
def test_regions_that_the_run_gives(cpu):
    body = "y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5>(x, regions, images)"
    model = graph("float[2,C,9,11] x, float[R,4] regions, int64[R] images", body)
    regions = np.float32([[0, 0, 22, 18], [3.3, 4.1, 7, 30], [-9, -9, 2, 2], [8, 8, 5, 5]])
    feed = {"x": normal(2, 37, 9, 11), "regions": regions, "images": np.array([0, 1, 1, 0])}
    native = agrees(
        model, feed, feed | {"regions": regions[:0], "images": np.zeros(0, int)}, cpu=cpu
    )
    for odd in (np.nan, np.inf, 1e30):
        regions[1, 2] = odd
        with pytest.raises(InputError, match="not finite, or is far larger"):
            native.run(feed)


@each_cpu
def test_a_transposed_copy_of_any_size(cpu):
    body = "y0 = Transpose<perm=[0,2,1]>(x) y1 = Transpose<perm=[2,1,0]>(x)"
    shapes = (2, 37, 300), (16, 16, 16), (3, 1, 40), (17, 270, 3), (2, 0, 20)
    agrees(graph("float[A,B,C] x", body), *({"x": normal(*each)} for each in shapes), cpu=cpu)


@each_cpu
def test_products_of_doubles(cpu):
    body = "y0 = MatMul(x, w) y1 = MatMul(x, other)"
    model = graph("double[B,N,K] x, double[K,M] w, double[B,K,M] other", body)
    feeds = [
        {"x": normal(b, n, k), "w": normal(k, m), "other": normal(b, k, m, seed=1)}
        for b, n, k, m in ((2, 13, 40, 71), (1, 1, 1, 1), (2, 3, 0, 5), (2, 0, 3, 5))
    ]
    feeds = [{name: x.astype(float) for name, x in feed.items()} for feed in feeds]
    agrees(model, *feeds, cpu=cpu, tolerance=1e-14)


@each_cpu
def test_fourier_transforms_of_any_length(cpu):
    body = "y0 = DFT(x) y1 = DFT<inverse=1>(x)"
    native = Native(graph("double[B,T,C,2] x", body), cpu)
    for shape in (3, 1, 1), (2, 64, 9), (1, 1009, 2), (20, 6, 1), (0, 5, 1):
        x = normal(*shape, 2).astype(float)
        found, signal = native.run({"x": x}), x.view(complex)[..., 0]
        for name, transform in (("y0", np.fft.fft), ("y1", np.fft.ifft)):
            expected = transform(signal, axis=1)
            np.testing.assert_allclose(found[name].view(complex)[..., 0], expected, atol=1e-11)
