"""onnxkiln beside onnxruntime-gpu. `.ci/installs` runs this, and uses the files that it writes."""

import warnings

import numpy as np
import onnx
import onnx.parser

import onnxkiln

found = onnxkiln.doctor()
assert list(found.onnxruntime_installs) == ["onnxruntime-gpu"], found.onnxruntime_installs
assert "CUDAExecutionProvider" in found.providers and not found.problems, found

text = """<ir_version: 9, opset_import: ["": 18]>
    product (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 2, 3}> { y = MatMul(x, w) }"""
onnx.save(onnx.parser.parse_model(text), "model.onnx")
report = onnxkiln.prepare("model.onnx", "model.kiln")
assert (report.target, report.check.status) == ("native", "passed"), report

with warnings.catch_warnings(action="ignore"):
    session = onnxkiln.load("model.onnx", providers=["CUDAExecutionProvider"], require_device=False)
with session:
    assert session.run({"x": np.float32([[1, 2]])})["y"].tolist() == [[5, 8]]
    if not found.gpus:  # Then the cause, which ONNX Runtime only logs, must have reached us.
        assert "libcu" in session.report.fallback, session.report.fallback
