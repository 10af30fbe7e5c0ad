"""Merge and cancel Transposes."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.graph.fact import Unknown
from onnxkiln.graph.nodes import operand, producer
from onnxkiln.graph.operators.elementwise import Unary
from onnxkiln.graph.operators.movement import Transpose
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.dims import Dim, Shape

_UNARY = Unary.op_types()


def _composed(first: ir.Node, second: ir.Node, site: Site) -> list[int]:
    inner, outer = site.read(Transpose, first).order(), site.read(Transpose, second).order()
    if len(inner) != len(outer):
        raise Unknown
    return [inner[axis] for axis in outer]


@rewrite("Transpose")
def merge_transposes(node: ir.Node, site: Site) -> Outcome:
    """Transpose(Transpose(x)) -> Transpose(x)."""
    first = producer(node, 0, "Transpose")
    if first is None or not (order := _composed(first, node, site)):
        return None
    return Replacement(site.op("Transpose", first.inputs[0], perm=order))


@rewrite("Transpose")
def cancel_transposes_around_unary(node: ir.Node, site: Site) -> Outcome:
    """Transpose(Relu(Transpose(x))) -> Relu(x), if the second undoes the first."""
    unary = producer(node, 0, *_UNARY)
    first = unary and producer(unary, 0, "Transpose")
    if unary is None or first is None:
        return None
    order = _composed(first, node, site)
    if order != sorted(order):
        return None
    return Replacement(site.like(unary, first.inputs[0], *unary.inputs[1:]), [unary])


@rewrite("Reshape")
def transpose_without_reshapes(node: ir.Node, site: Site) -> Outcome:
    """Reshape(Transpose(Reshape(x))) -> Transpose(x), if axes are joined and then parted again."""
    transpose = producer(node, 0, "Transpose")
    join = transpose and producer(transpose, 0, "Reshape")
    if transpose is None or join is None:
        return None
    x = operand(join, 0)
    groups = _joined_axes(site[x].dims, site[join.outputs[0]].dims)
    moved = site.read(Transpose, transpose).order()
    if len(groups) != len(moved):
        return None
    order = [axis for group in moved for axis in groups[group]]
    if not order or tuple(site[x].dims[axis] for axis in order) != site[node.outputs[0]].dims:
        return None
    return Replacement(site.op("Transpose", x, perm=order), [transpose])


def _joined_axes(source: Shape, joined: Shape) -> Sequence[range]:
    """For each axis of `joined`, the run of axes of `source` that it is the product of."""
    groups, end = [], 0
    for wanted in joined:
        start = end
        size: Dim = 1
        while end < len(source) and (size != wanted or end == start):
            size, end = size * source[end], end + 1
        if size != wanted:
            raise Unknown
        groups.append(range(start, end))
    if end < len(source):
        raise Unknown
    return groups
