"""Repeats a small run on new inputs of the same shapes, with one call into native code.

For a tree ensemble or a linear model on one row, most of an ordinary run is Python: above all the
suspension that asks for the outputs. Where their shapes follow from those of the inputs, they can
be made beforehand.
"""

import ctypes
from collections.abc import Mapping

import numpy as np

from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array
from onnxkiln.engine.frame import Frame
from onnxkiln.engine.image import Loaded
from onnxkiln.engine.objects import Codec
from onnxkiln.engine.plan import ALONE, COUNTER, FAULT, SUSPENDED
from onnxkiln.engine.pool import Pool

MOST_OUTPUT_BYTES = 64 << 10  # Beside a larger run, the saving is nothing.
_NO_BUFFERS: Mapping[str, Array] = {}


class Rerun:
    """Made from a frame whose run has just ended, and valid for that frame only."""

    def __init__(
        self, loaded: Loaded, frame: Frame, pool: Pool, request: Request, threads: int, budget: int
    ) -> None:
        entry, given = frame.entry, request.inputs
        self._objects, self._names, self._last = loaded.objects, entry.outputs, entry.end - 1
        if loaded.objects:
            given = Codec(loaded.objects, _NO_BUFFERS).encode_inputs(given)
        self._inputs = [
            (name, given[name].shape, register)
            for register, name in enumerate(entry.inputs, entry.first_register)
        ]
        registers = {name: register for name, *_, register in loaded.host_calls[0]["arrays"]}
        # Objects are made from the plan's outputs, and the others are the answer as they are.
        self._outputs = [
            (name, frame.outputs[name].shape, frame.outputs[name].dtype, registers[name])
            for name in (registers if loaded.objects else entry.outputs)
        ]
        self._registers, self._pool, self._setting = frame.registers, pool, (threads, pool.address)
        table, frames = loaded.table_without_outputs.ctypes.data, frame.address + 8 * ALONE
        arguments = table, frames, 1, threads, budget, pool.address, frame.scratch
        self._arguments = tuple(map(ctypes.c_int64, arguments))

    def run(self, request: Request, threads: int) -> dict[str, Array] | None:
        """None if the run turns out to be of another kind. It must then start again."""
        registers, pool, given, codec = self._registers, self._pool, request.inputs, None
        if (threads, pool.address) != self._setting:
            return None
        if self._objects:
            codec = Codec(self._objects, _NO_BUFFERS)
            given = codec.encode_inputs(given)
        for name, shape, register in self._inputs:
            if (array := given[name]).shape != shape:
                return None
            registers[register] = id(array)
        outputs = {}
        for name, shape, dtype, register in self._outputs:
            outputs[name] = array = np.empty(shape, dtype)
            registers[register] = id(array)
        registers[COUNTER] = registers[SUSPENDED] = registers[FAULT] = 0
        while not registers[SUSPENDED]:
            pool.walk(*self._arguments)
        if registers[COUNTER] != self._last or registers[FAULT]:
            return None
        if codec:
            return {n: codec.decode_output(n, outputs) for n in request.outputs or self._names}
        return {name: outputs[name] for name in request.outputs} if request.outputs else outputs
