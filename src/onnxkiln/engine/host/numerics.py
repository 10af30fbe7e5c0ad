"""Determinants, Fourier transforms and the mel filter bank."""

import numpy as np

from onnxkiln.base.specs import Array


def determinant(x: Array) -> Array:
    return np.asarray(np.linalg.det(x))


def fourier(x: Array, length_and_axis: Array, *, inverse: int, onesided: int) -> Array:
    """The last axis holds the real part of each number, and then any imaginary part."""
    length, axis = map(int, length_and_axis)
    is_real = x.shape[-1] == 1
    signal = (x if is_real else x.view(np.result_type(x, np.complex64)))[..., 0]
    if inverse and onesided:
        return np.fft.irfft(signal, length, axis)[..., None]
    if onesided and is_real:
        spectrum = np.fft.rfft(signal, length, axis)
    else:
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
        spectrum = spectrum.take(range(length // 2 + 1), axis) if onesided else spectrum
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def mel_weights(
    bands: Array, length: Array, sample_rate: Array, lowest: Array, highest: Array
) -> Array:
    """A triangle for each band, between edges that are evenly spaced in mels."""
    if not 0 <= lowest <= highest or sample_rate <= 0:
        raise ValueError(f"{lowest} to {highest} Hz is no range at a sample rate of {sample_rate}")
    low, high = (2595 * np.log10(1 + float(hertz) / 700) for hertz in (lowest, highest))
    mels = np.linspace(low, high, int(bands) + 2, endpoint=False)
    edges = (length + 1) * (700 * (10 ** (mels / 2595) - 1)) // sample_rate
    bins = np.arange(length // 2 + 1)[:, None]
    if edges[-1] > len(bins):
        raise ValueError(f"{highest} Hz is more than half the sample rate of {sample_rate}")
    start, peak, end = edges[:-2], edges[1:-1], edges[2:]
    slopes = np.where(bins < peak, (bins - start) / (peak - start), (end - bins) / (end - peak))
    return np.where(bins == peak, 1, np.maximum(slopes, 0))
