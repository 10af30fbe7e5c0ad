"""x86-64, with AVX2 or AVX-512."""

import dataclasses
from collections.abc import Iterator

import llvmlite.binding as llvm

from onnxkiln.base.cpu import EMULATED_BF16, Cpu
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.isa.base import Isa, LlvmTarget
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.blocks import BlockMicrokernel, Dots, NibbleProducts
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.portable import bfloat16_call, float_microkernels
from onnxkiln.compiler.llvm.microkernels.tile import tile_shapes
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT16, INT32, UINT8, UINT16
from onnxkiln.compiler.tensor.operands import Operands

# The sums, one row of a panel and one broadcast value must all fit in vector registers. Eight row
# pointers are all that fit in the integer registers, beside the loop's own.
_AVX2_SHAPES = tile_shapes(8, 6)
# Without VNNI a step takes so many instructions that fewer broadcasts gain 8% on Zen 3.
_AVX2_PAIR_SHAPES = tile_shapes(8, 6, 4, 3)
_AVX512_SHAPES = tile_shapes(8, 8, 8, 6)
_PC32, _PLT32 = 2, 4


class X86(Isa):
    left_bytes = UINT8
    stub = bytes.fromhex("ff25 02000000 cccc")  # jmp [rip + 2]

    def __init__(self, cpu: Cpu) -> None:
        super().__init__(cpu)
        self.lanes, self.registers, self._shapes = 8, 16, _AVX2_SHAPES
        if self.has("avx512f"):
            self.lanes, self.registers, self._shapes = 16, 32, _AVX512_SHAPES
            self.cheap_masks = self.widens_masked_stores = True
            self.usual_l2_bytes = 1 << 20
        else:
            self.interleaved_vectors, self.prefetches_for_one_row = 4, True
        self._has_vnni = self.has("avx512vnni") or self.has("avxvnni")

    def llvm_target(self) -> LlvmTarget:
        features = sorted(self.cpu.features - {EMULATED_BF16})
        if self.has("avx512f") and llvm.llvm_version_info < (22,):
            features.append("evex512")  # Without it, vectors are split into halves.
        # Windows has a calling convention of its own, no red zone, and a stack that must be probed.
        system = "pc-windows-msvc-elf" if self.cpu.is_windows else "unknown-linux-gnu"
        return LlvmTarget(f"x86_64-{system}", "x86-64-v3", tuple(features))

    def microkernels(self) -> Iterator[Microkernel]:
        shapes = self._shapes
        yield from float_microkernels(shapes)
        if self.has("avx512bf16"):
            yield Microkernel("bf16", Operands.BF16, shapes, UINT16, UINT16, FLOAT32, _vdpbf16ps)
        if self._has_vnni:
            yield Microkernel("int8", Operands.INT8, shapes, UINT8, INT8, INT32, _vpdpbusd)
        step = _vpdpwssd if self._has_vnni else _add_pairs
        int16 = Microkernel("int16", Operands.INT16, shapes, INT16, INT16, INT32, step)
        if self.registers == 16 and not self._has_vnni:
            int16 = dataclasses.replace(int16, shapes=_AVX2_PAIR_SHAPES, held_columns=(1, 2, 2, 1))
        yield int16
        if not self._has_vnni:  # Its step needs one more register, for a vector of ones.
            small = (*shapes[:-1], shapes[-1]._replace(rows=5))
            operands = Operands.INT8_SMALL_PAIRS
            yield Microkernel("int8_small_pairs", operands, small, UINT8, INT8, INT32, _add_quads)
        # vpmaddubsw saturates on other weights, so without VNNI they are multiplied in 16 bits.
        yield Microkernel(
            "int8_widened", Operands.INT8, shapes, INT16, INT8, INT32, _add_pairs, _widened_bytes
        )

    def block_microkernel(self, bits: int) -> BlockMicrokernel:
        if self._has_vnni:  # Each sum takes an integer and a float register.
            return Dots(6 if self.registers > 16 else 3, INT8, _vpdpbusd)
        # These take so many instructions a block that its float sums may as well stay in memory.
        rows = 6 if self.registers > 16 else 5
        if bits == 8:
            return Dots(rows, INT16, _add_pairs)
        return NibbleProducts(rows, INT8, _add_short_products, _lane_sums)

    def pinned(self, vector: Value) -> Value:
        if self._has_vnni:  # Its instructions add by themselves, so there is nothing to reorder.
            return vector
        call = f'call {vector.type} asm sideeffect "", "=v,0"({vector})'
        return vector.code.emit(call, vector.dtype, vector.lanes)

    def pause(self, code: Code) -> None:
        code.invoke("llvm.x86.sse2.pause")

    def relocated(self, kind: int, word: int, place: int, target: int) -> int:
        if kind in (_PC32, _PLT32):
            return (target - place) & 0xFFFFFFFF
        return super().relocated(kind, word, place, target)


def _vdpbf16ps(total: Value, left: Value, right: Value) -> Value:
    return bfloat16_call("llvm.x86.avx512bf16.dpbf16ps.512", total, left, right)


def _vpdpbusd(total: Value, unsigned: Value, signed: Value) -> Value:
    # LLVM 20 takes the bytes as words, and later releases still accept that.
    operands = total, unsigned.bits_as(INT32), signed.bits_as(INT32)
    name = f"llvm.x86.avx512.vpdpbusd.{total.lanes * 32}"
    return total.code.call(name, *operands, returns=INT32, lanes=total.lanes)


def _vpdpwssd(total: Value, left: Value, right: Value) -> Value:
    operands = total, left.bits_as(INT32), right.bits_as(INT32)
    name = f"llvm.x86.avx512.vpdpwssd.{total.lanes * 32}"
    return total.code.call(name, *operands, returns=INT32, lanes=total.lanes)


def _vpmaddwd(a: Value, b: Value) -> Value:
    name = "llvm.x86.avx512.pmaddw.d.512" if a.lanes == 32 else "llvm.x86.avx2.pmadd.wd"
    return a.code.call(name, a, b, returns=INT32, lanes=a.lanes // 2)


def _vpmaddubsw(unsigned: Value, signed: Value) -> Value:
    a, b = unsigned.bits_as(INT8), signed.bits_as(INT8)
    name = "avx512.pmaddubs.w.512" if a.lanes == 64 else "avx2.pmadd.ub.sw"
    return a.code.call(f"llvm.x86.{name}", a, b, returns=INT16, lanes=a.lanes // 2)


def _add_pairs(total: Value, left: Value, right: Value) -> Value:
    return total + _vpmaddwd(left.bits_as(INT16), right.bits_as(INT16))


def _add_quads(total: Value, unsigned: Value, signed: Value) -> Value:
    return total + _lane_sums(_vpmaddubsw(unsigned, signed), 1)


def _add_short_products(total: Value | None, nibbles: Value, signed: Value) -> Value:
    products = _vpmaddubsw(nibbles, signed)
    return products if total is None else total + products


def _widened_bytes(weights: Memory, index: int, lanes: int) -> Value:
    return weights.load(index, 2 * lanes).to(INT16).bits_as(INT32)


def _lane_sums(shorts: Value, factor: int) -> Value:
    return _vpmaddwd(shorts, shorts.like(factor).spread(shorts.lanes))
