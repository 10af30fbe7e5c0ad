"""How many nodes WebGPU leaves on the CPU, and what float16 costs in size and accuracy.

The runs are on a software adapter, so nothing here is timed. Run `.ci/webgpu-setup` first.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxkiln
from benchmarks.figures import Figure
from benchmarks.suite import ROWS, model_path
from tests.support.models import minilm_inputs, ort_answer
from tests.support.webgpu import run_on_plugin


def measure(quick: bool = False) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.onnx")
        figures = _placement("minilm-1x16", "MiniLM", result, goal="0")
        if not quick:
            figures += _placement("piper", "Piper", result)
        return figures + _float16(result, *((2, 8) if quick else (4, 32)))


def _placement(row: str, title: str, result: Path, goal: str = "") -> list[Figure]:
    source, inputs = model_path(ROWS[row].model), ROWS[row].inputs()

    def on_cpu(column: str, path: Path, goal: str = "") -> Figure:
        placed = run_on_plugin(onnx.load(path)).on_cpu or []
        return Figure(f"{title}, nodes on the CPU", column, len(placed), goal=goal)

    figures = [on_cpu("As exported", source)]
    onnxkiln.optimize(source, result, target="webgpu", samples=inputs)
    figures.append(on_cpu("For WebGPU", result))
    shapes = {name: array.shape for name, array in inputs.items()}
    onnxkiln.optimize(
        source, result, target="webgpu", samples=inputs, shapes=shapes, narrow_inputs=True
    )
    return [*figures, on_cpu("Pinned and narrowed", result, goal)]


def _float16(result: Path, batch: int, length: int) -> list[Figure]:
    source, inputs = model_path("minilm"), minilm_inputs(batch, length, padded=True)
    onnxkiln.optimize(source, result, target="webgpu", fp16=True)
    (got,) = run_on_plugin(onnx.load(result), inputs).outputs.values()
    (want,) = ort_answer(source, inputs).values()
    cosines = (got * want).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)
    share = 100 * result.stat().st_size / source.stat().st_size
    return [
        Figure("MiniLM in float16, size", "For WebGPU", share, "%", goal="at most 52%"),
        # As 1 - cosine, whose digits survive rounding in a table.
        Figure(
            "MiniLM in float16, 1 - cosine of the worst token",
            "For WebGPU",
            float(1 - cosines.min()),
            goal="at most 0.001",
        ),
    ]
