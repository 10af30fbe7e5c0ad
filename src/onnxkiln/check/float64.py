"""Evaluates a model with each sum in float64, to tell which of two engines is the less exact.

Each node's result is still rounded to float32. So this is the answer of an ideal float32 engine,
and a model that rounds on purpose, by adding and subtracting a large number, keeps its meaning.

ONNX Runtime has float64 kernels for most operators that sum. At the others the graph is cut, and
`onnx.reference` computes the node. It is also cut at the nodes that ONNX Runtime computes
inexactly, for which `graph/exact.py` has formulas. Nodes that it gets wrong are rewritten first.

An If or a Loop that holds a cut is run from Python. A Scan, or a Loop of very many iterations,
keeps ONNX Runtime's result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnxkiln.base.specs import Array
from onnxkiln.check.segment import Segment
from onnxkiln.graph.analysis.facts import Facts, infer_model
from onnxkiln.graph.exact import exact_results, has_formula
from onnxkiln.graph.names import value_names
from onnxkiln.graph.nodes import attribute, operands, values_read, with_nested
from onnxkiln.graph.operators import Float64, operator
from onnxkiln.graph.passes.corrections import correct_nodes

# `onnx.reference` is slow on sliding windows, so it computes them only for few and long sums.
_LONG_SUM, _FEW_SUMS = 1 << 14, 1 << 12
_MOST_ITERATIONS = 1000


class Float64Reference:
    """Like `Reference`, but a model that cannot be loaded raises ModelError only when it runs."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model = model.clone()
        correct_nodes(model)
        facts = infer_model(model)
        nodes = [
            node
            for node in model.graph.all_nodes()
            if node.outputs and facts[node.outputs[0]].dtype == ir.DataType.FLOAT
        ]
        with_formulas = {
            node
            for node in model.graph.all_nodes()
            if any(has_formula(node, facts[x].dtype) for x in operands(node)[:1])
        }
        names = value_names(model)
        for node in nodes:
            if node.op_type == "GlobalAveragePool" and node.graph is not model.graph:
                _spell_as_mean(node, facts, names.fresh("axes"))  # A Scan cannot be cut.
            if operator(node).float64 is Float64.RUNTIME:
                floats = [x for x in operands(node) if facts[x].dtype == ir.DataType.FLOAT]
                _widen(node, floats, names.fresh(f"{node.outputs[0].name}/float64"))
        for node in model.graph.all_nodes():
            if operator(node).is_unsorted():
                del node.attributes["sorted"]  # Where any order is right, most engines sort.
        self._cuts = {node for node in nodes if _is_for_numpy(node)} | with_formulas
        self._cuts |= {
            node
            for node in model.graph.all_nodes()
            if node.op_type in ("If", "Loop") and not self._cuts.isdisjoint(with_nested(node))
        }
        self._segments: dict[ir.Node, Segment] = {}  # Those of subgraphs, which may run often.

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        graph = self._model.graph
        known = {value: inputs[str(value.name)] for value in graph.inputs if value.name in inputs}
        self._segments.clear()  # Which of their inputs have defaults may differ.
        results = self._run_graph(graph, known)
        return {str(value.name): x for value, x in zip(graph.outputs, results, strict=True)}

    def _run_graph(self, graph: ir.Graph, known: dict[ir.Value, Any]) -> list[Any]:
        segment: list[ir.Node] = []
        for node in graph:
            segment.append(node)
            if node not in self._cuts:
                continue
            self._run_segment(segment, known, [*values_read(node), *node.outputs])
            segment = []
            if node.op_type == "If":
                side = "then" if _content(operands(node)[0], known) else "else"
                results = self._run_graph(attribute(node, f"{side}_branch"), dict(known))
            elif node.op_type == "Loop":
                results = self._run_loop(node, known)
            elif _is_for_numpy(node):
                results = [self._in_numpy(node, known)]
            else:
                results = exact_results(node, [_content(x, known) for x in operands(node)]) or []
            known.update(zip(node.outputs, results, strict=False))
        self._run_segment(segment, known, graph.outputs)
        return [_content(value, known) for value in graph.outputs]

    def _run_loop(self, loop: ir.Node, known: dict[ir.Value, Any]) -> list[Any]:
        """The results that replace ONNX Runtime's: none if the loop has too many iterations."""
        body: ir.Graph = attribute(loop, "body")
        count, go, *state = (None if x is None else _content(x, known) for x in loop.inputs)
        go, turns = np.array(True) if go is None else go, list[list[Any]]()
        while go and (count is None or len(turns) < count):
            if len(turns) == _MOST_ITERATIONS:
                return []
            given = zip(body.inputs, [np.array(len(turns), np.int64), go, *state], strict=True)
            go, *results = self._run_graph(body, known | dict(given))
            state = results[: len(state)]
            turns.append(results[len(state) :])
        return [*state, *map(np.stack, zip(*turns, strict=True))]

    def _run_segment(
        self, nodes: Sequence[ir.Node], known: dict[ir.Value, Any], wanted: Sequence[ir.Value]
    ) -> None:
        """Add to `known` what these nodes make for later ones, and the `wanted` values."""
        inside = {inner for node in nodes for inner in with_nested(node)}
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value in wanted
            or value.is_graph_output()
            or any(use.node not in inside for use in value.uses())
        ]
        if outputs:
            segment = self._segments.get(nodes[0]) or Segment(self._model, nodes, known, outputs)
            if nodes[0].graph is not self._model.graph:
                self._segments[nodes[0]] = segment
            known |= segment.run(known)

    def _in_numpy(self, node: ir.Node, known: Mapping[ir.Value, Any]) -> Array:
        """The node's result in place of ONNX Runtime's, which is in `known`."""
        usual: Array = known[node.outputs[0]]
        if operator(node).window_terms() is not None and usual.size > _FEW_SUMS:
            return usual
        feeds = {str(x.name): _content(x, known).astype(np.float64) for x in operands(node)}
        try:
            evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=self._model.opset_imports)
            result = np.asarray(next(iter(evaluator.run(None, feeds))), np.float32)
        except Exception:  # It lacks some forms, and fails on them in many ways.
            return usual
        return result if result.shape == usual.shape else usual


