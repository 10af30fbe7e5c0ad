"""The kernel that makes `ScaledRows`. It also computes the floats, unless a product stored them."""

import functools
import math

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.quantize import rotate
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.operators import across_each
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, Op
from onnxkiln.compiler.tensor.scaled import LARGEST_NORM, ROUNDER, SMALLEST_SCALE, ScaledRows

# A group's sum of squares neither underflows nor overflows if its peak lies between these.
_LOWEST_PEAK, _HIGHEST_PEAK = 1e-15, 1e18


def scaled_rows_kernel(isa: Isa, scaled: ScaledRows, element: Statement) -> Kernel:
    """`element` loops over the rows and the depth, and its body gives the floats."""
    code = KernelCode(isa)
    _Writer(code, scaled).write(element)
    rows, depth = element.extents
    each_element, each_row = cost(element.body, element.loops[1])
    return code.kernel("quantize", rows, rows * (depth * (each_element + 8) + each_row) // 16)


class _Writer:
    """Groups wait in scratch memory until there is one for each lane of a vector of scales."""

    def __init__(self, code: KernelCode, scaled: ScaledRows) -> None:
        self.code, self.scaled, self.group, self.lanes = code, scaled, scaled.group, code.isa.lanes
        # For each waiting group, a vector of partial results.
        self.peaks = Memory(code.scratch, INT32)
        self.squares = Memory(code.scratch, FLOAT32).at(self.lanes**2)
        self.scales = self.squares.at(self.lanes**2)
        self.inverses = self.scales.at(self.lanes)
        self.floats = self.inverses.at(self.lanes)

    def write(self, element: Statement) -> None:
        code, lanes, (row, column) = self.code, self.lanes, element.loops
        count, vectors = code.size(self.scaled.count), self.group.length // lanes
        waiting, one = code.variable(0), code.constant(1, FLOAT32).spread(lanes)
        for slot in range(lanes):  # Stale denormals in unused lanes would be slow.
            self.peaks.store(slot * lanes, one.bits_as(INT32))
            self.squares.store(slot * lanes, one)
        with code.loop(code.end, code.first) as number:
            emitter = Emitter(code).nested({row: number})
            emitter.hoist(element.body, column)
            with code.loop(count) as index:
                floats = self.floats.at(waiting.get() * self.group.length)
                with code.loop(vectors) as vector:
                    inner = emitter.vectors(column, lanes, index * vectors + vector)
                    floats.store(vector * lanes, inner.run(element.body).spread(lanes))
                if self.group.is_rotated:
                    rotate(floats, self.group.length)
                self._measure(floats, waiting.get())
                waiting.set(waiting.get() + 1)
                done = number * count + index + 1
                with code.when(waiting.get().equals(lanes) | done.equals(code.end * count)):
                    self._round_all(done - waiting.get(), waiting.get())
                    waiting.set(0)

    def _measure(self, floats: Memory, slot: Value) -> None:
        vectors = [floats.load(at, self.lanes) for at in range(0, self.group.length, self.lanes)]
        # Compared as integers, magnitudes keep their order, and NaN is the greatest.
        peaks = [abs(vector).bits_as(INT32) for vector in vectors]
        self.peaks.store(slot * self.lanes, functools.reduce(Value.max, peaks))
        if not self.group.is_rotated:
            squares = functools.reduce(Value.__add__, [vector * vector for vector in vectors])
            self.squares.store(slot * self.lanes, squares)

    def _reduced(self, op: Op, partial: Memory) -> Value:
        lanes = self.lanes
        return across_each(op, [partial.load(slot * lanes, lanes) for slot in range(lanes)])

    def _group_scales(self) -> Value:
        peaks = self._reduced(Op.MAX, self.peaks).bits_as(FLOAT32)
        scales = (peaks * (1 / self.group.largest_level)).max(SMALLEST_SCALE)
        if self.group.is_rotated:
            return scales.equals(math.inf).select(math.nan, scales)
        by_norm = self._reduced(Op.ADD, self.squares).intrinsic("sqrt") * (1 / LARGEST_NORM)
        by_bound = peaks * (math.sqrt(self.group.length) / LARGEST_NORM)
        is_measured = (peaks > _LOWEST_PEAK) & (peaks < _HIGHEST_PEAK)
        return scales.max(is_measured.select(by_norm, by_bound))

    def _round_all(self, first: Value, count: Value) -> None:
        """Write the `count` waiting groups. `first` counts the tensor's groups before them."""
        code, group, scales = self.code, self.group, self._group_scales()
        self.scales.store(0, scales)
        self.inverses.store(0, scales.equals(math.inf).select(1, 1 / scales))
        span = min(self.lanes * 4 // group.stored.itemsize, group.length & -group.length)
        with code.loop(count) as slot:
            floats, scale = self.floats.at(slot * group.length), self.scales[slot]
            if not group.is_rotated:
                with code.when(scale.equals(math.inf)), code.loop(group.length) as at:
                    is_infinite = abs(floats[at]).equals(math.inf)
                    floats[at] = is_infinite.select(floats[at].min(1).max(-1), 0)
            words = code.memory(self.scaled).at((first + slot) * group.words)
            levels, inverse = Memory(words.address, group.stored), self.inverses[slot]
            for start in range(0, group.length, span):
                rounded = floats.load(start, span).fma(inverse, ROUNDER + group.zero_level)
                levels.store(start, rounded.bits_as(INT32).to(group.stored))
            words[group.words - 1] = scale.bits_as(INT32)
