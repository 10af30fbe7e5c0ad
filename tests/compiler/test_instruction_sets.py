"""What each instruction set emits, read from its assembly. `test_arm.py` runs Arm's code."""

import re

import pytest

from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.errors import UnsupportedError
from onnxkiln.compiler.llvm.code import Code, module_text
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.compiler.llvm.machine import assembly
from onnxkiln.compiler.llvm.memory import SharedMemory
from onnxkiln.compiler.llvm.microkernels.scaled import scaled
from onnxkiln.compiler.llvm.microkernels.tile import TileCall
from onnxkiln.compiler.tensor.expr import FLOAT16
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import BlockFormat
from onnxkiln.compiler.tensor.scaled import ScaleGroup


def mnemonics(function, isa):
    lines = assembly(module_text([("f", function)]), isa.cpu).replace("{vex}", "").splitlines()
    return {line.split()[0] for line in lines if line.strip()}


@pytest.mark.parametrize(
    ("cpu", "wanted"),
    [
        ("x86-64-v3", {"pause", "lock"}),
        ("armv8-a", {"isb", "ldaxr"}),
        ("armv8.2-a", {"isb", "casal"}),
    ],
)
def test_a_spin_loop_pauses_and_uses_the_best_atomics(cpu, wanted):
    isa = isa_for(resolve_cpu(cpu))
    code = Code(isa, 1)
    with code.repeat() as leave_if:
        leave_if(SharedMemory(code.parameters[0]).replace(0, 0, 1))
        code.pause()
    assert wanted <= mnemonics(code.finish(), isa)


@pytest.mark.parametrize(
    ("cpu", "operands", "instruction"),
    [
        ("x86-64-v3", Operands.INT8, "vpmaddwd"),
        ("x86-64-v3-vnni", Operands.INT8, "vpdpbusd"),
        ("x86-64-v3", Operands.INT8_SMALL_PAIRS, "vpmaddubsw"),
        ("x86-64-v3", Operands.INT16, "vpmaddwd"),
        ("x86-64-v3-vnni", Operands.INT16, "vpdpwssd"),
        ("x86-64-v4-vnni", Operands.INT16, "vpdpwssd"),
        ("x86-64-v4-bf16", Operands.BF16, "vdpbf16ps"),
        ("armv8.2-a", Operands.INT8, "sdot"),
    ],
)
def test_the_table_gives_the_fastest_instruction(cpu, operands, instruction):
    isa = isa_for(resolve_cpu(cpu))
    assert instruction in mnemonics(isa.microkernel(operands).tile(1).function(isa), isa)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4"])
def test_a_tile_for_blocks_spills_few_vectors(cpu, bits):
    """With its additions reordered, it spills each of its 40 or more broadcasts."""
    isa = isa_for(resolve_cpu(cpu))
    tile = isa.block_microkernel(bits).tile(BlockFormat(bits, 32, FLOAT16, None))
    code = Code(isa, len(TileCall._fields))
    tile.multiply(code, tile.rows)
    text = assembly(module_text([("f", code.finish())]), isa.cpu)
    assert "vpmadd" in text and len(re.findall(r"%[yz]mm\d+, \S*\(%rsp\)", text)) < 10


@pytest.mark.parametrize("operands", [Operands.INT16, Operands.INT8])
@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni"])
def test_a_scaled_tile_spills_no_vector_and_keeps_its_dot_products_whole(cpu, operands):
    isa = isa_for(resolve_cpu(cpu))
    integers = isa.microkernel(operands)
    for _, vectors in integers.shapes[-2:]:
        tile = scaled(integers, ScaleGroup(operands, 64, integers.left)).tile(vectors)
        code = Code(isa, len(TileCall._fields))
        tile.multiply(code, tile.rows)
        text = assembly(module_text([("f", code.finish())]), isa.cpu)
        assert not re.findall(r"%[yz]mm\d+, \S*\(%rsp\)", text)
        assert ("vpmadd" in text) != cpu.endswith("vnni")


def test_operands_that_a_cpu_cannot_multiply_are_refused():
    with pytest.raises(UnsupportedError, match="x86-64-v3 has no instructions for bfloat16"):
        isa_for(resolve_cpu("x86-64-v3")).microkernel(Operands.BF16)
