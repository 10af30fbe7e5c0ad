"""Each step's logits come out of our processors as they do out of transformers' own."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.suite import LIBRARIES_PYTHON
from onnxkiln import Generator
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.rules import Call, Rules
from tests.support.decoders import export_folder
from tests.support.models import build, normal

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not LIBRARIES_PYTHON.exists(), reason="run .ci/libraries-setup"),
]

SOURCE, COUNT, ENDS = [3, 4, 5, 3, 4, 6, 7, 7, 8, 9, 10, 11], 20, [1, 2]
PROMPTS = [0], [0, 3, 4, 5, 3]
PAIRS = [[first, second] for first in range(3, 12) for second in (first, 4)]
SINGLE = [
    {"suppress_tokens": [0, 3, 500]},
    {"begin_suppress_tokens": [0, 3, 4]},
    {"bad_words_ids": [[0], [1], [0, 5], [5, 3, 6], *PAIRS]},
    {"sequence_bias": [[[5], 1.5], [[5, 3, 6], 2.0], *([pair, -3.0] for pair in PAIRS)]},
    {"repetition_penalty": 1.7},
    {"encoder_repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 3},
    {"encoder_no_repeat_ngram_size": 2, "forced_bos_token_id": 4},
    {"min_length": 9},
    {"min_length": 15, "min_new_tokens": 3},
    {"forced_bos_token_id": 7, "begin_suppress_tokens": [7, 3]},
    {"forced_eos_token_id": ENDS},
    {"exponential_decay_length_penalty": [3, 1.2]},
]
CONFIGS = [*SINGLE, {key: value for config in SINGLE for key, value in config.items()}]
BIGRAMS = "(int64[1,N] input_ids) => (float[1,N,12] logits) { logits = Gather(table, input_ids) }"


def test_every_setting_changes_the_logits_as_it_does_in_transformers(tmp_path):
    calls = {}
    for config in CONFIGS:
        for prompt in PROMPTS:
            usual = {"eos_token_id": ENDS, "pad_token_id": 0, "decoder_start_token_id": 0}
            export_folder(tmp_path / str(len(calls)), {"generation_config.json": usual | config})
            calls[str(len(calls))] = {"source": SOURCE, "prompt": prompt, "count": COUNT}
    (tmp_path / "calls.json").write_text(json.dumps(calls))
    script = Path(__file__).with_name("transformers_rules.py")
    subprocess.run([LIBRARIES_PYTHON, "-P", script, tmp_path], check=True)

    for name, call in calls.items():
        theirs, start = dict(np.load(tmp_path / f"{name}.npz")), len(call["prompt"])
        rules = Rules(ModelFolder(tmp_path / name).generation_settings)
        processors = rules.processors(Call(start, start + COUNT, ENDS, SOURCE, {}))
        ours, config = theirs["before"].copy(), str(CONFIGS[int(name) // len(PROMPTS)])
        for length, logits in enumerate(ours, start):
            for processor in processors:
                processor(theirs["tokens"][:length].tolist(), logits)
        # transformers' decay makes NaN of an end token that another rule has banned.
        wanted = np.where(np.isnan(theirs["after"]), -np.inf, theirs["after"])
        assert not np.array_equal(wanted, theirs["before"]), config
        np.testing.assert_allclose(ours, wanted, rtol=1e-5, atol=1e-6, err_msg=config)


def test_a_calls_penalties_sampling_and_logprobs_are_those_of_transformers(tmp_path):
    table, prompt, draws = normal(12, 12) * 1.5, [3, 7, 3, 5], 400
    penalties = {"repetition_penalty": 2.5, "logit_bias": {"4": 1.25, "7": -2.0}}
    greedy = [{"repetition_penalty": 4.0}, penalties]
    sampled = [
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "min_p": 0.4, "repetition_penalty": 0.6},
        {"temperature": 1.5, "top_k": 7, "top_p": 0.9, "min_p": 0.25, **penalties},
    ]
    calls = [{"prompt": prompt, "max_new_tokens": 16, **each} for each in greedy + sampled]
    np.save(tmp_path / "table.npy", table)
    (tmp_path / "calls.json").write_text(json.dumps(calls))
    script = Path(__file__).with_name("transformers_controls.py")
    subprocess.run([LIBRARIES_PYTHON, "-P", script, tmp_path], check=True)
    results = [dict(np.load(tmp_path / f"{number}.npz")) for number in range(len(calls))]

    files = {"model.onnx": build(BIGRAMS, {"table": table}), "tokenizer.json": None}
    with Generator(export_folder(tmp_path / "model", files), target="native") as generator:
        plain = [token.id for token in generator.generate(prompt, 16, stop=())]
        for call, theirs in zip(calls, results[: len(greedy)], strict=False):
            tokens = list(generator.generate(**call, stop=(), logprobs=3))
            assert [token.id for token in tokens] == theirs["tokens"][4:].tolist() != plain
            for token, row in zip(tokens, theirs["logprobs"], strict=True):
                assert [each.id for each in token.top_logprobs] == np.argsort(-row)[:3].tolist()
                for each in (token, *token.top_logprobs):
                    assert each.logprob == pytest.approx(row[each.id], abs=1e-5)
        for options, theirs in zip(sampled, results[len(greedy) :], strict=True):
            for step in (0, 5, 15):
                text, chances = theirs["tokens"][: 4 + step], theirs["chances"][step]
                answers = (
                    generator.generate(text, 1, stop=(), seed=seed, **options)
                    for seed in range(draws)
                )
                shares = np.bincount([next(each).id for each in answers], minlength=12) / draws
                assert np.array_equal(shares > 0, chances > 0) and not chances.all()
                np.testing.assert_allclose(shares, chances, atol=0.07)
