"""Measure how large each float32 value of a model gets on sample inputs."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import InputError
from onnxkiln.base.ort import unoptimized_session
from onnxkiln.base.specs import Array
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.io.write import write_model
from onnxkiln.graph.names import name_uniquely
from onnxkiln.graph.nodes import is_used

Samples = Sequence[Mapping[str, Array]]


def measure_peaks(model: ir.Model, samples: Samples) -> dict[str, float]:
    """The largest magnitude of each float32 value in the main graph, by name. NaN counts as inf."""
    if not samples:
        raise InputError("float16 needs inputs to measure ranges on. Give at least one sample.")
    probed = model.clone()
    probes = _add_probes(probed)
    peaks = dict.fromkeys(probes, 0.0)
    for results in _run(probed, list(probes.values()), samples) if probes else ():
        for name, result in zip(probes, results, strict=True):
            peaks[name] = max(peaks[name], peak_of(result[result != -np.inf]))
    for name, tensor in model.graph.initializers.items():
        if tensor.const_value is not None and tensor.dtype == ir.DataType.FLOAT:
            peaks[name] = max(peaks.get(name, 0.0), peak_of(tensor.const_value.numpy()))
    return peaks


def runs(model: ir.Model, samples: Samples) -> bool:
    """Whether ONNX Runtime gets through the samples."""
    try:
        _run(model, model.graph.outputs, samples)
    except InputError:
        return False
    return True


def peak_of(array: Array) -> float:
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return math.inf if math.isnan(peak) else peak


def _add_probes(model: ir.Model) -> dict[str, ir.Value]:
    """Reduce each value inside the graph, so that the run keeps numbers and not tensors."""
    graph, facts, probes = model.graph, infer_model(model), {}
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if facts[value].dtype == ir.DataType.FLOAT and is_used(value):
            magnitude = ir.node("Abs", [value])
            largest = ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0})
            magnitude.outputs[0].name = f"{value.name}/magnitude"
            largest.outputs[0].name = f"{value.name}/peak"
            largest.outputs[0].dtype = ir.DataType.FLOAT
            graph.extend([magnitude, largest])
            probes[str(value.name)] = largest.outputs[0]
    name_uniquely(model)
    graph.outputs.extend(probes.values())
    model.opset_imports.setdefault("", 17)
    return probes


def _run(model: ir.Model, outputs: Sequence[ir.Value], samples: Samples) -> list[list[Array]]:
    model.ir_version = 10  # ONNX Runtime refuses a version that it does not know.
    names = [value.name for value in outputs]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "probed.onnx")
        write_model(model, path)
        try:
            session = unoptimized_session(path, usable_cores())
            return [session.run(names, _feeds(model, sample)) for sample in samples]
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise InputError(
                f"float16 needs a run on ONNX Runtime to measure ranges, which failed: {error}"
            ) from error


def _feeds(model: ir.Model, sample: Mapping[str, Array]) -> dict[str, Array]:
    """Samples are made for the source, whose int64 inputs may since have been narrowed."""
    narrowed = {value.name for value in model.graph.inputs if value.dtype == ir.DataType.INT32}
    return {
        name: np.asarray(array, np.int32) if name in narrowed else array
        for name, array in sample.items()
    }
