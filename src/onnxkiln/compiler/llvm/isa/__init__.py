"""The instruction sets. Each is one file, with one subclass of `Isa`."""

import functools

from onnxkiln.base.cpu import Cpu
from onnxkiln.compiler.llvm.isa.arm import Arm
from onnxkiln.compiler.llvm.isa.base import Isa
from onnxkiln.compiler.llvm.isa.wasm import Wasm
from onnxkiln.compiler.llvm.isa.x86 import X86

__all__ = ["Isa", "isa_for"]

_BY_ARCHITECTURE: dict[str, type[Isa]] = {"aarch64": Arm, "wasm32": Wasm, "x86_64": X86}


@functools.cache
def isa_for(cpu: Cpu) -> Isa:
    return _BY_ARCHITECTURE[cpu.architecture](cpu)
