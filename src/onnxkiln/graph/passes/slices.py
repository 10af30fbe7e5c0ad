"""Merge Slices and Concats, and cancel a Split against the Concat that undoes it."""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, made_by, operand, operands, producer
from onnxkiln.graph.operators.movement import Slice
from onnxkiln.graph.operators.shape_rules import normalize_axis, sliced
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite

_Bounds = tuple[int, int, int]  # Start, end and step.
_INT64 = np.iinfo(np.int64)


def _chained(size: int, first: _Bounds, second: _Bounds) -> _Bounds:
    indices = range(size)
    for start, end, step in (first, second):
        begin, count = sliced(len(indices), start, end, step)
        assert isinstance(begin, int) and isinstance(count, int)
        indices = indices[begin::step][:count]
    if len(indices) < 2:
        return (indices[0], indices[0] + 1, 1) if indices else (0, 0, 1)
    end = indices[-1] + (1 if indices.step > 0 else -1)
    return indices[0], _INT64.min if end < 0 else end, indices.step


@rewrite("Slice")
def merge_slices(node: ir.Node, site: Site) -> Outcome:
    """Slice(Slice(x)) -> Slice(x)."""
    first = producer(node, 0, "Slice")
    if first is None or site.opset < 10:
        return None
    x = operand(first, 0)
    merged = site.read(Slice, first).constant_bounds()
    for axis, bounds in site.read(Slice, node).constant_bounds().items():
        size = site[x].dims[axis]
        if axis not in merged:
            merged[axis] = bounds
        elif isinstance(size, int) and isinstance(site[node.outputs[0]].dims[axis], int):
            merged[axis] = _chained(size, merged[axis], bounds)
        else:
            return Declined(f"both cut axis {axis}, whose size is not known")
    starts, ends, steps = zip(*merged.values(), strict=True) if merged else ((), (), ())
    inputs = (site.constant(column, np.int64) for column in (starts, ends, list(merged), steps))
    return Replacement(site.op("Slice", x, *inputs))


def _same_axis(node: ir.Node, other: ir.Node, site: Site) -> bool:
    a, b = attribute(node, "axis"), attribute(other, "axis", 0)
    if (a < 0) == (b < 0):
        return bool(a == b)
    rank = site[node.outputs[0]].rank
    return normalize_axis(a, rank) == normalize_axis(b, rank)


@rewrite("Concat")
def cancel_split(node: ir.Node, site: Site) -> Outcome:
    """Concat(a, *Split(x), b) -> Concat(a, x, b)."""
    inputs, parts, place = operands(node), [], 0
    while place < len(inputs):
        split = made_by(inputs[place], "Split") if inputs[place].index() == 0 else None
        pieces = list(split.outputs) if split and _same_axis(node, split, site) else []
        if split and pieces and inputs[place : place + len(pieces)] == pieces:
            parts.append(operand(split, 0))
            place += len(pieces)
        else:
            parts.append(inputs[place])
            place += 1
    return None if parts == inputs else Replacement(site.like(node, *parts))


@rewrite("Concat")
def merge_concats(node: ir.Node, site: Site) -> Outcome:
    """Concat(a, Concat(b, c)) -> Concat(a, b, c)."""
    parts, absorbed = [], []
    for value in operands(node):
        inner = made_by(value, "Concat")
        if inner and _is_private(value, node) and _same_axis(node, inner, site):
            parts += operands(inner)
            absorbed.append(inner)
        else:
            parts.append(value)
    # A chain of Concats would otherwise be copied once for each of its links.
    if not absorbed or len(parts) > 64:
        return None
    return Replacement(site.like(node, *parts), absorbed)


def _is_private(value: ir.Value, user: ir.Node) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output() and value.graph is user.graph
