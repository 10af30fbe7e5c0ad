"""How a Transcriber moves through a recording, with a Whisper that follows a script."""

import json
import threading

import numpy as np
import pytest

from onnxkiln import Cancelled, InputError, ModelError, Transcriber
from onnxkiln.cli.app import status_of
from onnxkiln.tasks.speech import decoding
from onnxkiln.tasks.speech.transcript import Segment, as_srt, as_vtt
from tests.support import speech
from tests.support.decoders import END, START, decoder, export_folder
from tests.support.speech import RATE, H, I, at, beeps, whisper_folder, write_wav


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return whisper_folder(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def transcriber(folder):
    with Transcriber(folder, target="ort") as opened:
        yield opened


def heard(segments):
    return [(each.start, each.end, each.text) for each in segments]


def with_script(folder, script, seconds):
    with Transcriber(whisper_folder(folder, script), target="ort") as transcriber:
        return list(transcriber.transcribe(beeps(seconds)))


def test_every_window_is_heard_and_the_language_is_detected(transcriber):
    shares = []
    transcript = transcriber.transcribe(beeps(61.5), progress=shares.append)
    assert (transcript.language, transcript.duration) == (None, 61.5)
    assert heard(transcript) == [(0, 2, "hi"), (30, 32, "hi"), (60, 61.5, "hi")]
    assert transcript.language == "de"
    assert shares == [0, 30 / 61.5, 60 / 61.5, 1]


def test_the_prompt_holds_the_text_so_far_the_language_and_the_task(transcriber, monkeypatch):
    prompts, generate = [], decoding.generate_with

    def recording(generator, processors, prompt, *arguments, **keywords):
        prompts.append(prompt)
        return generate(generator, processors, prompt, *arguments, **keywords)

    monkeypatch.setattr(decoding, "generate_with", recording)
    transcript = transcriber.transcribe(beeps(40), "English", "translate", "<|de|>")
    assert heard(transcript) == [(0.5, 2, "i"), (30.5, 32, "i")]
    before, opening = [speech.PREVIOUS, *b" < |de|>"], [START, speech.ENGLISH, speech.TRANSLATE]
    assert prompts == [before + opening, [*before, at(0.5), I, at(2), *opening]]


def test_the_next_window_starts_where_the_last_whole_segment_ended(tmp_path):
    # After "hi" it opens a segment, which the end of the window cuts off.
    script = {I: {at(20): 0}, at(20): {at(20): 5, ord("x"): 0}, ord("x"): {END: 0}}
    found = with_script(tmp_path, script, 45)
    assert heard(found) == [(0, 20, "hi"), (20, 40, "hi"), (40, 45, "hi")]


def test_a_window_that_repeats_itself_is_tried_again(tmp_path):
    [segment] = with_script(tmp_path, {H: {H: 0.01, I: 0}}, 5)
    assert segment.temperature == 0.2 and segment.text.endswith("hi") and len(segment.text) < 20


def test_an_unlikely_text_counts_as_silence_if_the_model_hears_no_speech(tmp_path):
    guesses = dict.fromkeys(range(200), 0)
    assert with_script(tmp_path, {at(0): guesses | {H: 0.1}, H: guesses | {I: 0.1}}, 5) == []


def test_silence_and_hiss_give_nothing_although_the_model_would_speak(transcriber):
    hiss = np.random.default_rng(0).normal(0, 0.01, 30 * RATE)
    for audio in (np.zeros(0), np.zeros(40 * RATE), hiss):
        transcript = transcriber.transcribe(audio)
        assert (list(transcript), transcript.language) == ([], None)
    assert heard(transcriber.transcribe(np.r_[hiss, beeps(5)])) == [(30, 32, "hi")]


def test_a_call_can_be_cancelled(transcriber):
    cancel = threading.Event()
    transcript = transcriber.transcribe(beeps(61), cancel=cancel)
    next(transcript)
    cancel.set()
    with pytest.raises(Cancelled):
        next(transcript)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"language": "Klingon"}, "language cannot be 'Klingon'"),
        ({"task": "sing"}, "task cannot be 'sing'"),
        ({"prompt": 3}, "prompt must be a string"),
        ({"max_seconds": 0.5}, "longer than the limit"),
    ],
)
def test_bad_arguments_are_refused_by_the_call_itself(transcriber, arguments, message):
    with pytest.raises(InputError, match=message):
        transcriber.transcribe(beeps(1), **arguments)


def test_another_model_is_refused(tmp_path):
    with pytest.raises(ModelError, match="not an export of Whisper"):
        Transcriber(export_folder(tmp_path, {"model.onnx": decoder()}))


def test_subtitles_keep_text_as_text():
    segments = [Segment(3599.9996, 3661.5, " <i>a</i> &\n\n--> {\\an8}")]
    assert "".join(as_vtt(segments)) == (
        "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\n&lt;i&gt;a&lt;/i&gt; &amp; --&gt; {\\an8}\n\n"
    )
    text = "<~i>a<~/i> & --~> {~\\an8}".replace("~", "\u2060")
    assert "".join(as_srt(segments)) == f"1\n01:00:00,000 --> 01:01:01,500\n{text}\n\n"


def test_the_command_writes_each_format(folder, tmp_path, capsys):
    audio = write_wav(tmp_path / "a.wav", beeps(35))

    def run(*arguments):
        return status_of(["transcribe", *map(str, (folder, audio, *arguments)), "--target", "ort"])

    assert run() == 0 and capsys.readouterr().out == "hi\nhi\n"
    assert run("-o", tmp_path / "a.srt") == 0 and "Transcribing" in capsys.readouterr().err
    assert (tmp_path / "a.srt").read_text().endswith("2\n00:00:30,000 --> 00:00:32,000\nhi\n\n")
    assert run("--json") == 0
    whole = json.loads(capsys.readouterr().out)
    assert (whole["language"], whole["duration"], whole["text"]) == ("de", 35, "hihi")
    assert run("-o", audio, "--format", "text") == 2
    assert "would replace the input" in capsys.readouterr().err
