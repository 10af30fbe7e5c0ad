"""The elementwise operators of expressions, on values. None of them can trap or give poison."""

import operator
from collections.abc import Callable

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.values import Value


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    if a.dtype.kind == "u":
        return b.equals(0).select(0, a / b.max(1))
    trapping = b.equals(0) | b.equals(-1)
    return trapping.select(a * b, a / trapping.select(1, b))


def _remainder(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return maths.by_library("fmod", a, b)
    return b.equals(0).select(0, a - _divide(a, b) * b)


def _keeping_nan(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: b.equals(b).select(pick(a, b), b)


def _shift_left(a: Value, by: Value) -> Value:
    return ((by >= 0) & (by < a.dtype.itemsize * 8)).select(a << by, 0)


def _shift_right(a: Value, by: Value) -> Value:
    last = a.dtype.itemsize * 8 - 1
    return ((by >= 0) & (by <= last)).select(a >> by, a >> last >> 1)


_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "min": _keeping_nan(Value.min),
    "max": _keeping_nan(Value.max),
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": _shift_left,
    "shr": _shift_right,
    "select": Value.select,
}


def apply(op: str, dtype: DType, *operands: Value) -> Value:
    if op == "cast":
        return operands[0].to(dtype)
    if op == "bitcast":
        return operands[0].bits_as(dtype)
    return _OPERATORS[op](*operands) if op in _OPERATORS else maths.function(op, *operands)


def across_lanes(op: str, vector: Value) -> Value:
    """Combine the lanes of a vector, half with half."""
    while vector.lanes > 2:
        half = vector.lanes // 2
        halves = (vector.shuffle(vector, range(start, start + half)) for start in (0, half))
        vector = _OPERATORS[op](*halves)
    return vector if vector.lanes == 1 else _OPERATORS[op](vector.lane(0), vector.lane(1))
