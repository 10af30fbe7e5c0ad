"""Turns a few blocks of compact weights into a float32 panel, just before a product reads it."""

from onnxkiln.compiler.kernels.tile import CACHE_LINE, WORD
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32
from onnxkiln.compiler.tensor.operations import Compact

# In bytes: far enough to cover the latency of memory at the pace of this loop.
_AHEAD = 64 * CACHE_LINE


def widen(code: Code, form: Compact, width: int, start: Value, count: Value, panel: Memory) -> None:
    """Write `[depth, width]` floats to `panel`, from `count` blocks at the address `start`."""
    lanes = code.isa.lanes
    with code.loop(count) as number, code.loop(width, step=lanes) as column:
        block = Memory(start, INT32).at(number * (form.words * width) + column)
        zero, scale = (block.load(row * width, lanes).bits_as(FLOAT32) for row in (0, 1))
        floats = panel.at(number * (form.block * width) + column)
        for start_of_row in (0, width):
            block.prefetch(start_of_row + _AHEAD // WORD)
        with code.loop(form.block // form.per_word) as row:
            block.prefetch((row + 2) * width + _AHEAD // WORD)
            word = block.load((row + 2) * width, lanes)
            for place in range(form.per_word):
                level = (word >> (place * form.bits)) & (2**form.bits - 1)
                weight = (level.to(FLOAT32) - zero) * scale
                floats.store((row * form.per_word + place) * width, weight)
