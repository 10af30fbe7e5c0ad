"""What a graph does with an input, which tells what values and sizes it will take.

These are clues, not proofs. A wrong one costs a retry on the reference, and nothing else.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph.nodes import made_by
from onnxkiln.graph.operators import Kind, Role, operator

Slot = tuple[ir.Node, int]


@dataclass(frozen=True)
class Use:
    """The clues about one input."""

    table_size: int | None  # It indexes a table of this many rows.
    compared_with: tuple[int, ...]  # It is tested for equality with these, as a sample rate is.
    is_mask: bool
    is_length: bool
    is_shape: bool  # Another tensor is reshaped to it.
    is_divisor: bool
    is_past: bool  # New keys or values are appended to it.
    is_signal: bool  # A window slides over it, so it may have to be long.
    steers_sizes: bool  # Large values could make a huge tensor.
    fixed_axes: dict[int, int]  # Axis -> the size that a weight demands of it.


def use_of(value: ir.Value) -> Use:
    slots = list(_reach(value, _carries))
    return Use(
        table_size=min(filter(None, (_table_size(*slot) for slot in slots)), default=None),
        compared_with=_compared_with(slots),
        is_mask="mask" in str(value.name).lower() or any(_reads_mask(*slot) for slot in slots),
        is_length=_plays(Role.LENGTH, slots),
        is_shape=_plays(Role.TARGET, value.uses()),
        is_divisor=_plays(Role.DIVISOR, slots),
        is_past=_is_past(value),
        is_signal=_is_signal(value),
        steers_sizes=_plays(Role.EXTENT, _reach(value, _reads_values)),
        fixed_axes=_fixed_axes(value),
    )


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The constant behind a value, seen through the operators that widen stored weights."""
    while value is not None:
        node = value.producer()
        op = None if node is None else operator(node)
        if node is None or op is None or not (op.kind is Kind.CONVERSION or op.dequantizes):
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


def _plays(role: Role, slots: Iterable[Slot]) -> bool:
    return any(role in operator(node).role(slot) for node, slot in slots)


def _reads_values(node: ir.Node, _slot: int) -> bool:
    return operator(node).kind is not Kind.MEASUREMENT


def _carries(node: ir.Node, slot: int) -> bool:
    """Whether the values come out as they went in, or with no more than an offset."""
    op = operator(node)
    kept = op.kind in Kind.MOVEMENT | Kind.CONVERSION or (
        op.kind is Kind.EXTREMUM and op.elementwise
    )
    return (
        Role.DATA in op.role(slot)
        and Role.SCALAR not in op.role(slot)
        and (kept or node.op_type == "Add")
    )


def _keeps_axes(node: ir.Node, _slot: int) -> bool:
    """Whether it keeps its input's axes, as the arithmetic that normalizes an image does."""
    op = operator(node)
    return op.elementwise and op.kind in Kind.ARITHMETIC | Kind.CONVERSION


def _unstacks(node: ir.Node, _slot: int) -> bool:
    op = operator(node)
    return op.unstacks or op.kind is Kind.CONVERSION


def _other_operand(node: ir.Node, slot: int) -> Array | None:
    """The scalar constant on the other side of a binary operator."""
    tensor = constant_of(node.inputs[1 - slot])
    return tensor.numpy().reshape(()) if tensor is not None and tensor.size == 1 else None


def _table_size(node: ir.Node, slot: int) -> int | None:
    if (found := operator(node).table(slot)) is None:
        return None
    table, axis = found
    tensor = constant_of(table)
    shape: Any = table.shape if tensor is None else tensor.shape
    reshape = made_by(table, "Reshape")  # A tied embedding table may come through one.
    if reshape is not None and (target := constant_of(reshape.inputs[-1])) is not None:
        shape = target.numpy().tolist()
    transpose = made_by(table, "Transpose")  # Or through one of these.
    if transpose is not None and (weight := constant_of(transpose.inputs[0])) is not None:
        order = transpose.attributes.get_ints("perm", range(len(weight.shape))[::-1])
        shape = [weight.shape[at] for at in order]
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
    for node, slot in _reach(value, _unstacks):
        if Role.PAST in operator(node).role(slot) and isinstance(shape[-1], int):
            return True
        if operator(node).concatenates and slot == 0 and node.attributes.get_int("axis") in (2, -2):
            return True
    return False


def _is_signal(value: ir.Value) -> bool:
    slots = _reach(value, lambda node, slot: _carries(node, slot) or _keeps_axes(node, slot))
    return value.dtype != ir.DataType.INT64 and _plays(Role.SIGNAL, slots)


def _fixed_axes(value: ir.Value) -> dict[int, int]:
    axes: dict[int, int] = {}
    for node, slot in _reach(value, _keeps_axes):
        weight = constant_of(node.inputs[1]) if slot == 0 and len(node.inputs) > 1 else None
        if weight is not None and len(weight.shape) >= 2:
            axes |= operator(node).demanded_sizes(weight.shape.numpy())
    return axes
