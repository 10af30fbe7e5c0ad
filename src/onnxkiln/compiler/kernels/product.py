"""The product kernel: matrix products and convolutions, each with its epilogue.

Rows are read in place, through a table of their addresses, so a convolution needs no im2col copy of
its input. A unit is one tile of rows times one strip of columns, which is a panel or a few shallow
ones. Units are numbered by block of rows, then by strip, then by tile. Threads therefore split a
product with few rows by columns, so that each reads its own part of the weights, and one with many
rows by rows.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnxkiln.compiler.kernels.emitter import Emitter, interleaved_lanes
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.scaled import scaled
from onnxkiln.compiler.llvm.microkernels.tile import WORD, Tile, TileCall
from onnxkiln.compiler.llvm.values import Value, joined
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.operations import Product
from onnxkiln.engine.plan import SCRATCH_BYTES
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

# Scratch memory holds the sums of a block, its table of addresses, and dequantized weights.
_TABLE_START = SCRATCH_BYTES // 4
_TABLE_BYTES = SCRATCH_BYTES // 2
SPARE_START = _TABLE_START + _TABLE_BYTES
MOST_TAPS = _TABLE_BYTES // 64
# A block of this many rows stays in L2 while it is multiplied by one panel after another.
BLOCK_ROWS = 264
SMALL_BLOCK_ROWS = 48
# How far ahead rows are prefetched: those of the left operand, the result and any residual.
_TILES_AHEAD = 2
# The weights and the sums of a unit with several panels stay in L1.
_UNIT_BYTES, _UNIT_COLUMNS = 16 << 10, 256


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    most_tiles: int  # In a block of rows.
    # A panel is multiplied in segments: groups of taps, or parts of one tap's depth.
    tap_step: int
    depth_step: int
    segmented: bool
    resident: bool  # Whether all the weights stay in L2.
    panels: int = 1  # How many a unit multiplies its rows by, before one epilogue for them all.
    even: bool = False  # Whether rows are cut into `EvenTiles`, and not into full ones and a rest.


class Share(NamedTuple):
    """The rows of one call of the kernel, and which units of them it does."""

    rows: Value
    tiles: Value
    block_tiles: Value
    first: Value
    end: Value


class EvenTiles(NamedTuple):
    """Rows cut into tiles whose heights differ by at most one.

    A tile of one or two rows waits for its own sums, and takes nearly as long as a full one.
    """

    total: Value
    height: Value
    taller: Value  # This many tiles, the first, have one row more.

    @staticmethod
    def of(rows: Value, most: int) -> "EvenTiles":
        count = (rows + (most - 1)) // most
        return EvenTiles(count, rows // count.max(1), rows % count.max(1))

    def rows(self, tile: Value) -> tuple[Value, Value]:
        """The first row of a tile, and its height."""
        is_taller = (tile < self.taller).to(expr.INT64)
        return tile * self.height + tile.min(self.taller), self.height + is_taller


def microkernel_of(isa: Isa, product: Product) -> Microkernel:
    entry = isa.microkernel(product.operands)
    return entry if product.group is None else scaled(entry, product.group)


def blocking_of(isa: Isa, product: Product) -> Blocking:
    microkernel = microkernel_of(isa, product)
    taps, depth = math.prod(product.taps), layout.typical(product.depth)
    tile, step_bytes = microkernel.tile(product.width // isa.lanes), microkernel.step_bytes
    # Two segments, the one in use and the one being prefetched, take half of L2. Rows get the rest.
    longest = isa.usual_l2_bytes // 4 // (product.width * step_bytes)
    static = isinstance(product.depth, int)
    depth_step = _even_step(depth, longest) if static else longest
    tap_step = _even_step(taps, max(longest // depth, 1)) if static and depth <= longest else 1
    # If the weights stay in L2, reading them again is cheap, and small blocks keep the rows in L1.
    # Otherwise each block reads them from memory, so blocks are as large as scratch memory allows.
    resident = taps * depth * layout.typical(product.columns) * step_bytes <= isa.l2_bytes // 2
    rows = min(SMALL_BLOCK_ROWS if resident else BLOCK_ROWS, _TABLE_BYTES // (8 * taps))
    segmented = not static or tap_step < taps or depth_step < depth
    panel_bytes = taps * depth * product.width * microkernel.column_bytes
    panels = 1 if segmented else _panels_a_unit(isa, product, panel_bytes)
    most_tiles, even = rows // tile.rows, microkernel.suits_any_height
    return Blocking(tile, most_tiles, tap_step, depth_step, segmented, resident, panels, even)


def _panels_a_unit(isa: Isa, product: Product, panel_bytes: int) -> int:
    """A shallow product spends much of its time in the epilogue, which is faster on longer rows."""
    if not isinstance(product.columns, int) or product.columns % product.width:
        return 1
    panels = product.columns // product.width
    least = min(isa.interleaved_vectors * isa.lanes // product.width, 2)
    most = min(_UNIT_BYTES // max(panel_bytes, 1), _UNIT_COLUMNS // product.width)
    # An even number gives the epilogue more vectors to interleave, which pays at any depth.
    even = [n for n in range(2, max(most, least) + 1, 2) if panels % n == 0]
    return max(even or [n for n in range(1, most + 1) if panels % n == 0], default=1)


def _even_step(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def product_kernel(isa: Isa, product: Product, epilogue: Statement) -> Kernel:
    """`epilogue` loops over the batch, the rows and the columns."""
    return ProductWriter(KernelCode(isa), product, epilogue, blocking_of(isa, product)).kernel()


class ProductWriter:
    def __init__(self, code: KernelCode, product: Product, epilogue: Statement, blocks: Blocking):
        self.code, self.product, self.epilogue, self.blocking = code, product, epilogue, blocks
        self.tile, self.taps = blocks.tile, math.prod(product.taps)
        self.batch, self.row, self.column = epilogue.loops
        self.tiles = dims.ceil_divide(expr.extent(self.row), self.tile.rows)
        self.strips = dims.ceil_divide(product.columns, product.width * blocks.panels)
        self.table = Memory(code.scratch + _TABLE_START)
        self.microkernel = microkernel_of(code.isa, product)
        self.panel_pitch = product.width * self.microkernel.column_bytes
        # How many 32-bit words of a row one unit of depth is, and how many elements.
        self.words, self.elements = self.microkernel.step_bytes // WORD, self.microkernel.per_step

    @property
    def units_a_line(self) -> Dim:
        """How many units one item of the batch has."""
        return self.tiles * self.strips

    @property
    def cost(self) -> Dim:
        batches, rows, _ = self.epilogue.extents
        words = self.taps * self.product.depth * self.words
        vectors = batches * self.strips * self.blocking.panels * self.tile.vectors
        return vectors * ((rows + 8) * words // 2 + rows * cost(self.epilogue.body)[0])

    @property
    def flops(self) -> Dim:
        return 2 * self.product.size * self.taps * self.product.depth * self.elements

    def kernel(self) -> Kernel:
        batches = self.epilogue.extents[0]
        self.write(self.code.first, self.code.end)
        shares_weights = self.product.sources[1].fixed and batches == 1 and not self.product.choices
        return self.code.kernel(
            "conv" if self.product.taps else "matmul",
            batches * self.units_a_line,
            self.cost,
            frozenset([self.tile]),
            flops=self.flops,
            panels=self.strips if shares_weights and isinstance(self.strips, int) else 0,
        )

    def _share(self, first: Value, end: Value) -> Share:
        code, blocks = self.code, dims.ceil_divide(self.tiles, self.blocking.most_tiles)
        sizes = expr.extent(self.row), self.tiles, dims.ceil_divide(self.tiles, blocks)
        rows, tiles, block_tiles = map(code.size, sizes)
        return Share(rows, tiles, block_tiles, first, end)

    def write(self, start: Value, stop: Value) -> None:
        code, strips = self.code, self.code.size(self.strips)
        self.rows, tiles, block_tiles, first_unit, end_unit = self._share(start, stop)
        self.even_tiles = EvenTiles.of(self.rows, self.tile.rows) if self.blocking.even else None
        cursor, listed = code.variable(first_unit), code.variable(-1)
        with code.repeat() as leave_if:
            unit = cursor.get()
            leave_if(unit >= end_unit)
            batch, in_batch = unit // (tiles * strips), unit % (tiles * strips)
            top = in_batch // (block_tiles * strips) * block_tiles
            height = (tiles - top).min(block_tiles)
            in_block = in_batch - top * strips
            first = in_block % height
            end = (first + (end_unit - unit)).min(height)
            emitter = Emitter(code).nested({self.batch: batch})
            with self._choosing(batch):
                with code.when(~listed.get().equals(unit - in_block)):
                    self._list_rows(emitter, top, height)
                    listed.set(unit - in_block)
                self._multiply(emitter, in_block // height, top, first, end)
            cursor.set(unit + (end - first))

    @contextlib.contextmanager
    def _choosing(self, batch: Value) -> Iterator[None]:
        """Find the matrix of one item of the batch, and skip the body if it has none."""
        if (choices := self.product.choices) is None:
            yield
            return
        number = self.code.memory(choices.numbers)[batch]
        with self.code.when(number < choices.matrices):
            self.panels_before = number * self.code.size(self.strips * self.blocking.panels)
            yield

    def _stored(self, panel: Value) -> Value:
        """The number of a panel among those of all the matrices."""
        return panel if self.product.choices is None else panel + self.panels_before

    def _tile_rows(self, tile: Value) -> tuple[Value, Value]:
        """The first row of a tile, and its height."""
        if self.even_tiles:
            return self.even_tiles.rows(tile)
        return tile * self.tile.rows, (self.rows - tile * self.tile.rows).min(self.tile.rows)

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
            # Each lane computes one row's address. Those past the last row are never read.
            rows = code.lane_numbers(height) + self._tile_rows(top + tile)[0]
            emitter = emitter.nested({self.row: rows})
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

    def _multiply(
        self, emitter: Emitter, strip: Value, top: Value, first: Value, end: Value
    ) -> None:
        code, product, tile, blocking = self.code, self.product, self.tile, self.blocking
        depth, pitch = code.size(product.depth), product.width * product.dtype.itemsize
        batch = layout.unflatten(self.batch.dim, product.batch)
        memory, index = emitter.address(product.sources[1], product.right(batch))
        with contextlib.ExitStack() as loops:
            tap = word = code.constant(0)
            if blocking.segmented:
                tap = loops.enter_context(code.loop(self.taps, step=blocking.tap_step))
                word = loops.enter_context(code.loop(depth.max(1), step=blocking.depth_step))
            taps = (self.taps - tap).min(blocking.tap_step)
            words = (depth - word).min(blocking.depth_step)
            first_panel = self._stored(strip * blocking.panels)
            segment = self._segment(memory.at(index).address, first_panel, tap, word, words)
            weights_step = self._weights_step(end - first)
            number = loops.enter_context(code.loop(end, first))
            row, height = self._tile_rows(top + number)
            sums = code.scratch + number * (tile.rows * pitch * blocking.segmented)
            ahead = self._coming_weights(segment, taps * words, number - first, weights_step)
            ahead_step, panel_bytes = weights_step, taps * words * self.panel_pitch
            ahead_pitch = panel_bytes
            if blocking.resident:  # After the first block, prefetch rows instead of weights.
                rows = (*self._coming_rows(number, taps * words), code.constant(0))
                weights = ahead, ahead_step, ahead_pitch
                ahead, ahead_step, ahead_pitch = map((top > 0).select, rows, weights)
            for panel in code.turns(blocking.panels, 1):
                call = TileCall(
                    height=height,
                    rows=self.table.at((number * self.taps + tap) * tile.rows).address,
                    taps=taps,
                    skip=word * self.microkernel.step_bytes,
                    depth=words,
                    stride=self.microkernel.step_bytes,
                    panel=segment + panel * panel_bytes,
                    sums=sums + panel * (tile.rows * pitch),
                    resume=(tap + word).min(1),
                    ahead=ahead + panel * ahead_pitch,
                    ahead_step=ahead_step,
                )
                code.invoke(tile.name, *call)
            with code.when((tap + taps).equals(self.taps) & (word + words).equals(depth)):
                self._finish(emitter, Memory(sums, product.dtype), row, height, strip)

    def _segment(self, start: Value, panel: Value, tap: Value, word: Value, words: Value) -> Value:
        """The address of the segment of a panel that starts at this tap and depth."""
        depth = self.code.size(self.product.depth)
        return start + ((panel * self.taps + tap) * depth + word) * self.panel_pitch

    def _weights_step(self, tiles: Value) -> Value:
        """These tiles share the prefetching of the next weights. Each takes this much a step."""
        reach = self.microkernel.prefetch_reach(self.product.width)
        return ((self.panel_pitch - 1 + tiles) // tiles).min(reach)

    def _coming_weights(self, segment: Value, depth: Value, tile: Value, step: Value) -> Value:
        """Where one tile's share of the next weights starts."""
        return segment + depth * (self.panel_pitch * self.blocking.panels + tile * step)

    def _coming_rows(self, tile: Value, words: Value) -> tuple[Value, Value]:
        """Where a later tile's rows probably start, and a step that prefetches all of them."""
        last_tap = self.table.at((tile * self.taps + self.taps - 1) * self.tile.rows)
        span = (last_tap[1] - last_tap[0]) * self.tile.rows
        return last_tap[0] + span * _TILES_AHEAD, span // words.max(1)

    @contextlib.contextmanager
    def _at_row(self, emitter: Emitter, row: Value) -> Iterator[Emitter]:
        yield emitter.nested({self.row: row})

    def _finish(
        self, outer: Emitter, sums: Memory, top: Value, height: Value, strip: Value
    ) -> None:
        """Apply the epilogue to a unit's `[panel, row, column]` sums, while they are in L1."""
        code, width, lanes = self.code, self.product.width, self.code.isa.lanes
        store, start, stop = self.epilogue.body, code.constant(0), None
        if self.strips != 1:
            start = strip * width
            stop = (start + width).min(code.size(self.product.columns))
        with code.loop(height) as row, self._at_row(outer, top + row) as emitter:
            emitter.lookahead = (self.row, _TILES_AHEAD * self.tile.rows * self.product.columns)
            emitter.hoist(store, self.column)
            line = sums.at(row * width)
            if self.product.columns % width == 0:
                self._finish_whole_panels(emitter, line, strip)
            else:
                used = 1 if self.product.columns == 1 else lanes
                for inner, column in emitter.sweep(self.column, used, start, stop):
                    inner.run(store, line.load(column - start, used))

    def _finish_whole_panels(self, emitter: Emitter, line: Memory, strip: Value) -> None:
        """Several vectors go at once, and they may come from neighbouring panels."""
        width, columns = self.product.width, self.product.width * self.blocking.panels
        lanes, pitch = interleaved_lanes(self.code.isa, columns), self.tile.rows * width
        piece, stretch = math.gcd(lanes, width), math.lcm(lanes, width)
        for first in self.code.turns(columns, stretch):
            sums = line.at(first // width * pitch)
            for start in range(0, stretch, lanes):
                places = (divmod(at, width) for at in range(start, start + lanes, piece))
                parts = [sums.load(panel * pitch + column, piece) for panel, column in places]
                number = strip * (columns // lanes) + first // lanes + start // lanes
                inner = emitter.vectors(self.column, lanes, number)
                inner.run(self.epilogue.body, joined(parts))
