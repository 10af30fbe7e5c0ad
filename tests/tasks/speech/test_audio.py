"""Recordings become one channel at 16 kHz, and open nothing else."""

import io

import av
import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.tasks.speech.audio import Recording
from onnxkiln.tasks.speech.spectrogram import is_steady, log_mel, mel_filters
from tests.support.speech import RATE, beeps, write_wav


def whole(audio, **options):
    return Recording(audio, **options).window(0, 10**9)


def encoded(path, codec, seconds=1, rate=48_000):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(beeps(seconds, rate)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16_000, 2), (44_100, 6), (96_000, 11)])
def test_any_rate_and_number_of_channels(rate, channels, tmp_path):
    samples = np.zeros((rate, channels), np.float32)
    samples[:, -1] = beeps(1, rate)
    found = whole(write_wav(tmp_path / "a.wav", samples, rate))
    np.testing.assert_allclose(found, beeps(1) / channels, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp3", "mp3"), ("a.m4a", "aac"), ("a.flac", "flac"), ("a.webm", "libopus")],
)
def test_common_formats_by_path_and_from_memory(name, codec, tmp_path):
    path = encoded(tmp_path / name, codec)
    found = whole(path)
    assert np.abs(found[:RATE] - beeps(1)).max() < 0.1
    assert (whole(io.BytesIO(path.read_bytes())) == found).all()


def test_windows_move_on_and_only_the_last_is_held(tmp_path):
    recording = Recording(write_wav(tmp_path / "a.wav", beeps(20)))
    for start in (0, 5, 70_001, 19 * RATE):
        found = recording.window(start, 2 * RATE)
        np.testing.assert_allclose(found, beeps(20)[start:][: 2 * RATE], atol=1e-4)
        assert sum(map(len, recording._held)) <= 4 * RATE
    assert recording.duration == 20


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile a.wav\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_does_not_open_the_files_that_it_names(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav("a.wav", beeps(1))
    encoded("a.mp3", "mp3")
    (tmp_path / name).write_text(text)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(audio=0))
    with pytest.raises(InputError, match="not in a common format"):
        whole(name)


def test_the_limit_on_length_holds_without_a_header_too(tmp_path):
    path = write_wav(tmp_path / "a.wav", beeps(3))
    assert len(whole(path, max_seconds=3)) == 3 * RATE

    class Pipe:
        read = io.BytesIO(encoded(tmp_path / "a.aac", "aac", 3).read_bytes()).read

    for audio in (path, beeps(3), Pipe()):
        with pytest.raises(InputError, match="longer than the limit of 2 s"):
            Recording(audio, max_seconds=2)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ("absent.wav", "cannot read absent.wav: No such file"),
        (b"", "empty, damaged"),
        (b"<html>not audio</html>", "not in a common format"),
        (io.StringIO("a"), '"rb"'),
        (np.ones(9, np.int64), "not int64"),
        (np.full(9, 3e4), "Divide 16-bit ones by 32768"),
        (np.full(9, np.nan), "NaN"),
        (np.zeros((80, 3000)), "one axis of time"),
    ],
)
def test_what_is_no_audio_is_named(audio, message):
    with pytest.raises(InputError, match=message):
        whole(audio)


def test_silence_hiss_and_hum_are_steady_and_a_quiet_sound_in_them_is_not():
    hiss = np.random.default_rng(0).normal(0, 0.01, 30 * RATE).astype(np.float32)
    hum = np.sin(np.arange(30 * RATE) * 2 * np.pi * 50 / RATE) / 10 + hiss / 10
    for background in (0 * hiss, hiss, hum):
        assert is_steady(log_mel(background, mel_filters(80), 3000))
        background[RATE : 2 * RATE] += beeps(1) / 5
        assert not is_steady(log_mel(background, mel_filters(80), 3000))
