"""Writes the `GraphInfo`, following a model from its source to the graph that ONNX Runtime runs."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts, infer_model
from onnxkiln.graph.nodes import defined_values, graphs, is_constant, operands
from onnxkiln.graph.operators import Role
from onnxkiln.graph.operators.record import RECORDS, Operator
from onnxkiln.sizes.dims import Atom, Derived, Dim, Symbol, as_atom, product, symbols, terms
from onnxkiln.targets.ort.alignment import nested_graphs
from onnxkiln.targets.ort.graph_info import GRAPH_INFO, EncodedDim, Node


class GraphInfoBuilder:
    """Make one from the source, let it `measure` the rewritten model, and then `write` it."""

    def __init__(self, source: ir.Model) -> None:
        nodes = [node for graph in graphs(source.graph) for node in graph]
        self.has_loop = any(node.op_type == "Loop" for node in nodes)
        self._order = {str(node.name): number for number, node in enumerate(nodes)}
        # For each value of the source, the node that makes it and the values which that reads.
        self._producers = {
            str(value.name): (str(node.name), [str(each.name) for each in operands(node)])
            for node in nodes
            if node.op_type != "Constant"
            for value in node.outputs
        }
        self._values: dict[str, tuple[str, list[EncodedDim]]] = {}
        self._axes: dict[Atom, list[Any]] = {}
        self._keys: dict[Dim, str] = {}
        self._formulas: dict[str, list[Any]] = {}
        self._live_bytes: list[EncodedDim] = []

    def measure(self, model: ir.Model) -> None:
        facts = infer_model(model)
        for value in model.graph.inputs:
            for index, size in enumerate(facts[value].shape or ()):
                if isinstance(atom := as_atom(size), Symbol):
                    self._axes.setdefault(atom, ["axis", value.name, index])
        for value in (value for graph in graphs(model.graph) for value in defined_values(graph)):
            dtype, shape = facts[value].dtype, facts[value].shape
            if dtype is not None and shape is not None:
                self._values[str(value.name)] = dtype.numpy().name, list(map(self._encode, shape))
        self._live_bytes = list(map(self._encode, dict.fromkeys(self._live(model.graph, facts))))

    def write(self, final: onnx.ModelProto, folder: Path) -> None:
        everything = list(nested_graphs(final.graph))
        weights = {each.name: list(each.dims) for graph in everything for each in graph.initializer}
        nodes = [node for graph in everything for node in graph.node]
        # A source node belongs to the first node whose result needs it and that has a name for it.
        made = {name for node in nodes for name in _results(node)}
        unclaimed = {
            name: producer for name, producer in self._producers.items() if name not in weights
        }
        described = {}
        for node in nodes:
            sources, waiting = set(), _results(node)
            while waiting:
                if producer := unclaimed.pop(waiting.pop(), None):
                    sources.add(producer[0])
                    waiting += [name for name in producer[1] if name not in made]
            described[node.name] = Node(
                node.op_type,
                list(node.input),
                list(node.output),
                sorted(sources, key=self._order.__getitem__) or [node.name],
                weights.get(node.input[1]) if len(node.input) > 1 else None,
                _indices(node),
            )
        used = {name for node in nodes for name in (*node.input, *node.output)}
        used.update(output.name for output in final.graph.output)
        values = {name: ("", shape) for name, shape in weights.items()} | self._values
        info = {
            "nodes": described,
            "values": {name: value for name, value in values.items() if name in used},
            "formulas": self._formulas,
            "live_bytes": self._live_bytes,
        }
        (folder / GRAPH_INFO).write_text(json.dumps(info), encoding="ascii")

    def _live(self, graph: ir.Graph, facts: Facts) -> Iterator[Dim]:
        """The bytes of the computed tensors that are alive at each node."""

        def size(value: ir.Value) -> Dim:
            dtype, shape = facts[value].dtype, facts[value].shape
            if value.producer() is None or is_constant(value) or dtype is None or shape is None:
                return 0
            known = symbols(*shape) <= self._axes.keys()
            return product(shape) * dtype.numpy().itemsize if known else 0

        uses = Counter(value for node in graph for value in operands(node))
        live: Dim = 0
        for node in graph:
            for value in node.outputs:
                live = live + size(value)
            yield live
            uses.subtract(operands(node))
            for value in dict.fromkeys([*operands(node), *node.outputs]):
                if not uses[value] and not value.is_graph_output():
                    live = live - size(value)

    def _encode(self, dim: Dim) -> EncodedDim:
        if isinstance(dim, int):
            return dim
        if not dim.symbols <= self._axes.keys():
            return None
        if dim not in self._keys:
            key = self._keys[dim] = str(len(self._keys))
            atom = as_atom(dim)
            if atom is None:
                self._formulas[key] = ["sum"] + [
                    [coefficient, *(self._encode(factor.dim) for factor in monomial)]
                    for monomial, coefficient in terms(dim).items()
                ]
            elif isinstance(atom, Derived):
                self._formulas[key] = [atom.operation, *map(self._encode, atom.operands)]
            else:
                self._formulas[key] = self._axes[atom]
        return self._keys[dim]


def _results(node: onnx.NodeProto) -> list[str]:
    """A node in ONNX Runtime's blocked layout renames its result, and is named for the old one."""
    renamed = [node.name.removesuffix("_nchwc")] if node.domain == "com.microsoft.nchwc" else []
    return [*node.output, *renamed]


def _indices(node: onnx.NodeProto) -> list[str]:
    roles = RECORDS.get((node.domain, node.op_type), Operator).roles
    return [name for name, role in zip(node.input, roles, strict=False) if Role.INDEX in role]
