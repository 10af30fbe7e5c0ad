"""Sampling draws from the distribution that a plain sort would give."""

import numpy as np
import pytest

from onnxkiln import ModelError
from onnxkiln.tasks.generation.sampling import Sampler
from tests.support.models import normal

DRAWS = 2000


def probabilities(logits, temperature, top_k, top_p):
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    before = (weights.cumsum() - weights) / weights.sum()
    kept = before < (top_p or 1)
    result = np.zeros(len(logits))
    result[order[kept]] = weights[kept] / weights[kept].sum()
    return result


@pytest.mark.parametrize("spread", [0, 1, 4])
@pytest.mark.parametrize(
    "options", [(1.0, None, None), (0.7, 5, None), (2.0, None, 0.6), (1.0, 20, 0.5), (1.0, 9999, 1)]
)
def test_draws_follow_the_distribution(options, spread):
    logits = normal(1000) * spread
    logits[::7] = -np.inf
    sampler, expected = Sampler(*options, seed=1), probabilities(logits, *options)
    counts = np.bincount([sampler.choose(logits) for _ in range(DRAWS)], minlength=len(logits))
    assert not counts[expected == 0].any()
    assert np.abs((counts / DRAWS - expected).cumsum()).max() < 0.04


@pytest.mark.parametrize(
    "options", [(0, 5, 0.5), (1e-20, None, None), (9, 1, None), (9, None, 1e-9)]
)
def test_the_limits_are_greedy(options):
    logits = normal(1000)
    assert Sampler(*options, seed=None).choose(logits) == logits.argmax()


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ModelError, match="greatest logit is nan"):
        Sampler(0, None, None, None).choose(np.array([1, np.nan], np.float32))
