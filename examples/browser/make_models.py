"""Write the models that index.html runs: each as it was exported, and fitted to WebGPU."""

import json
from pathlib import Path

import numpy as np
import onnx
from graphs import deformable_block, wide_split

import onnxkiln


def as_json(arrays: dict[str, np.ndarray]) -> dict[str, object]:
    return {
        name: {"type": array.dtype.name, "dims": array.shape, "data": array.ravel().tolist()}
        for name, array in arrays.items()
    }


folder = Path(__file__).with_name("models")
folder.mkdir(exist_ok=True)
cases = []
for name, model in {"split": wide_split(), "deformable": deformable_block()}.items():
    before, after = folder / f"{name}.onnx", folder / f"{name}.webgpu.onnx"
    onnx.save(model, before)
    onnxkiln.optimize(before, after, target="webgpu")

    with onnxkiln.load(before, target="ort") as session:
        inputs = {
            "x": np.random.default_rng(0).standard_normal(session.inputs[0].shape, np.float32)
        }
        answers = {"inputs": as_json(inputs), "expected": as_json(session.run(inputs))}
    cases += [{"file": path.name, **answers} for path in (before, after)]
(folder / "cases.json").write_text(json.dumps(cases))
