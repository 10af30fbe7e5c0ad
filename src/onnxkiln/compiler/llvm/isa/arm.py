"""64-bit Arm, with NEON."""

import struct
from collections.abc import Iterator

from onnxkiln.base.cpu import EMULATED_BF16
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.isa.base import Isa, LlvmTarget
from onnxkiln.compiler.llvm.microkernels.blocks import BlockMicrokernel, ByteDots, NibbleProducts
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.portable import bfloat16_call, float_microkernels
from onnxkiln.compiler.llvm.microkernels.tile import tile_shapes
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT16, INT32, UINT16
from onnxkiln.compiler.tensor.operands import Operands

_SHAPES = tile_shapes(8, 8, 6, 6)
_BLOCK_ROWS = 6  # Each sum of a block takes an integer and a float register.

_PREL32, _PAGE, _BRANCHES = 261, 275, (282, 283)
# Relocations that give the offset within a page, each with the log of the size of its access.
_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class Arm(Isa):
    lanes, registers = 4, 32
    left_bytes = INT8
    stub = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, .+8; br x16

    def llvm_target(self) -> LlvmTarget:
        # macOS reserves x18. Leaving it alone everywhere makes the code the same on every system.
        features = (*sorted(self.cpu.features - {EMULATED_BF16}), "reserve-x18")
        return LlvmTarget("aarch64-unknown-linux-gnu", "generic", features)

    def microkernels(self) -> Iterator[Microkernel]:
        yield from float_microkernels(_SHAPES)
        if self.has("bf16"):
            yield Microkernel("bf16", Operands.BF16, _SHAPES, UINT16, UINT16, FLOAT32, _bfdot)
        step = _sdot if self.has("dotprod") else _byte_by_byte
        yield Microkernel("int8", Operands.INT8, _SHAPES, INT8, INT8, INT32, step)

    def block_microkernel(self) -> BlockMicrokernel:
        if self.has("dotprod"):
            return ByteDots(_BLOCK_ROWS, _sdot, signed=True)
        return NibbleProducts(_BLOCK_ROWS, _short_products, _lane_sums)

    def pause(self, code: Code) -> None:
        # `yield` does nothing on most cores, while `isb` waits for the pipeline to drain.
        code.invoke("llvm.aarch64.isb", code.constant(15, INT32))

    def relocated(self, kind: int, word: int, place: int, target: int) -> int:
        if kind == _PREL32:
            return (target - place) & 0xFFFFFFFF
        if kind in _BRANCHES:
            return word | ((target - place) >> 2 & 0x3FFFFFF)
        if kind == _PAGE:
            pages = (target >> 12) - (place >> 12)
            return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        if kind in _IN_PAGE:
            return word | (target & 0xFFF) >> _IN_PAGE[kind] << 10
        return super().relocated(kind, word, place, target)


def _bfdot(total: Value, left: Value, right: Value) -> Value:
    return bfloat16_call("llvm.aarch64.neon.bfdot.v4f32.v8bf16", total, left, right)


def _sdot(total: Value, left: Value, right: Value) -> Value:
    operands = total, left.bits_as(INT8), right.bits_as(INT8)
    return total.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", *operands, returns=INT32, lanes=4)


def _byte_by_byte(total: Value, left: Value, right: Value) -> Value:
    for shift in (0, 8, 16, 24):
        total = total + ((left << shift) >> 24) * ((right << shift) >> 24)
    return total


def _short_products(nibbles: Value, signed: Value) -> Value:
    a, b = nibbles.bits_as(INT8), signed.bits_as(INT8)
    return a.to(INT16) * b.to(INT16)


def _lane_sums(shorts: Value, factor: int) -> Value:
    sums = shorts.to(INT32)
    for _ in range(2):
        even, odd = (sums.shuffle(sums, range(first, sums.lanes, 2)) for first in (0, 1))
        sums = even + odd
    return sums * factor
