"""A decoder at a lower precision is judged by its distributions, over steps with a real past."""

import numpy as np
import pytest

from onnxkiln.check.baseline import Baseline
from onnxkiln.check.compare import Measure, Rule, difference
from onnxkiln.check.decoding import PROMPT_LENGTH, STEPS
from onnxkiln.graph.io.read import read_model
from tests.support import decoders
from tests.support.models import normal, ort_answer

LOGITS = Rule(measure=Measure.DIVERGENCE)


@pytest.mark.parametrize("spelling", [*decoders.SPELLINGS, "merged"])
def test_the_steps_are_one_generation(spelling):
    model = decoders.merged_decoder() if spelling == "merged" else decoders.decoder(spelling)
    source = Baseline(read_model(model), precision="int8")
    assert [x["input_ids"].shape[1] for x in source.samples] == [PROMPT_LENGTH, *[1] * STEPS]
    tokens = np.concatenate([x["input_ids"] for x in source.samples], 1)
    extra = {name: x for name, x in source.samples[0].items() if name == "encoder_hidden_states"}
    whole = decoders.decoder_without_past(cross=bool(extra))
    expected = ort_answer(whole, decoders.step_inputs(tokens) | extra)["logits"]
    found = np.concatenate([answer.outputs["logits"] for answer in source.answers], 1)
    np.testing.assert_allclose(found, expected, atol=1e-3)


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
