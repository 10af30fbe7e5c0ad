"""Find the outputs that are an input with new positions appended, however that is spelled."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln.base.state import Append
from onnxkiln.graph.nodes import attribute, made_by, operand, optional
from onnxkiln.graph.operators import operator
from onnxkiln.graph.signature import clean_shape

Branches = tuple[tuple[ir.Node, bool], ...]  # The Ifs on the way, and the side that appends.


class Found(NamedTuple):
    append: Append
    branches: Branches


def find_appends(model: ir.Model) -> list[Found]:
    """At most one for each output and each input. The axis must be free in the input."""
    found: dict[str, Found] = {}
    for output in model.graph.outputs:
        for node, past, axis, branches in _pasts(output):
            while (cast := made_by(past, "Identity", "Cast")) is not None:
                past = operand(cast, 0)
            shape = () if past.shape is None else clean_shape(past.shape)
            is_free = -len(shape) <= axis < len(shape) and not isinstance(shape[axis], int)
            if is_free and past in model.graph.inputs and past.const_value is None:
                names = past.name or "", output.name or ""
                append = Append(*names, axis % len(shape), operator(node).head_size())
                found.setdefault(append.input, Found(append, branches))
                break
    return list(found.values())


def branch_of(node: ir.Node, side: bool) -> ir.Graph:
    branch: ir.Graph = attribute(node, "then_branch" if side else "else_branch")
    return branch


def _pasts(present: ir.Value) -> Iterator[tuple[ir.Node, ir.Value, int, Branches]]:
    node, index = present.producer(), present.index()
    if node is None or index is None:
        return
    if made_by(present, "If"):
        for side in (True, False):
            for found, past, axis, branches in _pasts(branch_of(node, side).outputs[index]):
                yield found, past, axis, ((node, side), *branches)
    elif made_by(present, "Identity", "Cast"):
        yield from _pasts(operand(node, 0))
    elif made_by(present, "Concat") and len(node.inputs) > 1:
        yield node, operand(node, 0), attribute(node, "axis", 0), ()
    elif index in (caches := operator(node).caches):
        position, axis = caches[index]
        if given := optional(node, position):
            yield node, given, axis, ()
