"""Attention for a few queries against many keys, as in a step of decoding.

A unit is one chunk of keys for all the heads that share them, so that keys and values are read
once. It leaves each head's weighted sum with its greatest score and its total weight, and the
attention kernel joins those. Chunks have a fixed length, whatever the number of threads.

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

    def prefetch(self, features: range | None = None) -> None:
        """Fetch the cache lines of the first position that start among these features."""
        features = range(self.features) if features is None else features
        for feature in range(0, self.features, CACHE_LINE // self.start.dtype.itemsize):
            if features.start <= feature < features.stop:
                self.start.prefetch(feature)

    def prefetch_run(self, first: Value, count: int) -> None:
        """Fetch `count` features from the `first` on, counting on through the positions."""
        for step in range(0, count, CACHE_LINE // self.start.dtype.itemsize):
            self.at((first + step) // self.features).start.prefetch((first + step) % self.features)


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


class _Writer:
    def __init__(self, code: KernelCode, chunks: AttentionChunks, score: Statement) -> None:
        self.code, self.chunks, self.score, self.lanes = code, chunks, score.body, code.isa.lanes
        self.head, self.query, self.key = score.loops
        self.queries, self.count, self.record = map(code.size, chunks.shape[1:])
        self.together = _heads_at_once(chunks.group)
        self.zeros = code.constant(0, FLOAT32).spread(self.lanes)
        self.width = _KEY_VECTORS * self.lanes
        self.weights = Memory(code.scratch, FLOAT32)  # [head that goes together, key]
        self.panel = self.weights.at(self.together * CHUNK)  # [feature, key]
        (features,) = static(chunks.sources[1].shape[-1:])
        self.products = self.panel.at((features + self.lanes) * self.width)  # [query, head, key]

    def write(self) -> None:
        code, group, (_, keys, values) = self.code, self.chunks.group, self.chunks.sources
        with code.loop(code.end, code.first) as unit:
            first_head, chunk = unit // self.count * group, unit % self.count
            length = (code.size(expr.extent(self.key)) - chunk * CHUNK).min(CHUNK)
            key_rows, value_rows = self._chunk(keys, unit), self._chunk(values, unit)
            coming = self._chunk(keys, unit + 1)
            with code.loop(length, step=self.width) as first:
                self._transpose(key_rows.at(first), length - first, coming=value_rows.at(first))
                for emitters, _, products in self._heads(first_head):
                    self._multiply(emitters, products.at(first), coming=value_rows.at(first))
            for emitters, rows, products in self._heads(first_head):
                places = [row * self.count + chunk for row in rows]
                records = [code.memory(self.chunks).at(place * self.record) for place in places]
                # The gain of the weights can make the sum of huge values overflow. Then the chunk
                # is done again without it.
                self.gain = code.variable(code.constant(maths.WEIGHT_GAIN, FLOAT32))
                with code.repeat() as leave_if:
                    for n, (emitter, record) in enumerate(zip(emitters, records, strict=True)):
                        arrays = products.at(n * CHUNK), self.weights.at(n * CHUNK)
                        record[self.record - 2] = self._softmax(emitter, *arrays, chunk, length)
                    is_finite = self._sum(value_rows, length, records, coming)
                    leave_if(is_finite | self.gain.get().equals(1))
                    self.gain.set(1)

    def _heads(self, first: Value) -> Iterator[tuple[list[Emitter], list[Value], Memory]]:
        """Loops over the queries, and over a group's heads a few at a time.

        Yields their emitters, their numbers among all heads and queries, and their products.
        """
        code, group = self.code, self.chunks.group
        with code.loop(self.queries) as query, code.loop(group, step=self.together) as some:
            heads = [first + some + number for number in range(self.together)]
            yield (
                [Emitter(code).nested({self.head: head, self.query: query}) for head in heads],
                [head * self.queries + query for head in heads],
                self.products.at((query * group + some) * CHUNK),
            )

    def _chunk(self, tensor: Tensor, unit: Value) -> Rows:
        emitter = Emitter(self.code).nested({self.head: unit // self.count * self.chunks.group})
        return rows_of(emitter, tensor, self.head).at(unit % self.count * CHUNK)

    def _transpose(self, keys: Rows, count: Value, coming: Rows) -> None:
        """Fill the panel. Past the last of `count` keys, that key stands in.

        This prefetches the first half of `coming`, and `_multiply` the second. Memory is the limit
        here, and prefetches that come in bursts leave it idle in between.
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
        queries = [
            rows_of(each, self.chunks.sources[0], self.head).at(each.index(self.query.dim))
            for each in emitters
        ]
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

    def _softmax(
        self, emitter: Emitter, products: Memory, weights: Memory, chunk: Value, length: Value
    ) -> Value:
        """Turn products into weights, and return the greatest score."""
        code, lanes = self.code, self.lanes
        emitter.hoist(self.score, self.key)
        peaks = code.variable(self.zeros - math.inf)
        with code.loop(length, step=lanes) as first:
            exists = code.lane_numbers(lanes, INT32) < (length - first).to(INT32)
            inner = emitter.vectors(self.key, lanes, (chunk * CHUNK + first) // lanes, exists)
            score = exists.select(inner.run(self.score, products.load(first, lanes)), -math.inf)
            weights.store(first, score)
            peaks.set(peaks.get().max(score))
        peak = across_lanes(Op.MAX, peaks.get())
        base, weigh = softmax_base(peak), maths.attention_weights(self.gain.get())
        with code.loop(length, step=lanes) as first:
            weights.store(first, weigh(weights.load(first, lanes) - base))
        return peak

    def _sum(self, values: Rows, length: Value, records: list[Memory], coming: Rows) -> Value:
        """Write the weighted sums and total weights to the records. Say whether all are finite."""
        code, lanes = self.code, self.lanes
        without_gain, zero_or_nan = 1 / self.gain.get(), self.zeros
        widest = code.isa.registers * 2 // 3 // len(records) * lanes
        totals = [code.variable(code.constant(0, FLOAT32)) for _ in records]
        for start in range(0, values.features, widest):
            features = range(start, min(start + widest, values.features), lanes)
            sums = [[code.variable(self.zeros) for _ in records] for _ in features]
            with code.loop(length) as key:
                is_last = features.stop == values.features
                coming.at(key).prefetch(range(start, coming.features if is_last else features.stop))
                weights = [self.weights[key + number * CHUNK] for number in range(len(records))]
                for weight, total in zip(weights, totals, strict=True) if is_last else ():
                    total.set(total.get() + weight)
                row = values.at(key)
                for feature, by_head in zip(features, sums, strict=True):
                    value = row.load(feature)
                    for weight, total in zip(weights, by_head, strict=True):
                        total.set(value.fma(weight, total.get()))
            for feature, by_head in zip(features, sums, strict=True):
                for record, total in zip(records, by_head, strict=True):
                    record.store(feature, total.get() * without_gain, values.mask(feature))
                    zero_or_nan = total.get().fma(0, zero_or_nan)
        for record, total in zip(records, totals, strict=True):
            record[self.record - 1] = total.get() * without_gain
        return ~(~zero_or_nan.equals(0)).any()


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
