"""Find the nodes that may compute fewer rows, because only some rows of a value are read.

A classifier reads the first token of its last layer, and a decoder the last rows of its logits.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln.graph.fact import FactTable, Unknown, need
from onnxkiln.graph.nodes import is_used
from onnxkiln.graph.operators import Operator, Role, operator
from onnxkiln.sizes.guards import ShapeError

_WHOLE = 0  # In place of an axis, which is negative: all rows are read.


class Shortened(NamedTuple):
    """The axes along which a node may run on fewer rows. They are counted from the end."""

    axis: int  # Of its results.
    inputs: Mapping[int, int]  # The position of an input -> its axis.


def takes_any_length(op: Operator, axis: int) -> bool:
    """Whether the node needs no change to run on fewer rows, and then skips no check of indices."""
    return not (op.regroups or op.length_input is not None or op.inputs_as(Role.INDEX))


def row_wise_tail(
    last: ir.Value,
    axis: int,
    facts: FactTable,
    *,
    admits: Callable[[Operator, int], bool] = takes_any_length,
    ignores: Callable[[ir.Node, int], bool] = lambda reader, position: False,
) -> dict[ir.Node, Shortened]:
    """The nodes that work row by row, and whose results reach nothing but `last` in that way.

    Each node comes before those that make its inputs. `ignores` names the readers that do not
    need the other rows. A node whose axes `facts` cannot tell ends the tail.
    """
    tail: dict[ir.Node, Shortened] = {}

    def axes_read(value: ir.Value) -> set[int]:
        axes = {axis} if value is last else {_WHOLE} if value.is_graph_output() else set()
        return axes | {
            tail[reader].inputs.get(position, _WHOLE) if reader in tail else _WHOLE
            for reader, position in value.uses()
            if not ignores(reader, position)
        }

    waiting = [last]
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is None or node in tail or node.graph is not last.graph:
            continue
        axes = set[int]().union(*map(axes_read, filter(is_used, node.outputs)))
        if len(axes) != 1 or _WHOLE in axes:
            continue
        op, own = operator(node, facts), axes.pop()
        try:
            need(admits(op, own))
            tail[node] = Shortened(own, _inputs_with_rows(op, own))
        except (Unknown, ShapeError, ValueError, LookupError):
            continue
        waiting += [op.operand(position) for position in tail[node].inputs]
    return tail


def _inputs_with_rows(op: Operator, axis: int) -> dict[int, int]:
    """The mapped inputs, without those that are known to be broadcast."""
    first, *others = (op.axis_map(result, axis) for result in op.node.outputs if is_used(result))
    need(not first.causal and all(other == first for other in others))
    return {
        position: source
        for position, source in first.inputs.items()
        if (shape := op.fact(position).shape) is None
        or (len(shape) >= -source and shape[source] != 1)
    }
