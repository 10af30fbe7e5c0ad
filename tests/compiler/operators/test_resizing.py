import numpy as np
import pytest

from onnxkiln.base.errors import InputError
from tests.support.layers import agrees_at, floats, layer
from tests.support.models import normal
from tests.support.native import Native

IMAGE = ["N", 5, "H", "W"]
SIZES = (2, 5, 6, 10), (1, 5, 1, 21)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transform",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"],
)
def test_every_mode_enlarges_and_shrinks(mode, transform):
    options = {"mode": mode, "coordinate_transformation_mode": transform}
    agrees_at(layer("Resize", IMAGE, None, floats(1, 1, 2, 0.7), **options), *SIZES)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_every_rounding_picks_the_same_neighbour(rounding):
    model = layer("Resize", IMAGE, None, None, [3, 14], axes=[2, 3], nearest_mode=rounding)
    agrees_at(model, *SIZES)


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 0.1, 1.1, 1 / 300, 2.5])
def test_sizes_are_rounded_as_in_float32(scale):
    model = layer("Resize", [1, 1, "T"], None, floats(1, 1, scale), mode="linear")
    agrees_at(model, *((1, 1, length) for length in [*range(300, 331), 900, 2100]))


def test_whole_scales_only_move_elements():
    model = layer("Resize", IMAGE, None, floats(1, 1, 2, 3), channels_last=True)
    native = agrees_at(model, (2, 3, 4, 5))
    assert native.kernels({"x": normal(2, 3, 4, 5)}) == ["map"]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_widens_the_filter(mode):
    options = {"mode": mode, "antialias": 1, "axes": [2, 3], "exclude_outside": 1}
    agrees_at(layer("Resize", IMAGE, None, None, [4, 3], **options), (2, 5, 9, 20), (1, 5, 2, 7))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_the_aspect_ratio_can_be_kept(policy):
    options = {"mode": "linear", "axes": [2, 3], "keep_aspect_ratio_policy": policy}
    agrees_at(layer("Resize", IMAGE, None, None, [7, 7], **options), (2, 5, 6, 10))


def test_a_crop_beyond_the_image_is_filled():
    model = layer(
        "Resize",
        IMAGE,
        floats(0, 0, 0.2, -0.3, 1, 1, 1.3, 0.9),
        None,
        [2, 5, 4, 7],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    )
    agrees_at(model, (2, 5, 6, 10))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets_resize_asymmetrically(mode):
    agrees_at(layer("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7), *SIZES)
    agrees_at(layer("Resize", IMAGE, floats(1, 1, 1.5, 0.6), mode=mode, opset=10), *SIZES)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_scales_given_at_run_time_are_checked(scale):
    native = Native(layer("Resize", ["T"], None, ("scales", np.float32, [1])))
    with pytest.raises(InputError, match="a scale must be above 0"):
        native.run({"x": normal(4), "scales": floats(scale)})
