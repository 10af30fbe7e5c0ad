"""Backward range analysis: the span outside which a value's exact size no longer matters.

If a value has the span [low, high], then all numbers up to `low` lead to the same outputs, and so
do all from `high` on. Clamping it to its span therefore changes nothing. Spans start at a Clip, a
comparison or an index, and go back through arithmetic whose other operand is bounded.

Of two operands only one is given a span: clamping both would change `big - (big + 1)`. Overflow
of int64 is undefined, and taken not to happen.
"""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import attribute, operand, operands
from onnxkiln.graph.webgpu.intervals import (
    EVERYTHING,
    FLOAT32_INTEGERS,
    Interval,
    around_zero,
    union,
)
from onnxkiln.graph.webgpu.ranges import COMPARISONS, MOVERS, Ranges, clip_bounds, size_of

_MARGIN = Interval(-1, 1)


def find_spans(model: ir.Model, ranges: Ranges) -> dict[ir.Value, Interval]:
    """The span of each value that some node reads."""
    spans: dict[ir.Value, Interval] = {}

    def span_of(value: ir.Value) -> Interval:
        return EVERYTHING if value.is_graph_output() else spans.get(value, EVERYTHING)

    for node in reversed(list(model.graph.all_nodes())):
        used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        result = union(map(span_of, used or node.outputs))
        found = {} if node.domain else dict(_input_spans(node, result, ranges))
        for index, value in enumerate(node.inputs):
            if value is not None:
                span = found.get(index, EVERYTHING)
                span = Interval(min(span.low, span.high), max(span.low, span.high))
                spans[value] = union((span, spans.get(value, span)))
    return {value: span_of(value) for value in spans}


def _input_spans(node: ir.Node, result: Interval, ranges: Ranges) -> Iterator[tuple[int, Interval]]:
    """Spans of a node's inputs by position, given that of its outputs."""
    name = node.op_type
    if name in MOVERS:
        yield 0, result
        if (longest := _indexed_size(node, ranges.facts)) is not None:
            yield 1, Interval(-longest - 1, longest)  # Both ends are already out of bounds.
    elif name == "Concat":
        yield from ((index, result) for index in range(len(node.inputs)))
    elif name == "Where":
        yield from ((1, result), (2, result))
    elif name == "Clip":
        low, high = clip_bounds(node, ranges.__getitem__)
        yield 0, Interval(max(low.low, result.low), min(high.high, result.high))
    elif name == "Cast" and _keeps_order(node, result, ranges.facts):
        yield 0, result.rounded(lambda x: math.ceil(x) if x > 0 else math.floor(x)) + _MARGIN
    elif {ranges.facts[value].dtype for value in operands(node)} == {ir.DataType.INT64}:
        yield from _through_arithmetic(node, result, ranges)


def _through_arithmetic(
    node: ir.Node, result: Interval, ranges: Ranges
) -> Iterator[tuple[int, Interval]]:
    if node.op_type == "Neg":
        yield 0, -result
    elif node.op_type == "Abs":
        yield 0, around_zero(result.magnitude)
    elif len(operands(node)) == len(node.inputs) == 2:
        left, right = (ranges[value] for value in operands(node))
        wide, other = (0, right) if left.magnitude >= right.magnitude else (1, left)
        match node.op_type:
            case "Add":
                yield wide, result - other
            case "Sub":
                yield wide, result + other if wide == 0 else other - result
            case "Mul":  # The other factor is 0, or no less than 1 in size.
                yield wide, around_zero(result.magnitude)
            case "Div" if wide == 0:
                yield 0, around_zero(result.magnitude * max(other.magnitude, 1))
            case "Max":
                yield wide, Interval(max(result.low, other.low), result.high)
            case "Min":
                yield wide, Interval(result.low, min(result.high, other.high))
            case name if name in COMPARISONS:
                yield wide, other + _MARGIN


def _keeps_order(cast: ir.Node, span: Interval, facts: Facts) -> bool:
    """Whether a Cast of integers never wraps around, and is exact within the span."""
    source, target = facts[operand(cast, 0)].dtype, attribute(cast, "to")
    if source not in (ir.DataType.INT32, ir.DataType.INT64):
        return False
    wide_enough = target in (ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return wide_enough and all(
        math.isinf(bound) or abs(bound) < FLOAT32_INTEGERS.high for bound in (span.low, span.high)
    )


def _indexed_size(node: ir.Node, facts: Facts) -> int | None:
    """The longest axis that a gathering node's indices choose along."""
    data = facts[operand(node, 0)]
    if node.op_type in ("Gather", "GatherElements"):
        return size_of(data, attribute(node, "axis", 0))
    if node.op_type == "GatherND" and (depth := size_of(facts[operand(node, 1)], -1)):
        first = attribute(node, "batch_dims", 0)
        sizes = [size_of(data, axis) for axis in range(first, first + depth)]
        return None if None in sizes else max(size or 0 for size in sizes)
    return None
