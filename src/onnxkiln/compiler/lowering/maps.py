"""The maps that a model takes and gives. `engine.objects` says how a run holds them."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.compiler.lowering.containers import Container, declared, is_container_type
from onnxkiln.compiler.lowering.types import element_type
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Input, Tensor
from onnxkiln.compiler.tensor.strings import Map, Maps
from onnxkiln.engine import header
from onnxkiln.engine.objects import map_parts
from onnxkiln.graph.operators import ml, operator
from onnxkiln.graph.signature import MAP_TYPE
from onnxkiln.sizes import dims


def map_input(value: ir.Value) -> tuple[Map, list[Input]]:
    """A map, and the two inputs of the plan that it stands for."""
    name, stated = str(value.name), value.meta[MAP_TYPE].map_type
    types = stated.key_type, stated.value_type.tensor_type.elem_type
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
) -> header.ObjectTypes | None:
    """For the image's header. None if the model has only tensors of numbers."""
    for value, result in outputs.items():
        if MAP_TYPE in value.meta and not isinstance(result, Maps):
            raise UnsupportedError(f'the maps of output "{value.name}" must come from a ZipMap')
    inputs = {str(value.name): value for value in values if value.is_graph_input()}
    results = {str(value.name): result for value, result in outputs.items()}
    described = header.ObjectTypes(
        strings=tuple(scope.current().strings),
        map_inputs=tuple(name for name, value in inputs.items() if MAP_TYPE in value.meta),
        map_outputs={name: _keys(x) for name, x in results.items() if isinstance(x, Maps)},
        container_inputs={
            name: header.Container(declared(value.type)[1], isinstance(value.type, ir.OptionalType))
            for name, value in inputs.items()
            if is_container_type(value.type)
        },
        container_outputs={
            name: header.Container(x.many, is_optional=False)
            for name, x in results.items()
            if isinstance(x, Container)
        },
        token_inputs={x.name: tokens for x, tokens in scope.current().token_inputs.items()},
    )
    return described if any(vars(described).values()) else None


def _keys(maps: Maps) -> header.MapKeys:
    strings = tuple(key for key in maps.keys if isinstance(key, str))
    return header.MapKeys(strings, tuple(key for key in maps.keys if isinstance(key, int)))
