import numpy as np
import pytest

from tests.support.layers import agrees_at, layer
from tests.support.models import normal
from tests.support.native import agrees


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ((20, 5, 2, 2), {"strides": [2, 2]}),
        ((20, 16, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((20, 3, 3, 2), {"strides": [2, 3], "pads": [0, 1, 2, 0], "output_padding": [1, 2]}),
        ((20, 3, 3, 3), {"strides": [1, 2], "dilations": [2, 3], "pads": [1, 0, 0, 2]}),
        ((20, 3, 3, 3), {"strides": [2, 1], "group": 4}),
        ((20, 1, 3, 3), {"strides": [2, 2], "group": 20, "pads": [1, 1, 1, 1]}),
        ((20, 2, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((20, 2, 3, 1), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((20, 2, 2, 1), {"strides": [3, 3], "pads": [4, 0, 0, 5]}),
    ],
)
def test_images_are_spread_out(weights, options):
    bias = normal(weights[1] * options.get("group", 1), seed=2)
    model = layer("ConvTranspose", ["N", 20, "H", "W"], normal(*weights, seed=1), bias, **options)
    agrees_at(model, (2, 20, 5, 7), (1, 20, 2, 3))


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ((2, 3, 3, 3), {"strides": [2, 2]}),
        ((2, 3, 4, 2), {"strides": [2, 2], "pads": [1, 0, 1, 0]}),
        ((2, 1, 3), {"strides": [4], "dilations": [2], "group": 2}),
        ((4, 2, 1, 2, 3), {"strides": [2, 3, 1], "dilations": [1, 2, 2], "group": 2}),
    ],
)
@pytest.mark.parametrize("spoiled", ["x", "weights"])
def test_nan_and_infinity_stay_in_their_windows(weights, options, spoiled):
    x, w = normal(1, weights[0], *[5] * (len(weights) - 2)), normal(*weights, seed=1)
    target = x if spoiled == "x" else w
    target.flat[[1, -2]] = np.nan, np.inf
    agrees(layer("ConvTranspose", x.shape, w, **options), {"x": x})


def test_an_output_shape_sets_the_padding():
    model = layer("ConvTranspose", [1, 3, "T"], normal(3, 2, 5), strides=[3], output_shape=[13])
    agrees_at(model, (1, 3, 4), (1, 3, 5))


def test_upsampling_without_overlap_is_one_product():
    model = layer(
        "ConvTranspose",
        ["N", 16, "H", "W"],
        normal(16, 16, 2, 2),
        normal(16),
        strides=[2, 2],
        channels_last=True,
    )
    native = agrees_at(model, (1, 3, 5, 16))
    # The map transposes the output from channels-last.
    assert native.kernels({"x": normal(1, 3, 5, 16)}) == ["matmul", "map"]
