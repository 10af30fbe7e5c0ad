"""`onnxkiln embed`."""

import json
from pathlib import Path

import numpy as np
import pytest

from onnxkiln.cli.app import status_of
from tests.support.encoders import embedding_folder, token_vectors


@pytest.fixture
def embed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    embedding_folder(tmp_path / "model", {"modules.json": None})

    def run(*arguments, status=0):
        flags = ["--pooling", "mean", "--target", "ort"]
        assert status_of(["embed", "model", *arguments, *flags]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


def assert_vectors(found, texts):
    np.testing.assert_allclose(found, [token_vectors(text).mean(0) for text in texts], atol=1e-5)


def test_each_line_is_a_row(embed):
    texts = ["Köln", "", *map(str, range(1100))]
    Path("a.txt").write_bytes("\r\n".join(texts).encode("utf-8-sig"))
    embed("a.txt", "-o", "a.npy")
    assert_vectors(np.load("a.npy"), texts)


def test_a_table_keeps_its_columns(embed):
    Path("a.csv").write_text('id,body\n1,"a, b"\n2,\n')
    assert "--column" in embed("a.csv", status=2)
    records = [json.loads(line) for line in embed("a.csv", "--column", "body").splitlines()]
    assert [record["id"] for record in records] == ["1", "2"]
    assert_vectors([record["embedding"] for record in records], ["a, b", ""])


def test_json_that_is_no_table_is_not_read_as_lines(embed):
    Path("a.json").write_text('["a", "b"]')
    assert "not a table" in embed("a.json", status=2)


@pytest.mark.parametrize("output", ["a.csv", "model/tokenizer.json"])
def test_the_output_replaces_no_input(embed, output):
    Path("a.csv").write_text("text\na\n")
    assert "would replace the input" in embed("a.csv", "-o", output, status=2)
