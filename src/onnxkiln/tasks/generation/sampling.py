"""Chooses a token from logits. It avoids sorting the whole vocabulary, which is slow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.options import checked_count
from onnxkiln.base.specs import Array

_NUMBER = (int, float, np.integer, np.floating)
_BLOCK = 256
# exp of less would be a denormal, which is slow, and far too small ever to be drawn.
_LEAST_EXPONENT = -80.0


class Sampler:
    """Greedy at temperature 0. Otherwise it draws one random number for each token.

    `top_k`, `top_p` and `min_p` apply in that order. Setting `drawn` back repeats the draws.
    """

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        min_p: float | None = None,
    ) -> None:
        if not (isinstance(temperature, _NUMBER) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number, 0 or more, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, _NUMBER) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if min_p is not None and not (isinstance(min_p, _NUMBER) and 0 <= min_p <= 1):
            raise InputError(f"min_p must be from 0 to 1, not {min_p!r}")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}")
        self._top_k: int | None = None if top_k is None else checked_count("top_k", top_k)
        self._top_p: float | None = None if top_p in (None, 1) else top_p
        self._min_p = min_p
        self._scale: float | None = min(1 / float(temperature), 1e30) if temperature else None
        self._seed = np.random.SeedSequence(seed)
        self._uniforms: Array = np.empty(0)
        self.drawn = 0

    def choose(self, logits: Array) -> int:
        logits = scores = logits.astype(np.float32, copy=False)
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            raise ModelError(f"the model's greatest logit is {peak}, so no token can be chosen")
        if self._scale is None:
            return best
        tokens = None
        if self._top_k is not None and self._top_k < len(logits):
            tokens = _greatest(logits, self._top_k)
            logits = logits[tokens]
        weights = logits - peak
        np.maximum(weights, _LEAST_EXPONENT / self._scale, out=weights)
        weights *= self._scale
        np.exp(weights, out=weights)
        if self._top_p is not None:
            kept = _nucleus(weights, self._top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        if self._min_p:  # The greatest weight is 1.
            kept = np.flatnonzero(weights >= self._min_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        index = _draw(weights, self._next_uniform())
        token = index if tokens is None else int(tokens[index])
        return (
            token if scores[token] > -math.inf else best
        )  # A banned token still has a tiny weight.

    def _next_uniform(self) -> float:
        if self.drawn >= len(self._uniforms):
            self._uniforms = np.random.default_rng(self._seed).random(2 * self.drawn + 256)
        self.drawn += 1
        return float(self._uniforms[self.drawn - 1])


class Logprobs(NamedTuple):
    chosen: float
    top: Sequence[tuple[int, float]]  # The likeliest tokens, the likeliest first.


def logprobs_of(logits: Array, token: int, count: int) -> Logprobs:
    """Natural logarithms of probabilities, in the softmax of these logits."""
    logits = logits.astype(np.float32, copy=False)
    peak = float(logits.max())
    log_total = peak + math.log(np.exp(np.maximum(logits - peak, _LEAST_EXPONENT)).sum())
    top = _greatest(logits, min(count, len(logits))).tolist() if count else []
    top.sort(key=lambda other: -logits[other])
    return Logprobs(
        float(logits[token]) - log_total, [(n, float(logits[n]) - log_total) for n in top]
    )


def _greatest(values: Array, count: int) -> Array:
    """The indices of the `count` greatest values. Of equal ones, the first are taken."""
    width = 8 * count
    if len(values) >= 4 * width:  # The maxima of columns give a bound that few values reach.
        columns = values[: len(values) // width * width].reshape(-1, width).max(axis=0)
    else:
        columns = values
    return _first_reaching(values, np.partition(columns, -count)[-count], count)


def _first_reaching(values: Array, bound: float, count: int) -> Array:
    candidates = np.flatnonzero(values >= bound)
    if len(candidates) == count:
        return candidates
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _nucleus(weights: Array, share: float) -> Array:
    """The indices of the fewest weights that make up `share` of the total."""
    total = float(weights.sum())
    wanted = share * total
    # Everything below the second bound sums to less than what may be left out.
    for bound in (1e-3, (total - wanted) / len(weights)):
        candidates = np.flatnonzero(weights >= min(bound, 1.0))
        heavy = weights[candidates]
        if heavy.sum() >= wanted:
            break
    falling = np.sort(heavy)[::-1]
    count = min(int(np.searchsorted(falling.cumsum(dtype=np.float64), wanted)) + 1, len(falling))
    return candidates[_first_reaching(heavy, falling[count - 1], count)]


def _draw(weights: Array, uniform: float) -> int:
    """Find the block that the draw falls in, and then its place in that block."""
    whole = len(weights) // _BLOCK * _BLOCK
    sums = np.append(np.einsum("ij->i", weights[:whole].reshape(-1, _BLOCK)), weights[whole:].sum())
    ends = sums.cumsum(dtype=np.float64)
    point = uniform * ends[-1]
    block = int(np.searchsorted(ends, point, side="right"))
    inside = weights[block * _BLOCK :][:_BLOCK].cumsum(dtype=np.float64)
    share = (ends[block] - point) / sums[block]
    return block * _BLOCK + int(np.searchsorted(inside, (1 - share) * inside[-1]))
