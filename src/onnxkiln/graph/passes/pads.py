"""Fold a Pad into the convolution or pool that follows it."""

import math

import onnx_ir as ir

from onnxkiln.graph.nodes import attributes, producer
from onnxkiln.graph.operators.movement import Pad
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite


def _spatial_amounts(pad: Pad) -> list[int] | None:
    """As a window's `pads` would give them. None unless that can express them."""
    widths = pad.widths()
    amounts = [amount for side in zip(*widths[2:], strict=True) for amount in side]
    plain = [amount for amount in amounts if isinstance(amount, int) and amount >= 0]
    return plain if plain and plain == amounts and widths[:2] == [(0, 0), (0, 0)] else None


@rewrite("Conv", "AveragePool", "MaxPool")
def fold_pad(node: ir.Node, site: Site) -> Outcome:
    """Conv(Pad(x)) -> Conv(x, pads)."""
    pad = producer(node, 0, "Pad")
    if pad is None:
        return None
    given, padding = attributes(node), site.read(Pad, pad)
    if node.op_type == "MaxPool" and padding.fill() != -math.inf:
        return Declined("the padding could win the maximum")
    if node.op_type != "MaxPool" and padding.fill() != 0:
        return Declined("the padding is not zeros")
    amounts = _spatial_amounts(padding)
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
