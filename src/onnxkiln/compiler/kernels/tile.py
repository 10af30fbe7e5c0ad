"""The innermost function of every product: a few rows times one panel, with the sums in registers.

Each sum adds its terms in one fixed order, whatever the tile's height. A row's result therefore
does not depend on the rows around it, or on how threads share the work.
"""

from typing import NamedTuple

from onnxkiln.compiler.llvm import dots
from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number

WORD = 4
CACHE_LINE = 64


class TileCall(NamedTuple):
    height: Number  # How many of the tile's rows exist.
    rows: Number  # The address of `[tap, tile row]` addresses in the left operand.
    taps: Number
    skip: Number  # Bytes to add to each of those addresses.
    depth: Number  # Words to read from each,
    stride: Number  # which lie this many bytes apart.
    panel: Number  # The address of `[tap, depth, width]` words of the right operand.
    sums: Number  # The address of `[tile row, width]` results,
    resume: Number  # which are added to if this is 1.
    ahead: Number  # An address to prefetch from,
    ahead_step: Number  # and how many bytes to go on by for each word of depth.


class Tile(NamedTuple):
    kind: str
    rows: int
    vectors: int

    @property
    def name(self) -> str:
        return f"tile_{self.kind}_{self.rows}x{self.vectors}"

    def function(self, isa: Isa) -> Function:
        code = Code(isa, len(TileCall._fields))
        for height in code.cases(code.parameters[0], range(1, self.rows + 1)):
            _multiply(code, self, height)
        return code.finish()


def prefetch_reach(isa: Isa, vectors: int) -> int:
    """How many bytes a tile can prefetch for each word of depth: half of what it reads."""
    return max(CACHE_LINE, vectors * isa.lanes * WORD // 2)


def _multiply(code: Code, tile: Tile, height: int) -> None:
    _, rows, taps, skip, depth, stride, panel, sums, resume, ahead, ahead_step = code.parameters
    lanes, word = code.isa.lanes, dots.word_type(tile.kind)
    vector_bytes = lanes * dots.weight_bytes(tile.kind)
    results = Memory(sums, dots.sum_type(tile.kind))
    zero = code.constant(0, results.dtype)
    totals = [code.variable(zero, lanes) for _ in range(height * tile.vectors)]

    right, coming = code.variable(panel), code.variable(ahead)
    with code.loop(taps) as tap:
        starts = [Memory(rows).at(tap * tile.rows)[row] + skip for row in range(height)]
        with code.loop(depth * stride, step=stride) as offset:
            columns = [
                dots.load_weights(tile.kind, right.get() + vector * vector_bytes)
                for vector in range(tile.vectors)
            ]
            # The hardware's prefetcher serves one row better by itself.
            reach = prefetch_reach(code.isa, tile.vectors) if height > 1 else 0
            for line in range(0, reach, CACHE_LINE):
                Memory(coming.get() + line).prefetch()
            for row, start in enumerate(starts):
                left = Memory(start + offset, word)[0].spread(lanes)
                for total, column in zip(totals[row * tile.vectors :], columns, strict=False):
                    total.set(dots.dot(tile.kind, total.get(), left, column))
            right.set(right.get() + tile.vectors * vector_bytes)
            coming.set(coming.get() + ahead_step)

    # Adding last, not first, keeps the chains of rounding errors short.
    with code.when(resume > 0):
        for place, total in enumerate(totals):
            total.set(total.get() + results.load(place * lanes, lanes))
    for place, total in enumerate(totals):
        results.store(place * lanes, total.get())
