"""Export small models of real architectures: `python export_architectures.py FOLDER`.

This runs in the environment of `.ci/libraries-setup`. Each folder gets an `expected.json`, with a
call's arguments and the tokens that transformers generates for them.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

PROMPT, COUNT, START = [5, 90, 17, 33, 250, 8, 61, 44, 12, 100], 12, 3
COMMON = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**COMMON, **sizes, **heads, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config), "text-generation", None


def gpt2():
    config = transformers.GPT2Config(
        **COMMON, n_embd=32, n_layer=2, n_head=2, initializer_range=0.3
    )
    return transformers.GPT2LMHeadModel(config), "text-generation", None


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(
        **COMMON, **sizes, decoder_start_token_id=START, tie_word_embeddings=False
    )
    inputs = {"input_ids": torch.tensor([PROMPT])}
    return transformers.T5ForConditionalGeneration(config), "text2text-generation", inputs


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.WhisperConfig(
        **COMMON, **halves, d_model=32, num_mel_bins=8, decoder_start_token_id=START, init_std=0.3
    )
    inputs = {"input_features": torch.randn(1, 8, 3000)}
    model = transformers.WhisperForConditionalGeneration(config)
    return model, "automatic-speech-recognition", inputs


@torch.no_grad()
def greedy(model, tokens, inputs):
    tokens = list(tokens)
    for _ in range(COUNT):
        own = {"decoder_input_ids" if inputs else "input_ids": torch.tensor([tokens])}
        tokens.append(int(model(**own, **inputs or {}, use_cache=False).logits[0, -1].argmax()))
    return tokens[-COUNT:]


for build in (llama, gpt2, t5, whisper):
    torch.manual_seed(0)
    model, task, inputs = build()
    folder, prompt = Path(sys.argv[1], build.__name__), [START, 7] if inputs else PROMPT
    expected = greedy(model.eval(), prompt, inputs)
    onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)
    arguments = {"prompt": prompt, "inputs": inputs and {n: x.tolist() for n, x in inputs.items()}}
    (folder / "expected.json").write_text(json.dumps([arguments, expected]))
