"""Recognise Softmax and LogSoftmax where they are spelled out, with the maximum taken off first."""

import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, integers
from onnxkiln.graph.rewriting.pattern import Op, Var
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite

_X = Var("x")
_SHIFTED = _X - Op("ReduceMax", _X, name="largest")
_WEIGHTS = Op("Exp", _SHIFTED)
_TOTAL = Op("ReduceSum", _WEIGHTS, name="total")
_FORMS = {
    "Div": ("Softmax", _WEIGHTS / _TOTAL),
    "Sub": ("LogSoftmax", _SHIFTED - Op("Log", _TOTAL)),
}


@rewrite(*_FORMS)
def fuse_softmax(node: ir.Node, site: Site) -> Outcome:
    """exp(x - max(x)) / sum(exp(x - max(x))) -> Softmax(x), and likewise its logarithm."""
    op_type, pattern = _FORMS[node.op_type]
    match = pattern.match(node)
    if match is None:
        return None
    x = site[match["x"]]
    if x.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or not x.shape:
        return Declined("its input is not float32 or float64 of a known rank")
    axis = _only_axis(match["largest"], x.rank)
    if axis is None or axis != _only_axis(match["total"], x.rank):
        return Declined("the maximum and the sum do not keep one and the same axis")
    if site.opset < 13 and axis != x.rank - 1:
        return Declined(f"before opset 13, {op_type} works only along the last axes")
    return Replacement(site.op(op_type, match["x"], axis=axis), match.nodes)


def _only_axis(reduced: ir.Value, rank: int) -> int | None:
    node = reduced.producer()
    assert node is not None
    match integers(node, "axes", 1):
        case [int(axis)] if attribute(node, "keepdims", 1) and -rank <= axis < rank:
            return axis % rank
    return None
