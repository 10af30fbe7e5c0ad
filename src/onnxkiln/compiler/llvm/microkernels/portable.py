"""Entries of the microkernel table that need no special instruction, and helpers for bfloat16."""

from collections.abc import Iterator

from onnxkiln.compiler.llvm.halves import widened_weights
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.tile import TileShape
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, FLOAT64, UINT16, UINT32
from onnxkiln.compiler.tensor.operands import Operands


def float_microkernels(shapes: tuple[TileShape, ...]) -> Iterator[Microkernel]:
    """`shapes` are the float32 tiles that fit in the registers."""
    yield Microkernel("f32", Operands.F32, shapes, FLOAT32, FLOAT32, FLOAT32, _fma)
    for name, operands, stored, widen in (
        ("f32_from_f16", Operands.F32_BY_F16, FLOAT16, _widened_float16),
        ("f32_from_bf16", Operands.F32_BY_BF16, UINT16, _widened_bfloat16),
    ):
        yield Microkernel(name, operands, shapes, FLOAT32, stored, FLOAT32, _fma, widen)
    # A vector of float64 columns takes two registers.
    halved = tuple(TileShape(rows, vectors // 2) for rows, vectors in shapes if vectors % 2 == 0)
    yield Microkernel("f64", Operands.F64, halved, FLOAT64, FLOAT64, FLOAT64, _fma, step_bytes=8)


def emulated_bfloat16(shapes: tuple[TileShape, ...]) -> Microkernel:
    """Rounds nearly as the real instructions do, to check code that is built for another CPU."""
    return Microkernel("bf16", Operands.BF16, shapes, UINT16, UINT16, FLOAT32, _bfloat16_by_fma)


def bfloat16_pairs(low: Value, high: Value) -> Value:
    """Words that each hold two floats, rounded to bfloat16. The words are typed as float32."""
    a, b = (x.bits_as(UINT32) + 0x8000 for x in (low, high))
    return (a >> 16 | b & 0xFFFF0000).bits_as(FLOAT32)


def bfloat16_call(intrinsic: str, total: Value, left: Value, right: Value) -> Value:
    """Call an intrinsic that takes float32 sums and two vectors of bfloat16, given as words."""
    code, pairs = total.code, f"<{total.lanes * 2} x bfloat>"
    a, b = (code.emit(f"bitcast {words} to {pairs}", UINT16).name for words in (left, right))
    code.declare(f"{total.type} @{intrinsic}({total.type}, {pairs}, {pairs})")
    call = f"call {total.type} @{intrinsic}({total}, {pairs} {a}, {pairs} {b})"
    return code.emit(call, FLOAT32, total.lanes)


def _fma(total: Value, left: Value, right: Value) -> Value:
    return left.fma(right, total)


def _widened_float16(weights: Memory, index: int, lanes: int) -> Value:
    stored = weights.load(index, lanes)
    return stored.to(FLOAT32) if stored.code.isa.converts_float16 else widened_weights(stored)


def _widened_bfloat16(weights: Memory, index: int, lanes: int) -> Value:
    return (weights.load(index, lanes).to(UINT32) << 16).bits_as(FLOAT32)


def _bfloat16_by_fma(total: Value, left: Value, right: Value) -> Value:
    x, y = left.bits_as(UINT32), right.bits_as(UINT32)
    total = (x << 16).bits_as(FLOAT32).fma((y << 16).bits_as(FLOAT32), total)
    return (x & 0xFFFF0000).bits_as(FLOAT32).fma((y & 0xFFFF0000).bits_as(FLOAT32), total)
