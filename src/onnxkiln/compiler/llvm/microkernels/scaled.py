"""Turns an integer microkernel into one for `ScaledRows`, whose sums are float32.

Its step is a whole scale group. The group is summed exactly in integers, and that sum is multiplied
by the scales of its row and its column and added to the result. In a panel, each group has its
levels as the integer microkernel packs them, and then a row of float32 scales. If rows are
unsigned, a row of int32 follows, which cancels their zero level.
"""

import math
from dataclasses import dataclass, field

from onnxkiln.compiler.llvm.code import Code, Variable
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE, WORD, Tile
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT16, INT32
from onnxkiln.compiler.tensor.scaled import ScaleGroup


@dataclass(frozen=True)
class ScaledMicrokernel(Microkernel):
    integers: Microkernel = field(kw_only=True)
    group: ScaleGroup = field(kw_only=True)

    @property
    def per_step(self) -> int:
        return self.group.length

    @property
    def column_bytes(self) -> int:
        return self.group.length * self.right.itemsize + WORD * (2 if self.group.zero_level else 1)

    def prefetch_reach(self, width: int) -> int:
        return self.integers.prefetch_reach(width) * (self.per_step // self.integers.per_step)

    def tile(self, vectors: int) -> Tile:
        return _ScaledTile(self.integers.tile(vectors).rows, vectors, self)


def scaled(integers: Microkernel, group: ScaleGroup) -> ScaledMicrokernel:
    return ScaledMicrokernel(
        f"{integers.name}_by_{group.length}",
        integers.operands,
        integers.shapes,
        integers.left,
        integers.right,
        FLOAT32,
        integers.step,
        step_bytes=group.words * WORD,
        integers=integers,
        group=group,
    )


@dataclass(frozen=True)
class _ScaledTile(Tile):
    microkernel: ScaledMicrokernel

    @property
    def name(self) -> str:
        return f"tile_{self.microkernel.name}_{self.rows}x{self.vectors}"

    def multiply(self, code: Code, height: int) -> None:
        _, rows, taps, skip, depth, stride, panel, sums, resume, ahead, ahead_step = code.parameters
        integers, group, lanes = self.microkernel.integers, self.microkernel.group, code.isa.lanes
        width, steps = self.vectors * lanes, group.length // integers.per_step
        results = Memory(sums, FLOAT32)
        with code.when(resume.equals(0)):
            for place in range(height * self.vectors):
                results.store(place * lanes, code.constant(0, FLOAT32).spread(lanes))

        right, coming = code.variable(panel), code.variable(ahead)
        ahead_step = (ahead_step + (steps - 1)) // steps
        with code.loop(taps) as tap:
            starts = [Memory(rows).at(tap * self.rows)[row] + skip for row in range(height)]
            with code.loop(depth * stride, step=stride) as first:
                totals = self._first_totals(right.get(), height)
                end = first + steps * integers.step_bytes
                with code.loop(end, first, integers.step_bytes) as offset:
                    if height > 1:  # One row is faster with the hardware's prefetcher alone.
                        for line in range(0, integers.prefetch_reach(width), CACHE_LINE):
                            Memory(coming.get() + line).prefetch()
                    integers.accumulate(totals, starts, offset, right.get())
                    right.set(right.get() + width * integers.column_bytes)
                    coming.set(coming.get() + ahead_step)
                exact = [total.get() for total in integers.by_row(totals, height, self.vectors)]
                self._add(results, exact, [start + end for start in starts], right.get())
                right.set(right.get() + width * WORD * (2 if group.zero_level else 1))

    def _first_totals(self, panel: Value, height: int) -> list[Variable]:
        """A group's sums start at 0, or at the number that cancels the rows' zero level."""
        code, microkernel, lanes = panel.code, self.microkernel, panel.code.isa.lanes
        if not microkernel.group.zero_level:
            count = microkernel.integers.accumulator_count(height, self.vectors)
            return [code.variable(code.constant(0, INT32), lanes) for _ in range(count)]
        last_row = Memory(panel + self.vectors * lanes * (microkernel.column_bytes - WORD), INT32)
        offsets = [last_row.load(vector * lanes, lanes) for vector in range(self.vectors)]
        return [code.variable(offset) for offset in offsets * height]

    def _add(self, results: Memory, exact: list[Value], row_scales: list[Value], at: Value) -> None:
        """Add one group's integer sums to the results. The panel's scales are at `at`."""
        lanes = at.code.isa.lanes
        for row, address in enumerate(row_scales):
            scale = Memory(address, FLOAT32)[0]
            for vector in range(self.vectors):
                place = row * self.vectors + vector
                # The product of the two scales could underflow, so they are applied one by one.
                term = exact[place].to(FLOAT32) * Memory(at, FLOAT32).load(vector * lanes, lanes)
                results.store(place * lanes, term.fma(scale, results.load(place * lanes, lanes)))

    def finish(self, code: Code) -> None:
        """Infinite terms of both signs give NaN in float32, but their levels need not cancel.

        So each of them is added again by itself, which changes nothing if their signs agree.
        """
        if self.microkernel.group.is_rotated:
            return
        height, rows, taps, skip, depth, stride, panel, sums, *_ = code.parameters
        length, width = self.microkernel.group.length, self.vectors * code.isa.lanes
        with code.loop(height) as row:
            results = Memory(sums, FLOAT32).at(row * width)
            is_finite = abs(results[0]) < math.inf
            with code.when(~is_finite), code.loop(taps) as tap, code.loop(depth) as number:
                levels = Memory(Memory(rows)[tap * self.rows + row] + skip + number * stride, INT16)
                start = panel + (tap * depth + number) * (width * self.microkernel.column_bytes)
                with code.when(Memory(levels.at(length).address, FLOAT32)[0].equals(math.inf)):
                    self._add_infinities(results, levels, Memory(start, INT16))

    def _add_infinities(self, results: Memory, signs: Memory, weights: Memory) -> None:
        code, per_step = results.address.code, self.microkernel.integers.per_step
        width = self.vectors * code.isa.lanes
        with (
            code.loop(self.microkernel.group.length) as at,
            code.when(~signs[at].equals(0)),
            code.loop(width) as column,
        ):
            weight = weights[(at // per_step * width + column) * per_step + at % per_step]
            results[column] += (weight * signs[at]).to(FLOAT32) * math.inf
