"""The messages for a run that the plan refuses.

A message quotes registers. `Show` turns a register into text: a frame gives its value, and an
export leaves a placeholder for its library to fill in.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxkiln.engine.plan import FAULT_INDEX, FAULT_SIZE, Op

Show = Callable[[int], str]


def describe_failure(op: int, note: Mapping[str, Any], fault: int, show: Show) -> str:
    """Why an instruction suspended its frame. `fault` is the value of the register FAULT."""
    if op == Op.GUARD:
        problem: str = note["message"].format(*map(show, note["details"]))
        return problem + describe_node(note["node"], show)
    if op == Op.CALL:
        message, node = note["faults"][min(fault, len(note["faults"])) - 1]
        problem = str(message).format(show(FAULT_INDEX), show(FAULT_SIZE))
        return problem + describe_node(node, show)
    return "these inputs make a size overflow 64 bits"


def describe_node(node: Sequence[Any], show: Show) -> str:
    """The end of a message: the node at fault, if there is one, and the shapes of its inputs."""
    name, operator, inputs = node
    if not operator:
        return ""
    shapes = ", ".join(
        f'"{source}" ({", ".join("?" if size is None else show(size) for size in sizes)})'
        for source, sizes in inputs
    )
    return f', in node "{name}" ({operator}) on {shapes}'
