"""Microkernels for weights that are quantized in blocks of depth, laid out as `BlockFormat` says.

In integers, the activations are quantized in the same blocks. A block's sum is then exact, and is
scaled and added to the total in float32. Otherwise the weights are dequantized as they are used.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from onnxkiln.compiler.llvm.code import Code, Variable
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.dense import Step
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE, WORD, Tile
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import BlockFormat

# The sum of such a block is still exact as a float32.
LONGEST_BLOCK = 512
# In bytes: far enough to cover the latency of memory.
PREFETCH_DISTANCE = 64 * CACHE_LINE
# Loops over a block are unrolled this far. So many products of nibbles still add up in 16 bits.
UNROLLED = 32


class _Block(NamedTuple):
    """One block of a panel. Each method reads a vector of columns, from `column` on."""

    form: BlockFormat
    width: int
    address: Value

    def levels(self, word: Value, column: int) -> Value:
        return self._load(Memory(self.address, INT32), word * self.width + column)

    def scales(self, column: int) -> Value:
        start = self.address + self.form.scales_at * self.width
        return self._load(Memory(start, self.form.scales), column).to(FLOAT32)

    def zeros(self, column: int) -> Value:
        if self.form.zeros is None:
            return self.address.code.constant(self.form.middle, FLOAT32)
        start = self.address + self.form.zeros_at * self.width
        return self._load(Memory(start, self.form.zeros), column).to(FLOAT32)

    def _load(self, memory: Memory, index: Value | int) -> Value:
        return memory.load(index, self.address.code.isa.lanes)

    def prefetch(self, address: Value) -> None:
        for line in range(0, self.form.block_bytes * self.width, CACHE_LINE):
            Memory(address + line).prefetch()


def _block(form: BlockFormat, width: int, panel: Value, number: Value) -> _Block:
    return _Block(form, width, panel + (number * form.block_bytes + WORD) * width)


def _dequantized(
    form: BlockFormat, width: int, panel: Value, first: Value, count: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """Loops over `count` blocks. Yields the depth into them, and the panel's weights there."""
    code, lanes = panel.code, panel.code.isa.lanes
    columns = range(0, width, lanes)
    with code.loop(count) as number:
        block = _block(form, width, panel, first + number)
        block.prefetch(block.address + PREFETCH_DISTANCE)
        scales = [block.scales(n) * Memory(panel, FLOAT32).load(n, lanes) for n in columns]
        offsets = [-block.zeros(n) * scale for n, scale in zip(columns, scales, strict=True)]
        with code.loop(form.block // form.per_word) as row:
            words = [block.levels(row, column) for column in columns]
            for place in range(form.per_word):
                levels = [(word >> place * form.bits) & (2**form.bits - 1) for word in words]
                floats = [level.to(FLOAT32) for level in levels]
                depth = number * form.block + row * form.per_word + place
                yield depth, [*map(Value.fma, floats, scales, offsets)]


def dequantize(
    form: BlockFormat, width: int, panel: Value, first: Value, count: Value, floats: Memory
) -> None:
    """Write `[depth, width]` floats, from `count` blocks of a panel."""
    for depth, weights in _dequantized(form, width, panel, first, count):
        for vector, weight in enumerate(weights):
            floats.store(depth * width + vector * weight.lanes, weight)


def multiply_row(
    form: BlockFormat, width: int, panel: Value, first: Value, count: Value, row: Memory
) -> list[Value]:
    """The same sums as `dequantize` and a float32 tile give for one row, with no weight stored."""
    code, lanes = panel.code, panel.code.isa.lanes
    step = code.isa.microkernel(Operands.F32).step
    totals = [code.variable(code.constant(0, FLOAT32), lanes) for _ in range(width // lanes)]
    for depth, weights in _dequantized(form, width, panel, first, count):
        for weight, total in zip(weights, totals, strict=True):
            total.set(step(total.get(), row[depth], weight))
    return [total.get() for total in totals]


@dataclass(frozen=True)
class BlockMicrokernel(ABC):
    """An instruction set's entry for `QuantizedRows` times blocks. Its step is a whole block."""

    vectors: ClassVar[int] = 2  # The width of its panels.
    rows: int

    def tile(self, form: BlockFormat) -> Tile:
        return _BlockTile(self.rows, self.vectors, form, self)

    @abstractmethod
    def block_sums(self, block: _Block, records: Sequence[Memory]) -> list[list[Variable]]:
        """For each row and vector of columns, the sum of `(level - middle) * activation`."""


@dataclass(frozen=True)
class ByteDots(BlockMicrokernel):
    """Uses an instruction that adds four products of bytes to each lane."""

    step: Step  # Its left operand is the weights.
    signed: bool  # Whether the instruction takes them as int8, and not as uint8.

    def block_sums(self, block: _Block, records: Sequence[Memory]) -> list[list[Variable]]:
        form, code = block.form, block.address.code
        # Flipping the top bit of an 8-bit level subtracts the middle from it, and makes it int8.
        centred = self.signed and form.bits == 8
        sums = _initial_sums(block, records, centred)

        def unpack(words: Value, place: int) -> Value:
            if form.bits < 8:
                return _nibbles(form, words, place * form.bits)
            return words ^ -0x7F7F7F80 if centred else words

        for first in code.turns(form.block, UNROLLED):
            for row, vector, levels, activations in _terms(block, records, first, unpack):
                sums[row][vector].set(self.step(sums[row][vector].get(), levels, activations))
        return sums


@dataclass(frozen=True)
class NibbleProducts(BlockMicrokernel):
    """Adds products in 16 bits. Whole bytes would overflow that, so they go a nibble at a time."""

    # Multiplies the nibbles of one vector of words by the signed bytes of another, giving int16.
    short_products: Callable[[Value, Value], Value]
    # Adds up the int16 values that came from each word, and multiplies that by a factor.
    lane_sums: Callable[[Value, int], Value]

    def block_sums(self, block: _Block, records: Sequence[Memory]) -> list[list[Variable]]:
        form, code = block.form, block.address.code
        sums = _initial_sums(block, records, centred=False)
        for first in code.turns(form.block, UNROLLED):
            for shift in (0, 4) if form.bits == 8 else (0,):

                def unpack(words: Value, place: int, shift: int = shift) -> Value:
                    return _nibbles(form, words, shift + place * form.bits)

                partial: dict[tuple[int, int], Value] = {}
                for row, vector, levels, activations in _terms(block, records, first, unpack):
                    term = self.short_products(levels, activations)
                    partial[row, vector] = term + partial.get((row, vector), 0)
                for (row, vector), shorts in partial.items():
                    total = sums[row][vector]
                    total.set(total.get() + self.lane_sums(shorts, 1 << shift))
        return sums


def _initial_sums(block: _Block, records: Sequence[Memory], centred: bool) -> list[list[Variable]]:
    """Unless the levels get centred, each row starts from its activations' sum times `-middle`."""
    code, at = block.address.code, block.form.block // WORD + 1
    offsets = [code.constant(0, INT32) if centred else record[at] for record in records]
    vectors = range(block.width // code.isa.lanes)
    return [[code.variable(offset, code.isa.lanes) for _ in vectors] for offset in offsets]


def _nibbles(form: BlockFormat, words: Value, shift: int) -> Value:
    """One level of each byte, or half of an 8-bit one."""
    return (words >> shift) & (0x01010101 * ((1 << min(form.bits, 4)) - 1))


def _terms(
    block: _Block, records: Sequence[Memory], first: Value, unpack: Callable[[Value, int], Value]
) -> Iterator[tuple[int, int, Value, Value]]:
    """Yields a row, a vector of columns, four levels in each lane, and their four activations.

    These cover `UNROLLED` weights from `first` on. `unpack` takes one place of every byte.
    """
    form, lanes = block.form, block.address.code.isa.lanes
    for word in range(min(form.block, UNROLLED) // form.per_word):
        packed = [
            block.levels(first // form.per_word + word, column)
            for column in range(0, block.width, lanes)
        ]
        for place in range(form.per_byte):
            levels = [unpack(words, place) for words in packed]
            for row, record in enumerate(records):
                four = record[first // WORD + (word * form.per_byte + place)].spread(lanes)
                for vector, each in enumerate(levels):
                    yield row, vector, each, four


@dataclass(frozen=True)
class _BlockTile(Tile):
    form: BlockFormat
    microkernel: BlockMicrokernel

    @property
    def name(self) -> str:
        return f"tile_{'_'.join(map(str, self.form))}_{self.rows}x{self.vectors}"

    def multiply(self, code: Code, height: int) -> None:
        _, rows, _, _, blocks, _, panel, sums, _, ahead, ahead_step = code.parameters
        form, lanes = self.form, code.isa.lanes
        width = self.vectors * lanes
        columns, starts = range(0, width, lanes), [Memory(rows)[row] for row in range(height)]
        zero = code.constant(0, FLOAT32)
        totals = [[code.variable(zero, lanes) for _ in columns] for _ in starts]
        with code.loop(blocks) as number:
            block = _block(form, width, panel, number)
            if height > 1:  # One row is faster with the hardware's prefetcher alone.
                block.prefetch(ahead + number * ahead_step)
            records = [Memory(start, INT32).at(number * form.activation_words) for start in starts]
            exact = self.microkernel.block_sums(block, records)
            for vector, column in enumerate(columns):
                scale = block.scales(column)
                shift = block.zeros(column).fma(1 / form.middle, -1)
                for record, found, total in zip(records, exact, totals, strict=True):
                    step, offset = (record[form.block // WORD + n] for n in (0, 1))
                    term = found[vector].get().to(FLOAT32)
                    if form.zeros is not None:
                        term = shift.fma(offset.to(FLOAT32), term)
                    factor = scale * step.bits_as(FLOAT32)
                    total[vector].set(term.fma(factor, total[vector].get()))
        for row, total in enumerate(totals):
            for column, variable in zip(columns, total, strict=True):
                factor = Memory(panel, FLOAT32).load(column, lanes)
                Memory(sums, FLOAT32).store(row * width + column, variable.get() * factor)
