"""The few changes that are ever made to a graph, each of which leaves it valid.

Inputs are never removed, outputs keep their names and declarations, and names stay unique.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxkiln.graph.names import node_names, value_names
from onnxkiln.graph.nodes import (
    is_constant,
    is_used,
    values_read,
    with_nested,
)


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self._node_names, self._value_names = node_names(model), value_names(model)

    def insert(
        self, before: ir.Node, nodes: Sequence[ir.Node], constants: Sequence[ir.Value] = ()
    ) -> None:
        """Name what is new after the node that it is put before."""
        assert before.graph is not None
        stem = before.outputs[0].name or before.name or before.op_type
        for node in nodes:
            node.name = node.name or self._node_names.fresh(f"{before.name}/{node.op_type}")
            for value in node.outputs:
                if value.name is None:
                    value.name = self._value_names.fresh(stem)
        for value in constants:
            value.name = value.name or self._value_names.fresh(stem)
            before.graph.register_initializer(value)
        before.graph.insert_before(before, nodes)

    def fresh_name(self, stem: str) -> str:
        return self._value_names.fresh(stem)

    def redirect(self, old: ir.Value, new: ir.Value, *, rename: bool = False) -> None:
        """Let everything that reads `old` read `new`, which with `rename` takes over its name."""
        node, graph = old.producer(), old.graph
        if old.is_graph_output():
            assert node is not None and graph is not None
            if not can_be_output(new, graph):
                for user, index in old.uses():
                    user.replace_input_with(index, new)
                copy = ir.node("Identity", [new])
                self.insert(node, [copy])
                new = copy.outputs[0]
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
            new.meta.update(old.meta)
            rename = True
        if rename and old.name:
            new.name, old.name = old.name, None
        redirect_uses(old, new)

    def remove(self, node: ir.Node, *, cascade: bool = True) -> list[ir.Node]:
        """Remove an unused node and, with `cascade`, whatever only it needed. Returns them all."""
        removed, waiting = [], [node]
        while waiting:
            node = waiting.pop()
            if node.graph is None:
                continue
            needed = dict.fromkeys(values_read(node))
            detach(with_nested(node))
            node.graph.remove(node)
            removed.append(node)
            for value in needed:
                maker = value.producer()
                if is_used(value):
                    continue
                if maker is None:
                    drop_constant(value)
                elif cascade and is_dead(maker):
                    waiting.append(maker)
        return removed


def can_be_output(value: ir.Value, graph: ir.Graph) -> bool:
    """Whether the value is free to take an output's name."""
    maker = value.producer()
    return maker is not None and maker.graph is graph and not value.is_graph_output()


def is_dead(node: ir.Node) -> bool:
    return not any(map(is_used, node.outputs))


def redirect_uses(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def drop_constant(value: ir.Value) -> None:
    if is_constant(value) and value.is_initializer() and not is_used(value):
        assert value.graph is not None and value.name is not None
        del value.graph.initializers[value.name]
        value.const_value = None


def detach(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        node.resize_inputs(0)
