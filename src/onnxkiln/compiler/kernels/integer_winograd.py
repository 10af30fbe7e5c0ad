"""The kernel of a quantized Winograd convolution: its products, and the transform of their sums.

Transformed weights are up to 8 times as large as their levels, so they are never stored. Each unit
makes those that it needs, a few at a time, and uses them while they are cached. A unit is a block
of patches times one panel of filters. Its sums stay in scratch memory until they are transformed.
"""

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.product import EvenTiles
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.kernels.transform import both_sides, finish_patch, patch_counts, times
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE, WORD, TileCall
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.expr import INT16, INT32
from onnxkiln.compiler.tensor.integer_winograd import IntegerWinograd
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.sizes import dims

PANEL_VECTORS = 2
# Transforming a weight takes about as long as multiplying it by this many patches.
TRANSFORM_COST = 2
# Enough patches to repay that, and few enough for their sums to stay in L2.
_BLOCK_PATCHES = 54
# How much of one point's panel is made at a time. Shorter calls of a tile are much slower.
_SEGMENT_BYTES = 8192
# Scratch memory holds a table of addresses, one patch's results, the weights and the sums.
_RESULTS_START, _WEIGHTS_START, _SUMS_START = 1 << 10, 4 << 10, 128 << 10


def integer_winograd_kernel(isa: Isa, conv: IntegerWinograd, epilogue: Statement) -> Kernel:
    """`epilogue` loops over the images, the rows, the pixels of a row and the filters."""
    return _Writer(KernelCode(isa), conv, epilogue).kernel()


