"""The tables that a model looks up, for the proof in `proof.py`.

An index out of range fails a run, even if it lies in the padding, where nothing would read it.
"""

from collections.abc import Iterator

import onnx_ir as ir

from onnxkiln.graph import intervals
from onnxkiln.graph.analysis.ranges import Ranges
from onnxkiln.graph.fact import FactTable
from onnxkiln.graph.intervals import Interval
from onnxkiln.graph.nodes import operands
from onnxkiln.graph.operators import Operator, operator
from onnxkiln.graph.operators.contrib import EmbedLayerNormalization
from onnxkiln.graph.operators.elementwise import Cast, Identity
from onnxkiln.graph.operators.indexing import Indexing
from onnxkiln.graph.operators.movement import Expand, Reshaping, Slice, Transpose
from onnxkiln.graph.operators.record import Role


def lookups(op: Operator) -> Iterator[tuple[ir.Value, Interval | None]]:
    """Each input of indices, and the indices that are valid if its table's size is fixed."""
    for position, indices in op.inputs_as(Role.INDEX).items():
        table = op.table(position)
        size = table and op.facts[table[0]].fixed_size(table[1])
        yield (
            indices,
            Interval(-size if isinstance(op, Indexing) else 0, size - 1) if size else None,
        )


def index_limits(graph: ir.Graph, facts: FactTable) -> dict[ir.Value, Interval]:
    """The valid range of each of the graph's inputs whose elements are used as indices."""
    limits: dict[ir.Value, Interval] = {}
    for node in graph:
        for indices, valid in lookups(operator(node, facts)):
            source = _source(indices, facts)
            if valid and source.is_graph_input() and source.const_value is None:
                limits[source] = intervals.common(valid, limits.get(source, valid))
    return limits


def lengths_of_tables(graph: ir.Graph, ranges: Ranges, longest: int) -> Iterator[int]:
    """The lengths beyond which positions leave their tables. `ranges` are for up to `longest`."""
    for node in graph:
        op = operator(node, ranges.facts)
        if isinstance(op, EmbedLayerNormalization) and not op.optional(8):  # It counts from 0.
            yield op.fact(3).longest([0])
        for indices, valid in lookups(op):
            if valid and ranges.facts[indices].longest() == longest:
                excess = ranges[indices].high - valid.high
                if longest / 2 < excess < longest and not _are_chosen(indices, ranges.facts):
                    yield int(longest - excess)


def _are_chosen(indices: ir.Value, facts: FactTable) -> bool:
    """Whether a Where picks them, as it does buckets of distances. Their range is then too wide."""
    waiting, seen = [indices], set()
    while waiting:
        value = waiting.pop()
        if (node := value.producer()) and node not in seen and facts[value].elements is None:
            if node.op_type == "Where":
                return True
            seen.add(node)
            waiting += operands(node)
    return False


def _source(value: ir.Value, facts: FactTable) -> ir.Value:
    """The earliest integer tensor whose elements these are."""
    while node := value.producer():
        op = operator(node, facts)
        if not isinstance(op, Cast | Identity | Expand | Reshaping | Slice | Transpose):
            break
        if not op.x.is_integral:
            break
        value = op.operand(0)
    return value
