"""Runs in the libraries' environment: `python THIS FOLDER`, with FOLDER/texts.json.

It saves a small random model that has every supported module, and what sentence-transformers makes
of the texts with that model, with MiniLM and with MiniLM's cross-encoder.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from transformers import AutoTokenizer, BertConfig, BertModel

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def main(folder):
    texts = json.loads((folder / "texts.json").read_text())
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 64}
    BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).save_pretrained(
        folder / "plain"
    )
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder / "plain")
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    modules = [
        models.Transformer(str(folder / "plain"), max_seq_length=40),
        models.Pooling(32, modes, include_prompt=False),
        models.Dense(6 * 32, 24, activation_function=torch.nn.GELU()),
        models.LayerNorm(24),
        models.Normalize(),
    ]
    small = SentenceTransformer(modules=modules, prompts={"query": "search for: "}, device="cpu")
    small.save(str(folder / "torch"), create_model_card=False)
    SentenceTransformer(str(folder / "torch"), backend="onnx").save(
        str(folder / "small"), create_model_card=False
    )
    pairs = [(query, text) for query in (texts[0], texts[-1]) for text in texts]
    np.savez(
        folder / "answers.npz",
        small=small.encode(texts, prompt_name="query"),
        minilm=SentenceTransformer(MINILM, device="cpu").encode(texts),
        scores=CrossEncoder(RERANKER, device="cpu").predict(pairs).reshape(2, -1),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
