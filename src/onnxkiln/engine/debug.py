"""The frame that `ONNXKILN_DEBUG=1` selects, in which a stray read or write cannot go unseen.

Every input, weight, inner tensor and output gets memory of its own, filled with NaN, between two
pages that fault when touched. Runs take turns at which end lies right against its page.
"""

import ctypes
import dataclasses
import math
import mmap
from collections.abc import Sequence

import numpy as np

from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array, DType
from onnxkiln.base.system import private_pages, protect
from onnxkiln.engine.frame import Frame
from onnxkiln.engine.image import Loaded
from onnxkiln.engine.plan import WEIGHTS, Op


class GuardedFrame(Frame):
    def __init__(self, program: Loaded) -> None:
        super().__init__(program)
        self._tight_end = False

    def _guarded(self, shape: Sequence[int], dtype: DType | str) -> Array:
        length = math.prod(shape) * np.dtype(dtype).itemsize
        page, inside = mmap.PAGESIZE, length + -length % mmap.PAGESIZE
        memory = np.frombuffer(private_pages(inside + 2 * page), np.uint8)
        memory.fill(0xFF)
        for start in (0, page + inside):
            protect(memory.data[start : start + page], executable=False)
        return np.ndarray(shape, dtype, memory, page + (inside - length) * self._tight_end)

    def begin(self, request: Request) -> None:
        self._tight_end = not self._tight_end
        arrays = {n: x for n, x in request.inputs.items() if isinstance(x, np.ndarray)}
        numeric = {n: x for n, x in arrays.items() if not x.dtype.hasobject}
        self._copies = {name: self._guarded(x.shape, x.dtype) for name, x in numeric.items()}
        for name, copy in self._copies.items():
            copy[...] = request.inputs[name]
        caches = self._program.header["stream"]["caches"] if request.in_place else ()
        self._written = {cache["input"]: request.inputs[cache["input"]] for cache in caches}
        super().begin(dataclasses.replace(request, inputs={**request.inputs, **self._copies}))

    def end(self) -> None:
        for name, buffer in self._written.items():
            buffer[...] = self._copies[name]
        super().end()

    def _new_output(self, shape: Sequence[int], dtype: str) -> Array:
        return self._guarded(shape, dtype)

    def _serve(self, op: int, operands: Sequence[int]) -> None:
        if op != Op.PLACE:
            super()._serve(op, operands)
            return
        registers, (result, base, offset, length, _) = self.registers, operands
        array = self._held[result] = self._guarded([registers[length]], "u1")
        registers[result] = array.ctypes.data
        if base == WEIGHTS:
            ctypes.memmove(registers[result], registers[base] + registers[offset], array.size)
