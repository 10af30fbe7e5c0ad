"""A decoder at a lower precision is judged by its distributions, over steps with a real past."""

import numpy as np
import pytest

from onnxkiln.check.baseline import Baseline
from onnxkiln.check.compare import Measure, Rule, difference
from onnxkiln.check.decoding import CHUNK_LENGTH, PROMPT_LENGTH, STEPS
from onnxkiln.graph.io.read import read_model
from tests.support import decoders
from tests.support.long_decoders import BY_WHERE, masked_decoder, rotary_decoder
from tests.support.models import normal, ort_answer

LOGITS = Rule(measure=Measure.DIVERGENCE)


@pytest.mark.parametrize("spelling", [*decoders.SPELLINGS, "merged"])
def test_the_steps_are_one_generation(spelling):
    model = decoders.merged_decoder() if spelling == "merged" else decoders.decoder(spelling)
    source = Baseline(read_model(model), precision="int8")
    lengths = [x["input_ids"].shape[1] for x in source.samples]
    assert lengths == [PROMPT_LENGTH, *[1] * STEPS, CHUNK_LENGTH] and source.takes_chunks
    tokens = np.concatenate([x["input_ids"] for x in source.samples[:-1]], 1)
    extra = {name: x for name, x in source.samples[0].items() if name == "encoder_hidden_states"}
    whole = decoders.decoder_without_past(cross=bool(extra))
    expected = ort_answer(whole, decoders.step_inputs(tokens) | extra)["logits"]
    found = np.concatenate([answer.outputs["logits"] for answer in source.answers[:-1]], 1)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("mask", "takes_chunks"),
    [
        (("new", "total", "after_past"), True),
        (("new", "new", "one"), False),
        (("new", "total", "one"), False),
        (("one", "total", "total"), False),
    ],
    ids=["causal", "square", "blind to the past's length", "none"],
)
def test_chunks_are_allowed_only_if_they_give_what_the_whole_text_gives(mask, takes_chunks):
    assert Baseline(read_model(masked_decoder(*mask))).takes_chunks == takes_chunks


def test_a_wrong_chunk_and_a_wrong_long_table_fail():
    model = rotary_decoder(f"is_far = Greater(total, limit) {BY_WHERE}")
    source = Baseline(read_model(model), precision="int8")

    def judge(is_wrong):
        def run(feed):
            outputs = ort_answer(model, feed)
            shift = is_wrong(feed["input_ids"].shape[1], feed["attention_mask"].shape[1])
            return outputs | {"logits": np.roll(outputs["logits"], int(shift), -1)}

        return source.judge(run).status

    assert judge(lambda new, total: False) == "passed"
    assert judge(lambda new, total: 1 < new < total) == "failed"
    assert judge(lambda new, total: total == 300) == "failed"
    assert judge(lambda new, total: total == 301) == "failed"


def test_the_rows_of_a_window_that_hold_no_position_are_not_compared():
    model = rotary_decoder(attributes=", local_window_size = 40, sliding_window_cache = 1")
    source = Baseline(read_model(model))

    def judge(first_wrong):
        def run(feed):
            outputs = ort_answer(model, feed)
            outputs["present.1.key"][:, :, feed["attention_mask"].shape[1] + first_wrong :] = 99
            return outputs

        return source.judge(run).status

    assert (judge(0), judge(-1)) == ("passed", "failed")


def test_only_what_changes_the_distribution_counts():
    model = decoders.decoder()
    source = Baseline(read_model(model), precision="int8")

    def judge(change, **options):
        def run(feed):
            outputs = ort_answer(model, feed)
            return outputs | {"logits": change(outputs["logits"])}

        return source.judge(run, **options)

    shifted = judge(lambda logits: logits + 5, precision="int8")
    assert shifted.status == "passed" and "KL divergence" in shifted.reason
    assert judge(lambda logits: logits + 5).status == "failed"
    assert judge(lambda logits: logits + 5, precision="int8", tolerance=0.1).status == "failed"
    wrong = judge(lambda logits: np.roll(logits, 1, -1), precision="int8")
    assert wrong.status == "failed" and "same top token at 0 of" in wrong.reason


def test_a_wrong_cache_fails():
    model = decoders.decoder()

    def run(feed):
        outputs = ort_answer(model, feed)
        return outputs | {"present.1.value": np.roll(outputs["present.1.value"], 1, 2)}

    source = Baseline(read_model(model), precision="int8")
    assert "present.1.value" in source.judge(run, precision="int8").reason


def test_flat_distributions_hide_no_error():
    logits, noise = normal(8, 500) / 100, normal(8, 500, seed=1) / 100
    assert difference(logits + noise / 4, logits, LOGITS).error == pytest.approx(0.25, rel=0.05)


def test_the_divergence_is_the_usual_one():
    expected, actual = np.log(np.float32([[0.9, 0.1]])), np.log(np.float32([[0.4, 0.6]]))
    divergence = 0.9 * np.log(0.9 / 0.4) + 0.1 * np.log(0.1 / 0.6)
    detail = difference(actual, expected, LOGITS).detail
    assert f"of {divergence:.2g}," in detail and "at 0 of 1 positions" in detail
