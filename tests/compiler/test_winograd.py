"""Winograd's convolution rounds differently, but an output depends only on its own window."""

import numpy as np
import pytest

from tests.support.models import normal, ort_answer
from tests.support.native import RUNNABLE_CPUS, Native
from tests.support.operators import graph

pytestmark = pytest.mark.usefixtures("guard_pages")

LEARNED = normal(50, 49, 3, 3) / 21


def convolution(weights):
    return graph("float[N,49,H,W] x", "y = Conv <pads=[1,1,1,0]> (x, w)", {"w": weights})


@pytest.fixture(scope="module", params=RUNNABLE_CPUS)
def learned(request):
    return Native(convolution(LEARNED), request.param)


def mask():
    x = np.ones((2, 49, 18, 23), np.float32)
    x[0, :, 5:14, 9:] = x[1, 3, :7, :6] = 0
    return x


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -9999, -1e20, np.finfo(np.float32).min])
def test_an_outlier_reaches_only_the_windows_that_hold_it(learned, outlier):
    x = normal(2, 49, 18, 23)
    x[0, 0, 13, 13] = x[0, 48, 0, 0] = x[1, 20, 17, 22] = x[1, 5, 4, 3] = outlier
    assert "winograd" in learned.kernels({"x": x})
    expected = ort_answer(convolution(LEARNED), {"x": x})["y"]
    np.testing.assert_allclose(learned.run({"x": x})["y"], expected, rtol=1e-4, atol=1e-4)


def test_a_window_of_zeros_gives_exactly_zero(learned):
    expected = ort_answer(convolution(LEARNED), {"x": mask()})["y"] == 0
    assert expected.any()
    np.testing.assert_array_equal(learned.run({"x": mask()})["y"] == 0, expected)


def test_an_outlier_changes_no_bit_of_another_image(learned):
    x = normal(2, 49, 9, 12)
    alone = learned.run({"x": x[:1]})["y"]
    x[1, 0, 4, 4] = np.nan
    np.testing.assert_array_equal(learned.run({"x": x})["y"][:1], alone)


@pytest.mark.parametrize(
    "weights",
    [
        np.ones_like(LEARNED),
        np.rint(LEARNED * 9000),
        np.rint(LEARNED * 400) / 64,
        np.eye(50, 49, dtype=np.float32)[..., None, None] * normal(50, 49, 1, 1) * np.eye(3)[1],
    ],
    ids=["ones", "whole", "fixed point", "sparse"],
)
def test_weights_that_count_give_exact_sums(weights):
    model = convolution(weights.astype(np.float32))
    expected = ort_answer(model, {"x": mask()})["y"]
    np.testing.assert_array_equal(Native(model).run({"x": mask()})["y"], expected)


def test_a_count_that_is_divided_stays_exact():
    body = "count = Conv(x, w) share = Div(count, all) y = Floor(share)"
    model = graph("float[N,49,H,W] x", body, {"w": np.ones_like(LEARNED), "all": 441.0})
    expected = ort_answer(model, {"x": mask()})["y"]
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(Native(model).run({"x": mask()})["y"], expected)


def test_one_filter_that_counts_among_learned_ones_is_exact():
    weights = LEARNED.copy()
    weights[0] = 1
    model, inputs = convolution(weights), {"x": mask()}
    counts = Native(model).run(inputs)["y"][:, 0]
    np.testing.assert_array_equal(counts, ort_answer(model, inputs)["y"][:, 0])
