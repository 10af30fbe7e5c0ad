"""Rank sentences by how close they are in meaning to a query.

    pip install 'tokenizers>=1'
    python examples/sentence_embeddings.py "How do I bake bread?"

Each sentence is a request of its own length. The Batcher runs them together, with no padding.
"""

import sys

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer, Truncation

import onnxkiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = f"hf://{REPOSITORY}/onnx/model.onnx"
SENTENCES = [
    "The train to Lyon leaves at nine.",
    "Knead the dough, let it rise for an hour, and put the loaf in a hot oven.",
    "A cat sleeps most of the day.",
    "Interest rates rose again last quarter.",
]


def load_tokenizer() -> CompiledTokenizer:
    tokenizer = Tokenizer.from_pretrained(REPOSITORY)
    tokenizer.padding = None
    tokenizer.truncation = Truncation(256)
    return tokenizer.compile()


def embed(batcher: onnxkiln.Batcher, tokenizer: CompiledTokenizer, texts: list[str]) -> np.ndarray:
    """One vector of length 1 for each text: the mean over its tokens."""
    futures = []
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        futures.append(batcher.submit(inputs))
    means = np.stack([future.result()["last_hidden_state"][0].mean(axis=0) for future in futures])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def main(query: str) -> None:
    with onnxkiln.load(MODEL) as session, onnxkiln.Batcher(session) as batcher:
        vectors = embed(batcher, load_tokenizer(), [query, *SENTENCES])
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True))[::-1]:
        print(f"{score:5.2f}  {sentence}")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "How do I bake bread?")
