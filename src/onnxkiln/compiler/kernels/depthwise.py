"""The depthwise kernel: a convolution in which each channel has its own filter.

A unit is a short run of pixels in one row of the output. Each input pixel is loaded once for all
the windows that it lies in, through a table of addresses in which padding points at zeros.
"""

import contextlib
import math

from onnxkiln.compiler.kernels.emitter import Emitter, interleaved_lanes
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.operations import Depthwise
from onnxkiln.engine.plan import SCRATCH_BYTES
from onnxkiln.sizes import dims

# Scratch memory holds a unit's sums, and then its table. Both fit within these limits.
_TABLE_START = SCRATCH_BYTES // 2
MOST_CHANNELS = 8192
MOST_TAPS = 1024


def depthwise_kernel(isa: Isa, depthwise: Depthwise, epilogue: Statement) -> Kernel:
    """`epilogue` loops over the rows, the pixels of a row and the channels."""
    code = KernelCode(isa)
    writer = DepthwiseWriter(code, depthwise, epilogue)
    writer.write(code.first, code.end)
    units = epilogue.extents[0] * writer.units_a_line
    return code.kernel("depthwise", units, writer.cost, flops=writer.flops)


class DepthwiseWriter:
    def __init__(self, code: KernelCode, depthwise: Depthwise, epilogue: Statement) -> None:
        self.code, self.depthwise, self.epilogue = code, depthwise, epilogue
        window, lanes = depthwise.window, code.isa.lanes
        # Enough sums to hide the latency of an FMA, with registers left for a row of the filter.
        self.length = 10 if code.isa.registers > 16 else 7
        if isinstance(window.count, int) and window.count:  # Cut a line into runs of equal length.
            runs = math.ceil(window.count / (14 if code.isa.registers > 16 else 8))
            self.length = math.ceil(window.count / runs)
        self.units_a_line = dims.ceil_divide(window.count, self.length)
        taps = math.prod(depthwise.taps) * window.size
        self.cost = depthwise.size * (taps + cost(epilogue.body)[0]) // lanes
        self.flops = 2 * depthwise.size * taps
        # For each input pixel of a run: which sums it goes into, and by which tap.
        self.uses: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.length):
            for tap in range(window.size):
                reach = pixel * window.stride + tap * window.dilation
                self.uses.setdefault(reach, []).append((pixel, tap))
        self.pitch = math.ceil(depthwise.channels / lanes) * lanes
        self.sums, self.table = Memory(code.scratch, FLOAT32), Memory(code.scratch + _TABLE_START)

    def write(self, start: Value, stop: Value) -> None:
        code, lanes, store = self.code, self.code.isa.lanes, self.epilogue.body
        row, pixel, channel = self.epilogue.loops
        channels = code.size(self.depthwise.channels)
        wide = interleaved_lanes(code.isa, self.depthwise.channels)
        with code.loop(stop, start) as unit:
            emitter = Emitter(code).nested({row: unit // code.size(self.units_a_line)})
            first = unit % code.size(self.units_a_line) * self.length
            lines = self._list_pixels(emitter.nested(), first)
            for inner, at in emitter.sweep(channel, lanes, 0, channels):
                self._sum(at, inner.mask, lines)
            emitter.hoist(store, pixel, channel)
            count = (code.size(self.depthwise.window.count) - first).min(self.length)
            with code.loop(count) as number:
                at_pixel = emitter.nested({pixel: first + number})
                at_pixel.hoist(store, channel)
                for inner, at in at_pixel.sweep(channel, wide):
                    inner.run(store, self.sums.load(number * self.pitch + at, wide))

    def _list_pixels(self, emitter: Emitter, first: Value) -> Value:
        """Fill the table with `[line of the window, input pixel]` addresses. Gives the lines."""
        code, depthwise, window = self.code, self.depthwise, self.depthwise.window
        source, _, zeros = depthwise.sources
        reaches = code.numbers(sorted(self.uses))
        pixels = reaches + (first * window.stride - code.size(window.before))
        inside = (pixels >= 0) & (pixels < code.size(depthwise.input_shape[-2]))
        distances = pixels * code.size(depthwise.pixel_stride * source.dtype.itemsize)

        taps = expr.loops_over(depthwise.taps)
        row = layout.unflatten(self.epilogue.loops[0].dim, depthwise.shape[:-2])
        offset, exists = depthwise.line(row, expr.index_of(taps))
        emitter.hoist_index(offset + exists, *taps)
        lines = code.variable(0)
        with contextlib.ExitStack() as loops:
            for tap, size in zip(taps, depthwise.taps, strict=True):
                emitter = emitter.nested({tap: loops.enter_context(code.loop(size))})
            memory, index = emitter.address(source, offset)
            found = inside & (emitter.index(exists) > 0)
            addresses = found.select(
                distances + memory.at(index).address, code.memory(zeros).address
            )
            self.table.store(lines.get() * len(self.uses), addresses)
            lines.set(lines.get() + 1)
        return lines.get()

    def _sum(self, channel: Value, mask: Value | None, lines: Value) -> None:
        code, lanes, size = self.code, self.code.isa.lanes, self.depthwise.window.size
        weights = code.memory(self.depthwise.sources[1]).at(channel)
        zeros = code.memory(self.depthwise.sources[2])
        zero = None if self.depthwise.centred else zeros[0].to(FLOAT32)
        sums = [code.variable(code.constant(0, FLOAT32), lanes) for _ in range(self.length)]
        with code.loop(lines) as line:
            filters = weights.at(line * (size * self.pitch))
            factors = [filters.load(tap * self.pitch, lanes) for tap in range(size)]
            addresses = self.table.at(line * len(self.uses))
            for number, reach in enumerate(sorted(self.uses)):
                values = Memory(addresses[number], zeros.dtype).load(channel, lanes, mask)
                values = values.to(FLOAT32) if zero is None else values.to(FLOAT32) - zero
                for pixel, tap in self.uses[reach]:
                    sums[pixel].set(values.fma(factors[tap], sums[pixel].get()))
        for pixel, total in enumerate(sums):
            self.sums.store(channel + pixel * self.pitch, total.get())
