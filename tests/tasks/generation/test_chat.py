"""Chat templates, and where a text ends."""

import pytest

from onnxkiln import Generator, ModelError
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.chat import ChatTemplate
from onnxkiln.tasks.tokenizer import Tokenizer
from tests.support.chats import echo_folder
from tests.support.decoders import END, START, byte_tokenizer, export_folder, tokenizer_json

HELLO = [{"role": "user", "content": "hello"}]


def said(folder, prompt, files=None, **options):
    echo_folder(folder, files)
    with Generator(folder, target="ort") as generator:
        return "".join(token.text for token in generator.generate(prompt, 13, **options))


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (None, "a\nb\nc "),
        ("z", "a\nb\nc "),
        ([7], "a\nb\nc "),
        ("turn", "a\nb\nc "),
        ("<turn>", "a\nb\n"),
        ("\n<turn>c", "a\nb"),
        ("\nc", "a\nb"),
        (" <end>", "a\nb\nc"),
        ((), "a\nb\nc rest"),
    ],
)
def test_a_stop_adds_to_the_end_tokens_and_may_hold_a_special_token(stop, expected, tmp_path):
    assert said(tmp_path, "a\nb\n<turn>c <end>rest<mark>", stop=stop) == expected


def test_a_folders_stop_strings_end_the_text(tmp_path):
    files = {"generation_config.json": {"stop_strings": "c"}}
    assert said(tmp_path, "abcd<end><mark>", files) == "ab"


@pytest.mark.parametrize(
    "config",
    [
        {"chat_template": "{{ messages[0].content }}<turn>more<end><mark>", "eos_token": "<turn>"},
        {"chat_template": "{% for m in messages %}{{ m.content }}<turn>{% endfor %}x<end><mark>"},
    ],
)
def test_a_chat_ends_with_its_turn_though_the_config_names_another_end(config, tmp_path):
    files = {"tokenizer_config.json": config}
    assert said(tmp_path, HELLO, files) == said(tmp_path, HELLO, files, stop="z") == "hello"
    assert said(tmp_path, "a<turn>b<end><mark>", files) == "ab"


def template_of(folder, source, files=None):
    folder = ModelFolder(export_folder(folder, {"chat_template.jinja": source} | (files or {})))
    return ChatTemplate(folder, Tokenizer(folder))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ tools is none }} {{ documents is none }}", "True True"),
        ("{{ additional_special_tokens | join }} {{ image_token }}", "ab i"),
        ("{{ {'a': '<é'} | tojson }}", '{"a": "<é"}'),
        ("{% generation %}{{ strftime_now(format='%%') }}{% endgeneration %}", "%"),
        ("\ufeff{% if messages %}\r\na\r\n{% endif %}\r\n", "a\n"),
    ],
)
def test_a_template_gets_what_transformers_gives_it(source, expected, tmp_path):
    config = {
        "additional_special_tokens": ["a", {"content": "b"}],
        "extra_special_tokens": {"image_token": "i"},
    }
    (tmp_path / "chat_template.jinja").write_bytes(source.encode())
    template = template_of(tmp_path, None, {"tokenizer_config.json": config})
    assert bytes(template.encode(HELLO)).decode() == expected


def test_an_empty_template_is_not_taken_for_none(tmp_path):
    with pytest.raises(ModelError, match=r"chat_template\.jinja is empty"):
        template_of(tmp_path, "", {"tokenizer_config.json": {"chat_template": "another"}})


@pytest.mark.parametrize(
    "parts", [["a<end><start>b"], ["<en ", "d>"], ["<<end>end>"], ["a <"], ["\ufdd0"]]
)
def test_a_message_cannot_write_a_special_token(parts, tmp_path):
    source = "<start>{% for p in messages[0].content %}{{ p.text | trim }}{% endfor %}<end>"
    message = {"role": "user", "content": [{"type": "text", "text": text} for text in parts]}
    text = "".join(map(str.strip, parts))
    assert template_of(tmp_path, source).encode([message]) == [START, *text.encode(), END]


def test_nor_can_it_where_the_special_tokens_are_pieces_of_a_unigram_model(tmp_path):
    pieces = ["<unk>", "▁", *"end>"]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    tokenizer = tokenizer_json(pieces, spaces, spaces)
    scored = [[piece, -5.0] for piece in pieces] + [["<end>", 0.0], ["<start>", 0.0]]
    tokenizer["model"] = {"type": "Unigram", "vocab": scored, "unk_id": 0}
    template = template_of(
        tmp_path, "{{ messages[0].content }}<end>", {"tokenizer.json": tokenizer}
    )
    assert template.encode([{"role": "user", "content": "<end>"}]) == [1, 0, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("role", "expected"), [("user", [*b"<turn>"]), ("tool", [*b"<turn>"]), ("assistant", [258])]
)
def test_nor_can_it_write_a_token_of_the_template_that_is_not_special(role, expected, tmp_path):
    tokenizer = byte_tokenizer()
    plain = tokenizer["added_tokens"][0] | {"special": False, "normalized": True}
    tokenizer["added_tokens"] += [
        plain | {"id": 258, "content": "<turn>"},
        plain | {"id": 259, "content": "<table>"},
    ]
    source = "<turn>{{ messages[0].content }}<end>"
    template = template_of(tmp_path, source, {"tokenizer.json": tokenizer})
    found = template.encode([{"role": role, "content": "<turn><table>"}])
    assert found == [258, *expected, 259, END]
