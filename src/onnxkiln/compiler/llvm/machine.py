"""From LLVM IR to machine code."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from onnxkiln.base.cpu import Cpu
from onnxkiln.compiler.llvm.isa import isa_for


@functools.cache
def _target_machine(cpu: Cpu, quick: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = isa_for(cpu).llvm_target()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{feature}" for feature in target.features),
        opt=0 if quick else 2,
        reloc=target.relocation_model,
        codemodel="small",
    )


@contextmanager
def _optimized(text: str, machine: Any) -> Iterator[Any]:
    # With a context of its own, the module's constants and types are freed along with it. The
    # context must be freed after the module, an order that the garbage collector would not keep.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        _optimize(module, machine)
        yield module


def _optimize(module: Any, machine: Any) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels come vectorized, unrolled and hoisted, so a short pipeline does all that is left.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, llvm.create_pass_builder(machine, tuning))


def object_code(text: str, cpu: Cpu, *, quick: bool = False) -> bytes:
    """`quick` makes slower code in a fraction of the time."""
    machine = _target_machine(cpu, quick)
    with _optimized(text, machine) as module:
        return bytes(machine.emit_object(module))


def assembly(text: str, cpu: Cpu) -> str:
    machine = _target_machine(cpu, False)
    with _optimized(text, machine) as module:
        return str(machine.emit_assembly(module))
