"""The microkernel of a plain product: its tile shapes, its packing and its step.

A step multiplies a few neighbouring elements of each row by as many of each column. The right
operand is packed in panels of `[step, column, element of the step]`, and rows are read in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm.code import Code, Variable
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE, WORD, Tile, TileShape
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import INT32
from onnxkiln.compiler.tensor.operands import Operands

# `step(sums, left, right)` gives the new sums. All three are vectors.
Step = Callable[[Value, Value, Value], Value]


@dataclass(frozen=True)
class Microkernel:
    """An entry of an instruction set's table.

    By default each lane holds one column's sum, and a step broadcasts each row to all lanes. An
    instruction that arranges its lanes otherwise overrides the methods about accumulators.
    """

    name: str
    operands: Operands
    shapes: tuple[TileShape, ...]
    left: DType  # The rows are converted to this type before the product.
    right: DType
    sums: DType
    step: Step
    # Loads one step of so many columns from an index on, if the weights must be widened for `step`.
    widen: Callable[[Memory, int, int], Value] | None = None
    step_bytes: int = WORD  # How much of a row one step takes.
    unrolled: int = 1  # How many steps a turn of the loop takes, where rows are contiguous.
    # For each shape, how many vectors of a step stay in registers, if they do not all fit.
    # Each row reads the others again.
    held_columns: tuple[int, ...] = ()

    @property
    def per_step(self) -> int:
        """How many elements of a row, or of a column, one step takes."""
        return self.step_bytes // self.left.itemsize

    @property
    def column_bytes(self) -> int:
        """How much of a column one step takes."""
        return self.per_step * self.right.itemsize

    @property
    def widest(self) -> TileShape:
        return self.shapes[-1]

    @property
    def suits_any_height(self) -> bool:
        """Whether a tile that lacks a row or two is as fast, row for row, as a full one."""
        return self.unrolled == 1

    def tile(self, vectors: int) -> Tile:
        return _DenseTile(*next(shape for shape in self.shapes if shape.vectors == vectors), self)

    def prefetch_reach(self, width: int) -> int:
        """How many bytes a tile of this many columns prefetches a step: half of what it reads."""
        return max(CACHE_LINE, width * self.step_bytes // 2)

    @property
    def lane_type(self) -> DType:
        return self.left if self.left.kind == "f" else INT32

    def accumulator_count(self, height: int, vectors: int) -> int:
        return height * vectors

    def column(self, panel: Value, vector: int) -> Value:
        """One vector of columns, counted from this address."""
        lanes = panel.code.isa.lanes
        if self.widen is None:
            return Memory(panel, self.lane_type).load(vector * lanes, lanes)
        return self.widen(Memory(panel, self.right), vector * lanes * self.per_step, lanes)

    def accumulate(
        self, totals: Sequence[Variable], rows: Sequence[Value], offset: Value, panel: Value
    ) -> None:
        """Take the step that lies at `panel`, and `offset` bytes after the address of each row."""
        lanes, vectors = offset.code.isa.lanes, len(totals) // len(rows)
        held = self.held_columns[vectors - 1] if self.held_columns else vectors
        columns = [self.column(panel, vector) for vector in range(held)]
        for row, start in enumerate(rows):
            left = Memory(start + offset, self.lane_type)[0].spread(lanes)
            weights = Memory(panel, self.lane_type)
            others = [weights.load_again(vector * lanes, lanes) for vector in range(held, vectors)]
            for total, column in zip(totals[row * vectors :], columns + others, strict=False):
                total.set(self.step(total.get(), left, column))

    def by_row(self, totals: list[Variable], height: int, vectors: int) -> list[Variable]:
        """The accumulators as `[row, vector of columns]`."""
        return totals


@dataclass(frozen=True)
class _DenseTile(Tile):
    microkernel: Microkernel

    @property
    def name(self) -> str:
        return f"tile_{self.microkernel.name}_{self.rows}x{self.vectors}"

    def multiply(self, code: Code, height: int) -> None:
        _, rows, taps, skip, depth, stride, panel, sums, resume, ahead, ahead_step = code.parameters
        microkernel, lanes = self.microkernel, code.isa.lanes
        width, zero = self.vectors * lanes, code.constant(0, microkernel.sums)
        count = microkernel.accumulator_count(height, self.vectors)
        totals = [code.variable(zero, lanes) for _ in range(count)]

        right, coming = code.variable(panel), code.variable(ahead)
        with code.loop(taps) as tap:
            starts = [Memory(rows).at(tap * self.rows)[row] + skip for row in range(height)]
            done = code.constant(0)
            if microkernel.unrolled > 1 and height in (1, self.rows):
                done = (
                    stride.equals(microkernel.step_bytes).select(depth, 0) & -microkernel.unrolled
                )
                self._unrolled_steps(totals, starts, right, done)
                done *= stride
            with code.loop(depth * stride, done, step=stride) as offset:
                if height > 1:  # One row is faster with the hardware's prefetcher alone.
                    for line in range(0, microkernel.prefetch_reach(width), CACHE_LINE):
                        Memory(coming.get() + line).prefetch()
                microkernel.accumulate(totals, starts, offset, right.get())
                right.set(right.get() + width * microkernel.column_bytes)
                coming.set(coming.get() + ahead_step)

        totals, results = microkernel.by_row(totals, height, self.vectors), Memory(sums, zero.dtype)
        # The earlier segments' sum is added last, which keeps the chains of rounding errors short.
        with code.when(resume > 0):
            for place, total in enumerate(totals):
                total.set(total.get() + results.load(place * lanes, lanes))
        for place, total in enumerate(totals):
            results.store(place * lanes, total.get())

    def _unrolled_steps(
        self, totals: Sequence[Variable], rows: Sequence[Value], panel: Variable, count: Value
    ) -> None:
        """Within a turn, every load is at a constant offset from an address that is at hand."""
        code, microkernel = count.code, self.microkernel
        lanes, steps = code.isa.lanes, microkernel.unrolled
        with code.loop(count * WORD, step=steps * WORD) as offset:
            lefts = [Memory(start + offset, microkernel.lane_type) for start in rows]
            right = panel.get()
            for step in range(steps):
                first = step * self.vectors
                columns = [microkernel.column(right, first + n) for n in range(self.vectors)]
                for row, left in enumerate(lefts):
                    element = left[step].spread(lanes)
                    for total, column in zip(totals[row * self.vectors :], columns, strict=False):
                        total.set(code.isa.pinned(microkernel.step(total.get(), element, column)))
            panel.set(right + steps * self.vectors * lanes * microkernel.column_bytes)
