"""A depthwise convolution and the products around it, run line by line as one kernel."""

import numpy as np
import pytest

from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, Native, agrees, request

pytestmark = pytest.mark.usefixtures("guard_pages")

EXPAND = "e = Conv(x, widen) wide = Relu(e)"
PROJECT = "y = Conv(apart, narrow)"


def block(window="pads = [1, 1, 1, 1]", size=3, first=EXPAND, last=PROJECT, outputs=""):
    return build(
        f"""(float[N,9,H,W] x) => (float[N,?,?,?] y {outputs}) {{
            {first}
            d = Conv <group = 40, {window}> (wide, own, bias) apart = Tanh(d)
            {last}
        }}""",
        {
            "widen": normal(40, 9, 1, 1) / 3,
            "stem": normal(40, 9, 3, 3) / 9,
            "own": normal(40, 1, size, size) / size,
            "bias": normal(40),
            "narrow": normal(9, 40, 1, 1) / 6,
        },
    )


def images(*shapes):
    return [{"x": normal(count, 9, height, width)} for count, height, width in shapes]


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(
    ("window", "size"),
    [
        ("pads = [1, 1, 1, 1]", 3),
        ("pads = [0, 0, 1, 1], strides = [2, 2]", 3),
        ("pads = [4, 2, 3, 2], dilations = [2, 1]", 5),
        ("pads = [3, 0, 3, 0], strides = [3, 1]", 2),
    ],
)
def test_expand_depthwise_and_project_are_one_kernel(cpu, window, size):
    feeds = images((2, 37, 23), (3, 2, 2), (1, 64, 5), (0, 4, 4))
    native = agrees(block(window, size), *feeds, cpu=cpu)
    assert [kernel for kernel in native.kernels(feeds[0]) if kernel != "map"] == ["chain"]


@pytest.mark.parametrize(
    "changes",
    [
        {"last": "p = Conv(apart, narrow) y = Add(p, x)"},
        {"first": "wide = Conv <pads = [1, 1, 1, 1]> (x, stem)"},
        {"last": "y = Neg(apart)"},
        {"outputs": ", float[N,40,H,W] wide"},
        {"outputs": ", float[N,40,H,W] apart"},
        {"last": "m = GlobalAveragePool(apart) s = Mul(apart, m) y = Conv(s, narrow)"},
    ],
    ids=["residual", "stem", "no projection", "wide is read", "apart is read", "excitation"],
)
def test_other_readers_get_whole_tensors(changes):
    agrees(block(**changes), *images((2, 19, 21), (1, 1, 1)))


def test_lines_too_long_for_scratch_memory_are_right_too():
    agrees(block(), *images((1, 6, 9000)))


def test_the_answer_does_not_depend_on_threads_or_batch_mates():
    native, feeds = Native(block()), images((1, 90, 70), (2, 33, 50))
    together = native.program.run_many([*map(request, feeds)], 3)
    for feed, answer in zip(feeds, together, strict=True):
        np.testing.assert_array_equal(answer["y"], native.run(feed, threads=1)["y"])
