import numpy as np
import pytest

from onnxkiln.base.errors import InputError, ModelError
from tests.support.layers import agrees_at, layer
from tests.support.models import build, normal
from tests.support.native import Native, agrees

IMAGE = ["N", 19, "H", "W"]
WINDOWS = [
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [0, 1, 1, 0], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1, 2, 0, 1]},
    {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [5, 5], "strides": [1, 2], "pads": [2, 2, 2, 1], "ceil_mode": 1},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("op", "options"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_pools_slide_over_images_of_any_size(op, options, window):
    model = layer(op, IMAGE, channels_last=True, **window, **options)
    agrees_at(model, (2, 7, 9, 19), (1, 4, 4, 19))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pools_work_along_the_fastest_axis(op):
    model = layer(op, ["N", 2, "T"], kernel_shape=[3], strides=[2], pads=[1, 2])
    agrees_at(model, (2, 2, 70), (1, 2, 1))


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_finds_the_first_of_equal_maxima(storage_order):
    model = layer("MaxPool", IMAGE, outputs=2, storage_order=storage_order, **WINDOWS[1])
    agrees_at(model, (2, 19, 5, 8), x=normal(2, 19, 5, 8).round())


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools_cover_the_whole_image(op):
    agrees_at(layer(op, IMAGE, channels_last=True), (2, 7, 9, 19), (1, 1, 1, 19))


def test_unpooling_puts_values_back_and_checks_their_places():
    indices = ("at", np.int64, [1, 2, "T"])
    model = layer("MaxUnpool", [1, 2, "T"], indices, kernel_shape=[2], strides=[2])
    native = agrees_at(model, (1, 2, 2), at=np.array([[[1, 2], [4, 7]]]))
    with pytest.raises(InputError, match='input "at" is 8'):
        native.run({"x": normal(1, 2, 2), "at": np.array([[[1, 2], [4, 8]]])})


def test_a_window_of_the_wrong_rank_is_an_error():
    with pytest.raises(ModelError, match="2 spatial axes"):
        Native(layer("MaxPool", IMAGE, kernel_shape=[2]))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_an_image_just_smaller_than_the_window_gets_a_partial_one(op):
    agrees_at(layer(op, IMAGE, **WINDOWS[0]), (1, 19, 1, 5), (2, 19, 4, 1))


@pytest.mark.usefixtures("guard_pages")
def test_regions_are_pooled_as_on_onnx_runtime():
    body = "y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, regions)"
    model = build(f"(float[N,C,H,W] x, float[R,5] regions) => (float[] y) {{ {body} }}")
    inside, outside = [[0, 1, 3, 12, 9], [1, 0, 0, 0, 0]], [[1, -9, 5, 60, 41], [0, 70, 9, 80, 2]]
    regions = [np.float32(each) for each in (inside, inside + outside)]
    agrees(model, *({"x": normal(2, 19, 9, 11), "regions": each} for each in regions))
