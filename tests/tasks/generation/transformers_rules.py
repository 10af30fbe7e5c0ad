"""What transformers makes of each folder's settings: `python transformers_rules.py FOLDER`.

This runs in the environment of `.ci/libraries-setup`. For each call in `FOLDER/calls.json` it saves
the tokens of a tiny random model, and the logits of each step before and after its processors.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

torch.manual_seed(0)
root = Path(sys.argv[1])
sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
model = transformers.T5ForConditionalGeneration(
    transformers.T5Config(vocab_size=12, **sizes)
).eval()

for name, call in json.loads((root / "calls.json").read_text()).items():
    model.generation_config = transformers.GenerationConfig.from_pretrained(root / name)
    made = model.generate(
        torch.tensor([call["source"]]),
        decoder_input_ids=torch.tensor([call["prompt"]]),
        max_new_tokens=call["count"],
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
    )
    before, after = torch.cat(made.logits), torch.cat(made.scores)
    np.savez(root / f"{name}.npz", tokens=made.sequences[0], before=before, after=after)
