"""The facts about all values of a model, gathered node by node."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.graph import limits
from onnxkiln.graph.analysis.standard import ask_onnx, result_types
from onnxkiln.graph.fact import FOLLOWED, Fact, FactTable, Unknown, need
from onnxkiln.graph.nodes import subgraphs
from onnxkiln.graph.operators import Operator, operator
from onnxkiln.graph.operators.schemas import studied_schema
from onnxkiln.graph.signature import clean_shape
from onnxkiln.sizes.dims import (
    Derived,
    Dim,
    Formula,
    bounds,
    substitution,
    symbol,
    symbols,
    terms,
)
from onnxkiln.sizes.guards import ShapeError

# A rule that meets a malformed node says nothing. Running the node will name the fault.
_NO_ANSWER = (Unknown, ShapeError, ValueError, TypeError, LookupError, ArithmeticError)

# Larger formulas are replaced by symbols, which keeps the time for a node bounded.
_LARGEST_FORMULA = 24

_NAMES_ARE_LABELS = "onnxkiln.names_are_labels"  # A key of `graph.meta`, which clones keep.


def distrust_axis_names(model: ir.Model) -> None:
    """From here on, two axes of this model's inputs may differ although they share a name.

    A session refuses such inputs, but other runtimes run them.
    """
    model.graph.meta[_NAMES_ARE_LABELS] = True


class Facts(FactTable):
    """Free sizes of inputs are at least `shortest`, and equal where they share a name.

    Names prove nothing after `distrust_axis_names`, or for an input that has a default, whose
    size nobody compares with those of the inputs that were given.
    """

    def __init__(self, model: ir.Model, *, shortest: int = 0) -> None:
        self.opset = model.opset_imports.get("", 0)
        self._stand_ins: dict[Dim, Dim] = {}
        named: dict[str, Dim] = {}

        def size(axis: int | str | None, by_name: bool) -> Dim:
            if isinstance(axis, int):
                return axis
            own = symbol(axis or "?", shortest)
            return named.setdefault(axis, own) if axis and by_name else own

        for value in model.graph.inputs:
            if value.shape is not None and isinstance(value.type, ir.TensorType):
                by_name = value.const_value is None and _NAMES_ARE_LABELS not in model.graph.meta
                self[value].shape = tuple(size(axis, by_name) for axis in clean_shape(value.shape))

    def infer_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            for inner in subgraphs(node):
                self.infer_graph(inner)
            self.infer(node)

    def infer(self, node: ir.Node) -> None:
        """The node's inputs and subgraphs must have been inferred before."""
        op = operator(node, self)
        rules = studied_schema(node.op_type, max(self.opset, op.fused_since))
        if node.domain:
            with contextlib.suppress(*_NO_ANSWER):
                for value, fact in zip(node.outputs, op.results() or (), strict=False):
                    _fill([self[value]], [fact])
        if node.domain or rules is None or self.opset < 7:  # Then they broadcast by other rules.
            return
        with contextlib.suppress(*_NO_ANSWER):
            if (stated := op.results()) is not None:
                self.update(zip(node.outputs, stated, strict=False))
            elif not subgraphs(node):
                results = [Fact(dtype) for dtype in result_types(op, rules)]
                self.update(zip(node.outputs, results, strict=True))
                with contextlib.suppress(*_NO_ANSWER):
                    self._apply_record(op, results)
                if any(fact.dtype is None or fact.shape is None for fact in results):
                    _fill(results, ask_onnx(op, rules))

    def _apply_record(self, op: Operator, results: Sequence[Fact]) -> None:
        found, first = op.shape(), results[0]
        shapes = found if isinstance(found, list) else [found] * len(results)
        for fact, shape in zip(results, shapes, strict=False):
            need(len(shape) <= limits.HIGHEST_RANK and all(bounds(size)[1] >= 0 for size in shape))
            fact.shape = tuple(self._abbreviated(size, is_size=True) for size in shape)
        if first.is_followed and first.dtype is not None:
            elements = np.array(op.compute(), object)
            if all(_fits(element, first.dtype) for element in elements.flat):
                short = np.array([*map(self._abbreviated, elements.flat)], object)
                first.elements = short.reshape(first.static_shape or ())

    def _abbreviated(self, dim: Dim, is_size: bool = False) -> Dim:
        """The formula, or a symbol in its place if it is too large."""
        if not isinstance(dim, Formula):
            return dim
        low, high = dim.bounds
        if dim not in self._stand_ins:
            # As a size, even a formula over arbitrary integers is known not to be negative.
            unbounded = is_size and low < -(LONGEST_AXIS**2)
            if not unbounded and _weight(dim) <= _LARGEST_FORMULA:
                return dim
            if is_size:  # Not kept for elements, where the same formula may be negative.
                return symbol("?", min(max(low, 0), LONGEST_AXIS), min(high, LONGEST_AXIS))
            self._stand_ins[dim] = symbol("?", max(low, -(2**63)), min(high, 2**63 - 1))
        return self._stand_ins[dim]


def infer_model(model: ir.Model) -> Facts:
    facts = Facts(model)
    facts.infer_graph(model.graph)
    return facts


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


def refuse_oversized(model: ir.Model, facts: Facts, limit: int = limits.LARGEST_TENSOR) -> None:
    """Raise ModelError if a result is over `limit` bytes even with every free size at 1.

    Subgraphs are left alone, since they may never run.
    """
    at_one = functools.cache(_at_one)
    for node in model.graph:
        for value in node.outputs:
            shape, dtype = tuple(map(at_one, facts[value].shape or ())), facts[value].dtype
            bits = 8 if dtype in (None, ir.DataType.STRING) else dtype.bitwidth
            if math.prod(shape) * bits // 8 > limit or max(shape, default=0) >= 2**63:
                raise ModelError(
                    f'{node.op_type} node "{node.name}" makes a tensor of shape {shape}, which is '
                    f"too large for memory: the limit is {limit:,} bytes"
                )


def _at_one(size: Dim) -> int:
    ones = dict.fromkeys(symbols(size), 1)
    return max(bounds(substitution(ones)(size))[0], 0)
