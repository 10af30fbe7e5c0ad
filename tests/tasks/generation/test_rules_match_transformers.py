"""Each step's logits come out of our processors as they do out of transformers' own."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.suite import LIBRARIES_PYTHON
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.rules import Call, Rules
from tests.support.decoders import export_folder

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
