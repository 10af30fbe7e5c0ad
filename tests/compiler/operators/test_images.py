import numpy as np
import pytest

from onnxkiln.base.errors import InputError
from tests.support.layers import agrees_at, floats, layer
from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, Native

IMAGE = ["N", 12, "H", "W"]
GRID = ("grid", np.float32, ["N", "P", "Q", 2])


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("DepthToSpace", {"blocksize": 2}),
        ("DepthToSpace", {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", {"blocksize": 3}),
        ("LRN", {"size": 5, "alpha": 0.3}),
    ],
)
def test_operators_across_channels(op, options):
    agrees_at(layer(op, IMAGE, channels_last=True, **options), (2, 3, 6, 12))


def test_blocks_must_tile_the_image():
    with pytest.raises(InputError, match="size 5 cannot be divided by 2"):
        Native(layer("SpaceToDepth", IMAGE, blocksize=2)).run({"x": normal(1, 12, 4, 5)})


def test_overlapping_columns_are_summed():
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    agrees_at(layer("Col2Im", ["N", 12, "L"], [5, 7], [3, 2], **options), (2, 12, 18))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("padding", "aligned"), [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)]
)
def test_grids_sample_inside_and_outside_the_image(mode, padding, aligned):
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    model = layer("GridSample", IMAGE, GRID, opset=20, channels_last=bool(aligned), **options)
    agrees_at(model, (2, 5, 7, 12) if aligned else (2, 12, 5, 7), grid=normal(2, 4, 9, 2) * 2)


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_wild_coordinates_read_nothing_outside_the_image(padding):
    native = Native(layer("GridSample", IMAGE, GRID, mode="nearest", padding_mode=padding))
    grid = floats(1e30, -1e30, np.inf, -np.inf, np.nan, 0).reshape(1, 1, 3, 2)
    (sampled,) = native.run({"x": np.ones((1, 12, 3, 3), np.float32), "grid": grid}).values()
    np.testing.assert_array_equal(sampled[0, 0, 0], [1, 1, 0])


def test_deformed_windows_follow_their_offsets():
    operands = normal(6, 6, 3, 2), normal(2, 36, 3, 5) * 2, normal(6), normal(2, 18, 3, 5)
    options = {"group": 2, "offset_group": 3, "strides": [2, 1], "pads": [1, 0, 1, 0]}
    agrees_at(layer("DeformConv", IMAGE, *operands, **options), (2, 12, 5, 6))


@pytest.mark.parametrize(
    "options", [{"opset": 10}, {"sampling_ratio": 2, "spatial_scale": 0.5}, {"mode": "max"}]
)
def test_regions_are_pooled(options):
    regions = floats([0.5, 1, 6, 7.5], [-3, 2, 4, 12], [2, 2, 2.2, 2.1])
    images = ("images", np.int64, [3])
    model = layer("RoiAlign", IMAGE, regions, images, output_height=2, output_width=3, **options)
    native = agrees_at(model, (2, 12, 8, 9), images=np.array([1, 0, 1]))
    with pytest.raises(InputError, match="none of the 2 images"):
        native.run({"x": normal(2, 12, 8, 9), "images": np.array([1, 2, 1])})


@pytest.mark.parametrize(("centred", "least_score"), [(0, 0.2), (1, -9), (0, 9)])
def test_overlapping_boxes_are_suppressed(centred, least_score):
    limits = [40], floats(0.2), floats(least_score)
    scores = normal(2, 3, 300, seed=1).round(1)
    model = layer("NonMaxSuppression", [2, "K", 4], scores, *limits, center_point_box=centred)
    agrees_at(model, (2, 300, 4), x=np.abs(normal(2, 300, 4)))


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_group_normalization_may_be_spelled_with_reshapes(channels_last):
    order = "[0, 3, 1, 2]" if channels_last else "[0, 1, 2, 3]"
    model = build(
        f"""(float[N,12,H,12] x) => (float[N,12,P,Q] y) {{
            image = Transpose <perm = {order}> (x)
            grouped = Reshape(image, groups)
            normal = InstanceNormalization(grouped, scale, bias)
            shape = Shape(image)
            y = Reshape(normal, shape)
        }}""",
        {"groups": [0, 3, -1], "scale": normal(3), "bias": normal(3, seed=1)},
    )
    agrees_at(model, (2, 12, 5, 12), (1, 12, 1, 12))


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("step", [2, 3, 4, -1, -3])
def test_strided_rows_are_read_up_to_their_very_end(step, cpu):
    start, end = (0, 2**62) if step > 0 else (-1, -(2**62))
    native = Native(layer("Slice", ["N", "T"], [start], [end], [1], [step]), cpu)
    for length in (1, 16 * abs(step), 16 * abs(step) + 1, 101):
        x = normal(2, length)
        np.testing.assert_array_equal(native.run({"x": x})["y0"], x[:, ::step])


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("colours", [2, 3])
def test_a_few_colours_are_interleaved(colours, cpu):
    native = Native(layer("Transpose", ["N", colours, "H", "W"], perm=[0, 2, 3, 1]), cpu)
    for x in (normal(2, colours, 1, 1), normal(2, colours, 47, 45)):
        np.testing.assert_array_equal(native.run({"x": x})["y0"], x.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("filters", [1, 3])
def test_a_last_layer_of_few_filters_multiplies_each_pixel_once(filters):
    operands = normal(filters, 24, 3, 2), normal(filters)
    options = {"pads": [2, 0, 1, 1], "dilations": [2, 1], "channels_last": True}
    native = agrees_at(layer("Conv", ["N", 24, "H", "W"], *operands, **options), (2, 4, 19, 24))
    assert native.kernels({"x": normal(1, 4, 4, 24)}) == ["matmul", "reduce"]
