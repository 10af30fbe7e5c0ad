"""Microkernels for weights that are quantized in blocks of depth, laid out as `BlockFormat` says.

In integers, the activations are quantized in the same blocks. A block's sum is then exact, and is
scaled and added to the total in float32. Otherwise the weights are dequantized as they are used.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm.code import Code, Variable
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.dense import Step
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE, WORD, Tile
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT16, INT32, UINT16
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import BlockFormat

# The sum of such a block is still exact as a float32.
LONGEST_BLOCK = 512
# In bytes: far enough to cover the latency of memory.
PREFETCH_DISTANCE = 64 * CACHE_LINE
_ONE_ROW_DISTANCE = 16 * CACHE_LINE
# Loops over a block are unrolled this far. So many products of nibbles still add up in 16 bits.
UNROLLED = 32
_SPARE_REGISTERS = 4  # For weights, activations and a mask.

# Takes from words of weights the levels that are so many bits up.
_Unpack = Callable[[Value, int], Value]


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

    def prefetch(self, address: Value, level: int = 2) -> None:
        for line in range(0, self.form.block_bytes * self.width, CACHE_LINE):
            Memory(address + line).prefetch(level=level)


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
    activations: DType  # The type in which the rows' 8-bit levels are stored.

    def tile(self, form: BlockFormat) -> Tile:
        return _BlockTile(self.rows, self.vectors, form, self)

    def row_tile(self, form: BlockFormat, panels: int) -> Tile:
        """For one row and several panels, `stride` bytes apart. Its sums are `[panel, column]`."""
        return _BlockTile(1, self.vectors, form, self, panels)

    @abstractmethod
    def block_sums(self, block: _Block, records: Sequence[Memory]) -> list[list[Variable]]:
        """For each row and vector of columns, the sum of `(level - middle) * activation`."""

    def _offset(self, block: _Block, record: Memory) -> Value:
        """The sum of a row's activations, times `-middle`."""
        return record[block.form.level_words(self.activations) + 1]

    def _terms(
        self, block: _Block, records: Sequence[Memory], first: Value, unpack: _Unpack
    ) -> Iterator[tuple[int, int, Value, Value]]:
        """Yields a row, a vector of columns, a word of levels in each lane, and their activations.

        These cover `UNROLLED` weights from `first` on.
        """
        form, lanes = block.form, block.address.code.isa.lanes
        together = WORD // self.activations.itemsize
        places, columns = form.per_word // together, range(0, block.width, lanes)
        for word in range(min(form.block, UNROLLED) // form.per_word):
            for place in range(places):
                # Loading the words again costs less than the registers that would keep them.
                packed = (block.levels(first // form.per_word + word, at) for at in columns)
                levels = [unpack(words, place * form.bits) for words in packed]
                for row, record in enumerate(records):
                    activations = record[first // together + (word * places + place)].spread(lanes)
                    for vector, each in enumerate(levels):
                        yield row, vector, each, activations


@dataclass(frozen=True)
class Dots(BlockMicrokernel):
    """Uses a step that adds four products of bytes, or two of int16, to each lane."""

    step: Step  # Its left operand is the weights.
    signed: bool = False  # Whether it takes their bytes as int8, and not as uint8.

    def block_sums(self, block: _Block, records: Sequence[Memory]) -> list[list[Variable]]:
        form, code = block.form, block.address.code
        # Flipping the top bit of an 8-bit level subtracts the middle from it, and makes it int8.
        centred = self.signed and form.bits == 8
        starts = [code.constant(0, INT32) if centred else self._offset(block, r) for r in records]
        sums = [[code.variable(x, code.isa.lanes) for _ in range(self.vectors)] for x in starts]

        def unpack(words: Value, shift: int) -> Value:
            if self.activations == INT16:
                halves = words.bits_as(UINT16) >> shift
                return (halves & ((1 << form.bits) - 1)).bits_as(INT32)
            if form.bits < 8:
                return _nibbles(form, words, shift)
            return words ^ -0x7F7F7F80 if centred else words

        for first in code.turns(form.block, UNROLLED):
            for row, vector, levels, activations in self._terms(block, records, first, unpack):
                total = sums[row][vector]
                total.set(code.isa.pinned(self.step(total.get(), levels, activations)))
        return sums


@dataclass(frozen=True)
class NibbleProducts(BlockMicrokernel):
    """Adds products in 16 bits. Whole bytes would overflow that, so they go a nibble at a time."""

    # Multiplies the nibbles of one vector by the signed bytes of another, and adds to int16 sums.
    step: Callable[[Value | None, Value, Value], Value]
    # Adds up the int16 values that came from each word, and multiplies that by a factor.
    lane_sums: Callable[[Value, int], Value]

    def block_sums(self, block: _Block, records: Sequence[Memory]) -> list[list[Variable]]:
        form, code = block.form, block.address.code
        zero = code.constant(0, INT32)
        sums = [[code.variable(zero, code.isa.lanes) for _ in range(self.vectors)] for _ in records]
        for first in code.turns(form.block, UNROLLED):
            for half in (0, 4) if form.bits == 8 else (0,):

                def unpack(words: Value, shift: int, half: int = half) -> Value:
                    return _nibbles(form, words, half + shift)

                partial: dict[tuple[int, int], Value] = {}
                for row, vector, levels, activations in self._terms(block, records, first, unpack):
                    earlier = partial.get((row, vector))
                    partial[row, vector] = code.isa.pinned(self.step(earlier, levels, activations))
                for (row, vector), shorts in partial.items():
                    total = sums[row][vector]
                    total.set(total.get() + self.lane_sums(shorts, 1 << half))
        for record, row_sums in zip(records, sums, strict=True):
            for total in row_sums:
                total.set(total.get() + self._offset(block, record))
        return sums


def _nibbles(form: BlockFormat, words: Value, shift: int) -> Value:
    """One level of each byte, or half of an 8-bit one."""
    return (words >> shift) & (0x01010101 * ((1 << min(form.bits, 4)) - 1))


@dataclass(frozen=True)
class _BlockTile(Tile):
    form: BlockFormat
    microkernel: BlockMicrokernel
    panels: int = 1

    @property
    def name(self) -> str:
        return f"tile_{'_'.join(map(str, self.form))}_{self.rows}x{self.vectors}x{self.panels}"

    def multiply(self, code: Code, height: int) -> None:
        _, rows, _, _, blocks, stride, first_panel, sums, _, ahead, ahead_step = code.parameters
        form, lanes = self.form, code.isa.lanes
        width, tail = self.vectors * lanes, form.level_words(self.microkernel.activations)
        columns, starts = range(0, width, lanes), [Memory(rows)[row] for row in range(height)]
        panels = [first_panel + stride * number for number in range(self.panels)]
        results, zeros = Memory(sums, FLOAT32), code.constant(0, FLOAT32).spread(lanes)
        # Each sum needs an integer and a float register. If there are too few, floats stay in L1.
        spills = 2 * height * self.vectors + _SPARE_REGISTERS > code.isa.registers
        places = [
            [row * width + column for column in columns] for row in range(len(panels) * height)
        ]
        totals = [
            [_Stored(results.at(at), zeros) if spills else code.variable(zeros) for at in row]
            for row in places
        ]
        with code.loop(blocks) as number:
            if height > 1:
                with code.loop(ahead_step, step=CACHE_LINE) as line:
                    Memory(ahead + number * ahead_step + line).prefetch()
            records = [Memory(start, INT32).at(number * (tail + 2)) for start in starts]
            for index, panel in enumerate(panels):
                block = _block(form, width, panel, number)
                if height == 1 and code.isa.prefetches_for_one_row:
                    block.prefetch(block.address + _ONE_ROW_DISTANCE, level=1)
                self._add_block(block, records, totals[index * height :][:height])
        for row, row_totals in enumerate(totals):
            for column, total in zip(columns, row_totals, strict=True):
                factor = Memory(panels[row // height], FLOAT32).load(column, lanes)
                results.store(row * width + column, total.get() * factor)

    def _add_block(
        self,
        block: _Block,
        records: Sequence[Memory],
        totals: Sequence[Sequence["Variable | _Stored"]],
    ) -> None:
        form, columns = self.form, range(0, block.width, block.address.code.isa.lanes)
        tail = form.level_words(self.microkernel.activations)
        exact = self.microkernel.block_sums(block, records)
        scales = [block.scales(column) for column in columns]
        shifts = [block.zeros(column).fma(1 / form.middle, -1) for column in columns]
        for record, row_sums, row_totals in zip(records, exact, totals, strict=True):
            step, offset = record[tail].bits_as(FLOAT32), record[tail + 1]
            for vector, total in enumerate(row_totals):
                term = row_sums[vector].get().to(FLOAT32)
                if form.zeros is not None:
                    term = shifts[vector].fma(offset.to(FLOAT32), term)
                total.set(term.fma(scales[vector] * step, total.get()))


class _Stored:
    """Like a `Variable`, but in memory."""

    def __init__(self, memory: Memory, initial: Value) -> None:
        self._memory, self._lanes = memory, initial.lanes
        self.set(initial)

    def get(self) -> Value:
        return self._memory.load(0, self._lanes)

    def set(self, value: Value) -> None:
        self._memory.store(0, value)
