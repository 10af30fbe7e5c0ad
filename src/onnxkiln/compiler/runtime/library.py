"""The runtime as one piece of code. It is the same in every image for one kind of CPU."""

import functools

from onnxkiln.compiler.llvm.code import module_text
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.linker import link
from onnxkiln.compiler.llvm.machine import object_code
from onnxkiln.compiler.runtime import frames, memory, pool, walker
from onnxkiln.engine.header import Linked

_PARTS = (walker, pool, memory, frames)


@functools.cache
def linked_runtime(isa: Isa) -> Linked:
    text = module_text(function for part in _PARTS for function in part.functions(isa))
    return link([object_code(text, isa.cpu)], isa.cpu)
