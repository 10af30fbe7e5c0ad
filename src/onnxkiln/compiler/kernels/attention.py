"""The attention kernel, which never stores more than a block of scores.

A unit is a few vectors of queries of one head. Everything is computed transposed, with queries
along the lanes. Keys and values are then read where they lie, and softmax needs no work across
lanes. Keys come a block at a time; each query keeps its greatest score so far, and rescales what
it has summed when that grows.
"""

import math

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode, Tile
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.kernels.tile import WORD, TileCall
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value, transposed
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.movement import locate, static, stride
from onnxkiln.compiler.tensor.operations import Attention
from onnxkiln.sizes import dims

# The scores of a block take half of a 48 KiB L1 cache, and the queries or the sums the rest.
_KEY_BLOCK = 96
# Queries and sums of this many features fit in scratch memory.
MOST_FEATURES = 1024


def attention_kernel(isa: Isa, attention: Attention, score: Statement) -> Kernel:
    """`score` loops over the heads, the queries and the keys, and its body is a plain value."""
    writer = _Writer(KernelCode(isa), attention, score)
    writer.write()
    heads, queries, keys = score.extents
    features = writer.features + writer.outputs
    return writer.code.kernel(
        "attention",
        heads * writer.blocks,
        heads * writer.vectors * (keys + 16) * (features // 2 + 10),
        frozenset(writer.tiles.values()),
        flops=2 * heads * queries * keys * features,
    )


class _Writer:
    def __init__(self, code: KernelCode, attention: Attention, score: Statement) -> None:
        self.code, self.attention, self.score = code, attention, score.body
        self.head, self.query, self.key = score.loops
        self.queries, self.keys = map(code.size, score.extents[1:])
        self.features, self.outputs = static([attention.sources[0].shape[-1], attention.shape[-1]])
        self.lanes, widest = code.isa.lanes, code.isa.widest_tile
        self.tiles = {n: Tile("f32", rows, n) for n, rows in code.isa.tile_rows}
        self.vectors = dims.ceil_divide(score.extents[1], self.lanes)
        self.blocks = dims.ceil_divide(self.vectors, widest)

        # Each of these arrays has one column for every query of the unit.
        self.table = Memory(code.scratch)
        used = 16
        arrays = []
        for rows in (self.features + self.lanes, self.outputs + self.lanes, _KEY_BLOCK, 1, 1):
            arrays.append(Memory(code.scratch, FLOAT32).at(used))
            used += rows * widest * self.lanes
        self.transposed_queries, self.sums, self.scores, self.peaks, self.totals = arrays

    def write(self) -> None:
        code = self.code
        blocks, vectors = code.size(self.blocks), code.size(self.vectors)
        with code.loop(code.end, code.first) as unit:
            self.emitter = Emitter(code).nested({self.head: unit // blocks})
            self.first = unit % blocks * vectors // blocks
            self.count = (unit % blocks + 1) * vectors // blocks - self.first
            self.width = self.count * self.lanes
            self._start()
            with code.loop(self.keys, step=_KEY_BLOCK) as first_key:
                keys = (self.keys - first_key).min(_KEY_BLOCK)
                _, key, value = self.attention.sources
                start, pitch = self._rows(key, first_key)
                self._multiply(
                    start, pitch, keys, self.features, WORD, self.transposed_queries, self.scores, 0
                )
                with code.loop(self.count) as vector:
                    self._update_online_softmax(vector, first_key, keys)
                start, pitch = self._rows(value, first_key)
                self._multiply(start, WORD, self.outputs, keys, pitch, self.scores, self.sums, 1)
            with code.loop(self.count) as vector:
                self._finish(vector)

    def _rows(self, tensor: Tensor, first: Value) -> tuple[Value, Value]:
        """The address of a position in this unit's head, and the bytes from one to the next."""
        head = layout.unflatten(self.head.dim, tensor.shape[:-2])
        memory, index = self.emitter.nested().address(*locate(tensor, (*head, 0, 0)))
        pitch = stride(tensor, -2)
        assert pitch is not None
        step = self.code.size(pitch * WORD)
        return memory.at(index).address + first * step, step

    def _feature_mask(self, first: Value, count: int) -> Value | None:
        return self.code.lane_numbers(self.lanes) < count - first if count % self.lanes else None

    def _start(self) -> None:
        """Transpose the queries, and clear the sums."""
        code, lanes = self.code, self.lanes
        zeros = code.constant(0, FLOAT32).spread(lanes)
        with code.loop(self.count) as vector:
            top = (self.first + vector) * lanes
            start, pitch = self._rows(self.attention.sources[0], top)
            last = self.queries - 1 - top
            with code.loop(self.features, step=lanes) as feature:
                mask = self._feature_mask(feature, self.features)
                rows = [Memory(start + last.min(row) * pitch, FLOAT32) for row in range(lanes)]
                square = transposed([row.load(feature, lanes, mask) for row in rows])
                for row, column in enumerate(square):
                    self.transposed_queries.store(
                        (feature + row) * self.width + vector * lanes, column
                    )
            self.peaks.store(vector * lanes, zeros - math.inf)
            self.totals.store(vector * lanes, zeros)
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
    ) -> None:
        """Multiply a matrix whose rows are `pitch` bytes apart, and elements `step`, by a panel."""
        code = self.code
        for vectors in code.cases(self.count, self.tiles):
            tile = self.tiles[vectors]
            with code.loop(rows, step=tile.rows) as top:
                for row in range(tile.rows):
                    self.table[row] = start + (top + row) * pitch
                call = TileCall(
                    height=(top.like(rows) - top).min(tile.rows),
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

    def _update_online_softmax(self, vector: Value, first_key: Value, keys: Value) -> None:
        """Turn one vector's products into weights, and bring its sums to the same scale."""
        code, lanes, column = self.code, self.lanes, vector * self.lanes
        scores, number = self.scores.at(column), self.first + vector
        left = (self.queries - number * lanes).min(lanes).to(expr.INT32)
        exists = code.lane_numbers(lanes, expr.INT32) < left
        old_peak = self.peaks.load(column, lanes)
        peak = code.variable(old_peak)
        hoisted = self.emitter.nested()
        hoisted.hoist(self.score, self.query, self.key)
        with code.loop(keys) as key:
            emitter = hoisted.nested({self.key: first_key + key})
            emitter = emitter.vectors(self.query, lanes, number, exists)
            score = emitter.run(self.score, scores.load(key * self.width, lanes))
            scores.store(key * self.width, score.spread(lanes))
            peak.set(peak.get().max(score))
        # While every key so far is masked out, the weights are exp(-inf - 0), not exp(NaN).
        base = peak.get().equals(-math.inf).select(0, peak.get())
        rescale = maths.exp_of_negative(old_peak - base)
        total = code.variable(self.totals.load(column, lanes) * rescale)
        with code.loop(keys * self.width, step=self.width) as place:
            weight = maths.exp_of_negative(scores.load(place, lanes) - base)
            scores.store(place, weight)
            total.set(total.get() + weight)
        self.peaks.store(column, peak.get())
        self.totals.store(column, total.get())
        with code.when(first_key > 0), code.loop(self.outputs) as feature:
            place = feature * self.width + column
            self.sums.store(place, self.sums.load(place, lanes) * rescale)

    def _finish(self, vector: Value) -> None:
        """Divide one vector's sums by its total weight, and store them by query."""
        code, lanes, column = self.code, self.lanes, vector * self.lanes
        top = (self.first + vector) * lanes
        start, pitch = self._rows(self.attention, top)
        total = self.totals.load(column, lanes)
        zeroed = ~(total > 0) if self.attention.safe else self.keys.equals(0)
        scale = 1 / total
        with code.loop(self.outputs, step=lanes) as feature:
            mask = self._feature_mask(feature, self.outputs)
            sums = self.sums.at(feature * self.width + column)
            rows = [sums.load(self.width * row, lanes) * scale for row in range(lanes)]
            for row, values in enumerate(transposed([zeroed.select(0, row) for row in rows])):
                with code.when(top + row < self.queries):
                    Memory(start + pitch * row, FLOAT32).store(feature, values, mask)
