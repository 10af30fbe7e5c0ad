"""Makes stored object code callable."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

_numbers = itertools.count()


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    return llvm.create_lljit_compiler(suppress_errors=True)


def link(objects: Iterable[memoryview], names: Iterable[str]) -> Mapping[str, int]:
    """The address of each named function. The code stays for as long as the result is kept."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(bytes(code))
    for name in names:
        builder.export_symbol(name)
    library: Mapping[str, int] = builder.link(_jit(), f"kiln{next(_numbers)}")
    return library
