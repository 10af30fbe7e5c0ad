"""What a program keeps between runs."""

import ctypes
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from onnxkiln import InputError
from onnxkiln.engine.abi import RUNS_BETWEEN_TRIMS, Host
from tests.support.models import build, normal
from tests.support.native import Native, request

WIDTH = 4096
UP, DOWN = normal(2, WIDTH), normal(WIDTH, 2) / 64
SMALL, LARGE = normal(3, 2), normal(4096, 2)
LARGE_BYTES = len(LARGE) * WIDTH * 4
NO_MEMORY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda _: 0)


@pytest.fixture
def native():
    text = "(float[N,2] x) => (float[N,2] y) { a = MatMul(x, up) b = Relu(a) y = MatMul(b, down) }"
    native = Native(build(text, {"up": UP, "down": DOWN}))
    assert_answers(native, SMALL)
    return native


def assert_answers(native, x):
    wanted = np.maximum(x[-3:] @ UP, 0) @ DOWN
    np.testing.assert_allclose(native.run({"x": x})["y"][-3:], wanted, atol=1e-4)


@contextmanager
def host_word(native, word, value):
    words = native.program._runtime.host_words
    usual, words[word] = words[word], value
    try:
        yield
    finally:
        words[word] = usual


def resident():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("limit", [None, 2**30])
def test_a_burst_of_large_requests_is_forgotten(native, limit):
    before = resident()
    native.program.run_many([request({"x": LARGE})] * 4, 2)
    assert resident() - before > 3 * LARGE_BYTES
    for _ in range(2 * RUNS_BETWEEN_TRIMS):
        native.program.run(request({"x": SMALL}, memory_limit=limit), 2)
    assert resident() - before < LARGE_BYTES / 2
    assert_answers(native, SMALL)
    assert_answers(native, LARGE)


def test_an_arena_that_is_needed_now_and_then_is_kept(native):
    assert_answers(native, LARGE)
    with host_word(native, Host.ALLOCATE, ctypes.cast(NO_MEMORY, ctypes.c_void_p).value):
        for run in range(4 * RUNS_BETWEEN_TRIMS):
            assert_answers(native, SMALL if run % (RUNS_BETWEEN_TRIMS - 1) else LARGE)


def test_a_run_that_gets_no_memory_fails_alone(native):
    with (
        host_word(native, Host.ALLOCATE, ctypes.cast(NO_MEMORY, ctypes.c_void_p).value),
        pytest.raises(InputError, match="no memory for an arena"),
    ):
        native.run({"x": LARGE})
    assert_answers(native, SMALL)


def test_a_huge_arena_goes_with_its_run(native):
    before = resident()
    with host_word(native, Host.MEMORY, 8 * LARGE_BYTES):
        assert_answers(native, LARGE)
    assert resident() - before < LARGE_BYTES / 2
    assert_answers(native, SMALL)


def test_one_large_request_a_batch_needs_one_large_arena(native):
    before = resident()
    for place in range(6):
        batch = [LARGE if number == place else SMALL for number in range(6)]
        answers = native.program.run_many([request({"x": x}) for x in batch], 2)
        assert [len(answer["y"]) for answer in answers] == list(map(len, batch))
    assert resident() - before < 2 * LARGE_BYTES
