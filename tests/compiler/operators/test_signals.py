import numpy as np
import pytest

from onnxkiln.base.errors import InputError
from tests.support.layers import agrees_at, layer
from tests.support.models import normal
from tests.support.native import Native


def spectrum(model, x):
    (parts,) = Native(model).run({"x": x}).values()
    return parts[..., 0] + 1j * parts[..., 1]


@pytest.mark.parametrize(
    ("parts", "options"), [(1, {"onesided": 1}), (2, {"inverse": 1}), (2, {"axis": -2})]
)
def test_transforms_take_any_length(parts, options):
    model = layer("DFT", ["N", "A", "B", parts], **options)
    agrees_at(model, (2, 8, 4, parts), (1, 5, 7, parts))


def test_a_transform_pads_its_signal_to_the_length_given():
    x = normal(2, 5, 1)
    found = spectrum(layer("DFT", ["N", "T", 1], 12, opset=20), x)
    np.testing.assert_allclose(found, np.fft.fft(x[..., 0], 12), atol=1e-5)


@pytest.mark.parametrize(("width", "onesided"), [(20, 1), (21, 0), (2048, 1)])
def test_short_and_long_frames_are_windowed_and_transformed(width, onesided):
    x, window = normal(2, width + 33, 1), np.hanning(width).astype(np.float32)
    found = spectrum(layer("STFT", ["N", "T", 1], 8, window, onesided=onesided), x)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], width, axis=1)[:, ::8]
    expected = (np.fft.rfft if onesided else np.fft.fft)(frames * window)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_short_frames_are_one_product_and_need_a_whole_frame():
    native = Native(layer("STFT", ["N", "T", 1], 5, None, 20))
    assert native.kernels({"x": normal(1, 99, 1)}) == ["matmul"]
    with pytest.raises(InputError, match="longer than the signal's 19"):
        native.run({"x": normal(1, 19, 1)})


def test_a_negative_real_bin_lies_above_the_cut_of_the_phase():
    x = np.tile(np.float32([-3, 1]), 20).reshape(1, 40, 1)
    real_bins = spectrum(layer("STFT", ["N", "T", 1], 4, None, 20), x)[..., [0, 10]]
    np.testing.assert_allclose(real_bins[0, 0], [-20, -40])
    assert (real_bins.imag > 0).all()
