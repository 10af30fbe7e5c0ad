"""The `onnx.backend` interface to the native engine.

Models are compiled in this process, with no cache, no check against a reference and no fallback:
what the engine cannot run is an `UnsupportedError`. Applications should call `onnxkiln.load`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from onnxkiln.base.cpu import host_cpu, resolve_cpu, usable_cores
from onnxkiln.base.errors import DeviceError, InputError, UnsupportedError
from onnxkiln.base.runner import Request
from onnxkiln.base.signature import Signature, listed
from onnxkiln.base.specs import Array
from onnxkiln.compiler.build import compile_and_open
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.graph.signature import input_specs

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_Model = onnx.ModelProto | bytes | str | os.PathLike[str]


class _Prepared(BackendRep):
    def __init__(self, source: _Model) -> None:
        cpu = resolve_cpu(None)
        if not cpu.runs_on(host_cpu()):
            raise DeviceError(f"code for {cpu.name}, which ONNXKILN_CPU names, cannot run here")
        model = read_model(source if isinstance(source, onnx.ModelProto | bytes) else Path(source))
        clean_up(model, portable=False)
        self._program, compilation = compile_and_open(model, cpu)
        self._signature = Signature(input_specs(model), compilation.outputs)
        self._names = [value.name or "" for value in model.graph.outputs]
        self._outputs = namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """Take a dict, a list in the model's order, or one array.

        The outputs can be read by position or by name.
        """
        request = Request(self._signature.check_inputs(self._by_name(inputs)))
        results = self._program.run(request, usable_cores())
        return self._outputs(*(results[name] for name in self._names))

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
        required = [name for name, spec in self._signature.inputs.items() if not spec.optional]
        for names in (required, list(self._signature.inputs)):
            if len(names) == len(arrays):
                return dict(zip(names, arrays, strict=True))
        raise InputError(f"{len(arrays)} inputs were given, but the model takes {listed(required)}")


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: _Model, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the engine can run the model. This compiles it to find out."""
    try:
        prepare(model, device)
    except (DeviceError, UnsupportedError):
        return False
    return True


def prepare(model: _Model, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """Compile a model. Other keywords, which the interface allows, are ignored."""
    if not supports_device(device):
        raise DeviceError(f'the native engine runs on "CPU", not on "{device}"')
    return _Prepared(model)


def run_model(model: _Model, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Array, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """Run one node, at the newest opset unless one is named."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise InputError(f"{len(inputs)} inputs were given, but the node takes {listed(names)}")
        inputs = dict(zip(names, inputs, strict=True))
    arrays = {name: np.asarray(given) for name, given in inputs.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    versions = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    model = helper.make_model(
        helper.make_graph([node], "node", declared, results),
        opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
    )
    return run_model(model, arrays, device)
