"""Attention for a few queries against many keys, as in a step of decoding.

A unit is one chunk of keys for all the heads that share them, so that keys and values are read
once. It leaves each head's weighted sum with its greatest score and its total weight, and the
attention kernel joins those. Chunks have a fixed length, whatever the number of threads.

Memory is the limit, and a core reads it fastest from two places at once. So units overlap: a block
of one unit's keys alternates with a block of the last unit's values, and each prefetches the next.

Every sum here adds its terms in the same order as in the attention kernel, which takes over when
there are many queries. So a position gets the same bits however a text is cut into steps, and
prefix caching and speculative decoding change no token.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE
from onnxkiln.compiler.llvm.operators import across_lanes
from onnxkiln.compiler.llvm.values import Number, Value, transposed
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, Op
from onnxkiln.compiler.tensor.movement import locate, static, stride
from onnxkiln.compiler.tensor.operations import AttentionChunks
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Symbol

# In the attention kernel, the scores of a chunk take half of a 48 KiB L1 cache.
CHUNK = 96
_KEY_VECTORS = 3  # Keys are transposed and multiplied this many vectors at a time.
_MOST_HEADS_AT_ONCE = 4
# One query takes so many vectors of keys straight from their transposition. That is done again for
# each pass over a few heads, so it pays only for few passes.
_DIRECT_VECTORS, _MOST_DIRECT_PASSES = 2, 2
# The products of two chunks fit in scratch memory for this many heads and their `most_queries`.
LARGEST_GROUP = 64


class Rows(NamedTuple):
    """The positions of one head, from some position on."""

    start: Memory
    pitch: Value  # In elements.
    features: int
    span: int  # Features are read in pieces of this many, with zeros after the last.

    def at(self, position: Number) -> "Rows":
        return self._replace(start=self.start.at(self.pitch * position))

    def mask(self, feature: Number) -> Value | None:
        code = self.pitch.code
        if self.features % self.span == 0:
            return None
        return code.lane_numbers(code.isa.lanes) < self.features - code.value(feature)

    def vectors(self) -> Iterator[tuple[Value, Value | None]]:
        """Loops over the features by vectors. Only a last, partial one has a mask."""
        code = self.pitch.code
        whole = self.features - self.features % code.isa.lanes
        with code.loop(whole, step=code.isa.lanes) as feature:
            yield feature, None
        if whole < self.features:
            yield code.constant(whole), self.mask(whole)

    def load(self, feature: Number) -> Value:
        """A vector of the first position's features, as float32."""
        return self.start.load(feature, self.pitch.code.isa.lanes, self.mask(feature)).to(FLOAT32)

    def prefetch_run(self, first: Value, count: int) -> None:
        """Fetch `count` features from the `first` on, counting on through the positions."""
        for step in range(0, count, CACHE_LINE // self.start.dtype.itemsize):
            row = self.at((first + step) // self.features)
            row.start.prefetch((first + step) % self.features, level=1)


def rows_of(emitter: Emitter, tensor: Tensor, head: Symbol) -> Rows:
    index = (*layout.unflatten(head.dim, tensor.shape[:-2]), 0, 0)
    memory, offset = emitter.nested().address(*locate(tensor, index))
    pitch = stride(tensor, -2)
    assert pitch is not None
    code, (features,) = emitter.code, static(tensor.shape[-1:])
    return Rows(memory.at(offset), code.size(pitch), features, code.isa.lanes)


def most_queries(group: int) -> int:
    """With more, the attention kernel is faster. Three heads at once keep the FMA units busy."""
    return 16 if _heads_at_once(group) >= 3 else 8


def _heads_at_once(group: int) -> int:
    return max(n for n in range(1, _MOST_HEADS_AT_ONCE + 1) if group % n == 0)


def chunks_kernel(isa: Isa, chunks: AttentionChunks, score: Statement) -> Kernel:
    """`score` loops over the heads, the queries and the keys, and its body is a plain value."""
    writer = _Writer(KernelCode(isa), chunks, score)
    writer.write()
    (heads, queries, count, _), keys = chunks.shape, score.extents[2]
    features = sum(static([operand.shape[-1] for operand in chunks.sources[1:]]))
    return writer.code.kernel(
        "decode",
        heads // chunks.group * count * dims.minimum(queries, 1),
        heads * queries * keys * (features // 8 + 4),
        flops=2 * heads * queries * keys * features,
    )


_Coming = tuple[Rows, Rows]  # Two half blocks to prefetch.


class _Unit(NamedTuple):
    first_head: Value
    chunk: Value
    length: Value  # How many keys it has.
    products: Memory  # [query, head, key]. They become weights.
    gain: Value  # A factor of those weights.


class _Writer:
    def __init__(self, code: KernelCode, chunks: AttentionChunks, score: Statement) -> None:
        self.code, self.chunks, self.score, self.lanes = code, chunks, score.body, code.isa.lanes
        self.head, self.query, self.key = score.loops
        self.queries, self.count, self.record = map(code.size, chunks.shape[1:])
        self.together = _heads_at_once(chunks.group)
        self.passes = chunks.group // self.together
        self.zeros = code.constant(0, FLOAT32).spread(self.lanes)
        self.width = _KEY_VECTORS * self.lanes
        self.panel = Memory(code.scratch, FLOAT32)  # [feature, key]
        (features,) = static(chunks.sources[1].shape[-1:])
        self.products = self.panel.at((features + self.lanes) * self.width)  # Of two units.

    def write(self) -> None:
        code = self.code
        # The gain of the weights can make the sum of huge values overflow. Then the loop starts
        # again at that unit, which is done without it.
        start, without_gain, cursor = (code.variable(n) for n in (code.first, -1, code.first))
        with code.repeat() as leave_if:
            number = cursor.get()
            leave_if(number > code.end)
            new = self._unit(number, number < code.end, without_gain.get())
            old = self._unit((number - 1).max(0), number > start.get(), without_gain.get())
            self._overlap(new, old, number)
            is_done = code.variable(old.length.equals(0))
            with code.when(~is_done.get()):
                is_done.set(self._finish(old) | old.gain.equals(1))
            with code.when(is_done.get() & (new.length > 0)):
                self._weigh(new)
            with code.when(~is_done.get()):
                start.set(number - 1)
                without_gain.set(number - 1)
            cursor.set(is_done.get().select(number + 1, number - 1))

    def _unit(self, number: Value, exists: Value, without_gain: Value) -> _Unit:
        code, group, chunk = self.code, self.chunks.group, number % self.count
        length = (code.size(expr.extent(self.key)) - chunk * CHUNK).min(CHUNK)
        products = self.products.at(number % 2 * self.queries * (group * CHUNK))
        gain = number.equals(without_gain).select(1, code.constant(maths.WEIGHT_GAIN, FLOAT32))
        return _Unit(number // self.count * group, chunk, exists.select(length, 0), products, gain)

    def _overlap(self, new: _Unit, old: _Unit, number: Value) -> None:
        """Multiply by the keys of the `new` unit, which has this number, and sum the old values."""
        code, (_, keys, values), last = self.code, self.chunks.sources, self.code.end - 1
        key_rows, next_keys = (self._chunk(keys, n.min(last)) for n in (number, number + 1))
        value_rows, next_values = (
            self._chunk(values, n.max(0).min(last)) for n in (number - 1, number)
        )
        # With several queries, arithmetic is the limit, and a block is a whole chunk.
        is_direct = self.queries.equals(1) & (self.passes <= _MOST_DIRECT_PASSES)
        block = is_direct.select(_DIRECT_VECTORS * self.lanes, CHUNK)
        with code.loop(new.length.max(old.length), step=block) as start:
            has_keys, has_values = (start < new.length) & is_direct, start < old.length
            # If only keys or only values are read, that work prefetches both halves of its own.
            early_keys = _after(key_rows, start + block, new.length, next_keys)
            early_values = _after(value_rows, start + block, old.length, next_values)
            late_keys, late_values = early_keys.at(block // 2), early_values.at(block // 2)
            with code.when(has_keys):
                coming = early_keys, _either(has_values, early_values, late_keys)
                for emitters, _, products in self._heads(new):
                    rows, count = key_rows.at(start), new.length - start
                    self._multiply_directly(emitters, rows, count, products.at(start), coming)
            with code.when(~is_direct):
                self._multiply_by_panels(new, key_rows, next_keys)
            with code.when(has_values):
                coming = _either(has_keys, late_keys, early_values), late_values
                for _, records, weights in self._heads(old):
                    count = (old.length - start).min(block)
                    self._sum(value_rows, start, count, weights, records, coming)

    def _heads(self, unit: _Unit) -> Iterator[tuple[list[Emitter], list[Memory], Memory]]:
        """Loops over the queries, and over a group's heads a few at a time.

        Yields their emitters, their records, and their products.
        """
        code, group = self.code, self.chunks.group
        with code.loop(self.queries) as query, code.loop(group, step=self.together) as some:
            heads = [unit.first_head + some + number for number in range(self.together)]
            places = [(head * self.queries + query) * self.count + unit.chunk for head in heads]
            yield (
                [Emitter(code).nested({self.head: head, self.query: query}) for head in heads],
                [code.memory(self.chunks).at(place * self.record) for place in places],
                unit.products.at((query * group + some) * CHUNK),
            )

    def _chunk(self, tensor: Tensor, unit: Value) -> Rows:
        emitter = Emitter(self.code).nested({self.head: unit // self.count * self.chunks.group})
        return rows_of(emitter, tensor, self.head).at(unit % self.count * CHUNK)

    def _queries(self, emitters: list[Emitter]) -> list[Rows]:
        queries = self.chunks.sources[0]
        return [rows_of(e, queries, self.head).at(e.index(self.query.dim)) for e in emitters]

    def _multiply_directly(
        self, emitters: list[Emitter], keys: Rows, count: Value, products: Memory, coming: _Coming
    ) -> None:
        """A block of keys, transposed in registers. Past the last of `count`, that stands in."""
        code, lanes, queries = self.code, self.lanes, self._queries(emitters)
        columns = range(0, _DIRECT_VECTORS * lanes, lanes)
        totals = [[code.variable(self.zeros) for _ in queries] for _ in columns]
        share = lanes * lanes // 2
        for is_whole in code.cases(count >= columns.stop, (True, False)):
            places = [n if is_whole else (count - 1).min(n) for n in range(columns.stop)]
            for feature, mask in keys.vectors():
                present = lanes if mask is None else keys.features % lanes
                for column, by_head in zip(columns, totals, strict=True):
                    for rows in coming:
                        rows.prefetch_run(feature * lanes + column // lanes * share, share)
                    square = [keys.at(n).load(feature) for n in places[column : column + lanes]]
                    for number, key in enumerate(transposed(square)[:present]):
                        for query, total in zip(queries, by_head, strict=True):
                            factor = query.start.at(feature)[number].to(FLOAT32)
                            total.set(key.fma(factor, total.get()))
        for column, by_head in zip(columns, totals, strict=True):
            for number, total in enumerate(by_head):
                products.store(number * CHUNK + column, total.get())

    def _multiply_by_panels(self, unit: _Unit, keys: Rows, next_keys: Rows) -> None:
        """Keys are transposed once for all the queries."""
        with self.code.loop(unit.length, step=self.width) as first:
            coming = _after(keys, first + self.width, unit.length, next_keys)
            self._transpose(keys.at(first), unit.length - first, coming)
            for emitters, _, products in self._heads(unit):
                self._multiply(emitters, products.at(first), coming)

    def _transpose(self, keys: Rows, count: Value, coming: Rows) -> None:
        """Fill the panel. Past the last of `count` keys, that key stands in.

        This prefetches the first half of `coming`, and `_multiply` the second. Prefetches that come
        in bursts would leave the memory idle in between.
        """
        code, lanes = self.code, self.lanes
        features = range(0, keys.features, lanes)
        with code.loop(self.width, step=lanes) as first:
            rows = [keys.at((first + lane).min(count - 1)) for lane in range(lanes)]
            for number, feature in enumerate(features):
                share = lanes // 2 * coming.features // len(features)
                coming.prefetch_run(first // 2 * coming.features + number * share, share)
                for lane, column in enumerate(transposed([row.load(feature) for row in rows])):
                    self.panel.store(first + (feature + lane) * self.width, column)

    def _multiply(self, emitters: list[Emitter], products: Memory, coming: Rows) -> None:
        code, lanes, columns = self.code, self.lanes, range(0, self.width, self.lanes)
        queries = self._queries(emitters)
        totals = [[code.variable(self.zeros) for _ in columns] for _ in queries]
        share = math.ceil(self.width // 2 * coming.features / queries[0].features)
        with code.loop(queries[0].features) as feature:
            coming.at(self.width // 2).prefetch_run(feature * share, share)
            keys = [self.panel.load(feature * self.width + column, lanes) for column in columns]
            for query, by_column in zip(queries, totals, strict=True):
                factor = query.start[feature].to(FLOAT32)
                for key, total in zip(keys, by_column, strict=True):
                    total.set(key.fma(factor, total.get()))
        for number, by_column in enumerate(totals):
            for column, total in zip(columns, by_column, strict=True):
                products.store(number * CHUNK + column, total.get())

    def _weigh(self, unit: _Unit) -> None:
        for emitters, records, products in self._heads(unit):
            for number, (emitter, record) in enumerate(zip(emitters, records, strict=True)):
                record[self.record - 2] = self._softmax(emitter, products.at(number * CHUNK), unit)

    def _sums(self, record: Memory) -> Rows:
        return Rows(record, self.record, static(self.chunks.shape[-1:])[0] - 2, self.lanes)

    def _softmax(self, emitter: Emitter, products: Memory, unit: _Unit) -> Value:
        """Turn products into weights, and return the greatest score."""
        code, lanes, length = self.code, self.lanes, unit.length
        emitter.hoist(self.score, self.key)
        peaks = code.variable(self.zeros - math.inf)
        with code.loop(length, step=lanes) as first:
            exists = code.lane_numbers(lanes, INT32) < (length - first).to(INT32)
            inner = emitter.vectors(self.key, lanes, (unit.chunk * CHUNK + first) // lanes, exists)
            score = exists.select(inner.run(self.score, products.load(first, lanes)), -math.inf)
            products.store(first, score)
            peaks.set(peaks.get().max(score))
        peak = across_lanes(Op.MAX, peaks.get())
        base, weigh = softmax_base(peak), maths.attention_weights(unit.gain)
        with code.loop(length, step=lanes) as first:
            products.store(first, weigh(products.load(first, lanes) - base))
        return peak

    def _sum(
        self,
        values: Rows,
        first: Value,
        count: Value,
        weights: Memory,
        records: list[Memory],
        coming: _Coming,
    ) -> None:
        """Add `count` positions from the `first` on to the records' sums and total weights."""
        code, lanes = self.code, self.lanes
        values, weights = values.at(first), weights.at(first)
        widest = code.isa.registers * 2 // 3 // len(records) * lanes
        starts, line = range(0, values.features, widest), CACHE_LINE // values.start.dtype.itemsize
        # The passes share the prefetching. Each of these is a cache line for every position.
        runs = [
            (rows, n) for n in range(math.ceil(values.features / (2 * line))) for rows in coming
        ]
        for turn, start in enumerate(starts):
            own_runs = [run for n, run in enumerate(runs) if n * len(starts) // len(runs) == turn]
            features = range(start, min(start + widest, values.features), lanes)
            is_last = features.stop == values.features
            sums = [[code.variable(self.zeros) for _ in records] for _ in features]
            totals = [code.variable(code.constant(0, FLOAT32)) for _ in records if is_last]
            with code.when(first > 0):
                for feature, by_head in zip(features, sums, strict=True):
                    for record, total in zip(records, by_head, strict=True):
                        total.set(self._sums(record).load(feature))
                for record, total in zip(records, totals, strict=False):
                    total.set(record[self.record - 1])
            with code.loop(count) as key:
                for rows, number in own_runs:
                    rows.prefetch_run((count * number + key) * line, line)
                own = [weights[key + number * CHUNK] for number in range(len(records))]
                for weight, total in zip(own, totals, strict=False):
                    total.set(total.get() + weight)
                row = values.at(key)
                for feature, by_head in zip(features, sums, strict=True):
                    value = row.load(feature)
                    for weight, total in zip(own, by_head, strict=True):
                        total.set(value.fma(weight, total.get()))
            for feature, by_head in zip(features, sums, strict=True):
                mask = values.mask(feature) if feature + lanes > values.features else None
                for record, total in zip(records, by_head, strict=True):
                    record.store(feature, total.get(), mask)
            for record, total in zip(records, totals, strict=False):
                record[self.record - 1] = total.get()

    def _finish(self, unit: _Unit) -> Value:
        """Take the gain out of the sums and total weights. Say whether all the sums are finite."""
        without_gain, zero_or_nan = 1 / unit.gain, self.code.variable(self.zeros)
        for _, records, _ in self._heads(unit):
            for record in records:
                record[self.record - 1] = record[self.record - 1] * without_gain
                for feature, mask in self._sums(record).vectors():
                    sums = record.load(feature, self.lanes, mask)
                    record.store(feature, sums * without_gain, mask)
                    zero_or_nan.set(zero_or_nan.get() + (sums - sums))
        return ~(~zero_or_nan.get().equals(0)).any()


def _after(rows: Rows, position: Value, length: Value, following: Rows) -> Rows:
    """The rows from `position` on, or the `following` ones if there are only `length`."""
    return _either(position < length, rows.at(position), following)


def _either(condition: Value, rows: Rows, other: Rows) -> Rows:
    """One of two places to prefetch from, which is read as if it had the layout of the first."""
    address = condition.select(rows.start.address, other.start.address)
    return rows._replace(start=Memory(address, rows.start.dtype))


def softmax_base(peak: Value) -> Value:
    """While every key is masked out, the weights must be exp(-inf - 0), not exp(NaN)."""
    return peak.equals(-math.inf).select(0, peak)


def merge_factors(peak: Value, chunk_peak: Value) -> tuple[Value, Value, Value]:
    """The greater of two peaks, and the factor that brings the sums under each one to it."""
    greater = peak.max(chunk_peak)
    base = softmax_base(greater)
    return greater, maths.exp(peak - base), maths.exp(chunk_peak - base)


def join_chunks(
    code: KernelCode, chunks: AttentionChunks, head: Value, query: Value, sums: Memory
) -> tuple[Value, Value]:
    """Write one query's weighted sum over all the chunks to `sums`. Return its peak and total."""
    lanes, (queries, count, record) = code.isa.lanes, map(code.size, chunks.shape[1:])
    features, zero = static(chunks.shape[-1:])[0] - 2, code.constant(0, FLOAT32)
    first = code.memory(chunks).at((head * queries + query) * count * record)
    records = Rows(first, record, features, lanes)
    peak, total = code.variable(zero - math.inf), code.variable(zero)
    with code.loop(features, step=lanes) as feature:
        sums.store(feature, zero.spread(lanes))
    with code.loop(count) as chunk:
        row = records.at(chunk)
        greater, old, new = merge_factors(peak.get(), row.start[features])
        peak.set(greater)
        total.set(row.start[features + 1].fma(new, total.get() * old))
        with code.loop(features, step=lanes) as feature:
            sums.store(feature, row.load(feature).fma(new, sums.load(feature, lanes) * old))
    return peak.get(), total.get()
