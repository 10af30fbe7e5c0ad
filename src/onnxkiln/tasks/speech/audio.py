"""Reads a recording as one channel at 16 kHz, a window at a time. FFmpeg decodes it, through PyAV.

FFmpeg gets an open file, no protocols and only the formats that hold their own audio. So a playlist
that poses as a recording cannot make it open another file or an address.
"""

import collections
import contextlib
import io
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.extras import library
from onnxkiln.base.notices import warn
from onnxkiln.base.specs import Array

RATE = 16_000

Audio = str | os.PathLike[str] | IO[bytes] | bytes | Array

_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_LOUDEST_SAMPLE = 16  # Floats may overshoot 1 a little. Far more means that they are not scaled.


class Recording:
    """Holds only the samples from the last window on, unless there is a limit on its length.

    `duration` is in seconds. Until the end has been read, it is what the file's header says, if it
    says anything.
    """

    def __init__(self, audio: Audio, max_seconds: float | None = None) -> None:
        self.duration: float | None = None
        self._label, self._max_seconds = "the audio", max_seconds
        self._held = collections.deque[Array]()
        self._start = self._end = 0  # Of the samples that are held.
        self._pieces = self._open(audio)
        next(self._pieces)  # So that what is wrong with the file shows now.
        if max_seconds is not None:  # A header may lie, and decoding is far quicker than Whisper.
            self._read_until(np.inf)

    def window(self, start: int, length: int) -> Array:
        """Up to `length` samples. `start` may not move backwards."""
        self._read_until(start + length)
        while self._held and self._start + len(self._held[0]) <= start:
            self._start += len(self._held.popleft())
        parts, position = [np.empty(0, np.float32)], self._start
        for piece in self._held:
            if position >= start + length:
                break
            parts.append(piece[max(start - position, 0) : start + length - position])
            position += len(piece)
        return np.concatenate(parts)

    def close(self) -> None:
        self._pieces.close()
        self._held.clear()

    def _read_until(self, end: float) -> None:
        while self._end < end:
            if (piece := next(self._pieces, None)) is None:
                self.duration = self._end / RATE
                return
            if not np.isfinite(piece).all():
                raise InputError(f"{self._label} has samples that are NaN or infinite")
            self._held.append(piece)
            self._end += len(piece)
            self._check_length(self._end / RATE)

    def _check_length(self, seconds: float) -> None:
        if self._max_seconds is not None and seconds > self._max_seconds:
            raise InputError(f"{self._label} is longer than the limit of {self._max_seconds:g} s")

    def _open(self, audio: Audio) -> Generator[Array, None, None]:
        """Yield nothing once the audio is open, and then its samples."""
        with contextlib.ExitStack() as stack:
            if isinstance(audio, str | os.PathLike):
                self._label = os.fspath(audio)
                try:
                    audio = stack.enter_context(Path(audio).open("rb"))
                except (OSError, ValueError) as error:
                    cause = getattr(error, "strerror", error)
                    raise InputError(f"cannot read {self._label}: {cause}") from None
            elif isinstance(audio, bytes):
                audio = io.BytesIO(audio)
            if isinstance(audio, io.TextIOBase):
                raise InputError('the audio file is open as text. Open it with "rb"')
            if hasattr(audio, "read"):
                yield from self._decode(audio)
            else:
                samples = _checked_samples(audio)
                self.duration = len(samples) / RATE
                yield from (samples[:0], samples)

    def _decode(self, file: object) -> Iterator[Array]:
        av = library("av")
        try:
            with av.open(
                file, "r", container_options=_OPTIONS, metadata_errors="replace"
            ) as source:
                if (stream := source.streams.best("audio")) is None:
                    raise InputError(f"{self._label} has no audio track")
                if source.duration is not None:
                    self.duration = source.duration / av.time_base
                    self._check_length(0.99 * self.duration)  # Codecs add a little silence.
                yield np.empty(0, np.float32)
                yield from _resampled(self._frames(source, stream))
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self._label} is empty, damaged or not in a common format for audio, such as "
                f"WAV, MP3, M4A, FLAC, Ogg or WebM: {cause}"
            ) from None

    def _frames(self, source: Any, stream: Any) -> Iterator[Any]:
        """As players do, this goes on after a damaged packet."""
        av, damaged = library("av"), []
        for packet in source.demux(stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                damaged.append(self._end / RATE)
        if damaged and not self._end:
            raise ValueError("none of it can be decoded")
        if damaged:
            warn(f"{self._label} is damaged: parts were skipped, the first at {damaged[0]:.1f} s")


def _resampled(frames: Iterator[Any]) -> Iterator[Array]:
    """The mean of all channels. The rate and the channels may change from frame to frame."""
    av, resampler, form = library("av"), None, None

    def convert(frame: Any) -> Iterator[Array]:
        converted: list[Any] = resampler.resample(frame) if resampler else []
        for each in converted:
            yield each.to_ndarray().reshape(each.samples, -1).mean(1)

    for frame in frames:
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            yield from convert(None)
            resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE)
        frame.pts = None
        yield from convert(frame)
    yield from convert(None)


def _checked_samples(audio: object) -> Array:
    try:
        samples = np.asarray(audio)
    except ValueError:
        samples = np.array(None)
    if samples.dtype == np.int16:
        samples = samples / np.float32(2**15)
    if samples.dtype.kind != "f":
        raise InputError(
            "the audio must be a path, a binary file, or 16 kHz samples as floats or int16, not "
            f"{getattr(audio, 'dtype', type(audio).__name__)}"
        )
    if samples.ndim == 2 and 0 < min(samples.shape) <= 8:
        samples = samples.mean(int(np.argmin(samples.shape)))
    if samples.ndim != 1:
        raise InputError(f"the samples have shape {samples.shape}, but audio has one axis of time")
    if max(samples.max(initial=0), -samples.min(initial=0)) > _LOUDEST_SAMPLE:
        raise InputError("float samples must lie between -1 and 1. Divide 16-bit ones by 32768")
    return samples.astype(np.float32, copy=False)
