"""Transcribe a WAV file with Whisper.

pip install ".[generate]" optimum-onnx
optimum-cli export onnx --model openai/whisper-tiny whisper
espeak-ng -w speech.wav "The quick brown fox jumps over the lazy dog."
python transcribe.py whisper speech.wav
"""

import sys
import wave
from pathlib import Path

import numpy as np

import onnxkiln

# Whisper hears 30 s at a time, as the spectra of 25 ms windows that lie 10 ms apart.
RATE, SAMPLES, WINDOW, HOP = 16_000, 30 * 16_000, 400, 160


def read_wav(path: str) -> np.ndarray:
    """One channel of samples between -1 and 1, at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} must hold 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        samples = frames.reshape(-1, file.getnchannels()).mean(axis=1) / 32768
        count = len(samples) * RATE // file.getframerate()
    if not count:
        return np.zeros(0)
    # Resampling in the spectrum drops the frequencies that the new rate cannot hold.
    return np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)


def mel_filters(count: int) -> np.ndarray:
    """Triangles of equal area, on Slaney's scale: linear up to 1 kHz, and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = (edges[n : n + 3] for n in range(count))
    return np.array([np.interp(frequencies, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def log_mel_spectrogram(samples: np.ndarray, filters: np.ndarray) -> np.ndarray:
    padded = np.pad(np.pad(samples, (0, SAMPLES - len(samples))), WINDOW // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:SAMPLES:HOP]
    power = np.abs(np.fft.rfft(windows * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)


def main(folder: str, recording: str) -> None:
    samples = read_wav(recording)
    with onnxkiln.load(min(Path(folder).glob("encoder*.onnx"))) as encoder:
        (spectra,) = encoder.inputs  # Each exporter has its own name for it.
    filters = mel_filters(spectra.shape[1])
    with onnxkiln.Generator(folder) as whisper:
        for start in range(0, len(samples), SAMPLES):
            features = log_mel_spectrogram(samples[start : start + SAMPLES], filters)
            for token in whisper.generate(None, inputs={spectra.name: features[None]}):
                print(token.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
