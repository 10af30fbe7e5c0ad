"""Fold a Pad into the convolution or pool that follows it."""

import math

import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, attributes, integers, optional, producer, scalar
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite


def _fill_value(pad: ir.Node) -> float | None:
    """None if it is not one constant."""
    if attribute(pad, "mode", "constant") != "constant":
        return None
    given = optional(pad, 2)
    return attribute(pad, "value", 0) if given is None else scalar(given)  # type: ignore[no-any-return]


def _spatial_amounts(pad: ir.Node, site: Site) -> list[int] | None:
    """As a window's `pads` would give them. None unless that can express them."""
    amounts, axes = integers(pad, "pads", 1), integers(pad, "axes", 3)
    if not amounts or axes is None or min(amounts) < 0:
        return None
    count = len(amounts) // 2
    rank = site[pad.inputs[0]].rank if axes else count
    named = normalize_axes(axes or range(rank), rank)
    if len(amounts) != 2 * len(named):
        return None
    before, after = [0] * rank, [0] * rank
    for index, axis in enumerate(named):
        before[axis], after[axis] = amounts[index], amounts[count + index]
    return None if rank < 3 or any(before[:2] + after[:2]) else before[2:] + after[2:]


@rewrite("Conv", "AveragePool", "MaxPool")
def fold_pad(node: ir.Node, site: Site) -> Outcome:
    """Conv(Pad(x)) -> Conv(x, pads)."""
    pad = producer(node, 0, "Pad")
    if pad is None:
        return None
    given = attributes(node)
    if node.op_type == "MaxPool" and _fill_value(pad) != -math.inf:
        return Declined("the padding could win the maximum")
    if node.op_type != "MaxPool" and _fill_value(pad) != 0:
        return Declined("the padding is not zeros")
    amounts = _spatial_amounts(pad, site)
    if amounts is None:
        return Declined("the amounts are not constant, are negative, or are not only spatial")
    if given.get("auto_pad", "NOTSET") != "NOTSET":
        return Declined("its own padding is automatic")
    own = given.get("pads") or [0] * len(amounts)
    if len(own) != len(amounts):
        return None
    pads = [a + b for a, b in zip(amounts, own, strict=True)]
    if node.op_type == "Conv":
        return Replacement(site.like(node, pad.inputs[0], *node.inputs[1:], pads=pads), [pad])
    if given.get("ceil_mode") or max(given.get("dilations") or [1]) > 1:
        return Declined("the windows would fall differently")
    if any(
        amount >= size for amount, size in zip(pads, [*given["kernel_shape"]] * 2, strict=False)
    ):
        return Declined("a window could lie wholly in the padding")
    if node.op_type == "MaxPool":
        return Replacement(site.like(node, pad.inputs[0], pads=pads), [pad])
    if any(own) and not given.get("count_include_pad"):
        return Declined("only some of the padding counts in the average")
    return Replacement(site.like(node, pad.inputs[0], pads=pads, count_include_pad=1), [pad])
