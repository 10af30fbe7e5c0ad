"""Range analysis, forward and backward. NaN lies outside it.

Forward, a value's *interval* holds all its elements on every input. Backward, if a value has the
*span* [low, high], then all numbers up to `low` lead to the same outputs, and so do all from `high`
on, so clamping it changes nothing. Spans start at a Clip, a comparison or an index, and go back
through arithmetic whose other operand is bounded. Overflow of int64 is taken not to happen.
"""

import math

import onnx_ir as ir

from onnxkiln.graph import intervals
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.intervals import EVERYTHING, Interval, union
from onnxkiln.graph.nodes import constant, is_used
from onnxkiln.graph.operators import operator

_ROUNDING = 2**-7  # More than one operation can round by, in any type down to bfloat16.


class _NotYetKnown(Exception):
    """Carries a value whose interval is needed first. Recursion would overflow on a deep model."""


class Ranges:
    """The intervals of one model's values, each worked out when it is first needed."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._known: dict[ir.Value, Interval] = {}

    def __getitem__(self, value: ir.Value) -> Interval:
        waiting = [value]
        while value not in self._known:
            try:
                self._known[waiting[-1]] = self._work_out(waiting[-1])
                waiting.pop()
            except _NotYetKnown as needed:
                waiting.append(needed.args[0])
        return self._known[value]

    def _earlier(self, value: ir.Value) -> Interval:
        if value not in self._known and value.producer() is not None:
            raise _NotYetKnown(value)
        return self[value]

    def _work_out(self, value: ir.Value) -> Interval:
        dtype, node = self.facts[value].dtype, value.producer()
        whole = intervals.of_type(dtype)
        if (array := constant(value)) is not None:
            return intervals.of_array(array)
        if node is None or dtype is None or dtype == ir.DataType.BOOL:
            return whole
        op = operator(node, self.facts)
        found = op.interval(self._earlier, value)
        if not dtype.is_floating_point():
            return found if found.within(whole) else whole  # Otherwise it may wrap around.
        return _with_rounding(found, dtype) if op.rounds else found


def find_spans(model: ir.Model, ranges: Ranges) -> dict[ir.Value, Interval]:
    """The span of each value that some node reads."""
    spans: dict[ir.Value, Interval] = {}

    def span_of(value: ir.Value) -> Interval:
        return EVERYTHING if value.is_graph_output() else spans.get(value, EVERYTHING)

    for node in reversed(list(model.graph.all_nodes())):
        result = union(map(span_of, [*filter(is_used, node.outputs)] or node.outputs))
        found = dict(operator(node, ranges.facts).spans(result, ranges.__getitem__))
        for index, value in enumerate(node.inputs):
            if value is not None:
                span = found.get(index, EVERYTHING)
                span = Interval(min(span.low, span.high), max(span.low, span.high))
                spans[value] = union((span, spans.get(value, span)))
    return {value: span_of(value) for value in spans}


def _with_rounding(exact: Interval, dtype: ir.DataType) -> Interval:
    """Widen an interval of real numbers to hold their roundings to `dtype`."""
    if dtype.bitwidth < 16:
        return EVERYTHING
    tiny, largest = float(dtype.tiny), float(dtype.max)

    def outwards(high: float) -> float:
        if high > 0:
            high = max(high * (1 + _ROUNDING), tiny)
            return high if high <= largest else math.inf
        return max(high * (1 - _ROUNDING), -largest) if high < -tiny else 0

    return Interval(-outwards(-exact.low), outwards(exact.high))
