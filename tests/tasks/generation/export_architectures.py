"""Export tiny real architectures: `python export_architectures.py FOLDER EXPORTER NAME ...`.

EXPORTER is `optimum` or `genai`, which need different releases of transformers. Each folder gets an
`expected.json`, with a call's arguments and the tokens that transformers generates for them.
"""

import json
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

PROMPT, COUNT, START = [5, 90, 17, 33, 250, 8, 61, 44, 12, 100], 12, 3
COMMON = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# Longer than a chunk of a prompt, and just short of the end of Phi-3's short rotary table.
LONG_PROMPT, SHORT_TABLE = (PROMPT * 30)[:295], 300
# So long that a cache with a sliding window has had to slide.
BEYOND_THE_WINDOW = (PROMPT * 90)[:895]
LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# What onnxruntime-genai is asked for, by the end of an architecture's name.
PRECISIONS = {"float16": "fp16", "int4": "int4"}


def llama():
    config = transformers.LlamaConfig(**COMMON, **LAYERS)
    return transformers.LlamaForCausalLM(config), "text-generation", None


def llama_float16():
    model, *rest = llama()
    return model.half(), *rest


def mistral():
    config = transformers.MistralConfig(**COMMON, **LAYERS, sliding_window=8)
    return transformers.MistralForCausalLM(config), "text-generation", None


def qwen3_moe():
    config = transformers.Qwen3MoeConfig(**COMMON, **LAYERS, **EXPERTS, head_dim=16)
    return transformers.Qwen3MoeForCausalLM(config), "text-generation", None


def gemma2():
    sizes = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
    config = transformers.Gemma2Config(**COMMON, **LAYERS, **sizes, attn_implementation="eager")
    model = transformers.Gemma2ForCausalLM(config)
    model.lm_head.weight.data /= 20  # It is also the embedding, so each token would repeat itself.
    return model, "text-generation", None


def gemma3():
    sizes = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": False}
    config = transformers.Gemma3TextConfig(**COMMON, **LAYERS, **sizes, **kinds)
    return transformers.Gemma3ForCausalLM(config), "text-generation", None


def lfm2():
    kinds = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    config = transformers.Lfm2Config(**COMMON, **LAYERS, **kinds, tie_word_embeddings=False)
    return transformers.Lfm2ForCausalLM(config), "text-generation", None


def lfm2_moe():
    kinds = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
    config = transformers.Lfm2MoeConfig(
        **COMMON, **LAYERS, **EXPERTS, **kinds, tie_word_embeddings=False
    )
    return transformers.Lfm2MoeForCausalLM(config), "text-generation", None


def lfm2_moe_int4():
    """Its matrices already lie on the grid of 4-bit blocks, so exporting rounds nothing."""
    model, *rest = lfm2_moe()
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0 and "embed" not in name:
            levels = torch.randint(-7, 8, weight.shape)
            levels[..., ::32] = -8
            weight.data = levels / 32
    return model, *rest


def gpt_oss():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    sizes = {"head_dim": 16, "sliding_window": 8, "max_position_embeddings": 1024}
    config = transformers.GptOssConfig(**COMMON, **LAYERS, **experts, **sizes)
    return transformers.GptOssForCausalLM(config), "text-generation", None


def qwen3_5():
    config = transformers.Qwen3_5Config(**qwen3_5_configs({}))
    return transformers.Qwen3_5ForConditionalGeneration(config), "text-generation", None


def qwen3_5_moe():
    experts = EXPERTS | {"shared_expert_intermediate_size": 32}
    config = transformers.Qwen3_5MoeConfig(**qwen3_5_configs(experts))
    return transformers.Qwen3_5MoeForConditionalGeneration(config), "text-generation", None


def qwen3_5_configs(experts):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    text = {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "max_position_embeddings": 1024,
        "rope_parameters": rotary | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    }
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "num_position_embeddings": 16}
    return {"text_config": COMMON | LAYERS | experts | text, "vision_config": vision}


def qwen3_float16():
    return qwen3()


def qwen3():
    config = transformers.Qwen3Config(**COMMON, **LAYERS, head_dim=32)
    return transformers.Qwen3ForCausalLM(config), "text-generation", None


def phi3():
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + 3 * n for n in range(8)]}
    config = transformers.Phi3Config(
        **COMMON,
        **LAYERS,
        original_max_position_embeddings=SHORT_TABLE,
        max_position_embeddings=4 * SHORT_TABLE,
        rope_scaling={"type": "longrope", **factors},
    )
    return transformers.Phi3ForCausalLM(config), "text-generation", None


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


def by_optimum(model, task, folder):
    from optimum.exporters.onnx import onnx_export_from_model

    onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)


def by_genai(model, _task, folder):
    from onnxruntime_genai import models

    sys.path.insert(0, str(Path(models.__file__).parent))  # The builder is written as a script.
    from builder import create_model, parse_extra_options

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(COMMON["vocab_size"])}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        tokenizer.save_pretrained(saved)
        precision = PRECISIONS.get(folder.name.rpartition("_")[2], "fp32")
        arguments = "", saved, str(folder), precision, "cpu", f"{saved}/cache"
        options = ["hf_token=false", "accuracy_level=1"]  # Activations stay float32.
        create_model(*arguments, **parse_extra_options(*arguments, options))


export, text = {"optimum": (by_optimum, PROMPT), "genai": (by_genai, LONG_PROMPT)}[sys.argv[2]]
for build in map(globals().get, sys.argv[3:]):
    torch.manual_seed(0)
    model, task, inputs = build()
    folder, prompt = Path(sys.argv[1], build.__name__), [START, 7] if inputs else text
    if getattr(model.config, "sliding_window", None):
        prompt = BEYOND_THE_WINDOW
    expected = greedy(model.eval(), prompt, inputs)
    export(model, task, folder)
    arguments = {"prompt": prompt, "inputs": inputs and {n: x.tolist() for n, x in inputs.items()}}
    (folder / "expected.json").write_text(json.dumps([arguments, expected]))
