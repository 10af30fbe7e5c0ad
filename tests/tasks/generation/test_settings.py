"""A folder's configs are read as users save them, and their rules decide the next token."""

import json

import numpy as np
import pytest

from onnxkiln import Generator, ModelError
from tests.support import decoders
from tests.support.decoders import END, export_folder, greedy, logits_of

PROMPT = [40, 3, 200, 17, 5]
FIRST, SECOND = greedy(PROMPT, 2)
SUPPRESSING = {"suppress_tokens": [FIRST, 99_999]}


def opened(folder, files):
    return Generator(
        export_folder(folder, {"model.onnx": decoders.decoder(), **files}), target="ort"
    )


def ids(generator, count, **options):
    return [token.id for token in generator.generate(PROMPT, count, **options)]


@pytest.mark.parametrize(
    ("files", "applies"),
    [
        ({"generation_config.json": SUPPRESSING}, True),
        ({"config.json": SUPPRESSING}, True),
        ({"config.json": {"text_config": SUPPRESSING}}, True),
        ({"genai_config.json": {"search": SUPPRESSING}}, True),
        ({"config.json": SUPPRESSING, "generation_config.json": {}}, False),
        (
            {"config.json": SUPPRESSING, "generation_config.json": {"_from_model_config": True}},
            True,
        ),
    ],
)
def test_a_generation_config_hides_the_rules_of_the_models_config(files, applies, tmp_path):
    runner_up = np.argsort(logits_of(PROMPT)[0, -1])[-2]
    with opened(tmp_path, files) as generator:
        assert ids(generator, 1, stop=()) == [runner_up if applies else FIRST]
        assert (FIRST in ids(generator, 1, stop=(), temperature=0.01, seed=0)) != applies


def test_a_repetition_penalty_applies_to_every_token_and_greedy_stays_the_default(tmp_path):
    tokens = list(PROMPT)
    for _ in range(24):
        logits = logits_of(tokens)[0, -1]
        for token in set(tokens):
            logits[token] *= 3 if logits[token] < 0 else 1 / 3
        tokens.append(int(logits.argmax()))
    assert tokens[len(PROMPT) :] != greedy(PROMPT, 24)
    config = {"repetition_penalty": 3, "do_sample": True, "temperature": 9.0}
    with opened(tmp_path, {"generation_config.json": config}) as generator:
        assert ids(generator, 24, stop=()) == tokens[len(PROMPT) :]


@pytest.mark.parametrize("least", [{"min_new_tokens": 2}, {"min_length": len(PROMPT) + 2}])
def test_a_text_ends_neither_too_soon_nor_without_its_forced_end(least, tmp_path):
    config = {"eos_token_id": [SECOND, END], "forced_eos_token_id": END} | least
    with opened(tmp_path, {"generation_config.json": config}) as generator:
        first, second = ids(generator, 3)
        assert first == FIRST and second != SECOND
        assert ids(generator, 3, stop=()) == [first, second, END]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_may_be_saved_as_windows_saves_it(encoding, tmp_path):
    text = json.dumps({"eos_token_id": 5}, indent=1).replace("\n", "\r\n")
    (tmp_path / "generation_config.json").write_bytes(text.encode(encoding))
    with opened(tmp_path, {}) as generator:
        assert generator.end_tokens == (5,)


@pytest.mark.parametrize("name", ["generation_config.json", "config.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        ('{"eos_token_id": ', "is not valid JSON"),
        ("null", "must hold a JSON object"),
        ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_config_is_named(name, content, cause, tmp_path):
    named = pytest.raises(ModelError, match=f"{name} {cause}")
    with named, opened(tmp_path, {name: content}) as generator:
        ids(generator, 1)


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 0},
        {"repetition_penalty": "1.2"},
        {"suppress_tokens": ["a"]},
        {"sequence_bias": [[1]]},
        {"bad_words_ids": 3},
        {"min_length": 1.5},
        {"stop_strings": [""]},
    ],
)
def test_a_wrong_setting_is_named_with_its_file(setting, tmp_path):
    with pytest.raises(ModelError, match=f"{next(iter(setting))} in generation_config.json"):
        opened(tmp_path, {"generation_config.json": setting})
