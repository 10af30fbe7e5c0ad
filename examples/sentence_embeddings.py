"""Rank sentences by how close they are in meaning to a query.

pip install ".[embed]"
python examples/sentence_embeddings.py "How do I bake bread?"
"""

import sys

import numpy as np

import onnxkiln

SENTENCES = [
    "The train to Lyon leaves at nine.",
    "Knead the dough, let it rise for an hour, and put the loaf in a hot oven.",
    "A cat sleeps most of the day.",
    "Interest rates rose again last quarter.",
]

with onnxkiln.Embedder("Xenova/all-MiniLM-L6-v2", pooling="mean") as embedder:
    vectors = embedder.embed([" ".join(sys.argv[1:]) or "How do I bake bread?", *SENTENCES])
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
