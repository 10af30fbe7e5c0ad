"""Counting the n-grams of integer tokens."""

from collections.abc import Sequence

import numpy as np

from onnxkiln.base.specs import Array


def count_grams(
    tokens: Array, *, columns: Sequence[tuple[Sequence[int], int]], width: int, skips: int
) -> Array:
    """How often each gram occurs in each row, with up to `skips` tokens between its members."""
    column_of = {tuple(gram): column for gram, column in columns}
    lengths = set(map(len, column_of))
    patterns = [(n, step) for n in lengths for step in range(1, 2 + (skips if n > 1 else 0))]
    counts = np.zeros((*tokens.shape[:-1], width), np.float32)
    for row, totals in zip(np.atleast_2d(tokens).tolist(), np.atleast_2d(counts), strict=True):
        for n, step in patterns:
            for gram in zip(*(row[member * step :] for member in range(n)), strict=False):
                if gram in column_of:
                    totals[column_of[gram]] += 1
    return counts
