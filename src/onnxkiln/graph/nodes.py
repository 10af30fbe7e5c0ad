"""Questions about nodes, values and graphs that every pass asks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array

SOURCES = "onnxkiln.sources"  # The key of `source_names` in the meta of a node that a rewrite made.


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None, "reading a model checks required inputs"
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def tensors(node: ir.Node) -> list[ir.Value]:
    """The inputs and outputs that are present."""
    return [*operands(node), *(value for value in node.outputs if value.name)]


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and not node.domain else None


def producer(node: ir.Node, index: int, *op_types: str) -> ir.Node | None:
    """The node that makes an input, if it is one of these standard operators."""
    return made_by(optional(node, index), *op_types)


def source_names(node: ir.Node) -> tuple[str, ...]:
    """The nodes of the source model whose work this node does."""
    return tuple(node.meta.get(SOURCES, [node.name or ""]))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: found.value for name, found in node.attributes.items()}


def is_constant(value: ir.Value | None) -> bool:
    """An initializer that is also an input is only a default, and so no constant."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    """The content of a constant, which must not be written to."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """What a Constant node holds, in whichever of its attributes."""
    match list(attributes(node).items()):
        case [("value", tensor)]:
            return tensor  # type: ignore[no-any-return]
        case [("value_int" | "value_ints", numbers)]:
            return ir.Tensor(np.array(numbers, np.int64))
        case [("value_float" | "value_floats", numbers)]:
            return ir.Tensor(np.array(numbers, np.float32))
    return None


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer or a Constant node's tensor, in a model that has not been cleaned up."""
    maker = made_by(value, "Constant")
    return constant_tensor(maker) if maker else value.const_value


def scalar(value: ir.Value | None) -> Any:
    """The element of a constant that has exactly one, whatever its rank. Otherwise None."""
    array = constant(value)
    return array.reshape(())[()] if array is not None and array.size == 1 else None


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for entry in node.attributes.values():
        if entry.type == ir.AttributeType.GRAPH:
            found.append(entry.value)
        elif entry.type == ir.AttributeType.GRAPHS:
            found.extend(entry.value)
    return found


def with_nested(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]


def values_read(node: ir.Node) -> list[ir.Value]:
    """The inputs of a node, and of the nodes in its subgraphs."""
    return [value for each in with_nested(node) for value in operands(each)]


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph and then all that are nested in it."""
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from graphs(inner)


def defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The inputs, weights and node outputs of one graph."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    yield from (value for node in graph for value in node.outputs)


def count_nodes(model: ir.Model) -> int:
    """With those of subgraphs."""
    return sum(len(graph) for graph in graphs(model.graph))
