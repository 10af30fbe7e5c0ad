"""The faster ways to multiply 8-bit levels without VNNI give the plain sums, or are not taken."""

import itertools

import numpy as np
import pytest

from onnxkiln.base.cpu import host_cpu
from tests.support.models import build, ort_answer
from tests.support.native import Native
from tests.support.ort_operators import levels
from tests.support.wasm import in_wasm

pytestmark = pytest.mark.usefixtures("guard_pages")

CPU = None if host_cpu().is_arm else "x86-64-v3"


def assert_uses(native, kernel, wanted=True):
    """On Arm only the answers are tested."""
    assert CPU is None or any(kernel in name for name in native.compilation.kernels) == wanted


def convolution(weights, zeros, size):
    text = f"""(uint8[N,{weights.shape[1]},{size}] x, uint8 z) => (int32[N,?,?,?] y) {{
        y = ConvInteger <pads = [1, 1, 1, 0]> (x, w, z, zeros)
    }}"""
    return Native(build(text, {"w": weights, "zeros": zeros}), CPU)


def assert_exact(native, weights, zeros, x, zero):
    padded = np.pad(x.astype(np.float64) - zero, [(0, 0), (0, 0), (1, 1), (1, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    centred = weights.astype(np.float64) - np.reshape(zeros, (-1, 1, 1, 1))
    wanted = np.einsum("nchwyx,fcyx->nfhw", windows, centred, optimize=True)
    found = native.run({"x": x, "z": np.array(zero, np.uint8)})["y"]
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("dtype", "zeros"),
    [("int8", 0), ("uint8", np.arange(100, 150)), ("uint8", 0)],
    ids=["symmetric", "a zero for each filter", "too wide for the larger patches"],
)
def test_winograd_is_exact_at_any_size_and_at_the_ends_of_the_range(dtype, zeros):
    weights, zeros = levels(dtype, 50, 49, 3, 3), np.array(zeros, dtype)
    weights[0], weights[1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    native = convolution(weights, zeros, "H,W")
    assert_uses(native, "winograd")
    for shape, zero in itertools.product([(2, 49, 13, 18), (1, 49, 1, 2)], [0, 77, 255]):
        x = levels("uint8", *shape)
        for image in (x, (x > 127) * np.uint8(255), np.full_like(x, 255 - zero)):
            assert_exact(native, weights, zeros, image, zero)


def test_sums_too_large_for_the_larger_patches_are_exact():
    weights, zeros = np.full((48, 128, 3, 3), 127, np.int8), np.int8(0)
    weights[1] = -128
    native = convolution(weights, zeros, "H,W")
    assert_uses(native, "winograd")
    assert_exact(native, weights, zeros, np.full((1, 128, 6, 6), 255, np.uint8), 0)


def test_winograd_is_exact_over_several_segments_blocks_and_panels():
    weights, zeros = levels("int8", 64, 290, 3, 3), np.int8(0)
    native = convolution(weights, zeros, "30,29")
    assert_uses(native, "winograd")
    for images in (0, 2):
        assert_exact(native, weights, zeros, levels("uint8", images, 290, 30, 29), 3)


@pytest.mark.system
def test_winograd_is_exact_in_webassembly():
    text = "(uint8[1,49,9,H] x) => (int32[1,50,7,?] y) { y = ConvInteger(x, w) }"
    graph, feed = (
        build(text, {"w": levels("uint8", 50, 49, 3, 3)}),
        {"x": levels("uint8", 1, 49, 9, 23)},
    )
    with in_wasm(graph, "simd128") as model:
        np.testing.assert_array_equal(model.run_as_source(feed)["y"], ort_answer(graph, feed)["y"])


@pytest.mark.parametrize(("size", "is_used"), [("H,W", True), ("7,8", True), ("2,2", False)])
def test_winograd_keeps_the_weights_as_small_as_the_model_has_them(size, is_used):
    weights = levels("int8", 64, 64, 3, 3)
    native = convolution(weights, np.int8(0), size)
    assert_uses(native, "winograd", is_used)
    assert native.compilation.weight_bytes < 1.05 * weights.nbytes


@pytest.mark.parametrize(
    ("pair", "is_small"),
    [
        ((64, 64), True),
        ((-128, 0), True),
        ((127, -128), True),
        ((64, 65), False),
        ((-128, -1), False),
    ],
)
def test_bytes_are_multiplied_whole_only_if_no_pair_of_weights_can_saturate(pair, is_small):
    weights = levels("int8", 71, 37) // 2
    weights[68:70, 36] = pair
    text = "(uint8[N,71] x) => (int32[N,37] y) { y = MatMulInteger(x, w) }"
    native, x = Native(build(text, {"w": weights}), CPU), levels("uint8", 13, 71)
    x[0] = 255
    assert_uses(native, "small_pairs", is_small)
    np.testing.assert_array_equal(native.run({"x": x})["y"], x.astype(np.int32) @ weights)
