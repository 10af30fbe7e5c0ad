"""`onnxkiln generate`: the choice of a variant, and the chat."""

import io
from unittest import mock

import pytest

from onnxkiln.cli.app import status_of
from tests.support.chats import echo_folder

# The model says its prompt again, so each answer shows the turns that it was given.
TEMPLATE = "{% for message in messages %}{{ message.content[:3] }}{% endfor %}<end><mark>"


def test_with_no_prompt_each_line_is_a_turn(tmp_path, monkeypatch, capsys):
    folder = echo_folder(tmp_path, {"chat_template.jinja": TEMPLATE, "model_q4.onnx": ""})
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n"))
    assert status_of(["generate", str(folder), "--system", "S", "--target", "ort"]) == 0
    out, err = capsys.readouterr()
    assert out == "Sa\nSaSab\n"
    assert f"Using model.onnx of {folder}" in err


@pytest.mark.parametrize("context", [11, 12])  # The second prompt has 11 tokens.
def test_a_chat_that_outgrows_the_context_drops_its_oldest_turns(
    tmp_path, monkeypatch, capsys, context
):
    config = {"eos_token_id": 256, "max_position_embeddings": context}
    folder = echo_folder(tmp_path, {"chat_template.jinja": TEMPLATE, "config.json": config})
    monkeypatch.setattr("sys.stdin", io.StringIO("aaa\nbbb\n"))
    assert status_of(["generate", str(folder), "--target", "ort"]) == 0
    out, err = capsys.readouterr()
    assert out == "aaa\nbbb\n" and err.count("oldest turns are forgotten") == 1


def test_on_a_terminal_only_ctrl_d_ends_the_chat_and_answers_stay_text(
    tmp_path, monkeypatch, capsys
):
    keys = ["a\x1bc", KeyboardInterrupt, "b", EOFError]
    monkeypatch.setattr("builtins.input", mock.Mock(side_effect=keys))
    monkeypatch.setattr("sys.stdin", mock.Mock(isatty=lambda: True))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    folder = echo_folder(tmp_path, {"chat_template.jinja": TEMPLATE})
    assert status_of(["generate", str(folder), "--target", "ort"]) == 0
    assert capsys.readouterr().out == "ac\nacacb\n"


def test_a_model_that_cannot_chat_says_so_before_the_first_line(tmp_path, capsys):
    assert status_of(["generate", str(echo_folder(tmp_path)), "--target", "ort"]) == 1
    assert "has no chat template" in capsys.readouterr().err
