"""The runtime as one piece of code. It is the same in every image for one kind of CPU."""

import functools

from onnxkiln.compiler.llvm.code import module_text
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.linker import link
from onnxkiln.compiler.llvm.machine import object_code
from onnxkiln.compiler.llvm.wasm_objects import bundle
from onnxkiln.compiler.runtime import (
    checksum,
    frames,
    kv_caches,
    memory,
    pool,
    rows,
    streams,
    walker,
)
from onnxkiln.engine.header import Linked

_PARTS = (walker, pool, memory, frames, streams, kv_caches)
# These run for every step of a plan. Optimizing the others would add to every model's preparing.
_HOT = {"advance", "walk", "run_parts", "take_parts"}


@functools.cache
def runtime_objects(isa: Isa) -> tuple[bytes, bytes]:
    functions = dict(function for part in _PARTS for function in part.functions(isa))
    hot = module_text((name, functions.pop(name)) for name in sorted(_HOT))
    cold = module_text(functions.items())
    # A browser must download the code, and unoptimized code is much larger.
    return object_code(hot, isa.cpu), object_code(cold, isa.cpu, quick=not isa.cpu.is_wasm)


@functools.cache
def export_objects(isa: Isa) -> tuple[bytes, ...]:
    """The runtime with the parts that only an export's host needs."""
    parts = (module_text(part.functions(isa)) for part in (checksum, rows))
    return *runtime_objects(isa), *(object_code(text, isa.cpu) for text in parts)


@functools.cache
def _function_names(isa: Isa) -> list[str]:
    return [name for part in (*_PARTS, checksum, rows) for name, _ in part.functions(isa)]


def linked_runtime(isa: Isa, *, for_export: bool = False) -> Linked:
    if isa.cpu.is_wasm:
        return bundle(export_objects(isa), _function_names(isa))
    return link(export_objects(isa) if for_export else runtime_objects(isa), isa.cpu)
