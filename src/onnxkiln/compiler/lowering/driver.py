"""Walks the nodes of a graph, and gives each to its operator's lowering."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import DType
from onnxkiln.compiler.lowering import functions, registry
from onnxkiln.compiler.lowering.containers import branch, is_container
from onnxkiln.compiler.lowering.delegation import delegate
from onnxkiln.compiler.lowering.narrow import decoded
from onnxkiln.compiler.lowering.types import restored, weight, wide_type, widened
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.control import Arm, RanksDiffer
from onnxkiln.compiler.tensor.core import BitsOf, Tensor
from onnxkiln.compiler.tensor.expr import Origin
from onnxkiln.graph.nodes import operands, source_names
from onnxkiln.graph.operators import Kind, Operator, Role, operator

# Each fork can double the code that follows it.
_MOST_FORKS = 12


class Refusal(UnsupportedError):
    """Nodes that cannot be lowered, by the reason."""

    def __init__(self, reasons: Mapping[str, Sequence[str]]) -> None:
        self.reasons = reasons
        lines = [
            f'{reason} (node "{nodes[0]}"{f" and {len(nodes) - 1} more" if nodes[1:] else ""})'
            for reason, nodes in reasons.items()
        ]
        super().__init__("the native engine cannot run: " + "; ".join(lines))


class _Unavailable(Exception):
    """A value is needed whose node was refused."""


@dataclass(frozen=True)
class Walk:
    """The tensors of the values so far, in a graph and the graphs around it."""

    opsets: Mapping[str, int]
    tensors: collections.ChainMap[ir.Value, Tensor]
    stored: dict[ir.Value, DType]  # The model's types of the values that are wider here.
    forks: int = 0

    def inner(self) -> Walk:
        return dataclasses.replace(self, tensors=self.tensors.new_child())

    def bind(self, value: ir.Value, tensor: Tensor) -> None:
        if isinstance(tensor.known_as, BitsOf):
            tensor = decoded(tensor, tensor.known_as.dtype)
        self.tensors[value] = widened(tensor)
        declared = value.type.dtype if isinstance(value.type, ir.TensorType) else None
        for dtype in (tensor.dtype, declared.numpy() if declared else tensor.dtype):
            self._note_type(value, dtype)

    def _note_type(self, value: ir.Value, dtype: DType) -> None:
        if dtype != wide_type(dtype) == self.tensors[value].dtype:
            self.stored.setdefault(value, dtype)

    def as_stored(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """The tensor of a value, in the type that the model gives it."""
        return restored(tensor, self.stored[value]) if value in self.stored else tensor

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors and value.const_value is not None:
            self.bind(value, weight(value.const_value))
        if value not in self.tensors:
            raise _Unavailable
        return self.tensors[value]

    def finish(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[Tensor]:
        """Lower `nodes`, and return the tensors of `outputs`."""
        refused: dict[str, list[str]] = {}
        position = 0
        while position < len(nodes):
            node, position = nodes[position], position + 1
            try:
                self._bind_results(node, self._lower(node))
            except RanksDiffer as fork:
                if refused:
                    break
                return self._fork(fork, node, nodes[position:], outputs)
            except UnsupportedError as error:
                own = {f"{_title(node)}: {error}": [node.name or ""]}
                reasons = error.reasons if isinstance(error, Refusal) else own
                if not refused and (taken := self._delegate(nodes[position - 1 :], reasons)):
                    position += taken - 1
                    continue
                for reason, names in reasons.items():
                    refused.setdefault(reason, []).extend(names)
            except _Unavailable:
                continue
        if refused:
            raise Refusal(refused)
        return [self.tensor(value) for value in outputs]

    def _delegate(self, nodes: Sequence[ir.Node], reasons: Iterable[str]) -> int:
        """Let ONNX Runtime run the first nodes, if that is allowed. Says how many it takes."""
        here = scope.current()
        if not here.settings.delegates:
            return 0
        self._move_to(nodes[0], [])
        try:
            step = delegate(nodes, lambda v: self.as_stored(v, self.tensor(v)), self.opsets)
        except UnsupportedError:
            return 0
        for value, tensor in step.tensors.items():
            self.bind(value, tensor)
        names = tuple(name for node in step.nodes for name in source_names(node))
        here.delegated.append(Rewrite(_title(nodes[0]), names, "; ".join(reasons)))
        return len(step.nodes)

    def _move_to(self, node: ir.Node, inputs: Sequence[Tensor | None]) -> Origin:
        named = zip(node.inputs, inputs, strict=False)
        shapes = tuple((v.name or "", x.shape) for v, x in named if v and x is not None)
        origin = Origin(node.name or "", node.op_type, shapes[:8], source_names(node))
        scope.current().move_to(origin)
        return origin

    def _fork(
        self, fork: RanksDiffer, node: ir.Node, rest: Sequence[ir.Node], outputs: Sequence[ir.Value]
    ) -> list[Tensor]:
        """No one tensor can stand for both results of `node`, so the rest is lowered for each."""
        if self.forks == _MOST_FORKS:
            reason = f"{_title(node)}: too many ranks depend on the inputs"
            raise Refusal({reason: [node.name or ""]})

        def finish_with(arm: Arm) -> list[Tensor]:
            walk = dataclasses.replace(self.inner(), forks=self.forks + 1)
            try:
                walk._bind_results(node, arm())
            except RanksDiffer as again:
                return walk._fork(again, node, rest, outputs)
            return walk.finish(rest, outputs)

        return branch(fork.test, *(functools.partial(finish_with, arm) for arm in fork.arms))

    def _bind_results(self, node: ir.Node, results: Sequence[Tensor | None]) -> None:
        inherited = self._inherited_type(operator(node))
        for number, value in enumerate(node.outputs):
            result = results[number] if number < len(results) else None
            if result is not None:
                self.bind(value, result)
                if inherited is not None:
                    self._note_type(value, inherited)
            elif value.uses() or value.is_graph_output():
                raise UnsupportedError(f"output {number} is not supported")

    def _inherited_type(self, op: Operator) -> DType | None:
        """The storage type that results take from the first input that can hand one on."""
        if op.stored_types:
            return None
        if op.kind in Kind.MOVEMENT | Kind.CONVERSION:
            return self.stored.get(next(iter(op.inputs_as(Role.DATA).values())))
        for value in operands(op.node):
            dtype = self.stored.get(value)
            is_float = value in self.tensors and self.tensors[value].dtype.kind == "f"
            if is_float and (dtype is None or dtype.itemsize == 2):
                return dtype
        return None

    def _lower(self, node: ir.Node) -> Sequence[Tensor | None]:
        op, lowering = operator(node), self._lowering(node)
        inputs = [None if value is None else self._operand(op, value) for value in op.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if not op.takes_containers and any(map(is_container, inputs)):
            raise UnsupportedError("a sequence or an optional value is not supported as its input")
        shapes = self._move_to(node, inputs).inputs

        extras = {
            "opset": self.opsets.get(node.domain, 1),
            "outputs": len(node.outputs),
            "types": [v and self.stored.get(v, self.tensors[v].dtype) for v in op.inputs],
            "node": node,
        }
        keywords = {key: own for key, own in extras.items() if key in lowering.signature.parameters}
        keywords |= {name: self._attribute(given) for name, given in op.attributes.items()}
        try:
            lowering.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise UnsupportedError(str(error).replace("keyword argument", "attribute")) from None
        try:
            results = lowering.lower(*inputs, **keywords)
        except ModelError as error:
            described = ", ".join(f'"{name}" ({", ".join(map(str, s))})' for name, s in shapes)
            place = f'in node "{node.name}" ({node.op_type}) on {described}'
            raise type(error)(f"{error}, {place}") from None
        return [results] if isinstance(results, Tensor) else results

    def _lowering(self, node: ir.Node) -> registry.Lowering:
        opset = self.opsets.get(node.domain, 1)
        if lowering := registry.find(node.domain, node.op_type, opset):
            return lowering
        if not functions.has_body(node.domain, node.op_type, opset):
            raise UnsupportedError("the operator is not supported")

        def expand(*inputs: Tensor | None, **_: Any) -> list[Tensor | None]:
            graph, version = functions.body_of(node, inputs, opset)
            body = Subgraph(dataclasses.replace(self, opsets={"": version}), graph)
            results = iter(body(*(x for x in inputs if x is not None)))
            return [next(results) if value.name else None for value in node.outputs]

        return registry.Lowering(expand, inspect.signature(expand), opset)

    def _operand(self, op: Operator, value: ir.Value) -> Tensor:
        tensor = self.tensor(value)
        return self.as_stored(value, tensor) if op.stored_types else tensor

    def _attribute(self, attribute: ir.Attr) -> Any:
        match attribute.type:
            case ir.AttributeType.GRAPH:
                return Subgraph(self, attribute.as_graph())
            case ir.AttributeType.TENSOR:
                return weight(attribute.value)
        value = attribute.value
        if isinstance(value, bytes):
            raise UnsupportedError(f'attribute "{attribute.name}" is not UTF-8 text')
        return tuple(value) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it lowers its nodes on these inputs, in the present scope."""

    walk: Walk
    graph: ir.Graph

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if len(inputs) != len(self.graph.inputs):
            raise ModelError(f"a subgraph takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        walk, origin = self.walk.inner(), scope.current().origin
        for value, tensor in zip(self.graph.inputs, inputs, strict=True):
            walk.bind(value, tensor)
        results = walk.finish(list(self.graph), list(self.graph.outputs))
        scope.current().move_to(origin)
        return results

    def passes_on(self, source: int, result: int) -> bool:
        """Whether the output numbered `result` is just the input numbered `source`."""
        if source >= len(self.graph.inputs) or result >= len(self.graph.outputs):
            return False
        value: ir.Value | None = self.graph.outputs[result]
        while value and (node := value.producer()) and node.op_identifier()[:2] == ("", "Identity"):
            value = node.inputs[0]
        return value is self.graph.inputs[source]


def _title(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def unknown_operators(model: ir.Model) -> dict[str, list[str]]:
    """The nodes that have no lowering at all, subgraphs included, by the reason."""
    unknown: dict[str, list[str]] = {}
    for node in model.graph.all_nodes():
        version = (node.domain, node.op_type, model.opset_imports.get(node.domain, 1))
        if not (registry.find(*version) or functions.has_body(*version)):
            reason = f"{_title(node)}: the operator is not supported"
            unknown.setdefault(reason, []).append(node.name or "")
    return unknown
