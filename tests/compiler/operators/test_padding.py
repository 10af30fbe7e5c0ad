import numpy as np
import pytest

from onnxkiln.base.errors import InputError
from tests.support.layers import agrees_at, layer
from tests.support.models import normal
from tests.support.native import Native

PADS = ("pads", np.int64, [4])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_given_at_run_time_agree_with_numpy(mode):
    native = Native(layer("Pad", ["H", "W"], PADS, mode=mode))
    for shape, pads in [((3, 40), [1, 20, 2, 3]), ((1, 2), [2, 7, 0, 5]), ((0, 3), [0, 1, 0, 1])]:
        x = normal(*shape)
        (padded,) = native.run({"x": x, "pads": np.array(pads)}).values()
        np.testing.assert_array_equal(padded, np.pad(x, np.reshape(pads, (2, 2)).T, mode))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_negative_pads_crop(mode):
    agrees_at(layer("Pad", ["H", "W"], [-1, 2, 1, -2], mode=mode), (5, 23))


def test_pads_may_be_attributes_or_name_their_axes():
    agrees_at(layer("Pad", ["H", "W"], pads=[0, 1, 2, 0], value=1.5, opset=10), (2, 3))
    agrees_at(layer("Pad", ["H", "W"], [1, 2], np.float32(7), [-1]), (2, 3))


@pytest.mark.parametrize(
    ("shape", "pads", "message"),
    [((0, 3), [1, 0, 0, 0], "an empty axis"), ((2, 3), [0, -2, 0, -2], "size -1")],
)
def test_impossible_padding_is_an_error(shape, pads, message):
    native = Native(layer("Pad", ["H", "W"], PADS, mode="edge"))
    with pytest.raises(InputError, match=message):
        native.run({"x": normal(*shape), "pads": np.array(pads)})


def test_cropping_and_padding_keep_the_centre():
    agrees_at(layer("CenterCropPad", ["H", "W"], [4, 5]), (7, 2), (1, 8))
