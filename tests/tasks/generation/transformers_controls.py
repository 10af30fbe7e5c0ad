"""What transformers makes of a call's arguments: `python transformers_controls.py FOLDER`.

This runs in the environment of `.ci/libraries-setup`. The model's logits are the row of
`FOLDER/table.npy` for the last token. For each call in `FOLDER/calls.json` it saves the tokens,
each step's probabilities after all processors, and the model's own log-probabilities.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

torch.manual_seed(0)
root = Path(sys.argv[1])
table = torch.from_numpy(np.load(root / "table.npy"))
size = {"vocab_size": len(table), "n_embd": 4, "n_layer": 1, "n_head": 1}
config = transformers.GPT2Config(**size, bos_token_id=None, eos_token_id=None)
model = transformers.GPT2LMHeadModel(config).eval()


def replace_logits(_model, _arguments, keywords, output):
    output.logits = table[keywords["input_ids"]]


model.register_forward_hook(replace_logits, with_kwargs=True)
for number, call in enumerate(json.loads((root / "calls.json").read_text())):
    prompt, biases = call.pop("prompt"), call.pop("logit_bias", {})
    if biases:
        call["sequence_bias"] = [[[int(token)], bias] for token, bias in biases.items()]
    if "temperature" in call:
        call = {"do_sample": True, "top_k": 0} | call  # Its own default is a top_k of 50.
    made = model.generate(
        torch.tensor([prompt]),
        **call,
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
    )
    np.savez(
        root / f"{number}.npz",
        tokens=made.sequences[0],
        chances=torch.cat(made.scores).softmax(-1),
        logprobs=torch.cat(made.logits).log_softmax(-1),
    )
