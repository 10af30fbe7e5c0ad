"""Repairs files that the standard forbids but ONNX Runtime runs, so that they become valid.

Each repair keeps the meaning that ONNX Runtime gives the file. All else is left to `validate`.
"""

import math
from collections.abc import Sequence

import onnx
from onnx import helper

from onnxkiln.graph.io.validate import node_protos, opset_versions, subgraph_protos
from onnxkiln.graph.names import Names
from onnxkiln.graph.operators.schemas import NEWEST_STUDIED, schema

# Domains that need no import, each with a version after which no operator changed its meaning.
_IMPLIED = {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}


def repair(model: onnx.ModelProto) -> None:
    nodes = list(node_protos(model.graph.node))
    _import_domains(model, nodes)
    _keep_last_definitions(model.graph)
    _list_inputs_once(model.graph)
    _type_defaults(model.graph)
    for node in nodes:
        # Exporters keep notes in attributes whose names start with two underscores.
        for index, entry in reversed(list(enumerate(node.attribute))):
            if entry.name[:2] == "__" or (entry.name, entry.s) == ("auto_pad", b""):
                del node.attribute[index]
        for graph in subgraph_protos(node):
            _unlist_weights(graph, 0 if node.op_type == "If" else len(node.input))


def _import_domains(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
    imported = opset_versions(model.opset_import)
    for domain, oldest in _IMPLIED.items() if imported else ():
        if domain not in imported and (used := {n.op_type for n in nodes if n.domain == domain}):
            versions = range(oldest, NEWEST_STUDIED + 1)
            enough = (v for v in versions if all(schema(name, v, domain) for name in used))
            model.opset_import.append(helper.make_opsetid(domain, next(enough, oldest)))


def _keep_last_definitions(graph: onnx.GraphProto) -> None:
    """Of constants that share a name, the last counts. The others get names that nothing reads."""
    constants = [n for n in graph.node if n.op_type == "Constant" and len(n.output) == 1]
    given = [tensor.name for tensor in graph.initializer] + [node.output[0] for node in constants]
    last = {name: place for place, name in enumerate(given) if name}
    if len(last) == len(given):
        return
    kept = dict(last)
    # Of large weights, ONNX Runtime keeps the last but one.
    for place, tensor in enumerate(graph.initializer):
        final = last.get(tensor.name)
        if final is not None and place < final and _is_large(tensor):
            kept[tensor.name] = place
    names = Names([*given, *(name for node in node_protos(graph.node) for name in node.output)])
    for place, tensor in enumerate(graph.initializer):
        if kept.get(tensor.name) != place:
            tensor.name = names.fresh("unused")
    for place, node in enumerate(constants, len(graph.initializer)):
        if kept.get(node.output[0]) != place:
            node.output[0] = names.fresh("unused")


def _is_large(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize > 127


def _list_inputs_once(graph: onnx.GraphProto) -> None:
    """Two declarations that differ have no plain meaning, and stay."""
    first: dict[str, int] = {}
    places = [first.setdefault(info.name, place) for place, info in enumerate(graph.input)]
    for place, earlier in reversed(list(enumerate(places))):
        if earlier < place and graph.input[place].type == graph.input[earlier].type:
            del graph.input[place]


def _type_defaults(graph: onnx.GraphProto) -> None:
    """An input that has a default, but no type, takes that of the default."""
    untyped = {info.name: info for info in graph.input if not info.type.WhichOneof("value")}
    for tensor in graph.initializer if untyped else ():
        if info := untyped.get(tensor.name):
            info.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))


def _unlist_weights(graph: onnx.GraphProto, given: int) -> None:
    """A subgraph that gets only `given` inputs may list its weights as further ones."""
    if len(graph.input) > given:
        weights = {tensor.name for tensor in graph.initializer}
        for index, info in reversed(list(enumerate(graph.input))):
            if info.name in weights:
                del graph.input[index]
