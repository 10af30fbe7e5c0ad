"""What a graph does with an input, which tells what values and sizes it will take.

These are clues, not proofs. A wrong one costs a retry on the reference, and nothing else.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array

Slot = tuple[ir.Node, int]

# Operators that hand the values of their first input on, and those that do so for any input.
_CARRY_FIRST = frozenset(
    {"Cast", "CastLike", "Clip", "Expand", "Flatten", "Gather", "GatherND", "Identity", "Pad"}
    | {"Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_CARRY_ANY = frozenset({"Add", "Concat", "Max", "Min", "Where"})

# Operators that keep the axes of their first input, such as those that normalize an image.
_KEEP_AXES = frozenset({"Add", "Cast", "Div", "Identity", "Mul", "Sub"})

# For an operator that looks rows up: the slot of the index -> the slot of its table.
_TABLES = {
    "Gather": {1: 0},
    "GatherElements": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "ScatterElements": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 3, 8: 3},
}

# The first slot from which an operator's inputs decide the size of its output.
_SIZE_SLOTS = {"ConstantOfShape": 0, "Range": 0, "Expand": 1, "Tile": 1, "Resize": 2, "Upsample": 1}

_ATTENTION = frozenset({"Attention", "GroupQueryAttention", "MultiHeadAttention"})
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
_ORDERING = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


@dataclass(frozen=True)
class Use:
    """The clues about one input."""

    table_size: int | None  # It indexes a table of this many rows.
    compared_with: tuple[int, ...]  # It is tested for equality with these, as a sample rate is.
    is_mask: bool
    is_length: bool
    is_shape: bool  # It is the target of a Reshape.
    is_divisor: bool
    is_past: bool  # New keys or values are appended to it.
    is_signal: bool  # A window slides over it, so it may have to be long.
    steers_sizes: bool  # Large values could make a huge tensor.
    fixed_axes: dict[int, int]  # Axis -> the size that a weight demands of it.


def use_of(value: ir.Value) -> Use:
    slots = list(_reach(value, _carries))
    readers = {(node.op_type, slot) for node, slot in slots}
    return Use(
        table_size=min(filter(None, (_table_size(*slot) for slot in slots)), default=None),
        compared_with=_compared_with(slots),
        is_mask="mask" in str(value.name).lower() or any(_reads_mask(*slot) for slot in slots),
        is_length=any(op in _ORDERING or (op in _RECURRENT and at == 4) for op, at in readers),
        is_shape=any((use.node.op_type, use.idx) == ("Reshape", 1) for use in value.uses()),
        is_divisor=bool(readers & {("Div", 1), ("Mod", 1)}),
        is_past=_is_past(value),
        is_signal=_is_signal(value),
        steers_sizes=any(
            slot >= _SIZE_SLOTS.get(node.op_type, len(node.inputs))
            for node, slot in _reach(value, lambda node, _: node.op_type not in ("Shape", "Size"))
        ),
        fixed_axes=_fixed_axes(value),
    )


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The constant behind a value, seen through the operators that widen stored weights."""
    while value is not None:
        node = value.producer()
        if node is None or node.op_type not in ("Cast", "DequantizeLinear", "Identity"):
            return ir.convenience.get_const_tensor(value)
        value = node.inputs[0]
    return None


def _reach(start: ir.Value, passes: Callable[[ir.Node, int], bool]) -> Iterator[Slot]:
    """Every slot that reads the value, or what the nodes that pass it on have made of it."""
    seen, pending = {start}, [start]
    while pending:
        for node, slot in pending.pop().uses():
            yield node, slot
            if passes(node, slot):
                pending.extend(value for value in node.outputs if value not in seen)
                seen.update(node.outputs)


def _carries(node: ir.Node, slot: int) -> bool:
    if node.op_type == "Where" and slot == 0:
        return False
    return node.op_type in _CARRY_ANY or (node.op_type in _CARRY_FIRST and slot == 0)


def _keeps_axes(node: ir.Node, _slot: int) -> bool:
    return node.op_type in _KEEP_AXES


def _other_operand(node: ir.Node, slot: int) -> Array | None:
    """The scalar constant on the other side of a binary operator."""
    tensor = constant_of(node.inputs[1 - slot])
    return tensor.numpy().reshape(()) if tensor is not None and tensor.size == 1 else None


def _table_size(node: ir.Node, slot: int) -> int | None:
    table_slot = _TABLES.get(node.op_type, {}).get(slot)
    table = None if table_slot is None else node.inputs[table_slot]
    if table is None:
        return None
    tensor = constant_of(table)
    shape = table.shape if tensor is None else tensor.shape
    axis = node.attributes.get_int("axis", node.attributes.get_int("gather_axis", 0))
    size = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) and size > 0 else None


def _compared_with(slots: list[Slot]) -> tuple[int, ...]:
    others = [_other_operand(node, slot) for node, slot in slots if node.op_type == "Equal"]
    whole = [int(other) for other in others if other is not None and other.dtype.kind in "iu"]
    return tuple(dict.fromkeys(whole))


def _reads_mask(node: ir.Node, slot: int) -> bool:
    if node.op_type == "Cast":
        return node.attributes.get_int("to") == ir.DataType.BOOL
    if node.op_type != "Sub" or slot != 1 or _other_operand(node, slot) != 1:
        return False
    # (1 - mask) * a large negative number.
    products = [slot for slot in _reach(node.outputs[0], _carries) if slot[0].op_type == "Mul"]
    factors = [_other_operand(*slot) for slot in products]
    return any(factor is not None and np.float64(factor) <= -1000 for factor in factors)


def _is_past(value: ir.Value) -> bool:
    shape = value.shape
    if shape is None or len(shape) < 3 or isinstance(shape[-2], int):
        return False
    unpacking = ("Cast", "Gather", "Identity", "Split", "Squeeze")
    for node, slot in _reach(value, lambda node, _: node.op_type in unpacking):
        if node.op_type in _ATTENTION and slot >= 3 and isinstance(shape[-1], int):
            return True
        if (node.op_type, slot) == ("Concat", 0) and node.attributes.get_int("axis") in (2, -2):
            return True
    return False


def _is_signal(value: ir.Value) -> bool:
    slots = _reach(value, lambda node, slot: _carries(node, slot) or _keeps_axes(node, slot))
    return value.dtype != ir.DataType.INT64 and any(
        node.op_type in ("Conv", "STFT") for node, _ in slots
    )


def _fixed_axes(value: ir.Value) -> dict[int, int]:
    axes: dict[int, int] = {}
    for node, slot in _reach(value, _keeps_axes):
        weight = constant_of(node.inputs[1]) if slot == 0 and len(node.inputs) > 1 else None
        if weight is None or len(weight.shape) < 2:
            continue
        sizes = weight.shape.numpy()
        if node.op_type == "Conv":
            axes[1] = sizes[1] * node.attributes.get_int("group", 1)
        elif node.op_type == "MatMul":
            axes[-1] = sizes[-2]
        elif node.op_type == "Gemm" and not node.attributes.get_int("transA", 0):
            axes[-1] = sizes[node.attributes.get_int("transB", 0)]
    return axes
