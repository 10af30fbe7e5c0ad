"""Puts an image's code into executable pages."""

import ctypes

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.system import address_of, c_function, private_pages, protect
from onnxkiln.engine.header import Linked

STUB_BYTES = 16  # Linked code ends with a stub of this size for each function that it imports.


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
