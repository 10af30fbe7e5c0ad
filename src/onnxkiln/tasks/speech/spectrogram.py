"""The log-mel spectrogram that Whisper hears: the spectra of 25 ms frames that lie 10 ms apart."""

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.tasks.speech.audio import RATE

FRAME, HOP = 400, 160

_HANN = np.hanning(FRAME + 1)[:-1].astype(np.float32)

# In steady noise, no group of bands rises this far above its floor for a tenth of a second.
# In speech one does, even under noise that is as loud. The unit is that of `log_mel`: 40 dB.
_LEAST_RISE = 5 / 40
_GROUPS, _FRAMES_AVERAGED = 8, 10


def mel_filters(count: int) -> Array:
    """Triangles of equal area, on Slaney's scale: linear up to 1 kHz, and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(FRAME, 1 / RATE)
    corners = (edges[n : n + 3] for n in range(count))
    rows = [np.interp(frequencies, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners]
    return np.array(rows, np.float32)


def log_mel(samples: Array, filters: Array, frames: int) -> Array:
    """Bands by frames. Frames after the last sample are 0, as in OpenAI's own decoding."""
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), FRAME // 2, "reflect")
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(padded, FRAME)[:-1:HOP] * _HANN)
    power = (spectra.real**2 + spectra.imag**2).T.copy()
    # Each filter is narrow. A matrix product would also wake BLAS threads, which then spin.
    bands = [
        np.einsum("f,ft->t", row[inside], power[inside])
        for row, inside in zip(filters, filters > 0, strict=True)
    ]
    levels = np.log10(np.maximum(bands, 1e-10))
    scaled: Array = (np.maximum(levels, levels.max() - 8) + 4) / 4
    scaled[:, len(samples) // HOP :] = 0
    return scaled.astype(np.float32, copy=False)


def is_steady(levels: Array) -> bool:
    """Whether a spectrogram is that of silence, hiss or hum, at any loudness."""
    blocks = (levels.shape[1] - 4) // _FRAMES_AVERAGED  # The frames at both ends hold a click.
    if blocks < 2:
        return True
    inner = levels[:, 2 : 2 + blocks * _FRAMES_AVERAGED].reshape(len(levels), blocks, -1).mean(-1)
    groups = np.array([group.mean(0) for group in np.array_split(inner, _GROUPS)])
    return bool((groups.max(1) - np.quantile(groups, 0.2, 1)).max() < _LEAST_RISE)
