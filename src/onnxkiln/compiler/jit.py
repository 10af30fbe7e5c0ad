"""Compiles a model and opens it in this process, with no cache and no check."""

import mmap
import tempfile

import onnx_ir as ir

from onnxkiln.base.cpu import Cpu
from onnxkiln.compiler.build import Compilation, compile_model
from onnxkiln.engine.program import Program


def compile_and_open(
    model: ir.Model, cpu: Cpu, precision: str = "f32"
) -> tuple[Program, Compilation]:
    with tempfile.TemporaryFile() as file:
        compilation = compile_model(model, file, cpu=cpu, precision=precision)
        file.flush()
        image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Program(memoryview(image)), compilation
