"""Models for tests, and an answer for them that owes nothing to onnxkiln."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from onnxkiln.base.specs import Array

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
MINILM_INT8 = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"


def build(
    text: str,
    constants: Mapping[str, ArrayLike] | None = None,
    *,
    opset: int = 17,
    ir_version: int = 9,
    domains: Mapping[str, int] | None = None,
) -> onnx.ModelProto:
    """Parse a graph such as `(float[N,3] x) => (float[N,3] y) { y = Relu(x) }`.

    `constants` become initializers. Python floats among them are float32, and integers int64.
    """
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}]> model {text}'
    )
    imported = {function.domain: 1 for function in model.functions} | dict(domains or {})
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in imported.items())
    for name, value in (constants or {}).items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def save(model: onnx.ModelProto, folder: Path, name: str = "model.onnx") -> Path:
    onnx.save(model, folder / name)
    return folder / name


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def minilm_path(address: str = MINILM) -> Path:
    """Download one of the two MiniLM files, unless it is already here."""
    owner, repository, filename = address.removeprefix("hf://").split("/", 2)
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", filename, local_files_only=True))
    except FileNotFoundError:
        return Path(hf_hub_download(f"{owner}/{repository}", filename))


def minilm_inputs(
    batch: int, length: int, *, padded: bool = False, seed: int = 0
) -> dict[str, Array]:
    """Random tokens. With `padded`, the mask hides a tail of each row."""
    rng = np.random.default_rng(seed)
    kept = rng.integers(1, max(length, 2), (batch, 1)) if padded else np.full((batch, 1), length)
    return {
        "input_ids": rng.integers(1000, 30000, (batch, length)),
        "attention_mask": (np.arange(length) < kept).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def ort_answer(model: onnx.ModelProto | Path, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Run the model on ONNX Runtime with all its optimizations off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def assert_close(
    actual: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float = 1e-4
) -> None:
    """Same names, dtypes and shapes; floats within a share of the largest expected value."""
    assert list(actual) == list(expected)
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if want.dtype.kind == "f":
            largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)
