"""Attention in bfloat16 and in int16, as changes to the float32 kernel."""

import math

from onnxkiln.base.formats import Format
from onnxkiln.compiler.kernels.attention import AttentionWriter
from onnxkiln.compiler.kernels.decoding import CHUNK, Rows, rows_of, softmax_base
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.code import Variable
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.portable import bfloat16_pairs
from onnxkiln.compiler.llvm.microkernels.scaled import scaled
from onnxkiln.compiler.llvm.microkernels.tile import WORD
from onnxkiln.compiler.llvm.values import Number, Value, joined
from onnxkiln.compiler.tensor.expr import FLOAT32, INT16, INT32
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import Attention
from onnxkiln.compiler.tensor.scaled import (
    LARGEST_NORM,
    LARGEST_VALUE_LEVEL,
    ROUNDER,
    SMALLEST_SCALE,
    ScaledRows,
)

# No sum overflows if the levels of a block's weights, before rounding, add up to at most this.
_LARGEST_LEVEL_SUM = 2**31 // LARGEST_VALUE_LEVEL - CHUNK


def attention_kernel(isa: Isa, attention: Attention, score: Statement) -> Kernel:
    """`score` loops over the heads, the queries and the keys, and its body is a plain value."""
    writers = {Format.BF16: _Bfloat16Writer, Format.INT16: _Int16Writer}
    writer = writers.get(attention.format, AttentionWriter)
    return writer(KernelCode(isa), attention, score).kernel()


