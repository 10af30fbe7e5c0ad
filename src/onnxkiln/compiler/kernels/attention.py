"""The attention kernel, which never stores more than a block of scores.

A unit is a few vectors of queries of one head. Everything is computed transposed, with queries
along the lanes. Keys and values are then read where they lie, and softmax needs no work across
lanes. Keys come a block at a time; each query keeps its greatest score so far, and rescales what
it has summed when that grows. Keys that a mask hides from all of a unit's queries are skipped, but
only if every operand is finite, since 0 times a NaN or an infinity is NaN.

Where the decoding kernel serves steps with few queries, the two must give the same bits. Each block
is then weighed by its own greatest score, as it is there, and merged into the sums afterwards.
"""

import math
from collections.abc import Callable, Iterator, Mapping

from onnxkiln.compiler.kernels.decoding import (
    CHUNK,
    Rows,
    join_chunks,
    merge_factors,
    rows_of,
    softmax_base,
)
from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.code import Variable
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import WORD, Tile, TileCall
from onnxkiln.compiler.llvm.operators import across_lanes
from onnxkiln.compiler.llvm.values import Number, Value, joined, transposed
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import ZeroRows
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, Expr, MathFunction, Op
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import Attention, AttentionChunks
from onnxkiln.sizes import dims

# Queries and sums of this many features fit in scratch memory.
MOST_FEATURES = 1024
# Up to this size, a sum of values times weights with their gain cannot overflow.
_LARGEST_VALUE_WITH_GAIN = 2.0**48
_MONOTONIC = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MIN, Op.MAX, Op.SELECT, MathFunction("tanh")}


