"""What the random operators need of the host."""

import itertools
import os
from collections.abc import Iterator

import numpy as np

from onnxkiln.base.specs import Array


def key(*, seed: float | None, state: dict[str, Iterator[int]]) -> Array:
    """A new key. With a seed, every opening of a model goes through the same series of them.

    `state` starts empty, and belongs to one node of one opened model.
    """
    if seed is None:
        return np.frombuffer(os.urandom(8), np.uint64).reshape(())
    drawn = next(state.setdefault("drawn", itertools.count()))
    bits = int(np.float64(seed).view(np.uint64))
    return np.array(_split_mix(_split_mix(bits) + drawn), np.uint64)


def _split_mix(bits: int) -> int:
    bits = (bits + 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def choose(logits: Array, fractions: Array) -> Array:
    """For each fraction, the class at that point of its row's cumulative distribution."""
    totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1, np.float64)
    chosen = np.empty(fractions.shape, np.int64)
    for row, (total, wanted) in enumerate(zip(totals, fractions, strict=True)):
        chosen[row] = np.searchsorted(total[:-1], wanted * total[-1], "right")
    return chosen


def dropout_mask(
    shape: Array, ratio: Array, *, seed: int | None, state: dict[str, np.random.RandomState]
) -> Array:
    """With a seed, the first run draws the mask that the standard's reference draws."""
    if not 0 <= ratio < 1:
        raise ValueError(f"the ratio must be at least 0 and less than 1, not {ratio}")
    if seed is None:
        generator = np.random.RandomState()
    else:
        generator = state.setdefault("generator", np.random.RandomState(seed % 2**32))
    return np.asarray(generator.uniform(0, 1, shape.tolist()) >= ratio)
