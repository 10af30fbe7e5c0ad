"""One step of a product: in each 32-bit lane, multiply what two words hold and add it to a sum."""

import numpy as np

from onnxkiln.base.cpu import EMULATED_BF16
from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, UINT32

_INT16 = np.dtype(np.int16)

# The kinds of float32 product whose weights are stored in 16 bits. uint16 stands for bfloat16.
WIDENED = {FLOAT16: "f32_from_f16", UINT16: "f32_from_bf16"}
_FLOATS = ("f32", *WIDENED.values())


def left_bytes(isa: Isa) -> DType:
    """The type of an 8-bit product's left operand. The right one is always int8."""
    return INT8 if isa.is_arm else UINT8


def has_byte_dot(isa: Isa) -> bool:
    return isa.has("dotprod") or isa.has("avx512vnni") or isa.has("avxvnni")


def word_type(kind: str) -> DType:
    return FLOAT32 if kind in _FLOATS else INT32


def sum_type(kind: str) -> DType:
    return INT32 if kind in ("int8", "int16") else FLOAT32


def weight_bytes(kind: str) -> int:
    """What a word of the right operand takes in memory. For "int16" that is two int8."""
    return 2 if kind in ("int16", *WIDENED.values()) else 4


def load_weights(kind: str, address: Value) -> Value:
    """A vector of words of the right operand."""
    lanes = address.code.isa.lanes
    if kind == "int16":
        return Memory(address, INT8).load(0, 2 * lanes).to(_INT16).bits_as(INT32)
    if kind == WIDENED[FLOAT16]:
        return Memory(address, FLOAT16).load(0, lanes).to(FLOAT32)
    if kind == WIDENED[UINT16]:
        return (Memory(address, UINT16).load(0, lanes).to(UINT32) << 16).bits_as(FLOAT32)
    return Memory(address, word_type(kind)).load(0, lanes)


def dot(kind: str, total: Value, left: Value, right: Value) -> Value:
    if kind in _FLOATS:
        return left.fma(right, total)
    if kind == "int16":
        return total + _pair_sums(left.bits_as(_INT16), right.bits_as(_INT16))
    return _bfloat16(total, left, right) if kind == "bf16" else _bytes(total, left, right)


def bfloat16_pairs(low: Value, high: Value) -> Value:
    """Words that each hold two floats, rounded to bfloat16. The words are typed as float32."""
    a, b = (x.bits_as(UINT32) + 0x8000 for x in (low, high))
    return (a >> 16 | b & 0xFFFF0000).bits_as(FLOAT32)


def _bfloat16(total: Value, left: Value, right: Value) -> Value:
    code = total.code
    if code.isa.has(EMULATED_BF16):
        x, y = left.bits_as(UINT32), right.bits_as(UINT32)
        total = (x << 16).bits_as(FLOAT32).fma((y << 16).bits_as(FLOAT32), total)
        return (x & 0xFFFF0000).bits_as(FLOAT32).fma((y & 0xFFFF0000).bits_as(FLOAT32), total)
    pairs = f"<{total.lanes * 2} x bfloat>"
    name = "aarch64.neon.bfdot.v4f32.v8bf16" if code.isa.is_arm else "x86.avx512bf16.dpbf16ps.512"
    a, b = (code.emit(f"bitcast {word} to {pairs}", UINT16).name for word in (left, right))
    code.declare(f"{total.type} @llvm.{name}({total.type}, {pairs}, {pairs})")
    call = f"call {total.type} @llvm.{name}({total}, {pairs} {a}, {pairs} {b})"
    return code.emit(call, FLOAT32, total.lanes)


def _bytes(total: Value, left: Value, right: Value) -> Value:
    code, lanes = total.code, total.lanes
    if has_byte_dot(code.isa):
        x86 = f"x86.avx512.vpdpbusd.{lanes * 32}"
        name = "aarch64.neon.sdot.v4i32.v16i8" if code.isa.is_arm else x86
        # On x86, LLVM 20 takes the bytes as words, and later releases still accept that.
        element = INT8 if code.isa.is_arm else INT32
        operands = total, left.bits_as(element), right.bits_as(element)
        return code.call(f"llvm.{name}", *operands, returns=INT32, lanes=lanes)
    for shift in (0, 8, 16, 24):
        total = total + ((left << shift) >> 24) * ((right << shift) >> 24)
    return total


def _pair_sums(a: Value, b: Value) -> Value:
    name = "llvm.x86.avx512.pmaddw.d.512" if a.lanes == 32 else "llvm.x86.avx2.pmadd.wd"
    return a.code.call(name, a, b, returns=INT32, lanes=a.lanes // 2)


def short_products(nibbles: Value, signed: Value) -> Value:
    """Products of the bytes of two words, in 16 bits. Eight of these can safely be added."""
    code, a, b = nibbles.code, nibbles.bits_as(INT8), signed.bits_as(INT8)
    if code.isa.is_arm:
        return a.to(_INT16) * b.to(_INT16)
    name = "avx512.pmaddubs.w.512" if a.lanes == 64 else "avx2.pmadd.ub.sw"
    return code.call(f"llvm.x86.{name}", a, b, returns=_INT16, lanes=a.lanes // 2)


def lane_sums(shorts: Value, factor: int) -> Value:
    """For each word that went into `short_products`, the sum of its products times `factor`."""
    if not shorts.code.isa.is_arm:
        return _pair_sums(shorts, shorts.like(factor).spread(shorts.lanes))
    sums = shorts.to(INT32)
    for _ in range(2):
        even, odd = (sums.shuffle(sums, range(first, sums.lanes, 2)) for first in (0, 1))
        sums = even + odd
    return sums * factor