class _Bfloat16Writer(AttentionWriter):
    """A word is two features that lie a vector apart, or else two neighbouring keys."""

    operands = Operands.BF16

    def __init__(self, code: KernelCode, attention: Attention, score: Statement) -> None:
        super().__init__(code, attention, score)
        self.depth = self.score_steps = math.ceil(self.features / (2 * self.lanes)) * self.lanes

    def _words(self, row: Rows, first: Number) -> Value:
        row = row._replace(span=2 * self.lanes)
        return bfloat16_pairs(row.load(first * 2), row.load(first * 2 + self.lanes))

    def _key_words(self, rows: Rows, count: Value) -> tuple[Value, Number]:
        return self._convert(count, self.depth, lambda at, first: self._words(rows.at(at), first))

    def _value_words(self, rows: Rows, count: Value) -> tuple[Value, Number, Value]:
        def vector(pair: Value, first: int) -> Value:
            second = rows.at((pair * 2 + 1).min(count - 1)).load(first)
            return bfloat16_pairs(
                rows.at(pair * 2).load(first), (pair * 2 + 1 < count).select(second, 0)
            )

        pairs = (count + 1) // 2
        return *self._convert(pairs, rows.features, vector), pairs

    def _weigh(self, scores: Memory, keys: Value, base: Value, total: Variable) -> None:
        weigh = maths.attention_weights(self.gain)
        with self.code.when((keys % 2).equals(1)):
            scores.store(keys * self.width, base.like(-math.inf).spread(self.lanes))
        with self.code.loop((keys + 1) // 2 * self.width, step=self.width) as place:
            first, second = (
                weigh(scores.load(place * 2 + skip, self.lanes) - base) for skip in (0, self.width)
            )
            scores.store(place, bfloat16_pairs(first, second))
            total.set(total.get() + (first + second))


class _Int16Writer(AttentionWriter):
    """Queries and keys are `ScaledRows`. Transposed, a query's words are a column of a panel.

    Each key's value is rounded by itself, and its scale is moved into the key's weights. Those are
    then rounded with one scale for each query and block. A masked key has the weight 0, so it has
    no part in any scale that another key shares.
    """

    operands = Operands.INT16

    def __init__(self, code: KernelCode, attention: Attention, score: Statement) -> None:
        super().__init__(code, attention, score)
        queries = attention.sources[0]
        assert isinstance(queries, ScaledRows)
        self.group, (self.score_steps,) = queries.group, static([queries.count])
        self.features = self.score_steps * self.group.length
        microkernel = scaled(code.isa.microkernel(Operands.INT16), self.group)
        self.score_tiles = {vectors: microkernel.tile(vectors) for vectors in self.tiles}
        self.step_bytes = microkernel.step_bytes
        # Nothing is converted, so that memory holds two factors a query, and a block's exact sums.
        width = max(self.tiles) * self.lanes
        self.rescales, self.scales = self.converted, self.converted.at(width)
        self.exact = Memory(self.scales.at(width).address, INT32)

    def _largest(self, rows: Rows, count: Value) -> Value:
        if rows.start.dtype != INT32:
            return super()._largest(rows, count)
        most = self.code.variable(self.code.constant(0, INT32))
        with self.code.loop(count) as position:
            for scale in range(self.group.words - 1, self.depth, self.group.words):
                most.set(most.get().max(rows.at(position).start[scale] & 0x7FFFFFFF))
        return most.get().bits_as(FLOAT32) * LARGEST_NORM

    def _words(self, row: Rows, first: Number) -> Value:
        return row._replace(start=Memory(row.start.address, FLOAT32)).load(first)

    def _key_words(self, rows: Rows, count: Value) -> tuple[Value, Number]:
        return rows.start.address, rows.pitch * WORD

    def _attend(self, first_key: Value, count: Value) -> None:
        code, lanes = self.code, self.lanes
        first_key, count = first_key & -2, count + (first_key & 1)  # Values lie in pairs.
        values, pairs, scales = (
            rows_of(self.emitter, tensor, self.head) for tensor in self.attention.sources[2:]
        )
        self._multiply_keys(first_key, count)
        with code.loop(self.count) as vector:
            self._weigh_in_levels(vector, first_key, count, values, scales)
        start, steps = pairs.at(first_key // 2).start.address, (count + 1) // 2
        pitch = pairs.pitch * WORD
        self._multiply(start, WORD, self.outputs, steps, pitch, self.scores, self.exact, 0)
        with code.loop(self.width, step=lanes) as column:
            rescale, scale = self.rescales.load(column, lanes), self.scales.load(column, lanes)
            with code.loop(self.outputs * self.width, column, step=self.width) as place:
                earlier = self.sums.load(place, lanes) * rescale
                self.sums.store(
                    place, self.exact.load(place, lanes).to(FLOAT32).fma(scale, earlier)
                )

    def _weigh_in_levels(
        self, vector: Value, first_key: Value, count: Value, values: Rows, scales: Rows
    ) -> None:
        """Turn one vector's products into words that each hold the weights of two keys."""
        code, lanes, column = self.code, self.lanes, vector * self.lanes
        scores, old_peak = self.scores.at(column), self.peaks.load(column, lanes)
        peak = self._score(vector, first_key, count, old_peak)
        base = softmax_base(peak)
        rescale = maths.exp(old_peak - base)
        total, scale = self._scaled_weights(scores, count, base, scales.at(first_key))
        self.peaks.store(column, peak)
        self.totals.store(column, self.totals.load(column, lanes).fma(rescale, total))
        self.rescales.store(column, rescale)
        self.scales.store(column, scale)
        with code.when(~self.has_finite_values):
            self._add_special_values(column, count, values.at(first_key))
        with code.when((count % 2).equals(1)):
            scores.store(count * self.width, base.like(0).spread(lanes))
        inverse, evens_and_odds = 1 / scale, [n + n % 2 * (2 * lanes - 1) for n in range(2 * lanes)]
        with code.loop((count + 1) // 2 * self.width, step=self.width) as place:
            first, second = (
                scores.load(place * 2 + skip, lanes).fma(inverse, ROUNDER).bits_as(INT16)
                for skip in (0, self.width)
            )
            scores.store(place, first.shuffle(second, evens_and_odds).bits_as(FLOAT32))

    def _scaled_weights(
        self, scores: Memory, count: Value, base: Value, scales: Rows
    ) -> tuple[Value, Value]:
        """Replace scores by weights times their values' scales.

        Returns the plain weights' total, and the scale at which the results fit in levels.
        """
        code, lanes, done = self.code, self.lanes, self.code.constant(0)
        total, scaled_total, most = (code.variable(base.like(0), lanes) for _ in range(3))
        weigh = maths.rough_attention_weights(self.gain)
        for together in dict.fromkeys([code.isa.interleaved_vectors, 1]):
            start, done = done, count // together * together
            with code.loop(done, start, together) as first:
                keys = [first + key for key in range(together)]
                exponents = joined([scores.load(key * self.width, lanes) - base for key in keys])
                weights = weigh(exponents)
                for number, key in enumerate(keys):
                    weight = weights.shuffle(weights, range(number * lanes, (number + 1) * lanes))
                    total.set(total.get() + weight)
                    weight = weight * scales.at(key).start[0]
                    scores.store(key * self.width, weight)
                    scaled_total.set(scaled_total.get() + weight)
                    most.set(most.get().max(weight))
        scale = (scaled_total.get() * (1 / _LARGEST_LEVEL_SUM)).max(most.get() * (1 / 32767))
        return total.get(), scale.max(SMALLEST_SCALE)

    def _add_special_values(self, column: Value, count: Value, values: Rows) -> None:
        """A NaN or an infinity has the level 0, so its terms are added to the rescaled sums."""
        code, lanes = self.code, self.lanes
        rescale = self.rescales.load(column, lanes)
        self.rescales.store(column, rescale.like(1).spread(lanes))
        with code.loop(self.outputs * self.width, column, step=self.width) as place:
            self.sums.store(place, self.sums.load(place, lanes) * rescale)
        with code.loop(count) as key, code.loop(self.outputs) as feature:
            value = values.at(key).start[feature].to(FLOAT32)
            with code.when(~(abs(value) < math.inf)):
                sums = self.sums.at(feature * self.width + column)
                weight = self.scores.load(key * self.width + column, lanes)
                sums.store(0, weight.fma(value, sums.load(0, lanes)))
