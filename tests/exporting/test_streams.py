"""A library's streams give what Python's give, to the last bit."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import onnxkiln
from onnxkiln.exporting.binding import CallFailed
from tests.support import decoders
from tests.support.decoders import step_inputs
from tests.support.exports import assert_identical, compile_c, opened, under_valgrind
from tests.support.models import build, normal

pytestmark = pytest.mark.system

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 90))


class Both:
    """A stream in the library and one in Python, which take the same steps."""

    def __init__(self, source, folder, cpu="x86-64-v3", **options):
        self.made = onnxkiln.export(source, folder, "decoder", cpu=cpu, **options)
        self.model, self.handle = opened(self.made), ctypes.c_void_p()
        self.model.call("kiln_stream_open", self.model.handle, ctypes.byref(self.handle))
        self.python = onnxkiln.load(source, target="native", cpu=cpu, **options).stream()

    def in_library(self, inputs):
        return self.model.answer("kiln_stream_run", self.handle, inputs)

    def step(self, inputs):
        assert_identical(self.in_library(inputs), self.python.run(inputs))
        assert self.model.c.kiln_stream_length(self.handle) == self.python.length

    def rewind(self, positions):
        self.model.call("kiln_stream_rewind", self.handle, ctypes.c_int64(positions))
        self.python.rewind(positions)


def test_a_decoder_appends_in_place_and_leaks_nothing(tmp_path):
    both = Both(decoders.decoder(), tmp_path)
    assert "append_in_place" in {rewrite.name for rewrite in both.made.rewrites}
    for start, stop in [(0, 5), (5, 6), (6, 40), (40, 41)]:
        both.step(step_inputs(TOKENS[:, start:stop], start))
    with pytest.raises(CallFailed, match="is 999, outside an axis"):
        both.in_library(step_inputs([[999], [1]], 41))
    both.rewind(30)
    both.step(step_inputs(TOKENS[:, 11:90], 11))
    program = compile_c(Path(__file__).with_name("stream_test.c"), tmp_path / "test", both.made)
    assert under_valgrind(program, both.made.weights) == ""


def test_a_merged_decoder_in_int8_halves_the_encoders_keys_and_its_own(tmp_path):
    both = Both(decoders.merged_decoder(), tmp_path, "native", precision="int8", tolerance=1.0)
    encoded = {"encoder_hidden_states": normal(2, 7, decoders.WIDTH)}
    for start, stop in [(0, 3), (3, 4), (4, 5), (5, 50)]:
        branch = {"use_cache_branch": np.array([start > 0])}
        both.step(step_inputs(TOKENS[:, start:stop], start) | encoded | branch)
    state = both.python.state()
    assert any("encoder" in name for name in state)
    assert all(x.any() and np.array_equal(x, x.astype(np.float16)) for x in state.values())


def test_a_state_that_became_empty_is_empty(tmp_path):
    both, first = Both(decoders.framer(), tmp_path), {"buffer": np.zeros(0, np.float32)}
    both.in_library(first | {"x": np.float32([1, 2, 3, 4, 5, 6])})
    both.in_library({"x": np.float32([7, 8])})
    assert both.in_library({"x": np.float32([9, 8, 7, 6])})["frames"].tolist() == [[9, 8, 7, 6]]


def test_recurrent_state_starts_as_given_and_cannot_rewind(tmp_path):
    source = build(
        """(float[?,3] x, float[2,?,3] state) => (float[2,?,3] stateN, float[?,3] y) {
            summed = Add(state, x)
            stateN = Tanh(summed)
            y = ReduceMax<axes = [0], keepdims = 0>(stateN)
        }"""
    )
    both, x, first = Both(source, tmp_path), {"x": normal(4, 3)}, {"state": normal(2, 4, 3)}
    both.python.reset(first)
    assert_identical(both.in_library(x | first), both.python.run(x))
    both.step(x)
    with pytest.raises(CallFailed, match="is state, which the stream feeds itself"):
        both.in_library(x | first)
    with pytest.raises(CallFailed, match='replaces the state "state"'):
        both.rewind(1)
    both.model.call("kiln_stream_open", both.model.handle, ctypes.byref(both.handle))
    both.python.reset()
    both.step(x)
