"""The elementwise operators of expressions, on values. None of them can trap or give poison."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import assert_never

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import MathFunction, Op, ScalarOp


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    if a.dtype.kind == "u":
        return b.equals(0).select(0, a / b.max(1))
    trapping = b.equals(0) | b.equals(-1)
    return trapping.select(a * b, a / trapping.select(1, b))


def _remainder(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return maths.remainder(a, b)
    return b.equals(0).select(0, a - _divide(a, b) * b)


def _keeping_nan(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: b.equals(b).select(pick(a, b), b)


def _shift_left(a: Value, by: Value) -> Value:
    return ((by >= 0) & (by < a.dtype.itemsize * 8)).select(a << by, 0)


def _shift_right(a: Value, by: Value) -> Value:
    last = a.dtype.itemsize * 8 - 1
    return ((by >= 0) & (by <= last)).select(a >> by, a >> last >> 1)


def _emitter(op: ScalarOp, dtype: DType) -> Callable[..., Value]:
    match op:
        case MathFunction(name):
            return functools.partial(maths.function, name)
        case Op.ADD:
            return operator.add
        case Op.SUB:
            return operator.sub
        case Op.MUL:
            return operator.mul
        case Op.DIV:
            return _divide
        case Op.REM:
            return _remainder
        case Op.MIN:
            return _keeping_nan(Value.min)
        case Op.MAX:
            return _keeping_nan(Value.max)
        case Op.NEG:
            return operator.neg
        case Op.ABS:
            return abs
        case Op.LT:
            return operator.lt
        case Op.LE:
            return operator.le
        case Op.EQ:
            return Value.equals
        case Op.AND:
            return operator.and_
        case Op.OR:
            return operator.or_
        case Op.XOR:
            return operator.xor
        case Op.NOT:
            return operator.invert
        case Op.SHL:
            return _shift_left
        case Op.SHR:
            return _shift_right
        case Op.SELECT:
            return Value.select
        case Op.CAST:
            return lambda x: x.to(dtype)
        case Op.BITCAST:
            return lambda x: x.bits_as(dtype)
        case Op.REPLACE:
            return lambda _, new: new
        case _:
            assert_never(op)


def apply(op: ScalarOp, dtype: DType, *operands: Value) -> Value:
    return _emitter(op, dtype)(*operands)


def across_lanes(op: Op, vector: Value) -> Value:
    """Combine the lanes of a vector, half with half."""
    while vector.lanes > 2:
        half = vector.lanes // 2
        halves = (vector.shuffle(vector, range(start, start + half)) for start in (0, half))
        vector = apply(op, vector.dtype, *halves)
    return vector if vector.lanes == 1 else apply(op, vector.dtype, vector.lane(0), vector.lane(1))


def across_each(op: Op, vectors: Sequence[Value]) -> Value:
    """Lane `n` combines the lanes of `vectors[n]`. There are as many vectors as lanes."""
    while len(vectors) > 1:
        even, odd = (range(first, 2 * vectors[0].lanes, 2) for first in (0, 1))
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [apply(op, a.dtype, a.shuffle(b, even), a.shuffle(b, odd)) for a, b in pairs]
    return vectors[0]
