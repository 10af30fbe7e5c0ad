"""Break nodes with many inputs or outputs into trees, so that no shader binds too many buffers."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, operand, operands, optional
from onnxkiln.graph.operators import operator
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Rule, Site, rewrite


@rewrite("Sum", "Mean")
def sum_to_adds(node: ir.Node, site: Site) -> Outcome:
    """Sum(a, b, c) -> Add(Add(a, b), c). Neither build has a kernel for Sum or Mean."""
    terms, dtype = operands(node), site[node.outputs[0]].dtype
    if dtype is None:
        return Declined("the type of its inputs is not known")
    total = terms[0]
    for term in terms[1:]:  # In the source's order, which keeps its rounding.
        total = site.op("Add", total, term)
    if node.op_type == "Mean":
        total = site.op("Div", total, site.constant(len(terms), dtype.numpy()))
    return Replacement(total)


@rewrite("Max", "Min")
def pair_up(node: ir.Node, site: Site) -> Outcome:
    """Max(a, b, c, d) -> Max(Max(a, b), Max(c, d))."""
    if len(node.inputs) <= 2:
        return None
    return Replacement(_join(operands(node), 2, lambda pair: site.like(node, *pair)))


def tree_rules(max_buffers: int) -> list[Rule]:
    width = max_buffers - 1  # One buffer goes to the other side of the node.

    @rewrite("Concat")
    def concat_tree(node: ir.Node, site: Site) -> Outcome:
        """Concat(a, ..., z) -> Concat(Concat(a, ...), ..., Concat(..., z))."""
        if len(node.inputs) <= width:
            return None
        return Replacement(_join(operands(node), width, lambda group: site.like(node, *group)))

    @rewrite("Split")
    def split_tree(node: ir.Node, site: Site) -> Outcome:
        """Split(x) -> a Split of each part of a coarser Split(x). Those are visited in turn."""
        count = len(node.outputs)
        if count <= width:
            return None
        groups = _groups(count, width)
        if (sizes := _fixed_sizes(node, site)) is not None:
            return Replacement(_split_by_numbers(node, site, sizes, groups), allowance=64 * count)
        if optional(node, 1) is None and site.opset < 18:
            # Before opset 18 the parts are exactly equal, so equal Splits can be nested.
            factor = next((each for each in range(width, 1, -1) if count % each == 0), None)
            if factor is not None:
                coarse = _split(node, site, operand(node, 0), factor, None)
                parts = (_split(node, site, each, count // factor, None) for each in coarse)
                return Replacement([value for part in parts for value in part])
        if site.opset < 13:
            return Declined("its axis has a free size, and this opset needs fixed parts")
        return Replacement(_split_at_run_time(node, site, groups), allowance=64 * count)

    return [concat_tree, split_tree, pair_up]


def _join(
    values: Sequence[ir.Value], width: int, combine: Callable[[Sequence[ir.Value]], ir.Value]
) -> ir.Value:
    if len(values) == 1:
        return values[0]
    groups = _groups(len(values), width)
    return combine([_join(values[group.start : group.stop], width, combine) for group in groups])


def _groups(count: int, width: int) -> list[range]:
    """The first level of the shallowest tree: at most `width` runs, with full subtrees first."""
    step = 1
    while step * width < count:
        step *= width
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def _fixed_sizes(split: ir.Node, site: Site) -> list[int] | None:
    if (sizes := operator(split).integers(1)) != []:
        return sizes
    whole, count = site[split.inputs[0]].fixed_size(attribute(split, "axis", 0)), len(split.outputs)
    if whole is None:
        return None
    part = -(-whole // count)
    return [max(min(part, whole - part * index), 0) for index in range(count)]


def _split_by_numbers(
    split: ir.Node, site: Site, sizes: list[int], groups: list[range]
) -> list[ir.Value]:
    runs = [sizes[group.start : group.stop] for group in groups]
    coarse = _split(split, site, operand(split, 0), len(runs), [sum(run) for run in runs])
    return [
        value
        for part, run in zip(coarse, runs, strict=True)
        for value in _split(split, site, part, len(run), run)
    ]


def _split_at_run_time(split: ir.Node, site: Site, groups: list[range]) -> list[ir.Value]:
    x, count = operand(split, 0), len(split.outputs)
    sizes = optional(split, 1)
    if sizes is None:
        whole = site.op("Gather", site.op("Shape", x), site.constant([attribute(split, "axis", 0)]))
        rounded_up = site.op("Add", whole, site.constant(count - 1))
        part = site.op("Div", rounded_up, site.constant(count))
        left = site.op("Sub", whole, site.op("Mul", part, site.constant(np.arange(count))))
        sizes = site.op("Min", part, left)
    runs = [site.op("Gather", sizes, site.constant(group)) for group in groups]
    totals = site.op("Concat", *(site.op("ReduceSum", run) for run in runs), axis=0)
    coarse = _split(split, site, x, len(groups), totals)
    return [
        value
        for part, group, run in zip(coarse, groups, runs, strict=True)
        for value in _split(split, site, part, len(group), run)
    ]


def _split(
    like: ir.Node, site: Site, x: ir.Value, count: int, sizes: ir.Value | list[int] | None
) -> Sequence[ir.Value]:
    if count == 1:
        return [x]
    attributes = {"axis": attribute(like, "axis", 0)}
    if isinstance(sizes, list) and site.opset < 13:
        return site.node("Split", [x], {**attributes, "split": sizes}, count).outputs
    given = site.constant(sizes, np.int64) if isinstance(sizes, list) else sizes
    return site.node("Split", [x, given], attributes, count).outputs
