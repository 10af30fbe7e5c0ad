"""Compute only the rows that a Slice or Gather takes, such as a classifier's first token."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.nodes import SOURCES, is_used, operand, source_names
from onnxkiln.graph.operators import Kind, operator
from onnxkiln.graph.operators.indexing import Gather
from onnxkiln.graph.operators.movement import Slice
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.dims import at_most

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
    row_wise = _row_wise_nodes(node, x, cut.axis, site)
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
        if old.op_type == "Reshape":  # It keeps the axes up to the cut one, which a 0 says.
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


def _row_wise_nodes(
    root: ir.Node, x: ir.Value, axis: int, site: Site
) -> dict[ir.Node, tuple[int, dict[int, int]]]:
    """The nodes of which only cut results are read, last first: that axis, and their inputs'."""
    found: dict[ir.Node, tuple[int, dict[int, int]]] = {}
    wanted: dict[tuple[ir.Node, int], int] = {(root, 0): axis}
    waiting = [x]
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is None or node in found or node.graph is not root.graph or value.is_graph_output():
            continue
        # What is measured stays in the graph, but the compiler never computes it.
        reads = (use for use in value.uses() if operator(use.node).kind is not Kind.MEASUREMENT)
        axes = {wanted.get((use.node, use.idx), 0) for use in reads}
        if len(axes) > 1 or 0 in axes or value.index() or any(map(is_used, node.outputs[1:])):
            continue
        try:
            need(not node.domain and _IS_CUT not in node.meta)
            sources = operator(node, site.facts).source_axes(cut := axes.pop())
        except Unknown:
            continue
        found[node] = cut, sources
        wanted |= {(node, at): source for at, source in sources.items()}
        waiting += [operand(node, at) for at in sources]
    return found
