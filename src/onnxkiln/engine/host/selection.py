"""Picking elements by their values."""

import numpy as np

from onnxkiln.base.specs import Array


def unique(x: Array, *, axis: int, ascending: int) -> tuple[Array, ...]:
    _, firsts, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    if not ascending:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return x.take(firsts, axis), firsts, inverse.reshape(-1), counts
