"""64-bit Arm, with NEON."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxkiln.base.cpu import EMULATED_BF16
from onnxkiln.compiler.llvm.code import Code, Variable
from onnxkiln.compiler.llvm.isa.base import Isa, LlvmTarget
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.blocks import BlockMicrokernel, Dots, NibbleProducts
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.portable import bfloat16_call, float_microkernels
from onnxkiln.compiler.llvm.microkernels.tile import tile_shapes
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT16, INT32, UINT16
from onnxkiln.compiler.tensor.operands import Operands

_SHAPES = tile_shapes(8, 8, 6, 6)
_MMLA_SHAPES = tile_shapes(8, 8, 8)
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
        if self.has("i8mm"):
            yield _Mmla("int8_mmla", Operands.INT8, _MMLA_SHAPES, INT8, INT8, INT32, _smmla)
        if self.has("bf16"):
            yield _Mmla("bf16_mmla", Operands.BF16, _MMLA_SHAPES, UINT16, UINT16, FLOAT32, _bfmmla)
            yield Microkernel("bf16", Operands.BF16, _SHAPES, UINT16, UINT16, FLOAT32, _bfdot)
        step = _sdot if self.has("dotprod") else _byte_by_byte
        yield Microkernel("int8", Operands.INT8, _SHAPES, INT8, INT8, INT32, step)

    def block_microkernel(self, bits: int) -> BlockMicrokernel:
        if self.has("dotprod"):
            return Dots(_BLOCK_ROWS, INT8, _sdot, signed=True)
        return NibbleProducts(_BLOCK_ROWS, INT8, _add_short_products, _lane_sums)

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


@dataclass(frozen=True)
class _Mmla(Microkernel):
    """A step multiplies 8 bytes of two rows by 8 bytes of two columns, into a 2×2 of sums."""

    step_bytes: int = 8

    @property
    def suits_any_height(self) -> bool:
        return False

    def accumulator_count(self, height: int, vectors: int) -> int:
        return (height + 1) // 2 * 2 * vectors

    def accumulate(
        self, totals: Sequence[Variable], rows: Sequence[Value], offset: Value, panel: Value
    ) -> None:
        pairs = len(totals) // ((len(rows) + 1) // 2)
        columns = [Memory(panel, INT32).load(4 * pair, 4) for pair in range(pairs)]
        for pair, first in enumerate(range(0, len(rows), 2)):
            # An odd last row is paired with itself.
            halves = [Memory(start + offset, INT32).load(0, 2) for start in rows[first : first + 2]]
            left = halves[0].shuffle(halves[-1], range(4))
            for total, column in zip(totals[pair * len(columns) :], columns, strict=False):
                total.set(self.step(total.get(), left, column))

    def by_row(self, totals: list[Variable], height: int, vectors: int) -> list[Variable]:
        results = []
        for row in range(height):
            for vector in range(vectors):
                first = 2 * (row // 2 * vectors + vector)
                picks = [lane + row % 2 * 2 for lane in (0, 1, 4, 5)]
                sums = totals[first].get().shuffle(totals[first + 1].get(), picks)
                results.append(sums.code.variable(sums))
        return results


def _smmla(total: Value, left: Value, right: Value) -> Value:
    operands = total, left.bits_as(INT8), right.bits_as(INT8)
    return total.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", *operands, returns=INT32, lanes=4)


def _bfmmla(total: Value, left: Value, right: Value) -> Value:
    return bfloat16_call("llvm.aarch64.neon.bfmmla", total, left, right)


def _bfdot(total: Value, left: Value, right: Value) -> Value:
    return bfloat16_call("llvm.aarch64.neon.bfdot.v4f32.v8bf16", total, left, right)


def _sdot(total: Value, left: Value, right: Value) -> Value:
    operands = total, left.bits_as(INT8), right.bits_as(INT8)
    return total.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", *operands, returns=INT32, lanes=4)


def _byte_by_byte(total: Value, left: Value, right: Value) -> Value:
    for shift in (0, 8, 16, 24):
        total = total + ((left << shift) >> 24) * ((right << shift) >> 24)
    return total


def _add_short_products(total: Value | None, nibbles: Value, signed: Value) -> Value:
    products = nibbles.bits_as(INT8).to(INT16) * signed.bits_as(INT8).to(INT16)
    return products if total is None else total + products


def _lane_sums(shorts: Value, factor: int) -> Value:
    sums = shorts.to(INT32)
    for _ in range(2):
        even, odd = (sums.shuffle(sums, range(first, sums.lanes, 2)) for first in (0, 1))
        sums = even + odd
    return sums * factor
