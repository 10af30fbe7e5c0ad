"""Attention for a few queries against many keys, as in a step of decoding.

A unit is one chunk of keys for all the heads that share them, so that keys and values are read
once. It leaves each head's weighted sum with its greatest score and its total weight, and the
attention kernel joins those. Chunks have a fixed length, whatever the number of threads.
"""

import math
from typing import NamedTuple

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE
from onnxkiln.compiler.llvm.operators import across_each, across_lanes
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, Op
from onnxkiln.compiler.tensor.movement import locate, static, stride
from onnxkiln.compiler.tensor.operations import AttentionChunks
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Symbol

CHUNK = 128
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

    def load(self, feature: Number) -> Value:
        """A vector of the first position's features, as float32."""
        return self.start.load(feature, self.pitch.code.isa.lanes, self.mask(feature)).to(FLOAT32)

    def prefetch(self) -> None:
        for feature in range(0, self.features, CACHE_LINE // self.start.dtype.itemsize):
            self.start.prefetch(feature)


def rows_of(emitter: Emitter, tensor: Tensor, head: Symbol) -> Rows:
    index = (*layout.unflatten(head.dim, tensor.shape[:-2]), 0, 0)
    memory, offset = emitter.nested().address(*locate(tensor, index))
    pitch = stride(tensor, -2)
    assert pitch is not None
    code, (features,) = emitter.code, static(tensor.shape[-1:])
    return Rows(memory.at(offset), code.size(pitch), features, code.isa.lanes)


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
        self.together = max(n for n in range(1, _MOST_HEADS_AT_ONCE + 1) if chunks.group % n == 0)
        self.zeros = code.constant(0, FLOAT32).spread(self.lanes)
        # For each of the heads that go together: its scores, and a vector of terms for each key.
        self.scores = Memory(code.scratch, FLOAT32)
        self.terms = self.scores.at(self.together * CHUNK)

    def write(self) -> None:
        code, group, (queries, keys, values) = self.code, self.chunks.group, self.chunks.sources
        with code.loop(code.end, code.first) as unit:
            first_head, chunk = unit // self.count * group, unit % self.count
            length = (code.size(expr.extent(self.key)) - chunk * CHUNK).min(CHUNK)
            key_rows, value_rows = self._chunk(keys, unit), self._chunk(values, unit)
            coming = self._chunk(keys, unit + 1)
            with code.loop(self.queries) as query, code.loop(group, step=self.together) as some:
                heads = [first_head + some + number for number in range(self.together)]
                emitters = [Emitter(code).nested({self.head: n, self.query: query}) for n in heads]
                places = [(head * self.queries + query) * self.count + chunk for head in heads]
                records = [code.memory(self.chunks).at(place * self.record) for place in places]
                rows = [rows_of(emitter, queries, self.head).at(query) for emitter in emitters]
                # The gain of the weights can make the sum of huge values overflow. Then the chunk
                # is done again without it.
                self.gain = code.variable(code.constant(maths.WEIGHT_GAIN, FLOAT32))
                with code.repeat() as leave_if:
                    self._multiply(rows, key_rows, length, coming=value_rows)
                    for n, (emitter, record) in enumerate(zip(emitters, records, strict=True)):
                        self._softmax(emitter, self.scores.at(n * CHUNK), chunk, length, record)
                    is_finite = self._sum(value_rows, length, records, coming)
                    leave_if(is_finite | self.gain.get().equals(1))
                    self.gain.set(1)

    def _chunk(self, tensor: Tensor, unit: Value) -> Rows:
        emitter = Emitter(self.code).nested({self.head: unit // self.count * self.chunks.group})
        return rows_of(emitter, tensor, self.head).at(unit % self.count * CHUNK)

    def _multiply(self, queries: list[Rows], keys: Rows, length: Value, coming: Rows) -> None:
        code, lanes = self.code, self.lanes
        features = range(0, keys.features, lanes)
        factors = [[query.load(feature) for query in queries] for feature in features]
        with code.loop(length, step=lanes) as first:
            # Past the end the last key stands in, so that every term is written.
            with code.loop(lanes) as lane:
                coming.at(first + lane).prefetch()
                row = keys.at((first + lane).min(length - 1))
                totals = [self.zeros] * len(queries)
                for feature, by_head in zip(features, factors, strict=True):
                    key = row.load(feature)
                    totals = [*map(key.fma, by_head, totals)]
                for number, total in enumerate(totals):
                    self.terms.store((lane + number * lanes) * lanes, total)
            for number in range(len(queries)):
                terms = [self.terms.load((number * lanes + n) * lanes, lanes) for n in range(lanes)]
                self.scores.store(first + number * CHUNK, across_each(Op.ADD, terms))

    def _softmax(
        self, emitter: Emitter, scores: Memory, chunk: Value, length: Value, record: Memory
    ) -> None:
        """Turn products into weights. The record ends with their peak and their total."""
        code, lanes = self.code, self.lanes
        emitter.hoist(self.score, self.key)
        peaks, totals = code.variable(self.zeros - math.inf), code.variable(self.zeros)
        with code.loop(length, step=lanes) as first:
            exists = code.lane_numbers(lanes, INT32) < (length - first).to(INT32)
            inner = emitter.vectors(self.key, lanes, (chunk * CHUNK + first) // lanes, exists)
            score = exists.select(inner.run(self.score, scores.load(first, lanes)), -math.inf)
            scores.store(first, score)
            peaks.set(peaks.get().max(score))
        peak = across_lanes(Op.MAX, peaks.get())
        base, gain = softmax_base(peak), self.gain.get()
        with code.loop(length, step=lanes) as first:
            weights = maths.attention_weight(scores.load(first, lanes) - base, gain)
            scores.store(first, weights)
            totals.set(totals.get() + weights)
        record[self.record - 2] = peak
        record[self.record - 1] = across_lanes(Op.ADD, totals.get()) / gain

    def _sum(self, values: Rows, length: Value, records: list[Memory], coming: Rows) -> Value:
        """Write the weighted sums to the records, and say whether all are finite."""
        code, lanes = self.code, self.lanes
        without_gain, zero_or_nan = 1 / self.gain.get(), self.zeros
        widest = code.isa.registers * 2 // 3 // len(records) * lanes
        for start in range(0, values.features, widest):
            features = range(start, min(start + widest, values.features), lanes)
            sums = [[code.variable(self.zeros) for _ in records] for _ in features]
            with code.loop(length) as key:
                if start == 0:
                    coming.at(key).prefetch()
                weights = [self.scores[key + number * CHUNK] for number in range(len(records))]
                row = values.at(key)
                for feature, by_head in zip(features, sums, strict=True):
                    value = row.load(feature)
                    for weight, total in zip(weights, by_head, strict=True):
                        total.set(value.fma(weight, total.get()))
            for feature, by_head in zip(features, sums, strict=True):
                for record, total in zip(records, by_head, strict=True):
                    record.store(feature, total.get() * without_gain, values.mask(feature))
                    zero_or_nan = total.get().fma(0, zero_or_nan)
        return ~(~zero_or_nan.equals(0)).any()


def softmax_base(peak: Value) -> Value:
    """While every key is masked out, the weights must be exp(-inf - 0), not exp(NaN)."""
    return peak.equals(-math.inf).select(0, peak)


def join_chunks(
    code: KernelCode, chunks: AttentionChunks, head: Value, query: Value, sums: Memory
) -> Value:
    """Write one query's weighted sum over all the chunks to `sums`, and return its total weight."""
    lanes, (queries, count, record) = code.isa.lanes, map(code.size, chunks.shape[1:])
    features, zero = static(chunks.shape[-1:])[0] - 2, code.constant(0, FLOAT32)
    first = code.memory(chunks).at((head * queries + query) * count * record)
    records = Rows(first, record, features, lanes)
    peak, total = code.variable(zero - math.inf), code.variable(zero)
    with code.loop(count) as chunk:
        peak.set(peak.get().max(records.at(chunk).start[features]))
    with code.loop(features, step=lanes) as feature:
        sums.store(feature, zero.spread(lanes))
    base = softmax_base(peak.get())
    with code.loop(count) as chunk:
        row = records.at(chunk)
        weight = maths.exp(row.start[features] - base)
        total.set(weight.fma(row.start[features + 1], total.get()))
        with code.loop(features, step=lanes) as feature:
            sums.store(feature, row.load(feature).fma(weight, sums.load(feature, lanes)))
    return total.get()
