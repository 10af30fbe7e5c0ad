"""The examples run as their own instructions say."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import minilm_path, ort_answer
from tests.support.servers import listening

pytestmark = pytest.mark.system

EXAMPLES = Path(__file__).parents[2] / "examples"
# The ids of [CLS] hello world [SEP] and [CLS] hello [SEP] in BERT's vocabulary.
TOKENS = {"hello world": [101, 7592, 2088, 102], "hello": [101, 7592, 102]}


def test_the_closest_sentence_comes_first():
    command = [sys.executable, EXAMPLES / "sentence_embeddings.py", "When does my train depart?"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The train to Lyon" in done.stdout.splitlines()[0]


def test_forked_gunicorn_workers_give_each_client_its_embedding(tmp_path):
    gunicorn = [sys.executable, "-m", "gunicorn", "--chdir", EXAMPLES, "--bind", "127.0.0.1:0"]
    flags = ["--preload", "--workers", 2, "--threads", 8, "--no-control-socket"]
    texts = list(TOKENS) * 12
    with (
        listening([*gunicorn, *flags, "gunicorn_service:application"]) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        answers = list(pool.map(lambda text: server.ask("/", text.encode()), texts))
        assert server.ask("/", b"")[0] == 400

    for text, tokens in TOKENS.items():
        ids = np.array([tokens])
        inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        mean = ort_answer(minilm_path(), inputs)["last_hidden_state"][0].mean(axis=0)
        for asked, (status, answer) in zip(texts, answers, strict=True):
            if asked == text:
                assert status == 200
                np.testing.assert_allclose(
                    answer["embedding"], mean / np.linalg.norm(mean), atol=1e-4
                )
