"""KV caches with a sliding window, which stop growing and still give the same bits."""

import functools

import numpy as np
import pytest

from onnxkiln import InputError
from tests.support.long_decoders import HEAD, WORDS, rotary_decoder, window_decoder
from tests.support.models import assert_close, ort_answer
from tests.support.native import Native
from tests.support.stepper import Stepper

pytestmark = pytest.mark.usefixtures("guard_pages")

WINDOW = ", local_window_size = 30"
TOKENS = np.random.default_rng(0).integers(0, WORDS, (2, 690))
MODELS = {
    "mask": window_decoder(),
    "attribute and sinks": rotary_decoder(attributes=WINDOW, sinks=True),
    "bounded": rotary_decoder(attributes=WINDOW + ", sliding_window_cache = 1"),
}
FROM_A_TABLE = """known = Range(zero, window, one)
    first = Unsqueeze(past, zero_axis)  end = Unsqueeze(total, zero_axis)
    listed = Slice(known, first, end)  own = Unsqueeze(listed, axis)
    near = LessOrEqual(keys, own)"""
CACHES = [f"past.{layer}.{part}" for layer in range(2) for part in ("key", "value")]


@functools.cache
def _compiled(spelling):
    return Stepper(MODELS[spelling], max_rewind=10)


def new_stepper(spelling):
    stepper = _compiled(spelling)
    stepper.state.reset({})
    return stepper


def inputs(start, stop):
    return {"input_ids": TOKENS[:, start:stop], "attention_mask": np.ones((2, stop), np.int64)}


def read(stepper, *ends):
    starts = [stepper.state.length, *ends]
    return np.concatenate(
        [stepper.step(inputs(*x))["logits"] for x in zip(starts, ends, strict=False)], 1
    )


@functools.cache
def expected(spelling):
    """ONNX Runtime's outputs for the whole text in one run."""
    empty = np.zeros((2, 2, 30 * (spelling == "bounded"), HEAD), np.float32)
    return ort_answer(MODELS[spelling], inputs(0, 690) | dict.fromkeys(CACHES, empty))


@pytest.mark.parametrize("spelling", MODELS)
def test_the_cache_stops_growing_and_any_cuts_give_the_same_bits(spelling):
    whole = read(new_stepper(spelling), 690)
    assert_close({"logits": whole}, {"logits": expected(spelling)["logits"]}, 1e-3)
    for ends in ([5, 90, 200, *range(201, 690, 7), 690], [250, *range(370, 400), 640, 641, 690]):
        stepper = new_stepper(spelling)
        np.testing.assert_array_equal(read(stepper, *ends), whole)
        assert stepper.state.length == 690
        assert {x.shape[2] for x in stepper.state._native.buffers().values()} == {400}


@pytest.mark.parametrize("spelling", MODELS)
def test_it_slides_in_place_and_rewinds_only_as_far_as_it_kept(spelling):
    stepper = new_stepper(spelling)
    state, logits = stepper.state, read(stepper, 250, 399)
    address, before = state._native.buffers()[CACHES[0]].ctypes.data, state.checkpoint()
    later = read(stepper, 420)
    assert state._native.buffers()[CACHES[0]].ctypes.data == address
    stepper.state = state = before  # The window slid under it.
    with pytest.raises(InputError, match="has moved on, and the stream can rewind only 81"):
        state.rewind(82)
    stepper.state = state.fork(without=81)
    again = read(stepper, 399, 420)
    np.testing.assert_array_equal(again, np.concatenate([logits[:, 318:], later], 1))


@pytest.mark.parametrize("spelling", ["mask", "bounded"])
def test_the_state_is_in_the_models_own_form_and_starts_another_stream(spelling):
    stepper = new_stepper(spelling)
    read(stepper, 250, 500, 600)
    state = {name: x.copy() for name, x in stepper.state.arrays().items()}
    logits = read(stepper, 601, 690)
    for name, cache in stepper.state.arrays().items():
        present = expected(spelling)[name.replace("past", "present")]
        assert cache.shape == present.shape
        assert_close({name: cache[:, :, -30:]}, {name: present[:, :, -30:]}, 1e-3)
    stepper.state.reset(state)
    steps = [stepper.step(inputs(*span))["logits"] for span in ((600, 601), (601, 690))]
    np.testing.assert_array_equal(np.concatenate(steps, 1), logits)


@pytest.mark.parametrize("length", [20, 450])
def test_a_bounded_cache_passes_through_the_ordinary_entry_point(length):
    stepper = new_stepper("bounded")
    read(stepper, length // 2, length)
    logits = [stepper.step(inputs(length, length + 1), in_place=False)["logits"]]
    logits.append(read(stepper, length + 40))
    wanted = expected("bounded")["logits"][:, length : length + 40]
    assert_close({"logits": np.concatenate(logits, 1)}, {"logits": wanted}, 1e-3)


def test_a_step_whose_mask_leaves_the_window_is_refused():
    stepper = new_stepper("mask")
    read(stepper, 250, 500)
    padded = inputs(500, 501)
    padded["attention_mask"][1, 400:] = 0  # The query now weighs every key alike.
    with pytest.raises(InputError, match="does not keep this step within the sliding window"):
        stepper.step(padded)
    assert stepper.state.has_lost_inputs and stepper.state.length == 500


def test_a_mask_that_looks_further_back_for_some_inputs_is_guarded():
    near = """firsts = ReduceMin(input_ids)  reach = Mul(firsts, limit)  wide = Add(window, reach)
        edge = Sub(queries, wide)  near = Greater(keys, edge)"""
    stepper = Stepper(window_decoder(near))
    assert stepper.in_place.window.size == 30
    stepper.step(inputs(0, 200))
    step = inputs(200, 201) | {"input_ids": np.ones((2, 1), np.int64)}
    with pytest.raises(InputError, match="does not keep this step within the sliding window"):
        stepper.step(step)
    wanted = ort_answer(window_decoder(near), step | stepper.state.arrays())["logits"]
    assert_close(stepper.step(step, in_place=False), {"logits": wanted}, 1e-3)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (window_decoder(low="low"), "too weak"),
        (
            window_decoder("a = Div(keys, window)  b = Div(queries, window)  near = Equal(a, b)"),
            None,
        ),
        (window_decoder(FROM_A_TABLE), None),
    ],
    ids=["a mask of -1e9", "attention within blocks", "a table that a long text outgrows"],
)
def test_what_is_no_window_keeps_its_whole_cache(model, reason):
    compilation = Native(model).compilation
    assert compilation.in_place.window is None
    reasons = [each.reason for each in compilation.rewrites if each.name == "sliding_window"]
    assert [reason in each for each in reasons] == [True, True] * bool(reason)
