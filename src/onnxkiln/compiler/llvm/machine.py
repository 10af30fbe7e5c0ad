"""From LLVM IR to machine code."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from onnxkiln.base.cpu import EMULATED_BF16, Cpu


@functools.cache
def _target_machine(cpu: Cpu) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The code is ELF on every system, since only our own linker reads it. macOS reserves x18.
    architecture = "aarch64" if cpu.is_arm else "x86_64"
    features = sorted(cpu.features - {EMULATED_BF16}) + ["reserve-x18"] * cpu.is_arm
    if "avx512f" in cpu.features and llvm.llvm_version_info < (22,):
        features.append("evex512")  # Without it, vectors are split into halves.
    # Windows has a calling convention of its own, no red zone, and a stack that must be probed.
    system = "pc-windows-msvc-elf" if cpu.is_windows else "unknown-linux-gnu"
    return llvm.Target.from_triple(f"{architecture}-{system}").create_target_machine(
        cpu="generic" if cpu.is_arm else "x86-64-v3",
        features=",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@contextmanager
def _optimized(text: str, cpu: Cpu) -> Iterator[Any]:
    # A context of its own lets the module's constants and types go when it does. It must go last,
    # which the collector would not see to.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        _optimize(module, cpu)
        yield module


def _optimize(module: Any, cpu: Cpu) -> None:
    module.triple = _target_machine(cpu).triple
    module.data_layout = str(_target_machine(cpu).target_data)
    module.verify()
    # Kernels come vectorized, unrolled and hoisted, so a short pipeline does all that is left.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, llvm.create_pass_builder(_target_machine(cpu), tuning))


def object_code(text: str, cpu: Cpu) -> bytes:
    with _optimized(text, cpu) as module:
        return bytes(_target_machine(cpu).emit_object(module))


def assembly(text: str, cpu: Cpu) -> str:
    with _optimized(text, cpu) as module:
        return str(_target_machine(cpu).emit_assembly(module))
