"""The reference for all comparisons: ONNX Runtime with all its optimizations off.

ORT never opens the model's files. It gets the graph as bytes and the large weights as extra
inputs, which it reads in place. So symbolic links and the 2 GB limit of protobuf do not matter,
and mapped weights are not copied.

Weights that are quantized in blocks are the exception: ORT packs a copy of them. Otherwise it would
turn them all into floats in every run, which takes 20 times as long and ignores `accuracy_level`.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import DeviceError, InputError, ModelError
from onnxkiln.base.ort import (
    IR_VERSION,
    plain_message,
    run_options,
    takes_files_in_memory,
    unoptimized_session,
)
from onnxkiln.base.specs import Array
from onnxkiln.base.system import reading_files_once
from onnxkiln.check.division import guard_divisions
from onnxkiln.check.stopwatch import time_limit
from onnxkiln.check.widen import widen_narrow_types
from onnxkiln.check.windows import UnusedRows
from onnxkiln.graph.io.read import restore_map_types
from onnxkiln.graph.nodes import is_constant, operands
from onnxkiln.graph.operators import operator

# Smaller tensors stay in the graph, where ORT's shape inference can read them.
LARGE_WEIGHT_BYTES = 4096

# From this size, the time that the check takes is the reference's and the engine's products.
LARGE_MODEL_BYTES = 1 << 27

Tensors = dict[str, Array]


@dataclass(frozen=True)
class Sample:
    """Inputs, the reference's outputs for them, and the branches that it took."""

    inputs: Tensors
    outputs: dict[str, Any]
    branches: frozenset[str] = frozenset()


class Reference:
    """A model from `read_model` on unoptimized ORT. `expose` adds inner values to its outputs."""

    def __init__(self, model: ir.Model, *, expose: Iterable[str] = ()) -> None:
        model = with_outputs(model, expose)
        model.ir_version = IR_VERSION
        self._unused_rows = UnusedRows(model)
        self._narrow = widen_narrow_types(model)
        guard_divisions(model)
        _reshape_weights_in_place(model)
        self._to_pack = to_pack = _detach_block_weights(model) if takes_files_in_memory() else {}
        self._weights = _turn_weights_into_inputs(model)
        self._outputs = list(dict.fromkeys(str(value.name) for value in model.graph.outputs))
        try:
            proto = restore_map_types(model, ir.to_proto(model)).SerializeToString()
            with reading_files_once() if to_pack else contextlib.nullcontext():
                self._session = unoptimized_session(proto, usable_cores(), to_pack)
        except DeviceError:
            raise
        except Exception as error:  # ORT's errors have no base class of their own.
            raise ModelError(
                f"ONNX Runtime cannot load the model: {plain_message(error)}"
            ) from error

    def run(self, inputs: Mapping[str, Array], timeout: float | None = None) -> dict[str, Any]:
        """Sequences are lists, and maps dicts. Raises InputError if ORT rejects the inputs."""
        wide = {name: inputs[name].astype(np.float32) for name in self._narrow if name in inputs}
        options, feeds = run_options(), {**self._weights, **inputs, **wide}
        try:
            with time_limit(timeout, lambda: setattr(options, "terminate", True)):
                results = self._session.run(self._outputs, feeds, options)
        except Exception as error:
            too_long = f"ONNX Runtime ran for more than {timeout or 0:g} s, and was stopped"
            raise InputError(too_long if options.terminate else plain_message(error)) from error
        outputs = {
            name: result.astype(self._narrow[name]) if name in self._narrow else result
            for name, result in zip(self._outputs, results, strict=True)
        }
        return self._unused_rows.zeroed(inputs, outputs)


def with_outputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy in which these values of the main graph are outputs too."""
    model, wanted = model.clone(), set(names)
    graph = model.graph
    made = [value for node in graph for value in node.outputs]
    graph.outputs.extend([v for v in made if v.name in wanted and not v.is_graph_output()])
    return model


def is_large_and_quantized(model: ir.Model) -> bool:
    stored = {op.optional(at) for op in map(operator, model.graph) for at in op.block_weights}
    tensors = (value.const_value for value in stored if value)
    return sum(tensor.nbytes for tensor in tensors if tensor) >= LARGE_MODEL_BYTES


def _reshape_weights_in_place(model: ir.Model) -> None:
    """Exporters reshape a tied table of embeddings, which ORT would copy whole in every run."""
    graph = model.graph
    for node in [node for node in graph if node.op_identifier()[:2] == ("", "Reshape")]:
        result, tensors = node.outputs[0], [x.const_value for x in operands(node) if is_constant(x)]
        match tensors:
            case [ir.Tensor() as table, ir.Tensor() as shape] if _can_be_fed(table, 1 << 20):
                sizes = shape.numpy().ravel()
                if (
                    np.all(sizes > 0)
                    and sizes.prod() == table.size
                    and not result.is_graph_output()
                ):
                    view = ir.Tensor(table.numpy().reshape(sizes), name=result.name)
                    weight = ir.Value(name=result.name, const_value=view)
                    result.replace_all_uses_with(weight)
                    graph.remove(node, safe=True)
                    graph.register_initializer(weight)


def _detach_block_weights(model: ir.Model) -> dict[str, Array]:
    """Make the main graph's weights in blocks external data, and return that by location."""
    files: dict[str, Array] = {}
    for op in map(operator, model.graph):
        for value in filter(None, map(op.optional, op.block_weights)):
            tensor, location = value.const_value, f"weight-{len(files)}"
            if tensor is not None and is_constant(value) and _can_be_fed(tensor, least_bytes=1):
                files[location] = np.require(tensor.numpy(), requirements=["C", "A"])
                shape, name = ir.Shape(tensor.shape.numpy()), str(value.name)
                value.const_value = ir.ExternalTensor(
                    location, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
                )
    return files


def _turn_weights_into_inputs(model: ir.Model) -> dict[str, Array]:
    weights: dict[str, Array] = {}
    for graph in list(model.graphs()):
        for name, value in list(graph.initializers.items()):
            tensor = value.const_value
            if tensor is None or not _can_be_fed(tensor) or value.is_graph_output():
                continue
            del graph.initializers[name]
            value.const_value = None
            if not value.is_graph_input():
                # Branches may use one name for different weights.
                value.name = name if graph is model.graph else f"{name}@{len(weights)}"
                value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
                model.graph.inputs.append(value)
            weights[str(value.name)] = np.require(tensor.numpy(), requirements=["C", "A"])
    return weights


def _can_be_fed(tensor: ir.TensorProtocol, least_bytes: int = LARGE_WEIGHT_BYTES) -> bool:
    # ORT takes only NumPy's own types from Python, not those that ml_dtypes adds.
    dtype = tensor.dtype.numpy()
    is_plain = dtype.isbuiltin == 1 and dtype.kind != "O"
    return is_plain and tensor.nbytes >= least_bytes and not isinstance(tensor, ir.ExternalTensor)
