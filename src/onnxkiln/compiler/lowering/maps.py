"""The maps that a model takes and gives. `engine.objects` says how a run holds them."""

from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.compiler.lowering.containers import describe_containers
from onnxkiln.compiler.lowering.types import element_type
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Input, Tensor
from onnxkiln.compiler.tensor.strings import Map, Maps
from onnxkiln.engine.objects import map_parts
from onnxkiln.graph.operators import ml, operator
from onnxkiln.graph.signature import MAP_TYPE
from onnxkiln.sizes import dims


def map_input(value: ir.Value) -> tuple[Map, list[Input]]:
    """A map, and the two inputs of the plan that it stands for."""
    name, declared = str(value.name), value.meta[MAP_TYPE].map_type
    types = declared.key_type, declared.value_type.tensor_type.elem_type
    is_read = all(isinstance(operator(node), ml.MapReader) for node, _ in value.uses())
    if not (all(types) and is_read) or value.is_graph_output():
        raise UnsupportedError(f'the native engine cannot take the maps of input "{name}"')
    shape = (dims.symbol(f"{name}[0]"),)
    keys, values = (
        Input(part, element_type(code), shape, None)
        for part, code in zip(map_parts(name), types, strict=True)
    )
    return Map(keys, values), [keys, values]


def describe_objects(
    values: Collection[ir.Value], outputs: Mapping[ir.Value, Tensor]
) -> dict[str, Any] | None:
    """For the image's header. None if the model has only tensors of numbers."""
    for value, result in outputs.items():
        if MAP_TYPE in value.meta and not isinstance(result, Maps):
            raise UnsupportedError(f'the maps of output "{value.name}" must come from a ZipMap')
    described = {
        "map_inputs": [v.name for v in values if MAP_TYPE in v.meta and v.is_graph_input()],
        "map_outputs": {v.name: x.keys for v, x in outputs.items() if isinstance(x, Maps)},
        **describe_containers((v for v in values if v.is_graph_input()), outputs),
    }
    strings = list(scope.current().strings)
    return described | {"strings": strings} if strings or any(described.values()) else None
