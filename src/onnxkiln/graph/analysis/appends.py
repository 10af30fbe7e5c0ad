"""Find the outputs that are an input with new positions appended, however that is spelled."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln.base.state import Append
from onnxkiln.graph.nodes import attribute, made_by, operand, optional
from onnxkiln.graph.signature import clean_shape

# For each output that continues a past: the position of that input, and the axis that grows.
_ATTENTION: dict[tuple[str, str], dict[int, tuple[int, int]]] = {
    ("", "Attention"): {1: (4, 2), 2: (5, 2)},
    ("com.microsoft", "Attention"): {1: (4, 3)},
    ("com.microsoft", "QAttention"): {1: (8, 3)},
    ("com.microsoft", "GroupQueryAttention"): {1: (3, 2), 2: (4, 2)},
    ("com.microsoft", "MultiHeadAttention"): {1: (6, 2), 2: (7, 2)},
}


class Found(NamedTuple):
    append: Append
    branches: tuple[tuple[ir.Node, bool], ...]  # The Ifs on the way, and the side that appends.


def find_appends(model: ir.Model) -> list[Found]:
    """At most one for each output and each input. The axis must be free in the input."""
    found: dict[str, Found] = {}
    for output in model.graph.outputs:
        for past, axis, branches in _pasts(output):
            while (cast := made_by(past, "Identity", "Cast")) is not None:
                past = operand(cast, 0)
            shape = () if past.shape is None else clean_shape(past.shape)
            is_free = -len(shape) <= axis < len(shape) and not isinstance(shape[axis], int)
            if is_free and past in model.graph.inputs and past.const_value is None:
                append = Append(past.name or "", output.name or "", axis % len(shape))
                found.setdefault(append.input, Found(append, branches))
                break
    return list({each.append.output: each for each in found.values()}.values())


def _pasts(present: ir.Value) -> Iterator[tuple[ir.Value, int, tuple[tuple[ir.Node, bool], ...]]]:
    node, index = present.producer(), present.index()
    if node is None or index is None:
        return
    if made_by(present, "If"):
        for side, name in ((True, "then_branch"), (False, "else_branch")):
            for past, axis, branches in _pasts(attribute(node, name).outputs[index]):
                yield past, axis, ((node, side), *branches)
    elif made_by(present, "Identity", "Cast") and (source := optional(node, 0)):
        yield from _pasts(source)
    elif made_by(present, "Concat") and len(node.inputs) > 1 and (first := optional(node, 0)):
        yield first, attribute(node, "axis", 0), ()
    elif index in (pasts := _ATTENTION.get((node.domain, node.op_type), {})):
        position, axis = pasts[index]
        if given := optional(node, position):
            yield given, axis, ()
