"""Which branches of a model a run takes, and what their conditions depend on.

A branch is any subgraph: either side of an If, or the body of a Loop or a Scan.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.check.compare import is_all_nonfinite, tensors_in
from onnxkiln.check.reference import Reference, Sample
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.names import value_names
from onnxkiln.graph.nodes import operands, stored_tensor, subgraphs
from onnxkiln.graph.operators import Kind, Role, operator

_LONGEST_BIAS = 4096


@dataclass(frozen=True)
class Dependencies:
    """The inputs and constants that some values depend on, which suggest how to change them."""

    inputs: tuple[str, ...]  # The inputs whose elements they depend on.
    reads_sizes: bool
    thresholds: tuple[float, ...]  # The constants that are compared with on the way.
    offsets: tuple[float, ...]  # Those that are added or subtracted, the largest first.
    factors: tuple[float, ...]  # Those that multiply or divide, the farthest from 1 first.


class Branches:
    """A model on the reference, which also says which branches each run took."""

    def __init__(self, model: ir.Model, after_run: Callable[[], None] = lambda: None) -> None:
        self._model, self._after_run = model, after_run
        self._names = [name for node in model.graph.all_nodes() for name, _ in _own_branches(node)]
        self._flags = None
        if self._names:
            model = model.clone()
            flags = _FlagWriter(model, self._names).flags_of(model.graph)
            model.graph.outputs.append(flags)
            self._flags = flags.name
        self._reference = Reference(model)

    def answer(self, inputs: Mapping[str, Array], timeout: float | None = None) -> Sample:
        outputs = self._reference.run(inputs, timeout)
        self._after_run()
        if not self._flags:
            return Sample(dict(inputs), outputs)
        taken = np.flatnonzero(outputs.pop(self._flags)).tolist()
        filled = [x for output in outputs.values() for x in tensors_in(output) if x.size]
        if filled and all(map(is_all_nonfinite, filled)):
            taken = []  # The outputs are all NaN or infinite, so no branch was tested.
        return Sample(dict(inputs), outputs, frozenset(self._names[place] for place in taken))


def untaken(model: ir.Model, samples: Iterable[Sample]) -> dict[str, ir.Node]:
    """The outermost branches that some inputs might take and no sample took, with their nodes."""
    taken = frozenset[str]().union(*(sample.branches for sample in samples))
    missed = dict(_missed(model.graph, taken))
    if not missed:
        return {}
    facts = infer_model(model)
    return {
        name: node for name, node in missed.items() if not operator(node, facts).has_fixed_branch()
    }


def dependencies_of(model: ir.Model, values: Iterable[ir.Value]) -> Dependencies:
    pending = list(values)
    seen, thresholds, reads_sizes = set(pending), [], False
    offsets, factors = set[float](), set[float]()
    for value in pending:  # The list grows, so the nearest thresholds come first.
        node = value.producer()
        if node is None:
            continue
        if operator(node).kind is Kind.MEASUREMENT:
            reads_sizes = True
            continue
        if operator(node).kind is Kind.COMPARISON:
            thresholds += [n for x in operands(node) if (n := _number(x)) is not None]
        for role, found in ((Role.OFFSET, offsets), (Role.FACTOR, factors)):
            constants = (_number(x, _LONGEST_BIAS) for x in operator(node).inputs_as(role).values())
            found.update(abs(n) for n in constants if n)
        read = [*operands(node), *(x for graph in subgraphs(node) for x in graph.outputs)]
        pending += [x for x in dict.fromkeys(read) if x not in seen]
        seen.update(read)
    inputs = tuple(str(value.name) for value in model.graph.inputs if value in seen)
    return Dependencies(
        inputs,
        reads_sizes,
        tuple(dict.fromkeys(thresholds)),
        tuple(sorted(offsets, reverse=True)),
        tuple(sorted(factors, key=lambda factor: -max(factor, 1 / factor))),
    )


def _number(value: ir.Value, largest: int = 1) -> float | None:
    """The mean of a constant that has at most `largest` elements."""
    tensor = stored_tensor(value)
    if tensor is None or not 1 <= tensor.size <= largest or tensor.dtype == ir.DataType.STRING:
        return None
    number = float(tensor.numpy().astype(np.float64).mean())
    return number if np.isfinite(number) else None


def _own_branches(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    if operator(node).has_branches:
        for key, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                yield f"{node.name}/{key}", attribute.as_graph()


def _missed(graph: ir.Graph, taken: frozenset[str]) -> Iterator[tuple[str, ir.Node]]:
    for node in graph:
        for name, inner in _own_branches(node):
            yield from _missed(inner, taken) if name in taken else [(name, node)]


class _FlagWriter:
    """Gives each subgraph one more output: a flag for each branch, set if it ran inside."""

    def __init__(self, model: ir.Model, branches: list[str]) -> None:
        self._places = {name: place for place, name in enumerate(branches)}
        self._opset, self._names = model.opset_imports[""], value_names(model)

    def flags_of(self, graph: ir.Graph, own: str = "") -> ir.Value:
        build, count = Builder(self._opset), len(self._places)
        rows = [build.constant(np.arange(count)[None] == self._places.get(own), np.float32)]
        for node in graph:
            branches = list(_own_branches(node))
            for name, inner in branches:
                inner.outputs.append(self.flags_of(inner, name))
            if branches:
                shape = build.constant([-1, count], np.int64)
                rows.append(build.op("Reshape", self._new_output(node), shape))
        flags = build.with_axes("ReduceMax", build.op("Concat", *rows, axis=0), [0])
        flags.dtype, flags.shape = ir.DataType.FLOAT, ir.Shape([1, count])
        for node in build.nodes:
            node.name = node.outputs[0].name = self._names.fresh("branches")
        for value in build.constants:
            value.name = self._names.fresh("branches")
            graph.register_initializer(value)
        graph.extend(build.nodes)
        return flags

    def _new_output(self, node: ir.Node) -> ir.Value:
        """For a Loop or a Scan this is a scan output, with a row for each iteration."""
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self._names.fresh("branches")
        for key in ("scan_output_axes", "scan_output_directions"):
            if key in node.attributes:
                node.attributes[key] = ir.AttrInt64s(key, [*node.attributes[key].as_ints(), 0])
        return node.outputs[-1]
