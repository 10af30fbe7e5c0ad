"""Recognise activations where they are spelled out."""

import math

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import attribute
from onnxkiln.graph.rewriting.pattern import OpPattern, Pattern, Var, product
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite

_X = Var("x")
_SQUARE = _X * _X | _X**2
_CUBIC = (_X**3 | _SQUARE * _X) * 0.044715 | (_X * 0.044715) * _X * _X
_SLOPE = math.sqrt(2 / math.pi)


def _gated(curve: Pattern) -> Pattern:
    """x * (1 + curve) / 2."""
    gate = curve + 1
    return (
        product(_X, gate, 0.5) | _X * gate / 2 | _X / 2 * gate | _X * (gate / 2 | curve * 0.5 + 0.5)
    )


_GELUS = {
    "none": _gated(OpPattern("Erf", _X / math.sqrt(2) | _X * math.sqrt(0.5))),
    "tanh": _gated(
        OpPattern(
            "Tanh",
            (_X + _CUBIC) * _SLOPE
            | product(_X, (_SQUARE * 0.044715 | _X * 0.044715 * _X) + 1, _SLOPE),
        )
    ),
}

_RAMP = OpPattern("Clip", _X + 3, 0, 6)
_HARD_SWISH = _X * OpPattern("HardSigmoid", _X, name="gate") | _X * _RAMP / 6 | _X * (_RAMP / 6)


@rewrite("Div", "Mul")
def fuse_gelu(node: ir.Node, site: Site) -> Outcome:
    """x * (1 + erf(x / sqrt(2))) / 2 -> Gelu(x), and likewise its approximation by tanh."""
    for approximate, pattern in _GELUS.items():
        match = pattern.match(node)
        if match is None:
            continue
        x = site[match["x"]]
        if x.dtype != ir.DataType.FLOAT:
            return Declined("only float32 is sure to round as it did")
        if not match.keeps_rank(x):
            return Declined("one of its constants may add axes")
        fused = site.op("Gelu", match["x"], approximate=approximate)
        return site.lacks("Gelu") or Replacement(fused, match.nodes)
    return None


@rewrite("Div", "Mul")
def fuse_hard_swish(node: ir.Node, site: Site) -> Outcome:
    """x * clip(x + 3, 0, 6) / 6 -> HardSwish(x)."""
    match = _HARD_SWISH.match(node) if site.opset >= 14 else None
    if match is None:
        return None
    x = site[match["x"]]
    gate = match["gate"].producer() if "gate" in match.values else None
    if gate is not None:
        slope, offset = attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)
        if np.float32(slope) != np.float32(1 / 6) or offset != 0.5:
            return None
    if x.dtype != ir.DataType.FLOAT or not match.keeps_rank(x):
        return None
    return Replacement(site.op("HardSwish", match["x"]), match.nodes)
