"""A decoder with a sliding window generates in bounded memory, and still saves work."""

import numpy as np
import pytest

from onnxkiln import Generator, InputError
from onnxkiln.runtime.stream import state_bytes
from tests.support import decoders
from tests.support.long_decoders import greedy_without_a_cache, prompt_of, window_decoder

MEMORY = 400_000  # Without a window, that holds 780 positions.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {"model.onnx": window_decoder(), "config.json": {}, "tokenizer.json": None}
    return decoders.export_folder(tmp_path_factory.mktemp("window"), files)


def answer(generator, prompt, count):
    tokens = generator.generate(prompt, max_new_tokens=count, stop=())
    return [token.id for token in tokens], tokens.usage.cached_tokens


def test_a_long_text_fits_in_the_memory_of_its_window(folder):
    prompt = prompt_of(1500)
    with Generator(folder, target="native", max_memory=MEMORY) as generator:
        assert generator._decoder.can_speculate
        tokens, _ = answer(generator, prompt, 700)
        (entry,) = (x for x in generator._steps._cache._entries if x.fed > len(prompt))
        assert entry.nbytes <= generator._decoder.state_bytes(2200) <= MEMORY
    assert tokens[:3] == greedy_without_a_cache(window_decoder(), prompt, 3)
    with Generator(folder, target="native", speculate=False, prefix_cache=0) as plain:
        assert answer(plain, prompt, 700)[0] == tokens


def test_a_prefix_that_the_window_has_left_is_served_by_a_snapshot(folder):
    system, questions = prompt_of(900), [[0, *prompt_of(800 + n)] for n in range(4)]
    prompts = [[*system, n + 1, *question] for n, question in enumerate(questions)]
    prompts.append([*prompts[-1][:-3], 0, 0])  # A next turn, whose template differs at the end.
    with Generator(folder, target="native") as generator:
        tokens, cached = zip(*(answer(generator, x, 700) for x in prompts), strict=True)
    assert cached == (0, 0, 900, 900, len(prompts[3]) - 8)
    with Generator(folder, target="native", prefix_cache=0) as plain:
        assert [answer(plain, x, 20)[0] for x in prompts] == [x[:20] for x in tokens]


def test_a_stream_keeps_everything_unless_it_is_given_a_limit(folder):
    def step(stream, start, stop):
        inputs = {"input_ids": tokens[:, start:stop], "attention_mask": np.ones((1, stop), int)}
        return stream.run(inputs)["logits"]

    tokens = np.array([prompt_of(2000)])
    with Generator(folder, target="native") as generator:
        session = generator._decoder.session
        whole, limited = session.stream(), session.stream(max_rewind=0)
        for span in zip(range(0, 2000, 200), range(200, 2001, 200), strict=True):
            np.testing.assert_array_equal(step(whole, *span), step(limited, *span))
        assert state_bytes(limited) < state_bytes(whole) / 5
        whole.rewind(1990)
        with pytest.raises(InputError, match="larger max_rewind"):
            limited.rewind(1990)
        limited.rewind(200)
        with pytest.raises(InputError, match='an index from input "input_ids"'):
            limited.run({"input_ids": [[999]], "attention_mask": np.ones((1, 1801), int)})
        assert limited.fork().length == 1800
        with pytest.raises(InputError, match="max_rewind takes a number of positions"):
            session.stream(max_rewind=-1)
