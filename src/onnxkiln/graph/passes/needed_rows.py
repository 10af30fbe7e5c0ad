"""Compute only the rows that a Slice or Gather takes, such as a classifier's first token."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.analysis.tail import row_wise_tail, takes_any_length
from onnxkiln.graph.fact import need
from onnxkiln.graph.nodes import SOURCES, is_used, operand, operands, source_names
from onnxkiln.graph.operators import Kind, Operator, operator
from onnxkiln.graph.operators.indexing import Gather
from onnxkiln.graph.operators.movement import Reshape, Slice
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.dims import at_most, product

_END = 2**63 - 1
_IS_CUT = "onnxkiln.is_cut"  # In the meta of a node that this rule made, and must not make again.


class _Cut(NamedTuple):
    """The first or last rows along an axis. Taking those commutes with broadcasting."""

    axis: int  # Counted from the end.
    start: int
    end: int


@rewrite("Gather", "Slice")
def compute_needed_rows(node: ir.Node, site: Site) -> Outcome:
    """Gather(MatMul(x, w), 0) -> Gather(MatMul(Slice(x), w), 0), back through attention's queries.

    ONNX Runtime does not recognise attention in this form, so it is for the native compiler only.
    """
    cut = None if site.portable or site.opset < 10 else _cut_of(node, site)
    if cut is None:
        return None
    x = operand(node, 0)
    if x.graph is not node.graph or x.is_graph_output():
        return None

    def ignores(reader: ir.Node, position: int) -> bool:
        # A value that is only measured stays in the graph, but the compiler never computes it.
        return (reader, position) == (node, 0) or operator(reader).kind is Kind.MEASUREMENT

    row_wise = row_wise_tail(x, cut.axis, site.facts, admits=_can_rebuild, ignores=ignores)
    if not any(each.op_type == "MatMul" for each in row_wise):
        return None
    shorter: dict[tuple[ir.Value, int], ir.Value] = {}

    def rows_of(value: ir.Value, axis: int) -> ir.Value:
        if (value, axis) not in shorter:
            bounds = (site.constant([n], np.int64) for n in (cut.start, cut.end, axis))
            shorter[value, axis] = site.op("Slice", value, *bounds)
        return shorter[value, axis]

    for old, (axis, sources) in reversed(row_wise.items()):
        inputs = [
            rows_of(value, sources[at]) if value and at in sources else value
            for at, value in enumerate(old.inputs)
        ]
        if old.op_type == "Reshape":  # A target size of 0 keeps the input's size.
            sizes = enumerate(site[old.outputs[0]].dims, -site[old.outputs[0]].rank)
            target = np.array([size if at > axis else 0 for at, size in sizes], np.int64)
            new = site.op("Reshape", inputs[0], site.constant(target))
        else:
            new = site.like(old, *inputs)
        site.nodes[-1].name, site.nodes[-1].meta[SOURCES] = old.name, source_names(old)
        site.nodes[-1].meta[_IS_CUT] = True
        shorter[old.outputs[0], axis] = new
    return Replacement(site.like(node, shorter[x, cut.axis], *node.inputs[1:]), allowance=1 << 16)


def _cut_of(node: ir.Node, site: Site) -> _Cut | None:
    sizes = site[node.inputs[0]].dims
    if node.op_type == "Gather":
        gather = site.read(Gather, node)
        axis, indices = gather.axis(), gather.integers(1)
        if not indices:
            return None
        start, end = (0, max(indices) + 1) if min(indices) >= 0 else (min(indices), _END)
        need(start == 0 or max(indices) < 0)
    else:
        bounds = site.read(Slice, node).constant_bounds()
        need(len(bounds) == 1)
        ((axis, (start, end, step)),) = bounds.items()
        need(step == 1 and (0 <= start < end < 2**31 - 1 or (start < 0 and end >= 2**31 - 1)))
        start, end = (start, _END) if start < 0 else (0, end)
    is_whole = at_most(sizes[axis], -start if start else end)
    return None if is_whole else _Cut(axis - len(sizes), start, end)


def _can_rebuild(op: Operator, axis: int) -> bool:
    """Whether this rule can write the node again, for fewer rows along an axis of its result."""
    node = op.node
    if node.domain or _IS_CUT in node.meta or any(map(is_used, node.outputs[1:])):
        return False
    if len(node.outputs) > 1 and op.kind is not Kind.NORMALIZATION:  # Only those are optional.
        return False
    if any(op.facts[value].shape is None for value in operands(node)):
        return False
    if not isinstance(op, Reshape):
        return takes_any_length(op, axis)
    kept = op.result.rank + axis + 1
    before, after = op.x.dims[kept:], op.result.dims[kept:]
    return (
        op.x.dims[:kept] == op.result.dims[:kept]
        and all(isinstance(size, int) and size for size in (*before, *after))
        and product(before) == product(after)
    )
