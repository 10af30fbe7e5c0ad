"""The real Whisper hears a recording of several windows as well as it does in faster-whisper."""

import itertools

import numpy as np
import pytest

from benchmarks import generation_peers
from benchmarks.decoders import export_folder
from benchmarks.suite import LIBRARIES_PYTHON
from benchmarks.tasks import speech, word_errors
from onnxkiln import Transcriber

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not LIBRARIES_PYTHON.exists(), reason="run .ci/libraries-setup"),
]


def test_it_gets_no_more_words_wrong_and_hears_nothing_in_hiss(tmp_path):
    said = speech(path := tmp_path / "speech.wav", 45)
    with Transcriber(export_folder("whisper-optimum"), target="ort") as transcriber:
        segments = list(transcript := transcriber.transcribe(path))
        assert not list(transcriber.transcribe(np.random.default_rng(0).normal(0, 0.02, 80_000)))
    assert transcript.language == "en" and len({each.seek for each in segments}) > 1
    assert all(a.end <= b.start for a, b in itertools.pairwise(segments))
    assert transcript.duration - 2 < segments[-1].end <= transcript.duration + 0.001

    arguments = 1, str(generation_peers.converted_whisper()), str(path)
    with generation_peers.process("faster_whisper", *arguments) as peer:
        peer()
    ours, _ = word_errors("".join(each.text for each in segments), said)
    theirs, count = word_errors(path.with_suffix(".txt").read_text("utf-8"), said)
    # The two resample and round differently, so a near tie can change a word.
    assert ours <= theirs + 2 < count / 2
