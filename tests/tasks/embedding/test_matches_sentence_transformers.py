"""Real models and real tokenizers give what sentence-transformers gives."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.libraries import NO_TELEMETRY
from benchmarks.suite import LIBRARIES_PYTHON, model_path
from benchmarks.tasks import minilm_folder
from onnxkiln import Embedder, Reranker

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not LIBRARIES_PYTHON.exists(), reason="run .ci/libraries-setup"),
]

TEXTS = [
    "How many people live in Berlin?",
    "",
    "  Berlin has 3.5 million   inhabitants.\n",
    "Zoë aß Crème brûlée. Zoe\u0308 İstanbul ǅ ﬁ",
    "東京は日本の首都です。 서울 Москва القاهرة दिल्ली กรุงเทพ 👩‍🎨",
    "a [SEP] b \x00\x1b\u200b c",
    "The kiln fires clay at a steady heat. " * 100,
]


def test_embeddings_and_scores_agree(tmp_path):
    (tmp_path / "texts.json").write_text(json.dumps(TEXTS))
    script = Path(__file__).with_name("sentence_transformers_answers.py")
    command = [LIBRARIES_PYTHON, "-P", script, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | NO_TELEMETRY)
    assert done.returncode == 0, done.stderr
    expected = dict(np.load(tmp_path / "answers.npz"))

    with Embedder(tmp_path / "small", target="native") as small:
        np.testing.assert_allclose(small.embed(TEXTS, "query"), expected["small"], atol=1e-4)
    with Embedder(minilm_folder(), target="native") as minilm:
        np.testing.assert_allclose(minilm.embed(TEXTS), expected["minilm"], atol=1e-4)
    with Reranker(model_path("reranker"), target="native") as reranker:
        scores = [reranker.score(query, TEXTS) for query in (TEXTS[0], TEXTS[-1])]
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-4, rtol=0)
