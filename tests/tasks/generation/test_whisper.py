"""A text of Whisper's opens with the language and the task that its folder asks for."""

import numpy as np
import pytest

from onnxkiln import Generator, ModelError
from tests.support.decoders import export_folder, tokenizer_json
from tests.support.models import build

SPECIAL = ("endoftext", "startoftranscript", "en", "hi", "translate", "transcribe", "notimestamps")
END, START, ENGLISH, HINDI, TRANSLATE, TRANSCRIBE, NO_TIMES = range(3, 10)
SETTINGS = {
    "decoder_start_token_id": START,
    "no_timestamps_token_id": NO_TIMES,
    "lang_to_id": {"<|en|>": ENGLISH, "<|hi|>": HINDI},
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
}
ENCODER = "(float[B,4] input_features) => (float[B,4] hidden) { hidden = Relu(input_features) }"
DECODER = """(int64[B,N] input_ids, float[B,4] encoder_hidden_states) => (float[B,1,10] logits) {
    first = Slice(input_ids, zero, one, one)
    scores = Gather(table, first)
    heard = ReduceMin(encoder_hidden_states)
    logits = Add(scores, heard)
}"""


def transcript(folder, files, prompt=None, count=3):
    """The decoder's favourite is the first token that it was given, then token 0, then English."""
    table = np.eye(10, dtype=np.float32)
    table[:, [0, ENGLISH]] += np.float32([0.5, 0.25])
    models = {
        "encoder_model.onnx": build(ENCODER),
        "decoder_model.onnx": build(DECODER, {"zero": [0], "one": [1], "table": table}),
    }
    inputs = {"input_features": np.zeros((1, 4), np.float32)}
    export_folder(folder, models | {"config.json": None, "tokenizer.json": None} | files)
    with Generator(folder, target="ort") as generator:
        return [token.id for token in generator.generate(prompt, count, stop=(), inputs=inputs)]


@pytest.mark.parametrize(
    ("settings", "language", "task"),
    [
        ({}, HINDI, TRANSLATE),
        ({"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}, ENGLISH, TRANSCRIBE),
        ({"language": "en"}, ENGLISH, TRANSCRIBE),
        ({"language": "Hindi"}, HINDI, TRANSCRIBE),
        ({"language": "<|hi|>"}, HINDI, TRANSCRIBE),
        ({"task": "transcribe"}, ENGLISH, TRANSCRIBE),
        ({"task": "translate", "forced_decoder_ids": [[2, TRANSCRIBE]]}, ENGLISH, TRANSLATE),
    ],
)
def test_a_language_or_a_task_outranks_forced_ids(settings, language, task, tmp_path):
    config = {"forced_decoder_ids": [[1, HINDI], [2, TRANSLATE], [3, NO_TIMES]]}
    files = {"generation_config.json": SETTINGS | settings, "config.json": config}
    assert transcript(tmp_path, files) == [language, task, NO_TIMES]


def test_suppression_starts_behind_the_opening(tmp_path):
    rules = {"suppress_tokens": [START, TRANSCRIBE], "begin_suppress_tokens": [0]}
    found = transcript(tmp_path, {"generation_config.json": SETTINGS | rules}, count=5)
    assert found == [ENGLISH, TRANSCRIBE, NO_TIMES, ENGLISH, 0]


def test_a_model_for_english_alone_names_no_language(tmp_path):
    files = {"generation_config.json": SETTINGS | {"is_multilingual": False}}
    assert transcript(tmp_path, files, count=2) == [NO_TIMES, START]


@pytest.mark.parametrize("setting", [{"language": "french"}, {"task": "sing"}])
def test_a_language_or_a_task_that_the_model_lacks_is_refused(setting, tmp_path):
    with pytest.raises(ModelError, match=f"{next(iter(setting))} in generation_config.json"):
        transcript(tmp_path, {"generation_config.json": SETTINGS | setting})


def test_in_an_export_of_onnxruntime_genai_the_tokenizer_names_the_opening(tmp_path):
    """Its bos_token_id is the end of a text, and starts nothing."""
    model = {"type": "whisper", "bos_token_id": END, "eos_token_id": END}
    files = {"genai_config.json": {"model": model}}
    assert transcript(tmp_path, files, [START, HINDI, TRANSCRIBE, NO_TIMES], 1) == [START]
    tokenizer = tokenizer_json("abc", None, None)
    tokenizer["added_tokens"] = [
        tokenizer["added_tokens"][0] | {"id": number, "content": f"<|{name}|>"}
        for number, name in enumerate(SPECIAL, END)
    ]
    found = transcript(tmp_path, files | {"tokenizer.json": tokenizer}, count=4)
    assert found == [ENGLISH, TRANSCRIBE, NO_TIMES, START]