def _is_for_numpy(node: ir.Node) -> bool:
    op = operator(node)
    return op.float64 is Float64.NUMPY and ((n := op.window_terms()) is None or n >= _LONG_SUM)


def _spell_as_mean(pool: ir.Node, facts: Facts, name: str) -> None:
    sizes = facts[operands(pool)[0]].shape
    if sizes is None or len(sizes) < 3:
        return
    pool.op_type, axes = "ReduceMean", list(range(2, len(sizes)))
    if facts.opset < 18:
        pool.attributes["axes"] = ir.AttrInt64s("axes", axes)
        return
    given = ir.node("Constant", [], {"value_ints": axes}, outputs=[ir.Value(name=name)], name=name)
    pool.prepend(given)
    pool.resize_inputs(2)
    pool.replace_input_with(1, given.outputs[0])


def _widen(node: ir.Node, floats: Sequence[ir.Value], name: str) -> None:
    """Cast the node's float inputs up, and its result back."""
    for index, value in enumerate(node.inputs):
        if value in floats:
            wide = ir.node("Cast", [value], {"to": int(ir.DataType.DOUBLE)}, name=f"{name}/{index}")
            wide.outputs[0].name = wide.name
            node.prepend(wide)
            node.replace_input_with(index, wide.outputs[0])
    result = node.outputs[0]
    narrow = ir.node("Cast", [None], {"to": int(ir.DataType.FLOAT)}, name=name)
    node.append(narrow)
    result.replace_all_uses_with(narrow.outputs[0], replace_graph_outputs=True)
    narrow.replace_input_with(0, result)
    narrow.outputs[0].name, narrow.outputs[0].dtype = result.name, ir.DataType.FLOAT
    result.name, result.type, result.shape = name, None, None


def _content(value: ir.Value, known: Mapping[ir.Value, Any]) -> Any:
    stored = value.const_value
    return known[value] if value in known or stored is None else stored.numpy()
