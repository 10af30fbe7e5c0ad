"""Prove that no row of a batch can change another's answer.

The rows lie along the first axis of each required input whose first axis is free. If no input has a
free one, they lie along each first axis that is as long as the first input's. Any other input is
shared by the whole batch.

The proof follows the rows' axis through the graph with each record's `axis_map`. That axis may be
merged with later axes, as long as each row's elements stay together. No other axis may depend on
the number of rows.
"""

from __future__ import annotations

from contextlib import suppress

import onnx_ir as ir

from onnxkiln.base.merged import decode_mapping
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.nodes import constant, is_used, made_by, operand, operands, subgraphs
from onnxkiln.graph.operators import Kind, Operator, Role, is_random, operator
from onnxkiln.sizes.dims import Dim, long_divide, symbols
from onnxkiln.sizes.guards import ShapeError


def rows_dependent(model: ir.Model) -> str | None:
    """None if requests may be stacked and their answers cut apart again. Otherwise, why not."""
    facts = Facts(model, shortest=1)
    axes = _row_axes(model, facts)
    if reason := _unify_row_axes(model, axes, facts):
        return reason
    count = next(facts[value].dims[axis] for value, axis in axes.items())
    facts.infer_graph(model.graph)
    rows = _Rows(facts, count, axes)
    for node in model.graph if count != 1 else ():
        if is_random(node):
            return f'{node.op_type} node "{node.name}" draws random numbers'
        try:
            rows.follow(node)
        except (Unknown, ShapeError, ValueError, IndexError):
            return f'{node.op_type} node "{node.name}" may mix rows, or depend on their number'
    for value in model.graph.outputs:
        if (count != 1 and rows.axes.get(value) != 0) or (facts[value].shape or ())[:1] != (count,):
            return f'output "{value.name}" does not have one row for each row of the inputs'
    return None


def _row_axes(model: ir.Model, facts: Facts) -> dict[ir.Value, int]:
    merged = decode_mapping(model.metadata_props)[0]  # Their first axis counts the members.
    axes = {value: int(value.name in merged) for value in model.graph.inputs}
    counts = {
        value: facts[value].dims[axis]
        for value, axis in axes.items()
        if len(facts[value].shape or ()) > axis and value.const_value is None
    }
    free = [value for value, count in counts.items() if not isinstance(count, int)]
    first = next(iter(counts.values()), 0)
    fixed = [value for value, count in counts.items() if count == first != 0]
    return {value: axes[value] for value in free or fixed}


def _unify_row_axes(model: ir.Model, axes: dict[ir.Value, int], facts: Facts) -> str | None:
    counts = [facts[value].dims[axis] for value, axis in axes.items()]
    free = symbols(*counts)
    for value in model.graph.inputs:
        if facts[value].shape is None:
            return f'input "{value.name}" has no known shape'
        sizes = list(facts[value].dims)
        if free & symbols(*(size for axis, size in enumerate(sizes) if axis != axes.get(value))):
            return f'input "{value.name}" has the number of rows on another axis too'
        if value in axes:
            sizes[axes[value]] = counts[0]
            facts[value].shape = tuple(sizes)
    return None if axes else "no input has an axis for rows"


class _Rows:
    """Where the rows lie. A value in neither `axes` nor `_counters` is the same for every batch."""

    def __init__(self, facts: Facts, count: Dim, axes: dict[ir.Value, int]) -> None:
        self._facts, self._count, self.axes = facts, count, axes
        self._counters: set[ir.Value] = set()  # Shapes that hold the number of rows.

    def follow(self, node: ir.Node) -> None:
        """Raises Unknown unless the node keeps rows apart."""
        inputs, facts, op = operands(node), self._facts, operator(node, self._facts)
        need(not subgraphs(node))
        if not any(value in self.axes or value in self._counters for value in inputs):
            return
        first, measures = node.outputs[0], op.kind is Kind.MEASUREMENT
        if measures or (facts[first].elements is not None and self.axes.keys().isdisjoint(inputs)):
            # Shape arithmetic, in which a new unknown could hide the number of rows.
            seen = [facts[v].dims if measures else facts[v].vector for v in inputs]
            need(symbols(*facts[first].vector) <= symbols(*(dim for each in seen for dim in each)))
            if self._counts(*facts[first].vector):
                self._counters.add(first)
            return
        need(all(at == op.length_input for at, v in enumerate(op.inputs) if v in self._counters))
        for result in filter(is_used, node.outputs):
            self.axes[result] = self._axis_in(op, result)

    def _counts(self, *dims: Dim) -> bool:
        """Whether any of these sizes depends on the number of rows."""
        return not symbols(*dims).isdisjoint(symbols(self._count))

    def _axis_in(self, op: Operator, result: ir.Value) -> int:
        shape = self._facts[result].dims
        for axis, size in enumerate(shape):
            each, rest = long_divide(size, self._count)
            if rest == 0 and not self._counts(each, *shape[:axis], *shape[axis + 1 :]):
                with suppress(Unknown):
                    self._require_rows_along(op, result, axis - len(shape))
                    return axis
        raise Unknown

    def _require_rows_along(self, op: Operator, result: ir.Value, axis: int) -> None:
        sources, causal = op.axis_map(result, axis)
        need(not causal)
        for at, value in enumerate(op.node.inputs):
            if value is None:
                continue
            fact = self._facts[value]
            if value in self.axes:
                need(sources.get(at) == self.axes[value] - fact.rank)
                need(op.regroups or fact.dims[sources[at]] == self._facts[result].dims[axis])
            elif at in sources:
                need(self._is_uniform(value, sources[at]))
            elif value in self._counters and Role.TARGET in op.role(at):
                # The inferred shape may hide a number of rows on another axis of the target.
                others = fact.vector
                del others[axis]
                need(not self._counts(*others))

    def _is_uniform(self, value: ir.Value, axis: int) -> bool:
        """Whether a value without rows is the same all along an axis, counted from the end."""
        if self._facts[value].rank < -axis or self._facts[value].dims[axis] == 1:
            return True
        if spread := made_by(value, "Expand"):
            return self._is_uniform(operand(spread, 0), axis)
        if (array := constant(value)) is not None:
            return bool((array == array.take([0], axis)).all())
        return made_by(value, "ConstantOfShape") is not None
