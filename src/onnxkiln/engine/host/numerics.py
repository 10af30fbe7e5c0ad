"""The mel filter bank, and unique elements."""

import numpy as np

from onnxkiln.base.specs import Array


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


def unique(x: Array, *, axis: int, ascending: int) -> tuple[Array, ...]:
    _, firsts, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    if not ascending:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return x.take(firsts, axis), firsts, inverse.reshape(-1), counts
