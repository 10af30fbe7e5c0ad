"""What an export takes and gives, and the models that it cannot serve."""

from pathlib import Path

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.options import Options
from onnxkiln.base.padding import Padding
from onnxkiln.base.specs import TensorSpec
from onnxkiln.engine.header import ONNX_TYPES, Header
from onnxkiln.engine.image import Image
from onnxkiln.engine.records import replaced
from onnxkiln.engine.row_layout import describe_rows
from onnxkiln.targets.manifest import Interface


def exported_interface(interface: Interface, image: Image, source: Path) -> Interface:
    """Each output comes once, and a list of maps is a matrix whose columns are its `map_keys`."""
    header = image.header
    for call in header.host_calls:
        if call.function != "random.key":
            raise _needs_python(f'node "{call.node}" ({call.op_type}) needs Python to run')
    for tokens in header.objects.token_inputs.values() if header.objects else ():
        raise _needs_python(f'node "{tokens.node}" (Tokenizer) needs Python to run')
    dtypes = {output.name: output.dtype for output in header.entry_points[0].outputs}
    maps = header.objects.map_outputs if header.objects else {}
    map_keys = {name: each.keys for name, each in maps.items()}
    outputs = {spec.name: spec for spec in interface.outputs}
    for name, keys in map_keys.items():
        outputs[name] = TensorSpec(name, np.dtype(dtypes[name]), (None, len(keys)))
    for spec in interface.inputs:
        if spec.shape is None or spec.dtype.name not in ONNX_TYPES:
            raise _cannot_pass("input", spec, source)
    for spec in outputs.values():
        if spec.shape is None or spec.dtype.name not in ONNX_TYPES:
            raise _cannot_pass("output", spec, source)
    return interface._replace(outputs=tuple(outputs.values()), map_keys=map_keys)


def exported_header(header: Header, interface: Interface, options: Options) -> Header:
    """The header with what a host needs to skip padding. `interface` is the export's own."""
    padding = interface.padding
    if not isinstance(padding, Padding):
        return header
    rows = describe_rows(padding, interface.inputs, interface.outputs, options.padding == "skip")
    return replaced(header, padding=rows)


def _needs_python(cause: str) -> UnsupportedError:
    return UnsupportedError(f"{cause}, so this model cannot be exported")


def _cannot_pass(side: str, spec: TensorSpec, source: Path) -> UnsupportedError:
    from onnxkiln.graph.io.read import read_model
    from onnxkiln.graph.signature import container_types

    model = read_model(source)
    edges = model.graph.inputs if side == "input" else model.graph.outputs
    value = next(edge for edge in edges if edge.name == spec.name)
    nodes = value.consumers() if side == "input" else filter(None, [value.producer()])
    operators = ", ".join(dict.fromkeys(node.op_type for node in nodes))
    held = "strings" if spec.dtype.hasobject else spec.dtype.name
    kind = container_types(model).get(spec.name, f"a tensor of {held}")
    where = f" of {operators}" if operators else ""
    return _needs_python(f'{side} "{spec.name}"{where} is {kind}, which needs Python')
