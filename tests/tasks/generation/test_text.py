"""Tokens become whole characters, and stop strings are held back."""

import pytest

from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.text import Token, until, with_text
from onnxkiln.tasks.tokenizer import Tokenizer
from tests.support.decoders import export_folder, tokenizer_json


def test_a_character_comes_whole_with_its_last_token(tmp_path):
    tokenizer = Tokenizer(ModelFolder(export_folder(tmp_path, {})))
    ids = tokenizer.encode("a€ 🙂<end>é")[:-1]
    texts = [token.text for token in with_text(ids, tokenizer, tokenizer.encode("日本"))]
    assert texts == ["a", "", "", "€", " ", "", "", "", "🙂", "", ""]


def test_spaces_and_bytes_of_sentencepiece_survive(tmp_path):
    pieces = ["▁one", "▁two", "<0xC3>", "<0xA9>"]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    made = tokenizer_json(pieces, None, {"type": "Sequence", "decoders": steps})
    folder = ModelFolder(export_folder(tmp_path, {"tokenizer.json": made}))
    tokens = with_text([1, 2, 3, 2, 3, 0], Tokenizer(folder), [0])
    assert [token.text for token in tokens] == [" two", "", "é", "", "é", " one"]


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ([], ["ab", "c", "", "de"]),
        (["bcd"], ["a"]),
        (["cd"], ["ab"]),
        (["bcx", "ef"], ["ab", "c", "", "de"]),
        (["e", "d"], ["ab", "c", ""]),
    ],
)
def test_text_ends_before_a_stop_string(stops, expected):
    tokens = [Token(*each) for each in enumerate(["ab", "c", "", "de"])]
    assert [token.text for token in until(tokens, stops)] == expected
