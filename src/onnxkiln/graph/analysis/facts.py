"""The facts about all values of a model, gathered node by node."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.graph import limits
from onnxkiln.graph.analysis.elements import ELEMENT_RULES
from onnxkiln.graph.analysis.fact import FOLLOWED, Fact, Unknown, unknown_size
from onnxkiln.graph.analysis.shapes import SHAPE_RULES
from onnxkiln.graph.analysis.standard import ask_onnx, result_types
from onnxkiln.graph.nodes import attribute, constant_tensor, is_constant, subgraphs
from onnxkiln.graph.operators.families import FUSED_SINCE
from onnxkiln.graph.operators.schemas import studied_schema
from onnxkiln.graph.signature import clean_shape
from onnxkiln.sizes.dims import Derived, Dim, Formula, Shape, bounds, symbol, terms
from onnxkiln.sizes.guards import ShapeError

# A rule that meets a malformed node says nothing. Running the node will name the fault.
_NO_ANSWER = (Unknown, ShapeError, ValueError, TypeError, LookupError, ArithmeticError)

# Larger formulas are replaced by symbols, which keeps the time for a node bounded.
_LARGEST_FORMULA = 24


class Facts:
    """Free sizes of inputs are at least `shortest`, and equal where they share a name."""

    def __init__(self, model: ir.Model, *, shortest: int = 0) -> None:
        self.opset = model.opset_imports.get("", 0)
        self._known: dict[ir.Value, Fact] = {}
        self._stand_ins: dict[Dim, Dim] = {}
        named: dict[str, Dim] = {}

        def size(axis: int | str | None) -> Dim:
            if isinstance(axis, str):
                return named.setdefault(axis, symbol(axis, shortest))
            return symbol("?", shortest) if axis is None else axis

        for value in model.graph.inputs:
            if value.shape is not None and isinstance(value.type, ir.TensorType):
                self[value].shape = tuple(map(size, clean_shape(value.shape)))

    def __getitem__(self, value: ir.Value) -> Fact:
        fact = self._known.get(value)
        if fact is None:
            fact = self._known[value] = _given(value)
        return fact

    def of_inputs(self, node: ir.Node) -> list[Fact | None]:
        return [None if value is None else self[value] for value in node.inputs]

    def infer_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            for inner in subgraphs(node):
                self.infer_graph(inner)
            self.infer(node)

    def infer(self, node: ir.Node) -> None:
        """The node's inputs and subgraphs must have been inferred before."""
        # Before opset 7, operators broadcast by other rules.
        rules = studied_schema(node.op_type, max(self.opset, FUSED_SINCE.get(node.op_type, 0)))
        if node.domain or rules is None or self.opset < 7:
            return
        inputs = self.of_inputs(node)
        results: Sequence[Fact] = ()
        with contextlib.suppress(*_NO_ANSWER):
            if node.op_type == "Constant":
                results = [_of_tensor(constant_tensor(node))]
            elif node.op_type == "If":
                results = self._join_branches(node)
            elif node.op_type in ("Loop", "Scan"):
                body = attribute(node, "body")
                results = [Fact(self[v].dtype) for v in body.outputs[node.op_type == "Loop" :]]
            elif not subgraphs(node):
                results = [Fact(dtype) for dtype in result_types(node, rules, inputs)]
                self._apply_rules(node, inputs, results)
                if any(fact.dtype is None or fact.shape is None for fact in results):
                    _fill(results, ask_onnx(node, rules, inputs))
        self._known.update(zip(node.outputs, results, strict=False))

    def _apply_rules(
        self, node: ir.Node, inputs: Sequence[Fact | None], results: Sequence[Fact]
    ) -> None:
        if node.op_type not in SHAPE_RULES:
            return
        with contextlib.suppress(*_NO_ANSWER):
            found = SHAPE_RULES[node.op_type](node, *inputs)
            shapes = found if isinstance(found, list) else [found] * len(results)
            for fact, shape in zip(results, shapes, strict=False):
                fact.shape = self._checked(shape)
            first = results[0]
            if first.is_followed and first.dtype is not None and node.op_type in ELEMENT_RULES:
                elements = np.array(ELEMENT_RULES[node.op_type](node, first, *inputs), object)
                if all(_fits(element, first.dtype) for element in elements.flat):
                    tamed = np.array([*map(self._tamed, elements.flat)], object)
                    first.elements = tamed.reshape(first.static_shape or ())

    def _checked(self, shape: Shape) -> Shape:
        if len(shape) > limits.HIGHEST_RANK or any(bounds(size)[1] < 0 for size in shape):
            raise Unknown
        return tuple(self._tamed(size, is_size=True) for size in shape)

    def _tamed(self, dim: Dim, is_size: bool = False) -> Dim:
        if not isinstance(dim, Formula):
            return dim
        low, high = dim.bounds
        if dim not in self._stand_ins:
            # As a size, even a formula over arbitrary integers is known not to be negative.
            wild = is_size and low < -(LONGEST_AXIS**2)
            if not wild and _weight(dim) <= _LARGEST_FORMULA:
                return dim
            if (
                is_size
            ):  # Not remembered: an element's formula may be negative where this never ran.
                return symbol("?", min(max(low, 0), LONGEST_AXIS), min(high, LONGEST_AXIS))
            self._stand_ins[dim] = symbol("?", max(low, -(2**63)), min(high, 2**63 - 1))
        return self._stand_ins[dim]

    def _join_branches(self, node: ir.Node) -> list[Fact]:
        joined = []
        for pair in zip(*(branch.outputs for branch in subgraphs(node)), strict=True):
            a, b = (self[value] for value in pair)
            fact = Fact(a.dtype if a.dtype == b.dtype else None)
            if a.shape is not None and b.shape is not None and a.rank == b.rank:
                sizes = zip(a.shape, b.shape, strict=True)
                fact.shape = tuple(x if x == y else unknown_size() for x, y in sizes)
            joined.append(fact)
        return joined


