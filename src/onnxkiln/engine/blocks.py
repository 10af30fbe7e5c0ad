"""Memory for arenas and scratch space."""

import contextlib
import ctypes
import mmap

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
