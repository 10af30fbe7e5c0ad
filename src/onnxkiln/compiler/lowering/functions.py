"""The function bodies by which the ONNX standard defines some operators in terms of others."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.graph.io.validate import opset_versions
from onnxkiln.graph.operators.schemas import NEWEST_STUDIED, studied_schema


def has_body(domain: str, operator: str, opset: int) -> bool:
    schema = _definition(domain, operator, opset)
    return schema is not None and bool(schema.all_function_opset_versions)


def _definition(domain: str, operator: str, opset: int) -> Any:
    """The OpSchema or None. It is untyped because onnx's stubs lack its function methods."""
    schema = studied_schema(operator, opset, domain)
    return None if schema is None else schema.definition


def body_of(node: ir.Node, inputs: Sequence[Tensor | None], opset: int) -> tuple[ir.Graph, int]:
    """A graph that does the work of `node`, and the opset that it is written for.

    It takes the inputs that are not None, and gives the outputs that have names.
    """
    schema = _definition(node.domain, node.op_type, opset)
    call = ir.serde.serialize_node(node)
    function = _function(schema, call, inputs, opset)
    defaults = schema.attributes.items()
    attributes = {name: own.default_value for name, own in defaults if own.default_value.type}
    attributes |= {given.name: given for given in call.attribute}
    given = [name for name, x in zip(function.input, inputs, strict=False) if x is not None]
    wanted = [name for name, own in zip(function.output, call.output, strict=False) if own]
    _specialize(function.node, call.name, attributes, set(function.input) - set(given))
    takes, gives = (list(map(helper.make_empty_tensor_value_info, n)) for n in (given, wanted))
    graph = ir.serde.deserialize_graph(helper.make_graph(function.node, call.op_type, takes, gives))
    return graph, opset_versions(function.opset_import).get("", NEWEST_STUDIED)


def _function(
    schema: Any, call: onnx.NodeProto, inputs: Sequence[Tensor | None], opset: int
) -> onnx.FunctionProto:
    versions = schema.all_function_opset_versions
    version = max((own for own in versions if own <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [_type_of(x).SerializeToString() for x in inputs]
    try:
        text = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(str(error)) from None
    if not text:
        raise ModelError("its attributes or the types of its inputs are not valid")
    return onnx.FunctionProto.FromString(text)


def _type_of(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _specialize(
    nodes: Iterable[onnx.NodeProto],
    name: str,
    attributes: Mapping[str, onnx.AttributeProto],
    absent: set[str],
) -> None:
    """Give the nodes the caller's name and attributes, and take away the inputs that it lacks."""
    for node in nodes:
        node.name = name
        node.input[:] = ["" if own in absent else own for own in node.input]
        for attribute in list(node.attribute):
            own_name, wanted = attribute.name, attribute.ref_attr_name
            if wanted in attributes:
                attribute.CopyFrom(attributes[wanted])
                attribute.name = own_name
            elif wanted:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _specialize(attribute.g.node, name, attributes, absent)
