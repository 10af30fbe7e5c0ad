"""The product kernel for weights that stay quantized in blocks.

A step of decoding has one row, and unpacking the weights then costs as much as multiplying them. So
when frames in lockstep have one tile each, one call of the kernel multiplies the rows of them all.

A lone row is bound by memory, and a core reads that a quarter faster from two distant places at
once than from one. So the panels are taken from the two halves of the matrix in turn, and a lone
row takes one of each at the same time.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.product import (
    SMALL_BLOCK_ROWS,
    SPARE_START,
    Blocking,
    ProductWriter,
    Share,
    blocking_of,
)
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.blocks import PREFETCH_DISTANCE, dequantize, multiply_row
from onnxkiln.compiler.llvm.microkernels.tile import WORD, TileCall
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.compiler.tensor.operations import PackedProduct, QuantizedRows
from onnxkiln.sizes import dims

# The widest panel of this depth takes 32 KiB as floats, and is still in L1 when the tiles read it.
_DEQUANTIZED_DEPTH = 128
# The table of addresses is followed by each row's frame, and its number in that frame.
_MOST_ROWS = 1024
_STREAMS = 2  # Four were no faster.
_LEAST_PANELS_IN_STREAMS = 32  # Threads could not share the pairs of fewer evenly.


def packed_product_kernel(isa: Isa, product: PackedProduct, epilogue: Statement) -> Kernel:
    writer = _IntegerWriter if isinstance(product.sources[0], QuantizedRows) else _FloatWriter
    return dataclasses.replace(
        writer(KernelCode(isa), product, epilogue).kernel(), joins_frames=True
    )


class _JoiningWriter(ProductWriter):
    def __init__(
        self, code: KernelCode, product: PackedProduct, epilogue: Statement, blocks: Blocking
    ) -> None:
        super().__init__(code, product, epilogue, blocks)
        self.form, self.top_row = product.form, code.variable(0)
        self.frames, self.numbers = self.table.at(_MOST_ROWS), self.table.at(2 * _MOST_ROWS)

    def _share(self, first: Value, end: Value) -> Share:
        code, alone, rows = self.code, super()._share(first, end), self.code.variable(0)
        with code.loop(code.frame_count) as number, code.in_frame(code.frames[number]):
            rows.set(rows.get() + code.size(expr.extent(self.row)))
        tiles = (rows.get() + (self.tile.rows - 1)) // self.tile.rows
        joined = Share(rows.get(), tiles, tiles, first * tiles, end * tiles)
        return Share(*map((code.frame_count > 1).select, joined, alone))

    def _list_rows(self, emitter: Emitter, top: Value, count: Value) -> None:
        code, product, entry = self.code, self.product, self.code.variable(0)
        batch = layout.unflatten(self.batch.dim, product.batch)
        offset, _ = product.left(batch, layout.unflatten(self.row.dim, product.rows), ())
        self.top_row.set(top * self.tile.rows)
        with code.loop(code.frame_count) as number, code.in_frame(frame := code.frames[number]):
            end = ((top + count) * self.tile.rows).min(code.size(expr.extent(self.row)))
            with code.loop(end, self.top_row.get()) as row:
                memory, index = emitter.nested({self.row: row}).address(product.sources[0], offset)
                self.table[entry.get()] = memory.at(index).address
                self.frames[entry.get()], self.numbers[entry.get()] = frame, row
                entry.set(entry.get() + 1)

    @contextlib.contextmanager
    def _at_row(self, emitter: Emitter, row: Value) -> Iterator[Emitter]:
        entry = row - self.top_row.get()
        with self.code.in_frame(self.frames[entry]):
            yield emitter.nested({self.row: self.numbers[entry]})

    def _panel(self, number: Value) -> Value:
        packed = self.product.sources[1]
        words = self.code.size(dims.product(packed.shape[1:]))
        return self.code.memory(packed).at(number * words).address


class _IntegerWriter(_JoiningWriter):
    def __init__(self, code: KernelCode, product: PackedProduct, epilogue: Statement) -> None:
        isa, (blocks, words) = code.isa, static(product.sources[0].shape[-2:])
        microkernel = isa.block_microkernel(product.form.bits)
        tile = microkernel.tile(product.form)
        # Quantized weights are cheap to read again, and small blocks keep each row on one thread.
        rows = min(isa.l2_bytes // 2 // (blocks * words * WORD), SMALL_BLOCK_ROWS)
        blocking = Blocking(
            tile, max(rows // tile.rows, 1), 1, blocks, segmented=False, resident=False
        )
        super().__init__(code, product, epilogue, blocking)
        self.words, self.elements = product.form.block // WORD, product.form.block
        self.streams = _streams(isa, product, epilogue)
        self.row_tile = microkernel.row_tile(product.form, self.streams)

    def kernel(self) -> Kernel:
        kernel = super().kernel()
        more = {self.row_tile} if self.streams > 1 else set()
        return dataclasses.replace(kernel, tiles=kernel.tiles | more)

    def write(self, start: Value, stop: Value) -> None:
        code = self.code
        if self.streams > 1:
            with code.when((code.size(expr.extent(self.row)) * code.frame_count).equals(1)):
                self._multiply_lone_row(start, stop)
                code.leave()
        super().write(start, stop)

    def _multiply_lone_row(self, start: Value, stop: Value) -> None:
        """Of the units that go together, the first does the work of all."""
        code, streams, zero = self.code, self.streams, self.code.constant(0)
        emitter, sums = Emitter(code).nested({self.batch: zero}), Memory(code.scratch, FLOAT32)
        self._list_rows(emitter, zero, zero + 1)
        apart = code.size(self.strips) // streams
        with code.loop((stop + (streams - 1)) // streams, (start + (streams - 1)) // streams) as n:
            call = TileCall(
                height=1,
                rows=self.table.address,
                taps=1,
                skip=0,
                depth=code.size(self.product.depth),
                stride=self._panel(n + apart) - self._panel(n),
                panel=self._panel(n),
                sums=sums.address,
                resume=0,
                ahead=0,
                ahead_step=0,
            )
            code.invoke(self.row_tile.name, *call)
            with code.loop(streams) as stream:
                own = sums.at(stream * self.product.width)
                self._finish(emitter, own, zero, zero + 1, n + stream * apart)

    def _in_turn(self, strip: Value) -> Value:
        """The panel to take at this place in the order."""
        apart = self.code.size(self.strips) // self.streams
        return strip % self.streams * apart + strip // self.streams

    def _multiply(
        self, emitter: Emitter, strip: Value, top: Value, first: Value, end: Value
    ) -> None:
        self.next_panel = self._panel(self._stored(self._in_turn(strip + 1)))
        super()._multiply(emitter, self._in_turn(strip), top, first, end)

    def _segment(self, start: Value, panel: Value, tap: Value, word: Value, words: Value) -> Value:
        return self._panel(panel)

    def _weights_step(self, tiles: Value) -> Value:
        return (self.form.block_bytes * self.product.width - 1 + tiles) // tiles

    def _coming_weights(self, segment: Value, depth: Value, tile: Value, step: Value) -> Value:
        pitch = self.form.block_bytes * self.product.width
        # A single tile reads the weights straight from memory, so it prefetches just ahead.
        shared = self.next_panel + depth * tile * step
        return step.equals(pitch).select(segment + PREFETCH_DISTANCE, shared)


def _streams(isa: Isa, product: PackedProduct, epilogue: Statement) -> int:
    """In how many places at once the weights are read."""
    panels = static(product.sources[1].shape)[0]
    is_one_matrix = epilogue.extents[0] == 1 and product.choices is None
    is_even = panels % _STREAMS == 0 and panels >= _LEAST_PANELS_IN_STREAMS
    return _STREAMS if is_one_matrix and is_even and not isa.cpu.is_wasm else 1


class _FloatWriter(_JoiningWriter):
    def __init__(self, code: KernelCode, product: PackedProduct, epilogue: Statement) -> None:
        step = max(_DEQUANTIZED_DEPTH, product.form.block)
        blocks = dataclasses.replace(
            blocking_of(code.isa, product), depth_step=step, segmented=True, panels=1, even=False
        )
        super().__init__(code, product, epilogue, blocks)

    def _segment(self, start: Value, panel: Value, tap: Value, word: Value, words: Value) -> Value:
        form, floats = self.form, Memory(self.code.scratch + SPARE_START, FLOAT32)
        count = (words + (form.block - 1)) // form.block
        dequantize(form, self.product.width, self._panel(panel), word // form.block, count, floats)
        return floats.address

    def _multiply(
        self, emitter: Emitter, panel: Value, top: Value, first: Value, end: Value
    ) -> None:
        whole_blocks = self.product.depth % self.form.block == 0
        for alone in (
            self.code.cases(self.rows.equals(1), (True, False)) if whole_blocks else [False]
        ):
            if alone:
                self._multiply_row(emitter, panel)
            else:
                super()._multiply(emitter, panel, top, first, end)

    def _multiply_row(self, emitter: Emitter, panel: Value) -> None:
        """Storing dequantized weights for one row would take longer than using them."""
        code, form, width, lanes = self.code, self.form, self.product.width, self.code.isa.lanes
        blocks, step = code.size(self.product.depth // form.block), self.blocking.depth_step
        start, sums = self._panel(self._stored(panel)), Memory(code.scratch, FLOAT32)
        with code.loop(blocks, step=step // form.block) as first:
            row = Memory(self.table[0], FLOAT32).at(first * form.block)
            count = (blocks - first).min(step // form.block)
            for vector, total in enumerate(multiply_row(form, width, start, first, count, row)):
                earlier = sums.load(vector * lanes, lanes)
                sums.store(vector * lanes, (first > 0).select(total + earlier, total))
        self._finish(emitter, sums, code.constant(0), code.constant(1), panel)
