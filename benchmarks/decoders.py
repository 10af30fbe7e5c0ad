"""The export folders that generation is measured on: `python -m benchmarks.decoders [NAME ...]`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.suite import export_python, from_optimum, made_once

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"

# The billion-parameter decoder has Llama's architecture, and its embeddings are tied.
LAYERS, WIDTH, HIDDEN, VOCABULARY, CONTEXT = 16, 2048, 8192, 32768, 2048
HEADS, KV_HEADS, HEAD_SIZE, BLOCK = 32, 8, 64, 32


def from_genai(repository: str, path: Path) -> None:
    """4-bit blocks of 32 at `accuracy_level` 4, and GroupQueryAttention."""
    builder = [export_python("onnxruntime-genai"), "-m", "onnxruntime_genai.models.builder"]
    options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    folders = ["-o", path.parent, "-c", path.parent.with_name("downloads")]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([*builder, "-m", repository, *folders, *options], check=True, env=environment)


def random_billion(path: Path) -> None:
    """The graph that onnxruntime-genai's builder would make, with random weights."""
    rng, nodes, weights = np.random.default_rng(0), [], {}

    def op(
        op_type: str, inputs: list[str], outputs: int | list[str] = 1, **attributes
    ) -> list[str]:
        if isinstance(outputs, int):
            outputs = [f"{op_type}_{len(nodes)}_{n}" for n in range(outputs)]
        nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def weight(array: np.ndarray) -> str:
        weights[name := f"weight_{len(weights)}"] = array
        return name

    def matrix(rows: int, columns: int) -> list[str]:
        levels = rng.integers(1, 16, (2, columns, rows // BLOCK, BLOCK // 2), np.uint8)
        scales = rng.uniform(0.1, 0.2, (columns, rows // BLOCK)) / rows**0.5
        return [weight(levels[0] << 4 | levels[1]), weight(scales.astype("f2").astype("f4"))]

    def linear(x: str, rows: int, columns: int, stored=None, outputs: int | list[str] = 1) -> str:
        form = {"K": rows, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return contrib("MatMulNBits", [x, *(stored or matrix(rows, columns))], outputs, **form)[0]

    def normalized_sum(residual: str, x: str) -> list[str]:
        outputs = [f"normal_{len(nodes)}", "", "", f"sum_{len(nodes)}"]
        return contrib("SkipSimplifiedLayerNormalization", [residual, x, gain], outputs)[::3]

    contrib = partial(op, domain="com.microsoft")
    gain, one = weight(np.ones(WIDTH, np.float32)), weight(np.array([1]))
    angles = np.outer(np.arange(CONTEXT), 1e4 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False))
    rotary = [weight(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    last = op("Sub", [*op("ReduceSum", ["attention_mask", one]), one])
    total = op("Gather", [*op("Shape", ["attention_mask"]), weight(np.array(1))])
    lengths = [op("Cast", length, to=TensorProto.INT32)[0] for length in (last, total)]
    table = matrix(WIDTH, VOCABULARY)
    (rows,) = op("Reshape", [table[0], weight(np.array([VOCABULARY, WIDTH // 2]))])
    (residual,) = contrib("GatherBlockQuantized", [rows, "input_ids", table[1]], block_size=BLOCK)
    (x,) = op("SimplifiedLayerNormalization", [residual, gain], axis=-1)
    slots = [[f"{layer}.key", f"{layer}.value"] for layer in range(LAYERS)]
    for layer, pair in enumerate(slots):
        packed = linear(x, WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
        x, *_ = contrib(
            "GroupQueryAttention",
            [packed, "", "", *(f"past_key_values.{slot}" for slot in pair), *lengths, *rotary],
            [f"attended_{layer}", *(f"present.{slot}" for slot in pair)],
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
        )
        x, residual = normalized_sum(residual, linear(x, WIDTH, WIDTH))
        gate, up = linear(x, WIDTH, HIDDEN), linear(x, WIDTH, HIDDEN)
        (x,) = op("Mul", [*op("Mul", [gate, *op("Sigmoid", [gate])]), up])
        x, residual = normalized_sum(residual, linear(x, HIDDEN, WIDTH))
    linear(x, WIDTH, VOCABULARY, table, ["logits"])

    def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = ["batch", KV_HEADS, length, HEAD_SIZE]
        return [value(f"{prefix}.{s}", TensorProto.FLOAT, shape) for pair in slots for s in pair]

    value = helper.make_tensor_value_info
    inputs = [
        value("input_ids", TensorProto.INT64, ["batch", "length"]),
        value("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *caches("past_key_values", "past"),
    ]
    logits = value("logits", TensorProto.FLOAT, ["batch", "length", VOCABULARY])
    stored = [numpy_helper.from_array(weights.pop(name), name) for name in list(weights)]
    graph = helper.make_graph(
        nodes, "billion", inputs, [logits, *caches("present", "total")], stored
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")
    path.with_name("config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))


FOLDERS: dict[str, Callable[[Path], None]] = {
    "smollm2-optimum": partial(from_optimum, SMOLLM2, "text-generation-with-past"),
    "smollm2-q4": partial(from_genai, SMOLLM2),
    "whisper-optimum": partial(from_optimum, WHISPER, "automatic-speech-recognition-with-past"),
    "billion-q4": random_billion,
}


def export_folder(name: str) -> Path:
    return made_once(name, FOLDERS[name]).parent


if __name__ == "__main__":
    for name in sys.argv[1:] or FOLDERS:
        print(export_folder(name))
