"""The messages for a run that the plan refuses. They quote registers, which the host fills in."""

from collections.abc import Sequence

from onnxkiln.compiler.schedule.assembler import Assembler
from onnxkiln.compiler.tensor.expr import Origin
from onnxkiln.engine.header import Failure, Message

_QUOTE = "\udcff"  # No valid text holds it.

OVERFLOW = Failure(-1, 0, Message(("these inputs make a size overflow 64 bits",), ()))


def message(code: Assembler, problem: str, quoted: Sequence[int], origin: Origin) -> Message:
    """`problem` has a {} for each register. The node at fault and its inputs' shapes follow it."""
    text = problem.format(*map(_quoted, quoted))
    if origin.operator:
        shapes = []
        for name, shape in origin.inputs:
            sizes = (_quoted(code.register(n)) if code.can_compute(n) else "?" for n in shape)
            shapes.append(f'"{name}" ({", ".join(sizes)})')
        text += f', in node "{origin.name}" ({origin.operator}) on {", ".join(shapes)}'
    parts = text.split(_QUOTE)
    return Message(tuple(parts[::2]), tuple(map(int, parts[1::2])))


def _quoted(register: int) -> str:
    return f"{_QUOTE}{register}{_QUOTE}"
