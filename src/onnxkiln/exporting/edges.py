"""What a library takes and gives, and the models that it cannot serve."""

from pathlib import Path

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.specs import TensorSpec
from onnxkiln.engine.image import Image
from onnxkiln.targets.manifest import Interface

# The element types of the C interface, with their numbers in ONNX. NumPy's objects are strings.
DTYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "object": 8,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}


def library_interface(interface: Interface, image: Image, source: Path) -> Interface:
    """Each output comes once, and a list of maps is a matrix whose columns are its `map_keys`."""
    dtypes: dict[str, str] = {}
    for call in image.header["host_calls"]:
        if call["kind"] == "outputs":
            dtypes |= {name: dtype for name, dtype, *_ in call["arrays"]}
        elif call["kind"] != "end" and call["function"] != "random.key":
            node, operator, _ = call["node"]
            raise _needs_python(f'node "{node}" ({operator}) needs Python to run')
    map_keys = (image.header["objects"] or {}).get("map_outputs", {})
    outputs = {spec.name: spec for spec in interface.outputs}
    for name, keys in map_keys.items():
        outputs[name] = TensorSpec(name, np.dtype(dtypes[name]), (None, len(keys)))
    for spec in interface.inputs:
        if spec.dtype.hasobject or spec.dtype.name not in DTYPES:
            raise _cannot_pass("input", spec, source)
    for spec in outputs.values():
        if spec.shape is None or spec.dtype.name not in DTYPES:
            raise _cannot_pass("output", spec, source)
    return interface._replace(outputs=tuple(outputs.values()), map_keys=map_keys)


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
