"""WebAssembly with 128-bit SIMD, with or without relaxed SIMD.

The browser compiles it again for the real CPU, so tiles are sized for the poorest: x86 with sixteen
registers, of which the browser keeps some. Relaxed SIMD adds a fused multiply-add and a faster
select. Both levels pack weights alike, so one weights file serves them.
"""

import dataclasses
from collections.abc import Iterator

from onnxkiln.base.cpu import Cpu
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.isa.base import Isa, LlvmTarget
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.blocks import BlockMicrokernel, Dots
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.portable import float_microkernels
from onnxkiln.compiler.llvm.microkernels.tile import WORD, tile_shapes
from onnxkiln.compiler.llvm.values import Value, joined, literal
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8
from onnxkiln.compiler.tensor.operands import Operands

# Every browser that has SIMD and shared memory has these too.
_BASE_FEATURES = ("atomics", "bulk-memory", "mutable-globals", "nontrapping-fptoint", "sign-ext")
_WORDS = {FLOAT32: INT32, FLOAT64: INT64}
# A tile of over ten sums spills some, and is up to twice as slow.
_SHAPES = tile_shapes(8, 4, 3)
_WIDENING_SHAPES = tile_shapes(8, 4)  # More rows share each vector of widened weights.


class Wasm(Isa):
    lanes, registers = 4, 16
    left_bytes = UINT8
    multiply_add = "fmuladd"
    converts_float16 = False

    def __init__(self, cpu: Cpu) -> None:
        super().__init__(cpu)
        self.fuses_multiply_add = self.has("relaxed-simd")

    def llvm_target(self) -> LlvmTarget:
        features = (*sorted(self.cpu.features), *_BASE_FEATURES)
        return LlvmTarget("wasm32-unknown-unknown", "mvp", features, "static")

    def microkernels(self) -> Iterator[Microkernel]:
        int8 = Operands.INT8, _SHAPES, INT16, INT8, INT32, _add_pairs, _widened_bytes
        for entry in (
            *float_microkernels(_SHAPES),
            Microkernel("int16", Operands.INT16, _SHAPES, INT16, INT16, INT32, _add_pairs),
            Microkernel("int8_widened", *int8),
        ):
            # An address takes several instructions here, and every loop checks for interrupts.
            unrolled = 4 if entry.step_bytes == WORD else 1
            shapes = _WIDENING_SHAPES if entry.widen else entry.shapes
            yield dataclasses.replace(entry, shapes=shapes, unrolled=unrolled)

    def block_microkernel(self, bits: int) -> BlockMicrokernel:
        return Dots(3, INT16, _add_pairs)

    def pinned(self, vector: Value) -> Value:
        call = f'call {vector.type} asm sideeffect "", "=r,0"({vector})'
        return vector.code.emit(call, vector.dtype, vector.lanes)

    def splat(self, constant: Value, lanes: int) -> Value:
        """V8 builds a constant in three instructions wherever it stands, even inside a loop."""
        plain = super().splat
        if constant.dtype != FLOAT32 or constant.name == literal(0, FLOAT32):
            return plain(constant, lanes)
        hoisted = constant.code.once(str(constant), lambda: self.pinned(plain(constant, 4)))
        return hoisted.shuffle(hoisted, [lane % 4 for lane in range(lanes)])

    def select(self, mask: Value, yes: Value, no: Value) -> Value:
        """LLVM would make some selects `relaxed_min` or `relaxed_max`, which lose NaN in V8."""
        if not self.has("relaxed-simd") or mask.lanes == 1 or yes.dtype not in _WORDS:
            return super().select(mask, yes, no)
        word, parts = _WORDS[yes.dtype], []
        operands = yes.bits_as(word), no.bits_as(word), -mask.to(word)
        for a, b, chosen in zip(*map(_registers, operands), strict=True):
            parts.append(a.intrinsic("wasm.relaxed.laneselect", b, chosen))
        whole = joined(parts)
        return whole.shuffle(whole, range(yes.lanes)).bits_as(yes.dtype)

    def pause(self, code: Code) -> None:
        """WebAssembly has no such instruction."""


def _registers(vector: Value) -> list[Value]:
    """A power of two of 128-bit vectors that start with these lanes."""
    lanes = 16 // vector.dtype.itemsize
    count = max(lanes, 1 << (vector.lanes - 1).bit_length())
    picks = [lane % vector.lanes for lane in range(count)]
    return [vector.shuffle(vector, picks[at : at + lanes]) for at in range(0, count, lanes)]


def _add_pairs(total: Value, left: Value, right: Value) -> Value:
    operands = left.bits_as(INT16), right.bits_as(INT16)
    return total + total.code.call("llvm.wasm.dot", *operands, returns=INT32, lanes=4)


def _widened_bytes(weights: Memory, index: int, lanes: int) -> Value:
    return weights.load(index, 2 * lanes).to(INT16).bits_as(INT32)
