"""Memory from the operating system: blocks for arenas and scratch space, and pages for code."""

import contextlib
import ctypes
import mmap
from typing import NamedTuple

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.system import c_function, flush_instructions, protect
from onnxkiln.engine.plan import ALIGNMENT

_HUGE_PAGE = 2 << 20
_WORTH_MAPPING = 64 << 10


class Block:
    """Aligned, zeroed, private memory that lives as long as this object."""

    def __init__(self, length: int, huge: bool = True) -> None:
        # Kernels stride through tensors, and huge pages spare them most misses of the TLB.
        alignment = _HUGE_PAGE if huge and length >= _HUGE_PAGE else ALIGNMENT
        self.length = length + -length % alignment
        self._memory: mmap.mmap | bytearray
        if length < _WORTH_MAPPING:
            self._memory = bytearray(self.length + alignment)
        else:
            self._memory = mmap.mmap(-1, self.length + alignment, access=mmap.ACCESS_COPY)
            if alignment == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):
                    self._memory.madvise(mmap.MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._skipped = -start % alignment
        self.address = start + self._skipped

    def words(self) -> memoryview:
        return memoryview(self._memory)[self._skipped : self._skipped + self.length].cast("q")


class Linked(NamedTuple):
    """Code that runs at any address that starts a page."""

    code: bytes | memoryview
    exports: dict[str, int]  # Where each function starts.
    imports: dict[str, int]  # Where the address of each function of the C library goes.


class Executable:
    """A copy of the code that can run but not be written. It lasts as long as this object."""

    def __init__(self, linked: Linked) -> None:
        self._memory = mmap.mmap(-1, len(linked.code) + 1, access=mmap.ACCESS_COPY)
        self._memory.write(linked.code)
        for name, place in linked.imports.items():
            ctypes.c_void_p.from_buffer(self._memory, place).value = c_function(name)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        try:
            protect(start, len(self._memory), mmap.PROT_READ | mmap.PROT_EXEC)
        except OSError as error:
            raise UnsupportedError(f"this process may not run generated code: {error}") from None
        flush_instructions(start, len(self._memory))
        self.addresses = {name: start + place for name, place in linked.exports.items()}
