"""Scalars and vectors in a function being written, with Python's operators.

A product and a sum of floats may be contracted into an FMA, and no other fast-math flag is set. A
subtraction is never contracted, because `y - max(y)` must be 0 at the maximum even if `y` is a
product. An operand that is a scalar or a plain number is broadcast to the lanes of the other.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm import halves
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT16, FLOAT32, INT32, INT64

if TYPE_CHECKING:
    from onnxkiln.compiler.llvm.code import Code

Number: TypeAlias = "Value | float"

_FLOATS = {2: "half", 4: "float", 8: "double"}


def type_name(dtype: DType, lanes: int = 1) -> str:
    bits = 1 if dtype == BOOL else dtype.itemsize * 8
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else f"i{bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: DType, lanes: int) -> str:
    """How a type is spelled in the name of an intrinsic."""
    element = f"f{dtype.itemsize * 8}" if dtype.kind == "f" else type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex().upper()
    return str(bool(number)).lower() if dtype == BOOL else str(int(number))


@dataclass(frozen=True, eq=False)
class Value:
    code: Code
    name: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("use code.when() to branch on a value")

    def like(self, other: Number) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if not self.name.startswith("%"):
            return self.code.isa.splat(self, lanes)
        vector = type_name(self.dtype, lanes)
        first = self.code.emit(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes)
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """Lanes of this vector and then `other`, in any order."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.code.emit(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks))

    def lane(self, index: Number) -> Value:
        if self.lanes == 1:
            return self
        return self.code.emit(f"extractelement {self}, {self.code.value(index)}", self.dtype)

    def with_lane(self, index: Value, scalar: Value) -> Value:
        if self.lanes == 1:
            return scalar
        return self.code.emit(f"insertelement {self}, {scalar}, {index}", self.dtype, self.lanes)

    def _by_kind(self, floats: str, signed: str, unsigned: str | None = None) -> str:
        return {"f": floats, "i": signed}.get(self.dtype.kind, unsigned or signed)

    def _binary(self, opcode: str, other: Number, dtype: DType | None = None) -> Value:
        a, b = aligned(self, self.like(other))
        assert a.dtype == b.dtype, (a, b)
        result = a.dtype if dtype is None else dtype
        return self.code.emit(f"{opcode} {a}, {b.name}", result, a.lanes)

    def __add__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fadd contract", "add"), other)

    def __sub__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fsub", "sub"), other)

    def __mul__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fmul contract", "mul"), other)

    def __truediv__(self, other: Number) -> Value:
        """Division, toward zero for integers, where the divisor must not be 0."""
        return self._binary(self._by_kind("fdiv", "sdiv", "udiv"), other)

    def __floordiv__(self, other: Number) -> Value:
        """The quotient of an integer that is not negative and one that is positive."""
        return self._binary("udiv", other)

    def __mod__(self, other: Number) -> Value:
        return self._binary("urem", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.code.emit(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self)

    def __and__(self, other: Number) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Number) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Number) -> Value:
        return self._binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Number) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Number) -> Value:
        return self._binary(self._by_kind("", "ashr", "lshr"), other)

    def __lt__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), other, BOOL)

    def __le__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), other, BOOL)

    def __gt__(self, other: Number) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Number) -> Value:
        return self.like(other) <= self

    def equals(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp oeq", "icmp eq"), other, BOOL)

    def select(self, yes: Number, no: Number) -> Value:
        known = next((x for x in (yes, no) if isinstance(x, Value)), self.code.constant(0))
        a, b, _ = aligned(known.like(yes), known.like(no), self)
        return self.code.isa.select(self, a, b)

    def min(self, other: Number) -> Value:
        """The lesser. If either is NaN, this one."""
        return (self > other).select(other, self)

    def max(self, other: Number) -> Value:
        """The greater. If either is NaN, this one."""
        return (self < other).select(other, self)

    def fma(self, factor: Number, addend: Number) -> Value:
        """`self * factor + addend`, rounded once if the instruction set can."""
        return self.intrinsic(self.code.isa.multiply_add, factor, addend)

    def intrinsic(self, name: str, *others: Number) -> Value:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = aligned(self, *map(self.like, others))
        lanes = operands[0].lanes
        full_name = f"llvm.{name}.{type_suffix(self.dtype, lanes)}"
        return self.code.call(full_name, *operands, returns=self.dtype, lanes=lanes)

    def checked(self, operation: str, other: Value) -> tuple[Value, Value]:
        """The "add" or "mul" of two int64, and whether it overflowed."""
        name = f"{{i64, i1}} @llvm.s{operation}.with.overflow.i64"
        self.code.declare(f"{name}(i64, i64)")
        pair = self.code.emit(f"call {name}({self}, {other})", INT64)
        part = f"extractvalue {{i64, i1}} {pair.name}"
        return self.code.emit(f"{part}, 0", INT64), self.code.emit(f"{part}, 1", BOOL)

    def floor_divide(self, divisor: Value) -> Value:
        """`self // divisor` as in Python, for a positive divisor."""
        sign = self >> 63
        return ((self ^ sign) // divisor) ^ sign

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{type_suffix(BOOL, self.lanes)}"
        return self.code.call(name, self, returns=BOOL)

    def bits_as(self, dtype: DType) -> Value:
        """The same bits, as however many lanes of another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.emit(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def to(self, dtype: DType) -> Value:
        """Convert as C does. A float that the integer type cannot hold gives some integer."""
        source = self.dtype
        if source == dtype:
            return self
        if source == FLOAT16 and not self.code.isa.converts_float16:
            return halves.widened(self).to(dtype)
        if dtype == BOOL:
            return ~self.equals(0)
        if dtype == FLOAT16 and source != FLOAT32:  # The only conversion that CPUs have.
            return self.to(FLOAT32).to(dtype)
        if dtype == FLOAT16 and not self.code.isa.converts_float16:
            return halves.narrowed(self)
        if source.kind == "f" and dtype.kind == "f":
            return self._convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", dtype)
        if source.kind == "f":
            wide = dtype if dtype.itemsize == 8 else INT64 if dtype == np.uint32 else INT32
            whole = self._convert("fptoui" if wide.kind == "u" else "fptosi", wide)
            return self.code.emit(f"freeze {whole}", wide, self.lanes).to(dtype)
        if dtype.kind == "f":
            return self._convert(self._by_kind("", "sitofp", "uitofp"), dtype)
        if source == BOOL or dtype.itemsize > source.itemsize:
            return self._convert(self._by_kind("", "sext", "zext"), dtype)
        return self._convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def _convert(self, opcode: str, dtype: DType) -> Value:
        text = f"{opcode} {self} to {type_name(dtype, self.lanes)}"
        return self.code.emit(text, dtype, self.lanes)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors.

    It transposes squares of four lanes first, and then moves those whole, since shuffles that stay
    within 128 bits are the cheapest.
    """
    side = min(len(rows), 4)
    squares = [_zipped(rows[top : top + side], 1) for top in range(0, len(rows), side)]
    columns = [_zipped(each, side) for each in zip(*squares, strict=True)]
    return [column for each in zip(*columns, strict=True) for column in each]


def _zipped(rows: Sequence[Value], size: int) -> Sequence[Value]:
    """Transpose each square of elements that are `size` lanes wide, by perfect shuffles."""
    count, lanes = len(rows), rows[0].lanes
    half, span = count // 2, count * size
    picks = [
        first + element // 2 * size + lanes * (element % 2) + lane
        for first in range(0, lanes, span)
        for element in range(count)
        for lane in range(size)
    ]
    for _ in range(count.bit_length() - 1):
        rows = [
            rows[row].shuffle(rows[row + half], [pick + part * size for pick in picks])
            for row in range(half)
            for part in (0, half)
        ]
    return rows


def joined(parts: Sequence[Value]) -> Value:
    """One vector with the lanes of all these. Their number is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(high, range(2 * low.lanes)) for low, high in pairs]
    return parts[0]


def aligned(*values: Value) -> list[Value]:
    lanes = max(value.lanes for value in values)
    return [value.spread(lanes) for value in values]