class _Writer:
    def __init__(self, code: KernelCode, conv: IntegerWinograd, epilogue: Statement) -> None:
        self.code, self.conv, self.epilogue = code, conv, epilogue
        self.tile = code.isa.microkernel(Operands.INT16).tile(PANEL_VECTORS)
        self.side, self.reach = len(conv.for_output), len(conv.for_filter)
        self.counts = patch_counts(conv.shape, self.side)
        self.patches = dims.product(self.counts)
        self.panels, self.steps, *_ = static(conv.sources[1].shape)
        self.width = PANEL_VECTORS * code.isa.lanes
        segments = -(-self.steps * self.width * WORD // _SEGMENT_BYTES)
        self.segment = -(-self.steps // segments)
        # The extra lines keep the points from competing for the same sets of the cache.
        self.weights_pitch = self.segment * self.width + CACHE_LINE // WORD
        self.sums_pitch = _BLOCK_PATCHES * self.width + CACHE_LINE // WORD
        self.table = Memory(code.scratch)
        self.weights = Memory(code.scratch + _WEIGHTS_START, INT32)
        self.sums = Memory(code.scratch + _SUMS_START, INT32)

    def kernel(self) -> Kernel:
        code, blocks = self.code, dims.ceil_divide(self.patches, _BLOCK_PATCHES)
        with code.loop(code.end, code.first) as unit:
            block, panel = unit // self.panels, unit % self.panels
            top, end = ((block + n) * code.size(self.patches) // code.size(blocks) for n in (0, 1))
            with code.loop(end, top) as patch:
                row = code.memory(self.conv.sources[0]).at(patch * (2 * self.steps))
                self.table[patch - top] = row.address
            tiles = EvenTiles.of(end - top, self.tile.rows)
            for turn in range(self.reach // 2):
                with code.loop(self.steps, step=self.segment) as first:
                    steps = (self.steps - first).min(self.segment)
                    self._transform_weights(panel, turn, first, steps)
                    self._multiply(tiles, turn, first, steps)
            with code.loop(end, top) as patch:
                self._finish(panel, patch, self.sums.at((patch - top) * self.width))
        words = self.reach**2 * self.steps * self.panels * self.width
        cycles = (self.patches + TRANSFORM_COST * blocks) * words // 2
        cycles += self.conv.size * (6 + cost(self.epilogue.body)[0])
        units, tiles_used = blocks * self.panels, frozenset([self.tile])
        flops = 4 * self.patches * words
        return code.kernel("winograd", units, cycles // code.isa.lanes, tiles_used, flops)

    def _lines(self, turn: int) -> list[int]:
        """The two lines of a patch for the points p and -p, or for infinity and 0."""
        return [(2 * turn + 1 + n) % self.reach for n in (0, 1)]

    def _transform_weights(self, panel: Value, turn: int, first: Value, steps: Value) -> None:
        """Make one segment of the panel, for each point in two lines of a patch."""
        code, conv, lanes = self.code, self.conv, 2 * self.code.isa.lanes
        vectors, vector_bytes = self.steps * PANEL_VECTORS, 9 * lanes
        levels = code.memory(conv.sources[1]).at(panel * (vectors * vector_bytes))
        with code.loop(steps * PANEL_VECTORS) as number:
            vector = first * PANEL_VECTORS + number
            # The turns share the prefetching of the next panel.
            share = (vector + turn * vectors) * -(-2 * vector_bytes // self.reach)
            levels.prefetch(share + vectors * vector_bytes)
            filters = levels.at(vector * vector_bytes)
            taps = [filters.load(tap * lanes, lanes).to(INT16) for tap in range(9)]
            if len(conv.sources) > 2:
                at = (panel * PANEL_VECTORS + number % PANEL_VECTORS) * lanes
                zeros = code.memory(conv.sources[2]).load(at, lanes)
                taps = [tap - zeros for tap in taps]
            factors = [conv.for_filter[line] for line in self._lines(turn)]
            lines = zip(*(times(factors, taps[x::3]) for x in range(3)), strict=True)
            transformed = self.weights.at(number * code.isa.lanes)
            for point, weights in enumerate(w for x in lines for w in times(conv.for_filter, x)):
                transformed.store(point * self.weights_pitch, weights.bits_as(INT32))

    def _multiply(self, tiles: EvenTiles, turn: int, first: Value, steps: Value) -> None:
        """Multiply by that segment, and prefetch as much of the next turn's patches."""
        code, reach = self.code, self.reach
        point_bytes = code.size(self.patches * self.steps * WORD)
        with code.loop(2 * reach) as x, code.loop(tiles.total) as number:
            (row, height), point = tiles.rows(number), (x + self._lines(turn)[0] * reach) % reach**2
            coming = self.table[row] + (point + 2 * reach) % reach**2 * point_bytes
            call = TileCall(
                height=height,
                rows=self.table.at(row).address,
                taps=1,
                skip=point * point_bytes + first * WORD,
                depth=steps,
                stride=WORD,
                panel=self.weights.at(x * self.weights_pitch).address,
                sums=self.sums.at(point * self.sums_pitch + row * self.width).address,
                resume=first.min(1),
                ahead=coming + first * height * WORD,
                ahead_step=height * WORD,
            )
            code.invoke(self.tile.name, *call)

    def _finish(self, panel: Value, number: Value, sums: Memory) -> None:
        """Transform one patch's sums, and apply the epilogue."""
        code, lanes = self.code, self.code.isa.lanes
        results = Memory(code.scratch + _RESULTS_START, INT32)
        with code.loop(self.width, step=lanes) as at:
            points = (sums.at(at).load(n * self.sums_pitch, lanes) for n in range(self.reach**2))
            for n, result in both_sides(self.conv.for_output, points):
                results.at(at).store(n * self.width, result)
        patch, filters = expr.loop(self.patches), self.conv.shape[-1]
        emitter, place = (
            Emitter(code).nested({patch: number}),
            layout.unflatten(patch.dim, self.counts),
        )
        channel, start = self.epilogue.loops[-1], panel * self.width
        for here, store, pixel in finish_patch(emitter, self.epilogue, place, self.side):
            line = results.at(pixel * self.width)
            if filters % self.width == 0:
                here.vectors(channel, self.width, panel).run(store, line.load(0, self.width))
            else:
                stop = (start + self.width).min(code.size(filters))
                for inner, at in here.sweep(channel, lanes, start, stop):
                    inner.run(store, line.load(at - start, lanes))
