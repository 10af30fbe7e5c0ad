"""The product kernel: matrix products and convolutions, each with its epilogue.

Rows are read where they lie, through a table of their addresses, so a convolution needs no
unrolled copy of its input. A unit is one tile of one panel. Units run through a block of rows for
one panel, then the next panel, then the next block: few rows are shared out by columns, so that
each thread reads its own part of the weights, and many by rows.
"""

import contextlib
import math
from dataclasses import dataclass

from onnxkiln.compiler.kernels.blocks import (
    PREFETCH_DISTANCE,
    IntegerTile,
    dequantize,
    multiply_row,
)
from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.kernels.tile import WORD, Tile, TileCall, prefetch_reach
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.operations import BlockFormat, Product
from onnxkiln.engine.plan import SCRATCH_BYTES
from onnxkiln.sizes import dims

# Scratch memory holds the sums of a block, its table of addresses, and widened weights.
_TABLE_START = SCRATCH_BYTES // 4
_TABLE_BYTES = SCRATCH_BYTES // 2
_WIDENED_START = _TABLE_START + _TABLE_BYTES
MOST_TAPS = _TABLE_BYTES // 64
# A block of this many rows stays in L2 while the panels go by.
BLOCK_ROWS = 264
_SMALL_BLOCK_ROWS = 48
# The widest panel of this depth takes 32 KiB, and is still in L1 when the tiles read it.
_WIDENED_DEPTH = 128
# How far ahead rows are prefetched: those of the left operand, the result and any residual.
_TILES_AHEAD = 2


@dataclass(frozen=True)
class _Blocking:
    tile: Tile | IntegerTile
    most_tiles: int  # In a block of rows.
    # A panel is multiplied in segments: groups of taps, or parts of one tap's depth.
    tap_step: int
    depth_step: int
    segmented: bool
    resident: bool


