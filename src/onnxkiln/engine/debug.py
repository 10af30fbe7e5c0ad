"""The run that `ONNXKILN_DEBUG=1` selects, in which a stray read or write cannot go unseen.

Every input, weight, inner tensor and output gets memory of its own, filled with NaN, between two
pages that fault when touched. Runs take turns at which end lies right against its page.
"""

import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence

import numpy as np

from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array, DType
from onnxkiln.base.system import private_pages, protect
from onnxkiln.engine.abi import Status
from onnxkiln.engine.loaded import Loaded
from onnxkiln.engine.plan import COUNTER, STATUS, WEIGHTS, WORDS
from onnxkiln.engine.run import Run


class GuardedRun(Run):
    stops_at_places = True

    def __init__(self, loaded: Loaded, request: Request, turns: Iterator[int]) -> None:
        super().__init__(loaded, request)
        self._tight_end = next(turns) % 2 == 0
        self._state = request.state.buffers() if request.state else {}
        given = {**self._inputs, **self._state}
        self._inputs = {name: self._guarded_copy(x) for name, x in given.items()}

    def _guarded_copy(self, array: Array) -> Array:
        copy = self._guarded(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _guarded(self, shape: Sequence[int], dtype: DType | str) -> Array:
        length = math.prod(shape) * np.dtype(dtype).itemsize
        page, inside = mmap.PAGESIZE, length + -length % mmap.PAGESIZE
        memory = np.frombuffer(private_pages(inside + 2 * page), np.uint8)
        memory.fill(0xFF)
        for start in (0, page + inside):
            protect(memory.data[start : start + page], executable=False)
        return np.ndarray(shape, dtype, memory, page + (inside - length) * self._tight_end)

    def _new_output(self, shape: Sequence[int], dtype: DType) -> Array:
        return self._guarded(shape, dtype)

    def _end(self) -> None:
        for name, buffer in self._state.items() if self._request.in_place else ():
            buffer[...] = self._inputs[name]
        super()._end()

    def serve(self) -> bool:
        registers = self.registers
        if registers[STATUS] != Status.PLACE:
            return super().serve()
        at = registers[COUNTER] * WORDS
        _, result, base, offset, length, _ = self._loaded.header.table.cast("i")[at : at + WORDS]
        array = self._held[result] = self._guarded([registers[length]], "u1")
        registers[result] = array.ctypes.data
        if base == WEIGHTS:
            ctypes.memmove(registers[result], registers[base] + registers[offset], array.size)
        return False
