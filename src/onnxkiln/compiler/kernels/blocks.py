"""Products with weights that are quantized in blocks of depth, laid out as `BlockFormat` says.

In integers, the activations are quantized in the same blocks. A block's sum is then exact, and is
scaled and added to the total in float32. Otherwise the weights are dequantized as they are used.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.kernels.tile import CACHE_LINE, WORD, TileCall
from onnxkiln.compiler.llvm import dots
from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.operators import across_each
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT32, Op
from onnxkiln.compiler.tensor.operations import BlockFormat, QuantizedRows

# The sum of such a block is still exact as a float32.
LONGEST_BLOCK = 512
# In bytes: far enough to cover the latency of memory.
PREFETCH_DISTANCE = 64 * CACHE_LINE
# Code is written out for this many weights at a time. Their nibbles' products fit in 16 bits.
_UNROLLED = 32
# Keeps a block of zeros from dividing by zero.
_SMALLEST_PEAK = 1e-30


def quantize_kernel(isa: Isa, quantized: QuantizedRows, element: Statement) -> Kernel:
    """`element` loops over the rows and the depth, and its body is a plain value."""
    code, form, lanes = KernelCode(isa), quantized.form, isa.lanes
    (row, column), (rows, depth) = element.loops, element.extents
    blocks, vectors = code.size(quantized.shape[-2]), form.block // lanes
    # Blocks go as many at a time as there are lanes, so that their reductions are one vector.
    partial, inverses = Memory(code.scratch, INT32), Memory(code.scratch, FLOAT32).at(lanes**2)
    floats = inverses.at(lanes)

    def reduced(op: Op) -> Value:
        return across_each(op, [partial.load(block * lanes, lanes) for block in range(lanes)])

    with code.loop(code.end, code.first) as number:
        emitter = Emitter(code).nested({row: number})
        emitter.hoist(element.body, column)
        with code.loop(blocks, step=lanes) as first:
            count = (blocks - first).min(lanes)
            records = code.memory(quantized).at((number * blocks + first) * form.activation_words)
            with code.loop(count) as block:
                # As integers, the magnitudes of floats keep their order, and NaN is the greatest.
                peak = code.constant(_SMALLEST_PEAK, FLOAT32).bits_as(INT32)
                values = floats.at(block * form.block)
                with code.loop(vectors) as vector:
                    inner = emitter.vectors(column, lanes, (first + block) * vectors + vector)
                    values.store(vector * lanes, inner.run(element.body).spread(lanes))
                if quantized.rotated:
                    _rotate(values, form.block)
                for start in range(0, form.block, lanes):
                    peak = peak.max(abs(values.load(start, lanes)).bits_as(INT32))
                partial.store(block * lanes, peak)
            peaks = reduced(Op.MAX).bits_as(FLOAT32)
            inverses.store(0, 127 / peaks)
            with code.loop(count) as block:
                record = Memory(records.at(block * form.activation_words).address, INT8)
                total = _round(form, floats.at(block * form.block), inverses[block], record)
                partial.store(block * lanes, total)
            offsets = reduced(Op.ADD) * -form.middle
            partial.store(0, (peaks * (1 / 127)).bits_as(INT32))
            partial.store(lanes, offsets)
            with code.loop(count) as block:
                tail = records.at(block * form.activation_words + form.block // WORD)
                tail[0], tail[1] = partial[block], partial[block + lanes]
    each_element, each_row = cost(element.body, column)
    return code.kernel("quantize", rows, rows * (depth * (each_element + 10) + each_row) // 16)


def _rotate(floats: Memory, count: int) -> None:
    """The fast Walsh-Hadamard transform, in place."""
    code, lanes = floats.address.code, floats.address.code.isa.lanes
    vectors = [floats.load(first, lanes) for first in range(0, count, lanes)]
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        signs = code.numbers([-1 if lane & bit else 1 for lane in range(lanes)], FLOAT32)
        partners = [lane ^ bit for lane in range(lanes)]
        vectors = [vector.fma(signs, vector.shuffle(vector, partners)) for vector in vectors]
    for bit in (1 << power for power in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[n ^ bit] - vector if n & bit else vectors[n ^ bit] + vector
            for n, vector in enumerate(vectors)
        ]
    for number, vector in enumerate(vectors):
        floats.store(number * lanes, vector)


def _round(form: BlockFormat, floats: Memory, inverse: Value, levels: Memory) -> Value:
    """Write the levels of one block. The lanes of the result add up to their sum."""
    code, lanes = inverse.code, inverse.code.isa.lanes
    span = max(lanes, form.per_word)
    # Masking a word of weights leaves one weight of each byte. Their activations go side by side.
    order = [
        word + byte * form.per_byte + place
        for word in range(0, span, form.per_word)
        for place in range(form.per_byte)
        for byte in range(WORD)
    ]
    total = code.variable(code.constant(0, INT32), lanes)
    for part in code.turns(form.block, _UNROLLED):
        for first in range(0, min(form.block, _UNROLLED), span):
            whole = (floats.load(part + first, span) * inverse).intrinsic("rint").to(INT32)
            for lane in range(0, span, lanes):
                total.set(total.get() + whole.shuffle(whole, range(lane, lane + lanes)))
            narrow = whole.to(INT8)
            levels.store(part + first, narrow.shuffle(narrow, order))
    return total.get()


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
    """The sums that a tile gives for one row after `dequantize`, with no weight stored."""
    code, lanes = panel.code, panel.code.isa.lanes
    totals = [code.variable(code.constant(0, FLOAT32), lanes) for _ in range(width // lanes)]
    for depth, weights in _dequantized(form, width, panel, first, count):
        for weight, total in zip(weights, totals, strict=True):
            total.set(row[depth].fma(weight, total.get()))
    return [total.get() for total in totals]


class IntegerTile(NamedTuple):
    """A product's innermost function, whose rows are `QuantizedRows` and whose depth is blocks."""

    form: BlockFormat
    rows: int
    vectors: int

    @property
    def name(self) -> str:
        return f"tile_{'_'.join(map(str, self.form))}_{self.rows}x{self.vectors}"

    def function(self, isa: Isa) -> Function:
        code = Code(isa, len(TileCall._fields))
        for height in code.cases(code.parameters[0], range(1, self.rows + 1)):
            self._multiply(code, height)
        return code.finish()

    def _multiply(self, code: Code, height: int) -> None:
        _, rows, _, _, blocks, _, panel, sums, _, ahead, ahead_step = code.parameters
        form, lanes = self.form, code.isa.lanes
        width = self.vectors * lanes
        columns, starts = range(0, width, lanes), [Memory(rows)[row] for row in range(height)]
        zero = code.constant(0, FLOAT32)
        totals = [[code.variable(zero, lanes) for _ in columns] for _ in starts]
        with code.loop(blocks) as number:
            block = _block(form, width, panel, number)
            if height > 1:  # The hardware's prefetcher serves one row better by itself.
                block.prefetch(ahead + number * ahead_step)
            records = [Memory(start, INT32).at(number * form.activation_words) for start in starts]
            exact = _block_sums(block, records)
            for vector, column in enumerate(columns):
                scale = block.scales(column)
                shift = block.zeros(column).fma(1 / form.middle, -1)
                for record, found, total in zip(records, exact, totals, strict=True):
                    step, offset = (record[form.block // WORD + n] for n in (0, 1))
                    term = found[vector].to(FLOAT32)
                    if form.zeros is not None:
                        term = shift.fma(offset.to(FLOAT32), term)
                    factor = scale * step.bits_as(FLOAT32)
                    total[vector].set(term.fma(factor, total[vector].get()))
        for row, total in enumerate(totals):
            for column, variable in zip(columns, total, strict=True):
                factor = Memory(panel, FLOAT32).load(column, lanes)
                Memory(sums, FLOAT32).store(row * width + column, variable.get() * factor)


def _block_sums(block: _Block, records: Sequence[Memory]) -> list[list[Value]]:
    """For each row and vector of columns, the sum of `(level - middle) * activation`."""
    form, code = block.form, block.address.code
    lanes, unrolled = code.isa.lanes, min(form.block, _UNROLLED)
    whole_bytes = form.bits == 8 and dots.has_byte_dot(code.isa)
    # Arm multiplies signed bytes. Flipping a level's top bit takes the middle off it.
    centred = whole_bytes and code.isa.is_arm
    columns = range(0, block.width, lanes)
    offsets = [
        code.constant(0, INT32) if centred else row[form.block // WORD + 1] for row in records
    ]
    sums = [[code.variable(offset, lanes) for _ in columns] for offset in offsets]

    def terms(first: Value, shift: int) -> Iterator[tuple[int, int, Value, Value]]:
        """A row, a vector, and four levels in each lane with the four activations for them."""
        mask = 0x01010101 * (2 ** min(form.bits, 4) - 1)
        for word in range(unrolled // form.per_word):
            packed = [block.levels(first // form.per_word + word, column) for column in columns]
            for place in range(form.per_byte):
                if whole_bytes:
                    levels = [each ^ -0x7F7F7F80 if centred else each for each in packed]
                else:
                    levels = [(each >> (shift + place * form.bits)) & mask for each in packed]
                for row, record in enumerate(records):
                    four = record[first // WORD + (word * form.per_byte + place)].spread(lanes)
                    for vector, each in enumerate(levels):
                        yield row, vector, each, four

    for first in code.turns(form.block, unrolled):
        if dots.has_byte_dot(code.isa):
            for row, vector, levels, four in terms(first, 0):
                sums[row][vector].set(dots.dot("int8", sums[row][vector].get(), levels, four))
            continue
        # Products of whole bytes would saturate 16 bits, so 8-bit levels go a nibble at a time.
        for shift in (0, 4) if form.bits == 8 else (0,):
            partial: dict[tuple[int, int], Value] = {}
            for row, vector, levels, four in terms(first, shift):
                term = dots.short_products(levels, four)
                partial[row, vector] = term + partial.get((row, vector), 0)
            for (row, vector), shorts in partial.items():
                sums[row][vector].set(sums[row][vector].get() + dots.lane_sums(shorts, 1 << shift))
    return [[variable.get() for variable in row] for row in sums]
