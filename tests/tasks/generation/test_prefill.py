"""However a text is cut into steps, the tokens are those of runs over the whole text."""

import pytest

from onnxkiln import Generator
from onnxkiln.base.decoder import CHUNK, DecoderSpec, InputRole
from tests.support.decoders import export_folder
from tests.support.long_decoders import (
    BY_IF,
    greedy_without_a_cache,
    masked_decoder,
    prompt_of,
    rotary_decoder,
)

TARGETS = ["native", pytest.param("ort", marks=pytest.mark.slow)]


def continues_as(whole, model, folder, target, lengths):
    files = {"model.onnx": model, "config.json": None, "tokenizer.json": None}
    with Generator(export_folder(folder, files), target=target) as generator:
        assert generator.report.check.status == "passed" and not generator.report.check.unseen
        for prompt in map(prompt_of, lengths):
            found = [token.id for token in generator.generate(prompt, 12, stop=())]
            assert found == greedy_without_a_cache(whole, prompt, 12), len(prompt)


@pytest.mark.parametrize("target", TARGETS)
def test_a_text_takes_the_rotary_table_for_its_whole_length(target, tmp_path):
    model = rotary_decoder(BY_IF)
    continues_as(model, model, tmp_path, target, [294, 300, 301, 600])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_decoder_that_masks_only_a_first_step_gets_its_whole_prompt(target, tmp_path):
    model = masked_decoder("new", "new", "one")
    continues_as(model, model, tmp_path, target, [CHUNK + 44])


@pytest.mark.parametrize("target", TARGETS)
def test_a_sliding_window_cache_gives_what_a_full_cache_gives(target, tmp_path):
    window = ", local_window_size = 30"
    model = rotary_decoder(attributes=window + ", sliding_window_cache = 1")
    continues_as(rotary_decoder(attributes=window), model, tmp_path, target, [5, 25, CHUNK + 9])


def steps_of(prompt, generated, **fields):
    decoder = DecoderSpec({"ids": InputRole.TOKENS}, "logits", 9, {"present": "past"}, **fields)
    steps, fed = [], 0
    for known in range(prompt, prompt + generated):
        while fed < known:
            span = decoder.span(known, fed)
            steps.append((span.start, fed := span.stop))
    return steps


def test_a_prompt_is_cut_into_chunks_only_as_far_as_the_decoder_allows():
    assert steps_of(600, 2, takes_chunks=True) == [(0, 256), (256, 512), (512, 600), (600, 601)]
    assert steps_of(600, 2) == [(0, 600), (600, 601)]
    assert steps_of(600, 2, takes_chunks=True, longest_chunked=599) == [(0, 600), (600, 601)]
    assert steps_of(2, 2, takes_one_token=True) == [(0, 1), (1, 2), (2, 3)]


def test_the_past_is_computed_again_once_at_each_limit():
    limited = {"takes_chunks": True, "length_limits": [300]}
    assert steps_of(600, 1, **limited) == [(0, 301), (301, 557), (557, 600)]
    assert steps_of(299, 4, **limited) == [(0, 256), (256, 299), (299, 300), (0, 301), (301, 302)]
