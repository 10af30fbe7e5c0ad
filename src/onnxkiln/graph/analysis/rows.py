"""Prove that no row of a batch can change another's answer.

Rows lie along the first axis of every required input where that is free or, if it is free in none,
as long as in the first input. All these have equally many rows, and any other input is shared by
the whole batch. The proof follows the axis that holds the rows through the graph. It may be merged
with later axes, as long as each row's part stays in one piece, and no other axis may depend on the
number of rows.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxkiln.base.merged import decode_mapping
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.nodes import is_used, operands, subgraphs
from onnxkiln.graph.operators import Kind, is_random, operator
from onnxkiln.graph.operators.rows import Rows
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
    rows = Rows(facts, count, axes)
    for node in model.graph if count != 1 else ():
        if is_random(node):
            return f'{node.op_type} node "{node.name}" draws random numbers'
        try:
            _follow(node, rows)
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


def _follow(node: ir.Node, rows: Rows) -> None:
    """Raises Unknown unless the node keeps rows apart."""
    inputs, facts, op = operands(node), rows.facts, operator(node, rows.facts)
    need(not subgraphs(node))
    if not any(value in rows.axes or value in rows.counters for value in inputs):
        return
    result, measuring = node.outputs[0], op.kind is Kind.MEASUREMENT
    if measuring or (facts[result].elements is not None and rows.axes.keys().isdisjoint(inputs)):
        # Shape arithmetic, in which a new unknown could hide the number of rows.
        seen = [facts[v].dims if measuring else facts[v].vector for v in inputs]
        need(symbols(*facts[result].vector) <= symbols(*(dim for each in seen for dim in each)))
        if rows.counts(*facts[result].vector):
            rows.counters.add(result)
        return
    need(rows.counters.isdisjoint(v for at, v in enumerate(op.inputs) if at != op.row_count_input))
    found = op.rows(rows)
    axes = found if isinstance(found, list) else [found] * len(node.outputs)
    for value, axis in zip(node.outputs, axes, strict=False):
        if is_used(value):
            _check_axis(facts[value].dims, axis, rows)
            rows.axes[value] = axis


def _check_axis(shape: tuple[Dim, ...], axis: int, rows: Rows) -> None:
    each, rest = long_divide(shape[axis], rows.count)
    need(rest == 0 and not rows.counts(each, *shape[:axis], *shape[axis + 1 :]))
