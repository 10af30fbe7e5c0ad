"""What the compiler needs to know about an instruction set."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from onnxkiln.base.cpu import EMULATED_BF16, Cpu, host_cpu, host_l2_bytes
from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.microkernels.blocks import BlockMicrokernel
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.portable import emulated_bfloat16
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.operands import Operands

_LARGEST_L2 = 2 << 20  # A larger one is shared between cores.


class LlvmTarget(NamedTuple):
    """The arguments of LLVM's target machine."""

    triple: str
    cpu: str
    features: tuple[str, ...]
    relocation_model: str = "pic"


class Isa(ABC):
    """One level of an instruction set: its vectors, its microkernels and its object code."""

    lanes: int  # How many 32-bit values a vector register holds.
    registers: int  # How many vector registers there are.
    left_bytes: DType  # The type of an 8-bit product's left operand. The right one is always int8.
    # How many vectors an epilogue computes side by side, to hide the latency of a long formula.
    interleaved_vectors = 1
    # Whether one row times weights in blocks gains from prefetch instructions. It gains an eighth
    # on Zen 3, while Zen 5 is faster with the hardware's prefetcher alone.
    prefetches_for_one_row = False
    cheap_masks = False  # Whether a masked access costs no more than a plain one.
    multiply_add = "fma"  # LLVM's intrinsic. "fmuladd" rounds twice where it must.
    fuses_multiply_add = True  # Whether that rounds once on today's CPUs.
    converts_float16 = True  # Whether it has instructions for that.
    # Whether LLVM miscompiles a masked store of truncated integers. See `Memory.store`.
    widens_masked_stores = False
    # The L2 cache of a typical core. Long sums are cut into segments by this size, and not by this
    # machine's, so that every machine rounds alike.
    usual_l2_bytes = 1 << 19
    # Eight bytes of code that jump to the address stored right after them.
    stub: bytes

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu

    @abstractmethod
    def llvm_target(self) -> LlvmTarget: ...

    @abstractmethod
    def microkernels(self) -> Iterator[Microkernel]:
        """This level's entries of the table. Of two for the same operands, the first is faster."""

    @abstractmethod
    def block_microkernel(self, bits: int) -> BlockMicrokernel:
        """The entry for 8-bit rows times weights of so many bits that are quantized in blocks."""

    @abstractmethod
    def pause(self, code: Code) -> None:
        """Emit a short delay for a spin loop."""

    def pinned(self, vector: Value) -> Value:
        """The same vector, which LLVM must compute at this point.

        It may otherwise reorder an unrolled run of steps, and spill their operands.
        """
        return vector

    def splat(self, constant: Value, lanes: int) -> Value:
        return Value(constant.code, f"splat ({constant})", constant.dtype, lanes)

    def select(self, mask: Value, yes: Value, no: Value) -> Value:
        return mask.code.emit(f"select {mask}, {yes}, {no}", yes.dtype, yes.lanes)

    def relocated(self, kind: int, word: int, place: int, target: int) -> int:
        """The 32-bit `word` at `place`, after an ELF relocation that points it at `target`."""
        raise NotImplementedError(f"LLVM wrote a relocation of kind {kind}")

    def has(self, feature: str) -> bool:
        return feature in self.cpu.features

    @functools.cached_property
    def _table(self) -> tuple[Microkernel, ...]:
        table = tuple(self.microkernels())
        if self.has(EMULATED_BF16):
            floats = next(entry for entry in table if entry.operands is Operands.F32)
            table = (emulated_bfloat16(floats.shapes), *table)
        return table

    def supports(self, operands: Operands) -> bool:
        return any(entry.operands is operands for entry in self._table)

    def microkernel(self, operands: Operands, step_bytes: int | None = None) -> Microkernel:
        """The fastest entry. A kernel that lays out its own panels says what step they suit."""
        for entry in self._table:
            if entry.operands is operands and step_bytes in (None, entry.step_bytes):
                return entry
        raise UnsupportedError(f"{self.cpu.name} has no instructions for {operands.value} products")

    @property
    def l2_bytes(self) -> int:
        """This machine's L2 cache for one core, if the code is for this machine."""
        own = host_l2_bytes() if self.cpu == host_cpu() else None
        return min(own or self.usual_l2_bytes, _LARGEST_L2)