def infer_model(model: ir.Model) -> Facts:
    facts = Facts(model)
    facts.infer_graph(model.graph)
    return facts


def _given(value: ir.Value) -> Fact:
    """A stored type can be trusted, since a runtime refuses a model in which it is wrong."""
    if is_constant(value):
        return _of_tensor(value.const_value)
    dtype = value.type.dtype if isinstance(value.type, ir.TensorType) else None
    return Fact(None if dtype == ir.DataType.UNDEFINED else dtype)


def _of_tensor(tensor: ir.TensorProtocol | None) -> Fact:
    return (
        Fact() if tensor is None else Fact(tensor.dtype, tuple(tensor.shape.numpy()), None, tensor)
    )


def _fill(results: Sequence[Fact], others: Sequence[Fact]) -> None:
    for fact, other in zip(results, others, strict=True):
        fact.dtype = other.dtype if fact.dtype is None else fact.dtype
        fact.shape = other.shape if fact.shape is None else fact.shape


def _fits(element: Dim, dtype: ir.DataType) -> bool:
    """Whether the exact value is the one that a machine would hold."""
    (low, high), (least, most) = bounds(element), FOLLOWED[dtype]
    if least <= low and high <= most:
        return True
    # Products of sizes count elements in memory, although their bounds do not show that.
    return (
        dtype == ir.DataType.INT64
        and isinstance(element, Formula)
        and all(0 <= each.low <= each.high <= LONGEST_AXIS for each in element.symbols)
        and all(abs(coefficient) <= LONGEST_AXIS for coefficient in element.terms.values())
    )


def _weight(dim: Dim) -> int:
    total = 0
    for monomial in terms(dim):
        total += 1 if not monomial else len(monomial)
        for atom in monomial:
            if isinstance(atom, Derived):
                total += sum(map(_weight, atom.operands))
    return total
