"""The export folders that generation is measured on: `python -m benchmarks.decoders [NAME ...]`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.suite import export_python, from_optimum, made_once

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"

BLOCK, CONTEXT = 32, 2048


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    vocabulary: int
    head_size: int
    is_tied: bool  # Whether the embeddings are also the last product's weights.
    heads: int = 32
    kv_heads: int = 8


BILLION = Llama(16, 2048, 8192, 32768, 64, is_tied=True)
LLAMA_3_8B = Llama(32, 4096, 14336, 128256, 128, is_tied=False)


def from_genai(repository: str, path: Path) -> None:
    """4-bit blocks of 32 at `accuracy_level` 4, and GroupQueryAttention."""
    builder = [export_python("onnxruntime-genai"), "-m", "onnxruntime_genai.models.builder"]
    options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    folders = ["-o", path.parent, "-c", path.parent.with_name("downloads")]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([*builder, "-m", repository, *folders, *options], check=True, env=environment)


def random_llama(shape: Llama, path: Path) -> None:
    """The graph that onnxruntime-genai's builder would make, with random weights."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    data = path.with_name("model.onnx.data")
    data.write_bytes(b"")

    def op(
        op_type: str, inputs: list[str], outputs: int | list[str] = 1, **attributes
    ) -> list[str]:
        if isinstance(outputs, int):
            outputs = [f"{op_type}_{len(nodes)}_{n}" for n in range(outputs)]
        nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def weight(array: np.ndarray) -> str:
        """A large one goes straight to the data file, so that the model is never in memory."""
        name = f"weight_{len(weights)}"
        if array.nbytes < 1024:
            weights.append(numpy_helper.from_array(array, name))
            return name
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=dtype, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": data.name, "offset": data.stat().st_size, "length": array.nbytes}
        for key, entry in place.items():
            tensor.external_data.add(key=key, value=str(entry))
        with data.open("ab") as file:
            file.write(array.data)
        weights.append(tensor)
        return name

    def matrix(rows: int, columns: int) -> list[str]:
        levels = rng.bit_generator.random_raw(columns * rows // 16).view(np.uint8)
        for half in (0x0F, 0xF0):  # A level of 0 becomes 8, so that the weights' mean is 0.
            levels |= (levels & half == 0).view(np.uint8) * np.uint8(half & 0x88)
        levels = levels.reshape(columns, rows // BLOCK, BLOCK // 2)
        scales = rng.uniform(0.1, 0.2, (columns, rows // BLOCK)) / rows**0.5
        return [weight(levels), weight(scales.astype("f2").astype("f4"))]

    def linear(x: str, rows: int, columns: int, stored=None, outputs: int | list[str] = 1) -> str:
        form = {"K": rows, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return contrib("MatMulNBits", [x, *(stored or matrix(rows, columns))], outputs, **form)[0]

    def normalized_sum(residual: str, x: str) -> list[str]:
        outputs = [f"normal_{len(nodes)}", "", "", f"sum_{len(nodes)}"]
        return contrib("SkipSimplifiedLayerNormalization", [residual, x, gain], outputs)[::3]

    contrib = partial(op, domain="com.microsoft")
    gain, one = weight(np.ones(shape.width, np.float32)), weight(np.array([1]))
    angles = np.outer(
        np.arange(CONTEXT), 1e4 ** -np.linspace(0, 1, shape.head_size // 2, endpoint=False)
    )
    rotary = [weight(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    last = op("Sub", [*op("ReduceSum", ["attention_mask", one]), one])
    total = op("Gather", [*op("Shape", ["attention_mask"]), weight(np.array(1))])
    lengths = [op("Cast", length, to=TensorProto.INT32)[0] for length in (last, total)]
    table = matrix(shape.width, shape.vocabulary)
    (rows,) = op("Reshape", [table[0], weight(np.array([shape.vocabulary, shape.width // 2]))])
    (residual,) = contrib("GatherBlockQuantized", [rows, "input_ids", table[1]], block_size=BLOCK)
    (x,) = op("SimplifiedLayerNormalization", [residual, gain], axis=-1)
    slots = [[f"{layer}.key", f"{layer}.value"] for layer in range(shape.layers)]
    for layer, pair in enumerate(slots):
        packed = linear(x, shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
        x, *_ = contrib(
            "GroupQueryAttention",
            [packed, "", "", *(f"past_key_values.{slot}" for slot in pair), *lengths, *rotary],
            [f"attended_{layer}", *(f"present.{slot}" for slot in pair)],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
        )
        x, residual = normalized_sum(residual, linear(x, shape.width, shape.width))
        gate, up = linear(x, shape.width, shape.hidden), linear(x, shape.width, shape.hidden)
        (x,) = op("Mul", [*op("Mul", [gate, *op("Sigmoid", [gate])]), up])
        x, residual = normalized_sum(residual, linear(x, shape.hidden, shape.width))
    linear(x, shape.width, shape.vocabulary, table if shape.is_tied else None, ["logits"])

    def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        sizes = ["batch", shape.kv_heads, length, shape.head_size]
        return [value(f"{prefix}.{s}", TensorProto.FLOAT, sizes) for pair in slots for s in pair]

    value = helper.make_tensor_value_info
    inputs = [
        value("input_ids", TensorProto.INT64, ["batch", "length"]),
        value("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *caches("past_key_values", "past"),
    ]
    logits = value("logits", TensorProto.FLOAT, ["batch", "length", shape.vocabulary])
    graph = helper.make_graph(
        nodes, "llama", inputs, [logits, *caches("present", "total")], weights
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, path)
    path.with_name("config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))


FOLDERS: dict[str, Callable[[Path], None]] = {
    "smollm2-optimum": partial(from_optimum, SMOLLM2, "text-generation-with-past"),
    "smollm2-q4": partial(from_genai, SMOLLM2),
    "whisper-optimum": partial(from_optimum, WHISPER, "automatic-speech-recognition-with-past"),
    "billion-q4": partial(random_llama, BILLION),
    "8b-q4": partial(random_llama, LLAMA_3_8B),
}


def export_folder(name: str) -> Path:
    return made_once(name, FOLDERS[name]).parent


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in FOLDERS if name != "8b-q4"]:
        print(export_folder(name))
