"""Give Reshapes constant targets, and merge chains of them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, constant, is_constant, operand, producer
from onnxkiln.graph.operators import operator
from onnxkiln.graph.operators.movement import Reshaping
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.dims import Dim, Shape, at_most

_RESHAPING = Reshaping.op_types()


def constant_target(source: Shape, wanted: Sequence[Dim]) -> list[int] | None:
    """A target that reshapes `source` to `wanted` in every run, empty ones too.

    It uses 0 to copy a size and -1 for what is left, which is ambiguous beside a size of 0.
    """
    target = []
    for axis, size in enumerate(wanted):
        if isinstance(size, int) and size > 0:
            target.append(size)
        else:
            target.append(0 if axis < len(source) and source[axis] == size else -1)
    if -1 in target:
        others = [size for axis, size in enumerate(wanted) if axis != target.index(-1)]
        if target.count(-1) > 1 or not all(at_most(1, size) for size in others):
            return None
    return target


def _reshape(site: Site, x: ir.Value, target: Sequence[int] | None) -> Outcome:
    if target is None:
        return None
    return Replacement(site.op("Reshape", x, site.constant(target, np.int64)))


@rewrite("Reshape")
def fold_reshape_target(node: ir.Node, site: Site) -> Outcome:
    """Reshape(x, Concat(x.shape[0], x.shape[1], 12, 32)) -> Reshape(x, [0, 0, 12, 32])."""
    x, given = operand(node, 0), operand(node, 1)
    if is_constant(given) or not site.portable:
        return None
    source = site[x].shape or ()
    target = constant_target(source, site[node.outputs[0]].dims)
    if target is None:
        # A -1 that the model wrote itself is no more ambiguous than it was.
        sizes, literal = site[given].vector, attribute(node, "allowzero")
        target = []
        for axis, size in enumerate(sizes):
            if isinstance(size, int) and not (literal and size == 0):
                target.append(size)
            elif axis < len(source) and source[axis] == size:
                target.append(0)
            else:
                return None
        if literal and -1 in target:  # ONNX Runtime takes it beside a literal 0, not a copied one.
            return None
    return _reshape(site, x, target)


@rewrite("Expand")
def fold_expand_target(node: ir.Node, site: Site) -> Outcome:
    """Expand(x, [x.shape[0], 4]) -> Expand(x, [1, 4])."""
    x, given = operand(node, 0), operand(node, 1)
    if is_constant(given):
        return None
    wanted = site[node.outputs[0]].dims
    padded = (1,) * (len(wanted) - site[x].rank) + site[x].dims
    target = [1 if old == new else new for old, new in zip(padded, wanted, strict=True)]
    if not all(isinstance(size, int) for size in target):
        return None
    return Replacement(site.op("Expand", x, site.constant(np.array(target, np.int64))))


@rewrite("Unsqueeze")
def fold_unsqueeze_into_gather(node: ir.Node, site: Site) -> Outcome:
    """Unsqueeze(Gather(shape, 1), 0) -> Gather(shape, [1])."""
    gather = producer(node, 0, "Gather")
    index = None if gather is None else constant(gather.inputs[1])
    if gather is None or index is None or index.ndim or site[node.outputs[0]].shape != (1,):
        return None
    return Replacement(site.like(gather, gather.inputs[0], site.constant(index.reshape(1))))


@rewrite(*_RESHAPING)
def cancel_reshapes(node: ir.Node, site: Site) -> Outcome:
    """Squeeze(Unsqueeze(x)) -> x, and so for any two that end at the shape they began with."""
    first = producer(node, 0, *_RESHAPING)
    if first is None or site[first.inputs[0]].dims != site[node.outputs[0]].dims:
        return None
    return Replacement(operand(first, 0))


@rewrite("Unsqueeze")
def merge_unsqueezes(node: ir.Node, site: Site) -> Outcome:
    """Unsqueeze(Unsqueeze(x, a), b) -> Unsqueeze(x, both)."""
    first = producer(node, 0, "Unsqueeze")
    inner, outer = first and operator(first).integers(1), operator(node).integers(1)
    if first is None or not inner or not outer:
        return None
    rank = site[node.outputs[0]].rank
    added = normalize_axes(outer, rank)
    kept = [axis for axis in range(rank) if axis not in added]
    axes = [*added, *(kept[axis] for axis in normalize_axes(inner, len(kept)))]
    return Replacement(site.with_axes("Unsqueeze", operand(first, 0), sorted(axes)))


@rewrite(*_RESHAPING)
def merge_reshapes(node: ir.Node, site: Site) -> Outcome:
    """Reshape(Reshape(x, a), b) -> Reshape(x, b), minding that a 0 in b refers to a."""
    first = producer(node, 0, *_RESHAPING)
    if first is None or not site.portable:
        return None
    x = operand(first, 0)
    if node.op_type == "Reshape":
        sizes = site[node.inputs[1]].vector
        if attribute(node, "allowzero") or all(size == -1 or at_most(1, size) for size in sizes):
            return Replacement(site.like(node, x, node.inputs[1]))
    return _reshape(site, x, constant_target(site[x].shape or (), site[node.outputs[0]].dims))
