import math

import numpy as np
import pytest

from tests.support.layers import floats, layer
from tests.support.models import build
from tests.support.native import Native

COUNT = 100_000
ZEROS = {"x": np.zeros(COUNT, np.float32)}


def draw(native, inputs=ZEROS, threads=2):
    (numbers,) = native.run(inputs, threads).values()
    return numbers


def assert_distributed(numbers, cumulative):
    """Kolmogorov's test, at a level that honest numbers fail once in 10**13 times."""
    ranks = np.linspace(0, 1, len(numbers))
    assert np.abs(cumulative(np.sort(numbers)) - ranks).max() < 4 / math.sqrt(len(numbers))
    assert abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 8 / math.sqrt(len(numbers))


def test_normal_numbers_have_the_mean_and_scale_asked_for():
    numbers = draw(Native(layer("RandomNormalLike", ["N"], mean=3.0, scale=2.0)))
    assert_distributed(numbers, np.vectorize(lambda x: (1 + math.erf((x - 3) / 8**0.5)) / 2))


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (11, np.float64)])
def test_uniform_numbers_fill_their_range(code, dtype):
    numbers = draw(Native(layer("RandomUniformLike", ["N"], low=-1.0, high=3.0, dtype=code)))
    assert numbers.dtype == dtype
    assert_distributed(numbers, lambda x: (x + 1) / 4)


@pytest.mark.parametrize("op", ["RandomNormal", "RandomUniform"])
def test_every_node_and_every_run_gets_fresh_numbers(op):
    nodes = " ".join(f"{name} = {op} <shape = [2, 50]> ()" for name in "ab")
    native = Native(build(f"() => (float[2,50] a, float[2,50] b) {{ {nodes} }}"))
    drawn = [numbers.tobytes() for _ in range(2) for numbers in native.run({}).values()]
    assert len(set(drawn)) == 4


def test_a_seed_repeats_the_series_of_runs_on_any_number_of_threads():
    first, again, other = (
        Native(layer("RandomNormalLike", ["N"], seed=s)) for s in (1.0, 1.0, 2.0)
    )
    series = [draw(first, threads=1), draw(first, threads=1)]
    assert not np.array_equal(*series)
    np.testing.assert_array_equal([draw(again), draw(again)], series)
    assert not np.array_equal(draw(other), series[0])


def test_seeded_dropout_draws_a_new_mask_in_each_run():
    source = layer("Dropout", ["N"], np.float32(0.5), np.True_, seed=3)
    ones = {"x": np.ones(100, np.float32)}
    first, again = (
        [draw(each, ones).tolist() for _ in range(2)] for each in map(Native, [source] * 2)
    )
    assert first == again
    assert first[0] != first[1]


def test_coins_and_dice_follow_their_chances():
    chances = floats(0, 0.25, 0.75)
    coins = draw(Native(layer("Bernoulli", ["N", 3])), {"x": np.tile(chances, (COUNT, 1))})
    np.testing.assert_allclose(coins.mean(axis=0), chances, atol=0.02)
    logits = {"x": floats(-np.inf, 5, 5 + math.log(3))[None]}
    (dice,) = draw(Native(layer("Multinomial", [1, 3], sample_size=COUNT)), logits)
    np.testing.assert_allclose(np.bincount(dice) / COUNT, chances, atol=0.02)
