"""Memory from the operating system: aligned blocks, and pages for code."""

import ctypes

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.system import address_of, c_function, private_pages, protect
from onnxkiln.engine.header import Linked
from onnxkiln.engine.plan import ALIGNMENT

STUB_BYTES = 16  # Linked code ends with a stub of this size for each function that it imports.
_HUGE_PAGE = 2 << 20
_WORTH_MAPPING = 64 << 10


class Block:
    """Aligned, zeroed, private memory that lives as long as this object."""

    def __init__(self, length: int, huge: bool = True) -> None:
        # Kernels stride through tensors, and huge pages spare them most misses of the TLB.
        alignment = _HUGE_PAGE if huge and length >= _HUGE_PAGE else ALIGNMENT
        self.length = length + -length % alignment
        if length < _WORTH_MAPPING:
            self._memory = memoryview(bytearray(self.length + alignment))
        else:
            self._memory = private_pages(self.length + alignment, huge=alignment == _HUGE_PAGE)
        start = address_of(self._memory)
        self._skipped = -start % alignment
        self.address = start + self._skipped

    def words(self) -> memoryview:
        return self._memory[self._skipped : self._skipped + self.length].cast("q")


class Executable:
    """A copy of the code that can run but not be written. It lasts as long as this object."""

    def __init__(self, linked: Linked) -> None:
        self._memory = private_pages(len(linked.code) + 1)
        self._memory[:-1] = linked.code
        for name, place in linked.imports.items():
            ctypes.c_void_p.from_buffer(self._memory, place).value = c_function(name)
        try:
            protect(self._memory, executable=True)
        except OSError as error:
            raise UnsupportedError(f"this process may not run generated code: {error}") from None
        self.start = address_of(self._memory)
