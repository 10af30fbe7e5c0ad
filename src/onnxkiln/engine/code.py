"""Makes stored machine code callable."""

import ctypes
import mmap
from typing import NamedTuple

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.system import c_function, flush_instructions, protect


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
