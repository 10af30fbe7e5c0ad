"""The entry point that appends to keys and values in place, in every spelling."""

import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.base.runner import Request
from tests.support import decoders
from tests.support.decoders import logits_of, step_inputs
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import Native
from tests.support.stepper import Stepper

pytestmark = pytest.mark.usefixtures("guard_pages")

TOKENS = np.random.default_rng(1).integers(0, 256, (2, 70))
LOGITS = logits_of(TOKENS)


@pytest.mark.parametrize("spelling", decoders.SPELLINGS)
def test_steps_append_in_place_and_can_keep_the_last_logits_only(spelling):
    stepper = Stepper(decoders.decoder(spelling))
    for start, stop, rows in ((0, 7, 99), (7, 8, 1), (8, 9, 1), (9, 60, 2), (60, 70, 1)):
        answer = stepper.step(step_inputs(TOKENS[:, start:stop], start), rows)
        assert_close(answer, {"logits": LOGITS[:, start:stop][:, -rows:]})


@pytest.mark.parametrize(("spelling", "precision"), [("concat", "int8"), ("grouped", "f32")])
def test_a_position_gets_the_same_bits_however_the_text_is_cut_into_steps(spelling, precision):
    stepper = Stepper(decoders.decoder(spelling), precision)
    tokens = np.random.default_rng(2).integers(0, 256, (1, 230))

    def logits(*sizes):
        stepper.state.reset({})
        ends = np.cumsum(sizes)
        steps = (
            step_inputs(tokens[:, end - n : end], end - n)
            for n, end in zip(sizes, ends, strict=True)
        )
        return np.concatenate([stepper.step(step)["logits"] for step in steps], 1)

    whole = logits(230)
    for sizes in ([1] * 230, [2, 5, 8, 9, 70, 3, 1, 91, 7, 34]):
        np.testing.assert_array_equal(logits(*sizes), whole)


def test_a_step_computes_no_more_than_it_must_and_moves_nothing_old():
    stepper = Stepper(decoders.decoder("grouped"))
    stepper.step(step_inputs(TOKENS[:, :40]))
    before = stepper.state.arrays()

    def flops(rows):
        step = Request(step_inputs(TOKENS[:, 40:50], 40))
        steps = stepper.native.program.profile(stepper.state.request(step, rows), 1)
        return sum(step.flops for step in steps if step.operator == "MatMul")

    width = decoders.WIDTH  # The head, and the two products after the last attention.
    assert flops(10) - flops(1) == 2 * 9 * 2 * width * (decoders.VOCABULARY + 2 * width)
    stepper.step(step_inputs(TOKENS[:, 40:41], 40))
    for name, after in stepper.state.arrays().items():
        assert after.ctypes.data == before[name].ctypes.data


def test_padding_is_left_to_the_ordinary_entry_point():
    stepper, inputs = Stepper(decoders.decoder("grouped")), step_inputs(TOKENS[:, :6])
    inputs["attention_mask"][1, 4:] = 0
    with pytest.raises(InputError, match="padding"):
        stepper.step(inputs)
    logits = stepper.step(inputs, in_place=False)["logits"]
    assert_close({"logits": logits[:, :4]}, {"logits": LOGITS[:, :4]})


def test_a_merged_decoder_appends_in_its_branch_with_a_past():
    encoded = {"encoder_hidden_states": normal(2, 3, decoders.WIDTH)}
    whole = decoders.decoder_without_past(cross=True)
    expected = ort_answer(whole, step_inputs(TOKENS[:, :5]) | encoded)["logits"]
    stepper = Stepper(decoders.merged_decoder())
    first = step_inputs(TOKENS[:, :3]) | encoded | {"use_cache_branch": [False]}
    with pytest.raises(InputError, match="appends nothing"):
        stepper.step(first)
    stepper.step(first, in_place=False)
    for at in (3, 4):
        later = step_inputs(TOKENS[:, at : at + 1], at) | encoded | {"use_cache_branch": [True]}
        assert_close(stepper.step(later), {"logits": expected[:, at : at + 1]})


def test_a_lower_precision_keeps_the_cache_in_16_bits():
    stepper = Stepper(decoders.decoder(), "int8")
    assert set(stepper.in_place.dtypes.values()) == {"float16"}
    whole = stepper.step(step_inputs(TOKENS[:, :9]), in_place=False)["logits"]
    stepper.state.rewind(3)
    for at in (6, 7, 8):
        answer = stepper.step(step_inputs(TOKENS[:, at : at + 1], at))
        assert_close(answer, {"logits": whole[:, at : at + 1]}, 0.05)


def test_a_lower_precision_keeps_the_encoders_keys_in_16_bits_between_steps_in_place():
    encoded = {"encoder_hidden_states": normal(2, 7, decoders.WIDTH)}
    whole = decoders.decoder_without_past(cross=True)
    expected = ort_answer(whole, step_inputs(TOKENS[:, :5]) | encoded)["logits"]
    stepper = Stepper(decoders.merged_decoder(), "int8")
    for at, in_place in enumerate([False, True, True, False, True]):
        step = step_inputs(TOKENS[:, at : at + 1], at) | encoded | {"use_cache_branch": [at > 0]}
        answer = stepper.step(step, in_place=in_place)
        assert_close({"logits": answer["logits"]}, {"logits": expected[:, at : at + 1]}, 0.05)
        types = {x.dtype.name for name, x in stepper.state.arrays().items() if "encoder" in name}
        assert types == {"float16" if in_place else "float32"}


def test_a_cache_of_halves_behind_casts_with_any_names():
    stepper = Stepper(
        build("""(float[N,3] x, float[P,3] memory) => (float[3] y, float[T,3] grown) {
            old = Cast<to = 10>(memory)
            new = Cast<to = 10>(x)
            both = Concat<axis = 0>(old, new)
            grown = Cast<to = 1>(both)
            y = ReduceMax<axes = [0], keepdims = 0>(grown)
        }""")
    )
    x = normal(9, 3).astype(np.float16).astype(np.float32)
    for start, stop in ((0, 2), (2, 3), (3, 9)):
        assert_close(stepper.step({"x": x[start:stop]}), {"y": x[:stop].max(0)})
    assert_close(stepper.state.arrays(), {"memory": x})


def test_an_append_that_cannot_be_in_place_is_declined():
    native = Native(
        build("""(float[N] x, float[P] past) => (float[T] present) {
            present = Concat<axis = 0>(past, x, x)
        }""")
    )
    assert native.compilation.in_place is None
    [reason] = (
        each.reason for each in native.compilation.rewrites if each.name == "append_in_place"
    )
    assert "number of new positions" in reason
