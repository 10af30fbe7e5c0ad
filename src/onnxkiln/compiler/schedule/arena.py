"""Lays out the tensors of one stage, so that those which are never alive together share memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from onnxkiln.compiler.tensor import layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.engine.plan import ALIGNMENT
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim


@dataclass
class Slot:
    tenants: list[Tensor]
    sizes: dict[Dim, None]  # In bytes. The slot is as large as the largest.
    typical: int = 0
    busy_until: int = -1


def assign_slots(lives: Mapping[Tensor, tuple[int, int]]) -> list[Slot]:
    """`lives` gives the first and last step of each tensor, in the order of the first."""
    slots: list[Slot] = []
    for tensor, (first, last) in lives.items():
        size = dims.ceil_divide(tensor.nbytes, ALIGNMENT) * ALIGNMENT
        wanted = layout.typical(size)
        free = [slot for slot in slots if slot.busy_until < first]
        # The best fit, and among equals the one most likely to be in the cache still.
        slot = min(
            free,
            key=lambda slot: (max(slot.typical / wanted, wanted / slot.typical), -slot.busy_until),
            default=None,
        )
        if slot is None:
            slots.append(slot := Slot([], {}))
        slot.tenants.append(tensor)
        slot.sizes[size] = None
        slot.typical, slot.busy_until = max(slot.typical, wanted), last
    return slots