class AttentionWriter:
    """Writes the kernel in float32. `attention_formats.py` has the other formats."""

    operands = Operands.F32

    def __init__(self, code: KernelCode, attention: Attention, score: Statement) -> None:
        self.code, self.attention, self.score = code, attention, score.body
        self.head, self.query, self.key = score.loops
        self.queries, self.keys = map(code.size, score.extents[1:])
        self.features, self.outputs = static([attention.sources[0].shape[-1], attention.shape[-1]])
        microkernel = code.isa.microkernel(self.operands, step_bytes=WORD)
        self.lanes, widest = code.isa.lanes, microkernel.widest.vectors
        self.tiles = {vectors: microkernel.tile(vectors) for _, vectors in microkernel.shapes}
        self.depth = self.features  # In words.
        # For the product of keys and queries: its tiles, its steps, and the bytes of one.
        self.score_tiles, self.score_steps, self.step_bytes = self.tiles, self.depth, WORD
        self.skips = self.key in self.score.symbols and _is_monotonic(self.score)
        self.vectors = dims.ceil_divide(score.extents[1], self.lanes)
        self.blocks = dims.ceil_divide(self.vectors, widest)

        # Each of these arrays has one column for every query of the unit.
        self.table = Memory(code.scratch)
        used = 16
        arrays = []
        for rows in (self.features + self.lanes, self.outputs + self.lanes, CHUNK, 1, 1, 1):
            arrays.append(Memory(code.scratch, FLOAT32).at(used))
            used += rows * widest * self.lanes
        self.transposed_queries, self.sums, self.scores, self.peaks, self.totals, self.floors = (
            arrays
        )
        self.block_sums = None
        if attention.chunks is not None:
            self.block_sums = Memory(code.scratch, FLOAT32).at(used)
            used += (self.outputs + self.lanes) * widest * self.lanes
        self.converted = Memory(code.scratch, FLOAT32).at(used)

    def kernel(self) -> Kernel:
        self._write()
        heads, queries, keys = map(expr.extent, (self.head, self.query, self.key))
        features = self.features + self.outputs
        blocks, cycles = self.blocks, self.vectors * (keys + 16) * (features // 2 + 10)
        if self.attention.chunks is not None:
            _, few, chunks, _ = self.attention.chunks.shape
            cycles = dims.choose(few, few * chunks * (features // 8 + 10), cycles)
            blocks, queries = dims.choose(few, 1, blocks), queries - few
        return self.code.kernel(
            "attention",
            heads * blocks,
            heads * cycles,
            frozenset([*self.tiles.values(), *self.score_tiles.values()]),
            flops=2 * heads * queries * keys * features,
        )

    def _write(self) -> None:
        code, chunks = self.code, self.attention.chunks
        if chunks is not None:
            with code.when(code.size(chunks.shape[1]) > 0):
                self._join(chunks)
                code.leave()
            if chunks.shape[1] == expr.extent(self.query):
                return
        blocks, vectors = code.size(self.blocks), code.size(self.vectors)
        largest_key, largest_value = (code.variable(code.constant(0, FLOAT32)) for _ in range(2))
        measured = code.variable(-1), code.variable(-1)
        with code.loop(code.end, code.first) as unit:
            self.emitter = Emitter(code).nested({self.head: unit // blocks})
            self.first = unit % blocks * vectors // blocks
            self.count = (unit % blocks + 1) * vectors // blocks - self.first
            self.width = self.count * self.lanes
            queries, keys, values = (
                rows_of(self.emitter, tensor, self.head) for tensor in self.attention.sources[:3]
            )
            # They are measured once for all the heads that share these keys and values.
            is_same = measured[0].get().equals(keys.start.address)
            with code.when(~(is_same & measured[1].get().equals(values.start.address))):
                measured[0].set(keys.start.address)
                measured[1].set(values.start.address)
                largest_value.set(self._largest(values, self.keys))
                if self.skips:
                    largest_key.set(self._largest(keys, self.keys))
            self.has_finite_values = largest_value.get() < math.inf
            has_room = largest_value.get() < _LARGEST_VALUE_WITH_GAIN
            self.gain = has_room.select(code.constant(maths.WEIGHT_GAIN, FLOAT32), 1)
            if self.skips:
                top = self.first * self.lanes
                query = self._largest(queries.at(top), (self.queries - top).min(self.width))
                # No product exceeds this. The factor 2 allows for rounding.
                self.bound = query * largest_key.get() * (2 * self.features)
                self.is_finite = (self.bound < math.inf) & self.has_finite_values
            self._start()
            with code.loop(self.keys, step=CHUNK) as block:
                first_key, end_key = self._visible(block, (block + CHUNK).min(self.keys))
                with code.when(first_key < end_key):
                    self._attend(first_key, end_key - first_key)
            with code.loop(self.count) as vector:
                self._finish(vector)

    def _largest(self, rows: Rows, count: Value) -> Value:
        """The largest magnitude at `count` positions, or NaN. Its bits are ordered like that."""
        code = self.code
        most = code.variable(code.constant(0, INT32), self.lanes)
        with code.loop(count) as position:
            for feature in range(0, rows.features, self.lanes):
                most.set(most.get().max(abs(rows.at(position).load(feature)).bits_as(INT32)))
        return across_lanes(Op.MAX, most.get()).bits_as(FLOAT32)

    def _join(self, chunks: AttentionChunks) -> None:
        """With so few queries, a unit is a head."""
        code, lanes = self.code, self.lanes
        with code.loop(code.end, code.first) as head, code.loop(self.queries) as query:
            emitter = Emitter(code).nested({self.head: head})
            row = rows_of(emitter, self.attention, self.head).at(query)
            peak, total = join_chunks(code, chunks, head, query, self.sums)
            scale = self._normalizer(self._with_sink(emitter, total, peak, gain=1))
            with code.loop(self.outputs, step=lanes) as feature:
                row.start.store(feature, self.sums.load(feature, lanes) * scale, row.mask(feature))
            self._zero_weights_if_asked(emitter, query, total)

    def _with_sink(self, emitter: Emitter, total: Value, peak: Value, gain: Number) -> Value:
        """The sink's weight comes last, so that its place in the sum never depends on the keys."""
        if self.attention.sinks is None:
            return total
        sink = self.code.memory(self.attention.sinks)[emitter.index(self.head.dim)]
        return total + maths.exp(-softmax_base(peak) + sink) * gain

    def _normalizer(self, total: Value) -> Value:
        """The factor for a query's sums. If it sees no key, they are sums of 0 times each value."""
        gives_nan = self.attention.zero_rows is ZeroRows.NONE
        return (self.keys if gives_nan else total).equals(0).select(1, 1 / total)

    def _zero_weights_if_asked(self, emitter: Emitter, query: Value, total: Value) -> None:
        """Write again, with weights of 0, a query's result that is NaN where it should not be."""
        code, which = self.code, self.attention.zero_rows
        if which is ZeroRows.NONE:
            return
        zero = code.constant(0, FLOAT32)
        with code.when(~total.equals(total)):
            wanted = code.variable(code.constant(True, expr.BOOL))
            if which is ZeroRows.MASKED:
                with code.loop(self.keys) as key:
                    score = emitter.nested({self.query: query, self.key: key}).run(self.score, zero)
                    wanted.set(wanted.get() & score.equals(-math.inf))
            values = rows_of(emitter, self.attention.sources[2], self.head)
            row = rows_of(emitter, self.attention, self.head).at(query)
            with code.when(wanted.get()), code.loop(self.outputs, step=self.lanes) as feature:
                sums = code.variable(zero, self.lanes)
                with code.loop(self.keys) as key:
                    sums.set(values.at(key).load(feature).fma(0, sums.get()))
                row.start.store(feature, sums.get(), row.mask(feature))

    def _multiply_keys(self, first_key: Value, count: Value) -> None:
        keys = rows_of(self.emitter, self.attention.sources[1], self.head).at(first_key)
        start, pitch = self._key_words(keys, count)
        steps = self.score_steps, self.step_bytes
        self._multiply(
            start, pitch, count, *steps, self.transposed_queries, self.scores, 0, self.score_tiles
        )

    def _attend(self, first_key: Value, count: Value) -> None:
        values = rows_of(self.emitter, self.attention.sources[2], self.head).at(first_key)
        self._multiply_keys(first_key, count)
        if self.block_sums is not None:
            self._attend_apart(values, first_key, count, self.block_sums)
            return
        with self.code.loop(self.count) as vector:
            self._update_online_softmax(vector, first_key, count)
        start, pitch, depth = self._value_words(values, count)
        self._multiply(start, WORD, self.outputs, depth, pitch, self.scores, self.sums, 1)

    def _attend_apart(self, values: Rows, first_key: Value, count: Value, sums: Memory) -> None:
        """Sum a block under its own greatest score, and merge it in as `join_chunks` does."""
        code, lanes = self.code, self.lanes
        block_peaks, block_totals = (sums.at((self.outputs + n) * self.width) for n in (0, 1))
        with code.loop(self.count) as vector:
            column = vector * lanes
            # Without the gain there are huge values, whose sum could overflow in a hidden block.
            least = self.gain.equals(1).select(self.peaks.load(column, lanes), -math.inf)
            peak = self._score(vector, first_key, count, least)
            total = code.variable(code.constant(0, FLOAT32), lanes)
            self._weigh(self.scores.at(column), count, softmax_base(peak), total)
            block_peaks.store(column, peak)
            block_totals.store(column, total.get())
        start, pitch, depth = self._value_words(values, count)
        self._multiply(start, WORD, self.outputs, depth, pitch, self.scores, sums, 0)
        with code.loop(self.width, step=lanes) as column:
            peaks = self.peaks.load(column, lanes), block_peaks.load(column, lanes)
            greater, old, new = merge_factors(*peaks)
            self.peaks.store(column, greater)
            earlier = self.totals.load(column, lanes) * old
            self.totals.store(column, block_totals.load(column, lanes).fma(new, earlier))
            with code.loop(self.outputs * self.width, column, step=self.width) as place:
                earlier = self.sums.load(place, lanes) * old
                self.sums.store(place, sums.load(place, lanes).fma(new, earlier))

    def _words(self, row: Rows, first: Number) -> Value:
        """A vector of the words that a query or a key is multiplied as."""
        return row.load(first)

    def _key_words(self, rows: Rows, count: Value) -> tuple[Value, Number]:
        """The address of some positions as words, and the bytes from one to the next."""
        if rows.start.dtype == FLOAT32:
            return rows.start.address, rows.pitch * WORD
        return self._convert(count, rows.features, lambda at, first: rows.at(at).load(first))

    def _value_words(self, rows: Rows, count: Value) -> tuple[Value, Number, Value]:
        """Likewise, and how many rows of words there are."""
        return *self._key_words(rows, count), count

    def _convert(
        self, rows: Value, words: int, vector: Callable[[Value, int], Value]
    ) -> tuple[Value, int]:
        pitch = math.ceil(words / self.lanes) * self.lanes
        with self.code.loop(rows) as row:
            for first in range(0, pitch, self.lanes):
                self.converted.store(row * pitch + first, vector(row, first))
        return self.converted.address, pitch * WORD

    def _weigh(self, scores: Memory, keys: Value, base: Value, total: Variable) -> None:
        """Replace one vector's scores by the words of their weights."""
        code, lanes, done = self.code, self.lanes, self.code.constant(0)
        weigh = maths.attention_weights(self.gain)
        for together in dict.fromkeys([code.isa.interleaved_vectors, 1]):
            start, done = done, keys // together * together
            with code.loop(done * self.width, start * self.width, self.width * together) as first:
                places = [first + self.width * key for key in range(together)]
                exponents = joined([scores.load(place, lanes) - base for place in places])
                weights = weigh(exponents)
                for key, place in enumerate(places):
                    weight = weights.shuffle(weights, range(key * lanes, (key + 1) * lanes))
                    scores.store(place, weight)
                    total.set(total.get() + weight)

    def _visible(self, first: Value, end: Value) -> tuple[Value, Value]:
        """A block of keys, without those at either end that no query of the unit can see."""
        if not self.skips:
            return first, end
        code, ends = self.code, [self.code.variable(first), self.code.variable(end)]
        for side, step in ((1, -1), (0, 1)):
            with code.repeat() as leave_if:
                leave_if((ends[0].get() >= ends[1].get()) | ~self.is_finite)
                with code.loop(self.count) as vector:
                    peak = self.peaks.load(vector * self.lanes, self.lanes)
                    peak = peak.max(self.floors.load(vector * self.lanes, self.lanes))
                    hidden = exists = self._exists(vector)
                    for score in self._score_bounds(vector, ends[side].get() - side):
                        is_negligible = score - peak < maths.EXP_UNDERFLOW
                        hidden = hidden & (score.equals(-math.inf) | is_negligible)
                    leave_if((hidden ^ exists).any())
                ends[side].set(ends[side].get() + step)
        return ends[0].get(), ends[1].get()

    def _score_bounds(self, vector: Value, key: Value) -> Iterator[Value]:
        """Two values between which a key's scores lie, whatever its products are."""
        at_key, exists = self.emitter.nested({self.key: key}), self._exists(vector)
        for product in (self.bound, -self.bound):
            emitter = at_key.vectors(self.query, self.lanes, self.first + vector, exists)
            yield emitter.run(self.score, product.spread(self.lanes)).spread(self.lanes)

    def _exists(self, vector: Value) -> Value:
        left = (self.queries - (self.first + vector) * self.lanes).min(self.lanes).to(INT32)
        return self.code.lane_numbers(self.lanes, INT32) < left

    def _start(self) -> None:
        """Transpose the queries, and clear the sums."""
        code, lanes = self.code, self.lanes
        zeros = code.constant(0, FLOAT32).spread(lanes)
        with code.loop(self.count) as vector:
            top = (self.first + vector) * lanes
            rows = rows_of(self.emitter, self.attention.sources[0], self.head).at(top)
            last = self.queries - 1 - top
            with code.loop(self.depth, step=lanes) as feature:
                square = transposed(
                    [self._words(rows.at(last.min(row)), feature) for row in range(lanes)]
                )
                for row, column in enumerate(square):
                    self.transposed_queries.store(
                        (feature + row) * self.width + vector * lanes, column
                    )
            self.peaks.store(vector * lanes, zeros - math.inf)
            self.totals.store(vector * lanes, zeros)
            if self.skips:
                # A window hides the first keys before any peak is known. A peak is at least the
                # score of any one key, and that at the queries' own position is seldom hidden.
                with code.when(self.keys > 0):
                    own = (top + self.keys - self.queries).max(0)
                    self.floors.store(vector * lanes, Value.min(*self._score_bounds(vector, own)))
        with code.loop(self.width * self.outputs, step=lanes) as place:
            self.sums.store(place, zeros)

    def _multiply(
        self,
        start: Value,
        pitch: Number,
        rows: Number,
        depth: Number,
        step: Number,
        panel: Memory,
        sums: Memory,
        resume: int,
        tiles: Mapping[int, Tile] | None = None,
    ) -> None:
        """Multiply a matrix whose rows are `pitch` bytes apart, and elements `step`, by a panel."""
        code, tiles = self.code, tiles or self.tiles
        for vectors in code.cases(self.count, tiles):
            tile = tiles[vectors]
            cursor = code.variable(0)
            with code.repeat() as leave_if:
                top = cursor.get()
                leave_if((left := top.like(rows) - top) <= 0)
                # The last two tiles share their rows, since a low one waits for its own sums.
                height = (left > tile.rows).select(((left + 1) // 2).min(tile.rows), left)
                cursor.set(top + height)
                for row in range(tile.rows):
                    self.table[row] = start + (top + row) * pitch
                call = TileCall(
                    height=height,
                    rows=self.table.address,
                    taps=1,
                    skip=0,
                    depth=depth,
                    stride=step,
                    panel=panel.address,
                    sums=sums.at(top * self.width).address,
                    resume=resume,
                    ahead=panel.address,
                    ahead_step=0,
                )
                code.invoke(tile.name, *call)

    def _score(self, vector: Value, first_key: Value, keys: Value, least: Value) -> Value:
        """Turn one vector's products into scores. Returns the greatest of them and `least`."""
        code, lanes = self.code, self.lanes
        scores, number = self.scores.at(vector * lanes), self.first + vector
        exists = self._exists(vector)
        peak = code.variable(least)
        hoisted = self.emitter.nested()
        hoisted.hoist(self.score, self.query, self.key)
        with code.loop(keys) as key:
            emitter = hoisted.nested({self.key: first_key + key})
            emitter = emitter.vectors(self.query, lanes, number, exists)
            score = emitter.run(self.score, scores.load(key * self.width, lanes))
            scores.store(key * self.width, score.spread(lanes))
            peak.set(peak.get().max(score))
        return peak.get()

    def _update_online_softmax(self, vector: Value, first_key: Value, keys: Value) -> None:
        """Turn one vector's products into weights, and bring its sums to the same scale."""
        code, lanes, column = self.code, self.lanes, vector * self.lanes
        scores, old_peak = self.scores.at(column), self.peaks.load(column, lanes)
        peak = self._score(vector, first_key, keys, old_peak)
        base = softmax_base(peak)
        rescale = maths.exp(old_peak - base)
        total = code.variable(self.totals.load(column, lanes) * rescale)
        self._weigh(scores, keys, base, total)
        self.peaks.store(column, peak)
        self.totals.store(column, total.get())
        with code.when(first_key > 0), code.loop(self.outputs) as feature:
            place = feature * self.width + column
            self.sums.store(place, self.sums.load(place, lanes) * rescale)

    def _finish(self, vector: Value) -> None:
        """Divide one vector's sums by its total weight, and store them by query."""
        code, lanes, column = self.code, self.lanes, vector * self.lanes
        top = (self.first + vector) * lanes
        results = rows_of(self.emitter, self.attention, self.head).at(top)
        total, peak = self.totals.load(column, lanes), self.peaks.load(column, lanes)
        scale = self._normalizer(self._with_sink(self.emitter, total, peak, self.gain))
        for feature, mask in results.vectors():
            sums = self.sums.at(feature * self.width + column)
            rows = [sums.load(self.width * row, lanes) * scale for row in range(lanes)]
            for row, values in enumerate(transposed(rows)):
                with code.when(top + row < self.queries):
                    results.at(row).start.store(feature, values, mask)
        with code.loop((self.queries - top).min(lanes)) as lane:
            self._zero_weights_if_asked(self.emitter, top + lane, self.totals[column + lane])


def _is_monotonic(score: Expr) -> bool:
    """Whether a score lies between those of the least and the greatest product."""
    varying = [arg for arg in score.args if expr.RESULT in arg.symbols]
    match score:
        case expr.Result():
            return True
        case expr.Apply(op=Op.DIV) if varying != [score.args[0]]:
            return False
        case expr.Apply(op=op) if op in _MONOTONIC and len(varying) == 1:
            return _is_monotonic(*varying)
    return False
