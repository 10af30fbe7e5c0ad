"""Merge Casts."""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, producer
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite

_PLAIN = {
    ir.DataType[name]: ir.DataType[name].numpy()
    for name in (
        *("BOOL", "FLOAT16", "FLOAT", "DOUBLE"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
}


@rewrite("CastLike")
def resolve_cast_like(node: ir.Node, site: Site) -> Outcome:
    """CastLike(x, y) -> Cast(x), which no longer needs y."""
    dtype = site[node.inputs[1]].dtype
    if dtype is None:
        return None
    return Replacement(site.op("Cast", node.inputs[0], to=int(dtype), **node.attributes))


@rewrite("Cast")
def merge_casts(node: ir.Node, site: Site) -> Outcome:
    """Cast(Cast(x)) -> Cast(x), if the first only widens."""
    first = producer(node, 0, "Cast")
    if first is None:
        return None
    types = (site[first.inputs[0]].dtype, attribute(first, "to"), attribute(node, "to"))
    if not all(dtype in _PLAIN for dtype in types):
        return None
    source, middle = _PLAIN[types[0]], _PLAIN[types[1]]  # type: ignore[index]
    # Through a float, an integer would saturate where it otherwise wraps.
    alike = source.kind == "b" or (source.kind == "f") == (middle.kind == "f")
    if not (alike and np.can_cast(source, middle, "safe")):
        return None
    return Replacement(site.like(node, first.inputs[0]))
