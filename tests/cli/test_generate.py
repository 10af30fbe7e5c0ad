"""`onnxkiln generate`: the choice of a variant, and the chat."""

import io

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


def test_a_chat_that_outgrows_the_context_drops_its_oldest_turns(tmp_path, monkeypatch, capsys):
    config = {"eos_token_id": 256, "max_position_embeddings": 11}
    folder = echo_folder(tmp_path, {"chat_template.jinja": TEMPLATE, "config.json": config})
    monkeypatch.setattr("sys.stdin", io.StringIO("aaa\nbbb\n"))
    assert status_of(["generate", str(folder), "--target", "ort"]) == 0
    assert capsys.readouterr().out == "aaa\nbbb\n"


def test_a_model_that_cannot_chat_says_so_before_the_first_line(tmp_path, capsys):
    assert status_of(["generate", str(echo_folder(tmp_path)), "--target", "ort"]) == 1
    assert "has no chat template" in capsys.readouterr().err
