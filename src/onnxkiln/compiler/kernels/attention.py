"""The attention kernel, which never stores more than a block of scores.

A unit is a few vectors of queries of one head. Everything is computed transposed, with queries
along the lanes. Keys and values are then read where they lie, and softmax needs no work across
lanes. Keys come a block at a time; each query keeps its greatest score so far, and rescales what
it has summed when that grows. Keys that a mask hides from all of a unit's queries are skipped.
"""

import math

from onnxkiln.compiler.kernels.decoding import join_chunks, rows_of, softmax_base
from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.kernels.tile import WORD, Tile, TileCall
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value, transposed
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32, Expr, MathFunction, Op
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.compiler.tensor.operations import Attention, AttentionChunks
from onnxkiln.sizes import dims

# The scores of a block take half of a 48 KiB L1 cache, and the queries or the sums the rest.
_KEY_BLOCK = 96
# Queries and sums of this many features fit in scratch memory.
MOST_FEATURES = 1024
# No product of a query and a key is taken to exceed this.
_LARGEST_PRODUCT = 1e30
# A score this far below the greatest has a weight of exactly 0.
_NEGLIGIBLE = -100.0
_MONOTONIC = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MIN, Op.MAX, Op.SELECT, MathFunction("tanh")}


def attention_kernel(isa: Isa, attention: Attention, score: Statement) -> Kernel:
    """`score` loops over the heads, the queries and the keys, and its body is a plain value."""
    writer = _Writer(KernelCode(isa), attention, score)
    writer.write()
    heads, queries, keys = score.extents
    features = writer.features + writer.outputs
    cycles = writer.vectors * (keys + 16) * (features // 2 + 10)
    if attention.chunks is not None:
        _, few, chunks, _ = attention.chunks.shape
        cycles = dims.choose(few, few * chunks * (features // 8 + 10), cycles)
        queries = queries - few
    return writer.code.kernel(
        "attention",
        heads * writer.blocks,
        heads * cycles,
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
        self.widened = Memory(code.scratch, FLOAT32).at(used)

    def write(self) -> None:
        code, chunks = self.code, self.attention.chunks
        if chunks is not None:
            with code.when(code.size(chunks.shape[1]) > 0):
                self._join(chunks)
                code.leave()
            if chunks.shape[1] == expr.extent(self.query):
                return
        blocks, vectors = code.size(self.blocks), code.size(self.vectors)
        with code.loop(code.end, code.first) as unit:
            self.emitter = Emitter(code).nested({self.head: unit // blocks})
            self.first = unit % blocks * vectors // blocks
            self.count = (unit % blocks + 1) * vectors // blocks - self.first
            self.width = self.count * self.lanes
            self._start()
            with code.loop(self.keys, step=_KEY_BLOCK) as first_key:
                keys = self._visible(first_key, (self.keys - first_key).min(_KEY_BLOCK))
                with code.when(keys > 0):
                    self._attend(first_key, keys)
            with code.loop(self.count) as vector:
                self._finish(vector)

    def _join(self, chunks: AttentionChunks) -> None:
        """With so few queries, a unit is a head."""
        code, lanes = self.code, self.lanes
        with code.loop(code.end, code.first) as head, code.loop(self.queries) as query:
            row = rows_of(Emitter(code).nested({self.head: head}), self.attention, self.head).at(
                query
            )
            total = join_chunks(code, chunks, head, query, self.sums)
            zeroed, scale = self._is_zeroed(total), 1 / total
            with code.loop(self.outputs, step=lanes) as feature:
                values = zeroed.select(0, self.sums.load(feature, lanes) * scale)
                row.start.store(feature, values, row.mask(feature))

    def _is_zeroed(self, total: Value) -> Value:
        return ~(total > 0) if self.attention.safe else self.keys.equals(0)

    def _attend(self, first_key: Value, keys: Value) -> None:
        _, key, value = self.attention.sources
        start, pitch = self._floats(key, first_key, keys)
        self._multiply(
            start, pitch, keys, self.features, WORD, self.transposed_queries, self.scores, 0
        )
        with self.code.loop(self.count) as vector:
            self._update_online_softmax(vector, first_key, keys)
        start, pitch = self._floats(value, first_key, keys)
        self._multiply(start, WORD, self.outputs, keys, pitch, self.scores, self.sums, 1)

    def _floats(self, tensor: Tensor, first: Value, count: Value) -> tuple[Value, Number]:
        """The address of some positions as float32, and the bytes from one to the next."""
        code, rows = self.code, rows_of(self.emitter, tensor, self.head).at(first)
        if tensor.dtype == FLOAT32:
            return rows.start.address, rows.pitch * WORD
        pitch = math.ceil(rows.features / self.lanes) * self.lanes
        with code.loop(count) as position:
            for feature in range(0, pitch, self.lanes):
                self.widened.store(position * pitch + feature, rows.at(position).load(feature))
        return self.widened.address, pitch * WORD

    def _visible(self, first_key: Value, keys: Value) -> Value:
        """How many keys of a block there are before those that no query of the unit can see."""
        if self.key not in self.score.symbols or not _is_monotonic(self.score):
            return keys
        code, lanes, visible = self.code, self.lanes, self.code.variable(0)
        hoisted = self.emitter.nested()
        hoisted.hoist(self.score, self.query, self.key)
        with code.loop(self.count) as turn:
            vector, end = self.count - 1 - turn, code.variable(keys)
            peak, exists = self.peaks.load(vector * lanes, lanes), self._exists(vector)
            with code.repeat() as leave_if:
                leave_if(end.get() <= visible.get())
                at_key = hoisted.nested({self.key: first_key + end.get() - 1})
                hidden = exists
                for bound in (_LARGEST_PRODUCT, -_LARGEST_PRODUCT):
                    emitter = at_key.vectors(self.query, lanes, self.first + vector, exists)
                    score = emitter.run(self.score, code.constant(bound, FLOAT32).spread(lanes))
                    hidden = hidden & (score.equals(-math.inf) | (score - peak < _NEGLIGIBLE))
                leave_if((hidden ^ exists).any())
                end.set(end.get() - 1)
            visible.set(end.get())
        return visible.get()

    def _exists(self, vector: Value) -> Value:
        left = (self.queries - (self.first + vector) * self.lanes).min(self.lanes).to(expr.INT32)
        return self.code.lane_numbers(self.lanes, expr.INT32) < left

    def _start(self) -> None:
        """Transpose the queries, and clear the sums."""
        code, lanes = self.code, self.lanes
        zeros = code.constant(0, FLOAT32).spread(lanes)
        with code.loop(self.count) as vector:
            top = (self.first + vector) * lanes
            rows = rows_of(self.emitter, self.attention.sources[0], self.head).at(top)
            last = self.queries - 1 - top
            with code.loop(self.features, step=lanes) as feature:
                square = transposed([rows.at(last.min(row)).load(feature) for row in range(lanes)])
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
        exists = self._exists(vector)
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
        base = softmax_base(peak.get())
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
        results = rows_of(self.emitter, self.attention, self.head).at(top)
        total = self.totals.load(column, lanes)
        zeroed, scale = self._is_zeroed(total), 1 / total
        with code.loop(self.outputs, step=lanes) as feature:
            mask = results.mask(feature)
            sums = self.sums.at(feature * self.width + column)
            rows = [sums.load(self.width * row, lanes) * scale for row in range(lanes)]
            for row, values in enumerate(transposed([zeroed.select(0, row) for row in rows])):
                with code.when(top + row < self.queries):
                    results.at(row).start.store(feature, values, mask)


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
