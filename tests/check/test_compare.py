import math

import numpy as np
import pytest

from onnxkiln.check import compare
from onnxkiln.check.compare import Rule, difference, largest_error

NAN, INF = math.nan, math.inf


def error(actual, expected, dtype=np.float32, **rule):
    return difference(np.array(actual, dtype), np.array(expected, dtype), Rule(**rule)).error


def test_error_is_a_share_of_the_largest_reference_value():
    assert error([1.5, -8], [1, -8]) == 0.5 / 8


def test_a_reference_of_zeros_makes_the_error_absolute():
    assert error([0, 0], [0, 0]) == 0
    assert error([0, 0.25], [0, 0]) == 0.25


def test_nan_and_infinity_agree_only_with_themselves():
    assert error([NAN, INF, -INF, 3], [NAN, INF, -INF, 4]) == 0.25
    for actual, expected in [(NAN, 1), (1, NAN), (INF, -INF), (INF, NAN), (3e38, INF), (INF, 1)]:
        assert error([actual, 1], [expected, 1]) == INF


def test_a_mask_value_does_not_hide_errors_beside_it():
    assert error([-3e38, 3], [-3e38, 4]) == 0.25
    assert error([-1e38, 4], [-2e38, 4]) == pytest.approx(0.5)


def test_float16_differences_do_not_overflow():
    assert error([-60000], [60000], np.float16) == 2


def test_integers_count_wrong_elements_however_large_they_are():
    assert error([2**62 + 1, 5], [2**62, 5], np.int64) == 0.5
    assert error([True, True, False, False], [True, False, False, False], bool) == 0.25


def test_one_wrong_element_fails_an_exact_output():
    assert error([1, *[0] * 9999], [0] * 10000, np.int64, exact=True) == INF


def test_quantized_levels_may_all_be_off_by_one():
    assert error([199, 1], [200, 0], np.uint8) == 1 / 200


def test_strings_and_scalars_are_compared():
    assert error(["a", "b"], ["a", "c"], object) == 0.5
    assert error(3, 4) == 0.25


def test_a_wrong_shape_dtype_or_name_is_never_excused():
    empty = np.zeros((0, 3), np.float32)
    assert difference(empty, empty).error == 0
    assert "shape (3, 0) instead of (0, 3)" in difference(empty.T, empty).reason
    assert "float64 instead of float32" in difference(empty.astype(float), empty).reason
    assert largest_error({"x": empty}, {"y": empty}) == INF


def test_a_sequence_is_as_wrong_as_its_worst_item():
    items = [np.float32([100, 1]), np.float32([[4]])]
    assert difference(items, items).error == 0
    assert difference([items[0], np.float32([[3]])], items).error == 0.25
    assert difference(items[:1], items).reason == "has 1 items instead of 2"
    assert difference([items[0]] * 2, items).reason == "has shape (2,) instead of (1, 1) in item 1"
    assert difference(items[0], items).reason == "is a tensor instead of a sequence"
    assert difference(None, None).error == 0 and difference(None, items[0]).error == INF


def test_a_map_is_compared_key_by_key():
    expected = [{"cat": 0.5, "dog": 0.25}]
    assert difference([{"dog": np.float32(0.25), "cat": np.float32(0.5)}], expected).error == 0
    assert difference([{"dog": 0.5, "cat": 0.25}], expected).error == 0.5
    assert "'dog'" in difference([{"cat": 0.5}], expected).reason


def test_the_largest_value_and_the_largest_gap_may_lie_in_different_blocks(monkeypatch):
    monkeypatch.setattr(compare, "BLOCK", 2)
    assert error([2, 1, 1, 1, 8], [1, 1, 1, 1, 8]) == 1 / 8
