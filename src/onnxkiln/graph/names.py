"""Keep the names of nodes, and those of values, unique across a model and its subgraphs."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxkiln.graph.nodes import defined_values, graphs


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._next: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._next[stem] = self._next.get(stem, 0) + 1
            name = f"{stem}_{self._next[stem]}"
        self._taken.add(name)
        return name


def node_names(model: ir.Model) -> Names:
    return Names(node.name for graph in graphs(model.graph) for node in graph)


def value_names(model: ir.Model) -> Names:
    return Names(value.name for graph in graphs(model.graph) for value in defined_values(graph))


def name_uniquely(model: ir.Model) -> None:
    """The first holder of a name keeps it, and the model's inputs and outputs come first."""
    for_nodes, for_values = node_names(model), value_names(model)
    edges = {*model.graph.inputs, *model.graph.outputs}
    seen_nodes: set[str] = set()
    seen_values = {value.name for value in edges}
    for graph in graphs(model.graph):
        for node in graph:
            if not node.name or node.name in seen_nodes:
                node.name = for_nodes.fresh(node.name or node.op_type)
            seen_nodes.add(node.name)
        for value in list(defined_values(graph)):
            # An empty name marks an optional output that is not wanted.
            if value.name and value.name in seen_values and value not in edges:
                value.name = for_values.fresh(value.name)
            seen_values.add(value.name)