def _blocking(isa: Isa, product: Product) -> _Blocking:
    vectors = product.width // isa.lanes
    taps, depth = math.prod(product.taps), layout.typical(product.depth)
    if product.form and product.kind == "blocks":
        height = 6 if isa.registers > 16 else 3  # Each sum takes an integer and a float register.
        # These weights cost little to read again, and small blocks keep each row with one thread.
        fitting = isa.l2_bytes // 2 // (depth * product.form.activation_words * WORD)
        tiles = max(min(fitting, _SMALL_BLOCK_ROWS) // height, 1)
        return _Blocking(IntegerTile(product.form, height, vectors), tiles, 1, depth, False, False)
    tile = Tile(product.kind, dict(isa.tile_rows)[vectors], vectors)
    # The segment in use and the one being prefetched leave half of L2 to the rows.
    longest = isa.l2_bytes // 4 // (product.width * WORD)
    static = isinstance(product.depth, int)
    depth_step = _even_step(depth, longest) if static else longest
    if product.form:
        depth_step = product.form.block * max(_WIDENED_DEPTH // product.form.block, 1)
    tap_step = _even_step(taps, max(longest // depth, 1)) if static and depth <= longest else 1
    # Weights that stay in L2 cost nothing to read again, and small blocks keep the rows in L1.
    # Others are read once a block, so blocks are as large as the scratch memory allows.
    resident = taps * depth * layout.typical(product.columns) * WORD <= isa.l2_bytes // 2
    rows = min(_SMALL_BLOCK_ROWS if resident else BLOCK_ROWS, _TABLE_BYTES // (8 * taps))
    segmented = not static or tap_step < taps or depth_step < depth
    return _Blocking(tile, rows // tile.rows, tap_step, depth_step, segmented, resident)


def _even_step(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def product_kernel(isa: Isa, product: Product, epilogue: Statement) -> Kernel:
    """`epilogue` loops over the batch, the rows and the columns."""
    writer = _Writer(KernelCode(isa), product, epilogue, _blocking(isa, product))
    writer.write()
    batches, rows, _ = epilogue.extents
    words = math.prod(product.taps) * product.depth
    per_word = WORD // product.sources[0].dtype.itemsize
    if isinstance(writer.tile, IntegerTile):
        words, per_word = words * (writer.tile.form.block // WORD), WORD
    vectors = batches * writer.panels * writer.tile.vectors
    cycles = vectors * ((rows + 8) * words // 2 + rows * cost(epilogue.body)[0])
    shares_weights = product.sources[1].fixed and batches == 1
    return writer.code.kernel(
        "conv" if product.taps else "matmul",
        batches * writer.tiles * writer.panels,
        cycles,
        frozenset([writer.tile]),
        flops=2 * product.size * words * per_word,
        panels=writer.panels if shares_weights and isinstance(writer.panels, int) else 0,
    )


class _Writer:
    def __init__(self, code: KernelCode, product: Product, epilogue: Statement, blocks: _Blocking):
        self.code, self.product, self.epilogue, self.blocking = code, product, epilogue, blocks
        self.tile, self.taps = blocks.tile, math.prod(product.taps)
        self.batch, self.row, self.column = epilogue.loops
        self.rows = code.size(expr.extent(self.row))
        self.tiles = dims.ceil_divide(expr.extent(self.row), self.tile.rows)
        self.panels = dims.ceil_divide(product.columns, product.width)
        self.table = Memory(code.scratch + _TABLE_START)

    def write(self) -> None:
        code = self.code
        blocks = dims.ceil_divide(self.tiles, self.blocking.most_tiles)
        tiles, panels = code.size(self.tiles), code.size(self.panels)
        block_tiles = code.size(dims.ceil_divide(self.tiles, blocks))
        cursor, listed = code.variable(code.first), code.variable(-1)
        with code.repeat() as leave_if:
            unit = cursor.get()
            leave_if(unit >= code.end)
            batch, in_batch = unit // (tiles * panels), unit % (tiles * panels)
            top = in_batch // (block_tiles * panels) * block_tiles
            height = (tiles - top).min(block_tiles)
            in_block = in_batch - top * panels
            first = in_block % height
            end = (first + (code.end - unit)).min(height)
            emitter = Emitter(code).nested({self.batch: batch})
            with code.when(~listed.get().equals(unit - in_block)):
                self._list_rows(emitter, top, height)
                listed.set(unit - in_block)
            self._multiply_panel(emitter, in_block // height, top, first, end)
            cursor.set(unit + (end - first))

    def _list_rows(self, emitter: Emitter, top: Value, count: Value) -> None:
        """Fill the table with `[tile, tap, tile row]` addresses."""
        code, product, height = self.code, self.product, self.tile.rows
        taps = expr.loops_over(product.taps)
        offset, exists = product.left(
            layout.unflatten(self.batch.dim, product.batch),
            layout.unflatten(self.row.dim, product.rows),
            expr.index_of(taps),
        )
        with code.loop(count) as tile, contextlib.ExitStack() as loops:
            # A tile's rows go along the lanes. Those past the last row are never read.
            emitter = emitter.vectors(self.row, height, top + tile)
            offset, exists = emitter.spread(offset), emitter.spread(exists)
            entry = code.variable(tile * (self.taps * height))
            for number, tap in enumerate(taps):
                emitter.hoist_index(offset + exists, *taps[number:])
                emitter = emitter.nested(
                    {tap: loops.enter_context(code.loop(product.taps[number]))}
                )
            memory, index = emitter.address(product.sources[0], offset)
            padding = code.memory(product.sources[2]).address
            found = (emitter.index(exists) > 0).select(memory.at(index).address, padding)
            self.table.store(entry.get(), found.spread(height))
            entry.set(entry.get() + height)

    def _multiply_panel(
        self, emitter: Emitter, panel: Value, top: Value, first: Value, end: Value
    ) -> None:
        code, product, form = self.code, self.product, self.product.form
        if form is None or product.kind != "f32" or product.depth % form.block != 0:
            self._multiply(emitter, panel, top, first, end)
            return
        for alone in code.cases(self.rows.equals(1), (True, False)):
            if alone:
                self._multiply_row(emitter, panel, form)
            else:
                self._multiply(emitter, panel, top, first, end)

    def _multiply_row(self, emitter: Emitter, panel: Value, form: BlockFormat) -> None:
        """Storing dequantized weights for one row would take longer than using them."""
        code, width, lanes = self.code, self.product.width, self.code.isa.lanes
        blocks, step = code.size(self.product.depth // form.block), self.blocking.depth_step
        start, sums = self._packed_panel(panel), Memory(code.scratch, expr.FLOAT32)
        with code.loop(blocks, step=step // form.block) as first:
            row = Memory(self.table[0], expr.FLOAT32).at(first * form.block)
            count = (blocks - first).min(step // form.block)
            for vector, total in enumerate(multiply_row(form, width, start, first, count, row)):
                earlier = sums.load(vector * lanes, lanes)
                sums.store(vector * lanes, (first > 0).select(total + earlier, total))
        self._finish(emitter, sums, code.constant(0), code.constant(1), panel)

    def _packed_panel(self, panel: Value) -> Value:
        packed = self.product.sources[1]
        words = self.code.size(dims.product(packed.shape[1:]))
        return self.code.memory(packed).at(panel * words).address

    def _multiply(
        self, emitter: Emitter, panel: Value, top: Value, first: Value, end: Value
    ) -> None:
        code, product, tile, blocking = self.code, self.product, self.tile, self.blocking
        depth, pitch = code.size(product.depth), product.width * WORD
        batch = layout.unflatten(self.batch.dim, product.batch)
        memory, index = emitter.address(product.sources[1], product.right(batch))
        with contextlib.ExitStack() as loops:
            tap = loops.enter_context(code.loop(self.taps, step=blocking.tap_step))
            word = loops.enter_context(code.loop(depth.max(1), step=blocking.depth_step))
            taps = (self.taps - tap).min(blocking.tap_step)
            words = (depth - word).min(blocking.depth_step)
            segment = self._segment(memory.at(index).address, panel, tap, word, words)
            number = loops.enter_context(code.loop(end, first))
            row = (top + number) * tile.rows
            height = (self.rows - row).min(tile.rows)
            sums = code.scratch + number * (tile.rows * pitch * blocking.segmented)
            ahead, ahead_step = self._coming_weights(
                segment, taps * words, number - first, end - first
            )
            if blocking.resident:  # Then only the first block has to wait for weights.
                rows, rows_step = self._coming_rows(number, taps * words)
                ahead, ahead_step = (
                    (top > 0).select(rows, ahead),
                    (top > 0).select(rows_step, ahead_step),
                )
            call = TileCall(
                height=height,
                rows=self.table.at((number * self.taps + tap) * tile.rows).address,
                taps=taps,
                skip=word * WORD,
                depth=words,
                stride=WORD,
                panel=segment,
                sums=sums,
                resume=(tap + word).min(1),
                ahead=ahead,
                ahead_step=ahead_step,
            )
            code.invoke(tile.name, *call)
            with code.when((tap + taps).equals(self.taps) & (word + words).equals(depth)):
                self._finish(emitter, Memory(sums, product.dtype), row, height, panel)

    def _segment(self, start: Value, panel: Value, tap: Value, word: Value, words: Value) -> Value:
        """The address of a panel's `words` from this tap and word on."""
        code, form, width = self.code, self.product.form, self.product.width
        depth = code.size(self.product.depth)
        if form is None:
            return start + ((panel * self.taps + tap) * depth + word) * (width * WORD)
        start = self._packed_panel(panel)
        if isinstance(self.tile, IntegerTile):
            return start
        floats = Memory(code.scratch + _WIDENED_START, expr.FLOAT32)
        count = (words + (form.block - 1)) // form.block
        dequantize(form, width, start, word // form.block, count, floats)
        return floats.address

    def _coming_weights(
        self, segment: Value, depth: Value, tile: Value, tiles: Value
    ) -> tuple[Value, Value]:
        """An address and a step for one of the tiles that together prefetch the next segment."""
        if isinstance(self.tile, IntegerTile):
            pitch = reach = self.tile.form.block_bytes * self.product.width
        else:
            pitch, reach = (
                self.product.width * WORD,
                prefetch_reach(self.code.isa, self.tile.vectors),
            )
        step = ((pitch - 1 + tiles) // tiles).min(reach)
        ahead = depth * (pitch + tile * step)
        if isinstance(self.tile, IntegerTile):  # A lone tile streams the weights from memory.
            ahead = tiles.equals(1).select(PREFETCH_DISTANCE, ahead)
        return segment + ahead, step

    def _coming_rows(self, tile: Value, words: Value) -> tuple[Value, Value]:
        """Where a later tile's rows probably start, and the step that covers them in `words`."""
        last_tap = self.table.at((tile * self.taps + self.taps - 1) * self.tile.rows)
        span = (last_tap[1] - last_tap[0]) * self.tile.rows
        return last_tap[0] + span * _TILES_AHEAD, span // words.max(1)

    def _finish(
        self, emitter: Emitter, sums: Memory, top: Value, height: Value, panel: Value
    ) -> None:
        """Apply the epilogue to one tile, while it is in L1."""
        code, width, lanes = self.code, self.product.width, self.code.isa.lanes
        store, start, stop = self.epilogue.body, code.constant(0), None
        if self.panels != 1:
            start = panel * width
            stop = (start + width).min(code.size(self.product.columns))
        with code.loop(height) as row:
            emitter = emitter.nested({self.row: top + row})
            emitter.lookahead = (self.row, _TILES_AHEAD * self.tile.rows * self.product.columns)
            emitter.hoist(store, self.column)
            line = sums.at(row * width)
            if self.product.columns % width == 0:
                for vector in range(self.tile.vectors):
                    inner = emitter.vectors(self.column, lanes, panel * self.tile.vectors + vector)
                    inner.run(store, line.load(vector * lanes, lanes))
            else:
                used = 1 if self.product.columns == 1 else lanes
                for inner, column in emitter.sweep(self.column, used, start, stop):
                    inner.run(store, line.load(column - start, used))
