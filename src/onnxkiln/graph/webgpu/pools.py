"""Spell a pool's `ceil_mode`, which JSEP refuses, as padding."""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, operand
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite


@rewrite("AveragePool", "MaxPool")
def pad_for_ceil_mode(node: ir.Node, site: Site) -> Outcome:
    """Pool<ceil_mode>(x) -> Pool<pads>(x), with room at the end for the partial window."""
    if not attribute(node, "ceil_mode"):
        return None
    x, kernel = operand(node, 0), attribute(node, "kernel_shape")
    rank, settings = len(kernel), {**node.attributes, "ceil_mode": None}
    if not attribute(node, "auto_pad", "NOTSET").startswith("SAME"):  # That rounds up anyway.
        own = attribute(node, "pads") or [0] * 2 * rank
        pads = [*own[:rank], *(_end_padding(node, site, axis, own) for axis in range(rank))]
        if any(amount >= size for amount, size in zip(pads, [*kernel] * 2, strict=True)):
            return Declined("JSEP refuses its ceil_mode, and the padding would outgrow its kernel")
        if attribute(node, "count_include_pad") and pads != list(own):
            # Its own padding counts in the average, and the new padding must not.
            x = _zero_padded(x, [0, 0, *own[:rank], 0, 0, *own[rank:]], site) if any(own) else x
            pads = [new - old for new, old in zip(pads, own, strict=True)]
            settings["count_include_pad"] = None
        settings |= {"auto_pad": None, "pads": pads}  # type: ignore[dict-item]
    return Replacement(site.node(node.op_type, [x], settings, len(node.outputs)).outputs)


def _end_padding(node: ir.Node, site: Site, axis: int, pads: list[int]) -> int:
    kernel = attribute(node, "kernel_shape")
    stride, dilation = (
        attribute(node, n, [1] * len(kernel))[axis] for n in ("strides", "dilations")
    )
    reach, (before, after) = (kernel[axis] - 1) * dilation + 1, pads[axis :: len(kernel)]
    size = site[node.inputs[0]].fixed_size(2 + axis)
    lacking = stride - 1 if size is None else (reach - size - before - after) % stride
    # No window may start in the padding, which it could with `reach` or more.
    return int(min(after + lacking, reach - 1))


def _zero_padded(x: ir.Value, pads: list[int], site: Site) -> ir.Value:
    if site.opset < 11:
        return site.op("Pad", x, pads=pads)
    return site.op("Pad", x, site.constant(pads, np.int64))
