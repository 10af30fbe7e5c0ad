"""The kernel of tree ensembles. A unit is a block of rows, whose totals are in scratch memory.

Nothing branches on a row's data, except that deep walks stop once all their trees are done.
"""

import functools
import operator

import numpy as np

from onnxkiln.compiler.kernels.emitter import SHORTEST_VECTOR_LOOP, Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value, type_suffix
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.expr import BOOL, INT32, INT64, Op
from onnxkiln.compiler.tensor.forest import GROUP, MASK_VECTORS, Forest, MaskLayout
from onnxkiln.engine.plan import SCRATCH_BYTES
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

# Scratch memory has two halves: a block's totals and, for masks, its keys by column.
HALF_SCRATCH = SCRATCH_BYTES // 2
MOST_TARGETS = HALF_SCRATCH // 8 // 2
# Blocks are long enough to reuse the trees in the cache, and short enough to share among threads.
_SHORTEST_BLOCK, _LONGEST_BLOCK, _UNITS = 8, 512, 8
# In deeper trees, most walks end well before the deepest.
_SHALLOW = 12
_LINE_BYTES, _MOST_LINES = 64, 32  # Of the next trees, to prefetch with each row.


def forest_kernel(isa: Isa, forest: Forest, epilogue: Statement) -> Kernel:
    """`epilogue` loops over the rows and the targets."""
    writer = _Writer(KernelCode(isa), forest, epilogue)
    writer.write()
    rows = forest.shape[0]
    units, cycles = dims.ceil_divide(rows, writer.block), rows * forest.walk.cycles
    if forest.masks:
        cycles = dims.minimum(cycles, units * forest.masks.cycles)
    return writer.code.kernel("forest", units, cycles)


class _Writer:
    def __init__(self, code: KernelCode, forest: Forest, epilogue: Statement) -> None:
        self.code, self.forest, self.epilogue = code, forest, epilogue
        # The lanes in which a leaf's vector is added. Those past its end hold rubbish.
        self.width = min(code.isa.lanes, 1 << (forest.targets - 1).bit_length())
        self.pitch = -(-forest.targets // self.width) * self.width
        self.totals = Memory(code.scratch, forest.dtype)
        self.start = code.constant(expr.identity(forest.op, forest.dtype), forest.dtype)
        self.columns = forest.keys.shape[1]
        self.block: Dim = MASK_VECTORS * code.isa.lanes
        if not forest.masks:
            longest = min(_LONGEST_BLOCK, HALF_SCRATCH // (self.pitch * forest.dtype.itemsize))
            wanted = dims.maximum(dims.ceil_divide(forest.shape[0], _UNITS), _SHORTEST_BLOCK)
            self.block = dims.minimum(wanted, longest)

    def write(self) -> None:
        code, forest = self.code, self.forest
        with code.loop(code.end, code.first) as unit:
            first = unit * code.size(self.block)
            count = (code.size(forest.shape[0]) - first).min(code.size(self.block))
            keys = code.memory(forest.keys).at(first * code.size(self.columns))
            if forest.masks:
                few = count * forest.walk.cycles <= forest.masks.cycles
                with code.when(few):
                    self._walk(keys, count)
                with code.when(~few):
                    self._mask(forest.masks, keys, count)
            else:
                self._walk(keys, count)
            self._finish(first, count)

    def _combine(self, total: Value, value: Value) -> Value:
        if self.forest.op is Op.ADD:
            return total + value
        return total.min(value) if self.forest.op is Op.MIN else total.max(value)

    def _finish(self, first: Value, count: Value) -> None:
        code, store, (row, target) = self.code, self.epilogue.body, self.epilogue.loops
        lanes = code.isa.lanes if self.forest.targets >= SHORTEST_VECTOR_LOOP else 1
        with code.loop(count) as number:
            at_row = Emitter(code).nested({row: first + number})
            at_row.hoist(store, target)
            for inner, at in at_row.sweep(target, lanes):
                inner.run(store, self.totals.load(number * self.pitch + at, lanes))

    def _walk(self, keys: Memory, count: Value) -> None:
        code, walk = self.code, self.forest.walk
        with code.loop(count * self.pitch) as at:
            self.totals[at] = self.start
        with code.loop(code.size(walk.groups.shape[0] - 1)) as number:
            group = code.memory(walk.groups).at(number * (2 + GROUP))
            # Many rows read all of a group, so prefetch the next. Assume that it is as large.
            nodes, (start, end) = code.memory(walk.nodes), (group[2 + n] for n in (0, 2 + GROUP))
            line = _LINE_BYTES // nodes.dtype.itemsize
            lines = (2 * (end - start) // line + count - 1) // count
            lines = (lines <= _MOST_LINES).select(lines, 0) * (count > _SHORTEST_BLOCK).to(INT64)
            with code.loop(count) as row:
                with code.loop(lines) as at:
                    nodes.prefetch(2 * end + (row * lines + at) * line)
                leaves = self._descend(group, keys.at(row * code.size(self.columns)))
                self._add_leaves(leaves, self.totals.at(row * self.pitch), group[1])

    def _descend(self, group: Memory, keys: Memory) -> list[Value]:
        """Walk a group of trees for one row, and give the first word of each leaf."""
        code, walk = self.code, self.forest.walk
        words = code.memory(walk.nodes)
        columns, distances = (
            Memory(words.address, np.dtype(f"{kind}{words.dtype.itemsize // 2}")) for kind in "ui"
        )
        nodes = [code.variable(group[2 + tree]) for tree in range(GROUP)]
        steps = code.variable(group[0])
        with code.repeat() as leave_if:
            leave_if(steps.get().equals(0))
            steps.set(steps.get() - 1)
            moves = []
            for node in nodes:
                at = node.get()
                goes_right = keys[columns[at * 4 + 2].to(INT64)] > words[at * 2]
                moves.append(distances[at * 4 + 3].to(INT64))
                node.set(at + moves[-1] + goes_right.to(INT64))
            if walk.deepest > _SHALLOW:
                leave_if(functools.reduce(operator.or_, moves).equals(0))
        return [words[node.get() * 2] for node in nodes]

    def _add_leaves(self, leaves: list[Value], totals: Memory, target: Value) -> None:
        code, forest = self.code, self.forest
        if forest.walk.vectors is None:
            bits = np.dtype(f"u{forest.dtype.itemsize}")
            values = (leaf.to(bits).bits_as(forest.dtype) for leaf in leaves)
            totals[target] = functools.reduce(self._combine, values, totals[target])
            return
        table = code.memory(forest.walk.vectors)
        vectors = [table.at(leaf.to(INT64) * forest.targets) for leaf in leaves]
        with code.loop(self.pitch, 0, self.width) as at:
            values = (vector.load(at, self.width) for vector in vectors)
            totals.store(at, functools.reduce(self._combine, values, totals.load(at, self.width)))

    def _mask(self, masks: MaskLayout, keys: Memory, count: Value) -> None:
        code, lanes = self.code, self.code.isa.lanes
        rows = [code.lane_numbers(lanes, INT32) + n * lanes for n in range(MASK_VECTORS)]
        by_column = self._transpose(keys, [each.min((count - 1).to(INT32)) for each in rows])
        tree, word, test = (code.variable(0) for _ in range(3))
        with code.loop(self.forest.targets) as target:
            totals = [code.variable(self.start, lanes) for _ in rows]
            last_tree = code.memory(masks.targets)[target]
            with code.loop(last_tree, tree.get()) as number:
                leaves = [code.variable(code.constant(0, INT32), lanes) for _ in rows]
                last_word = code.memory(masks.trees)[number]
                with code.loop(last_word, word.get()) as at:
                    last_test, first_leaf = (code.memory(masks.words)[at * 2 + n] for n in (0, 1))
                    left = self._apply_tests(masks, by_column, test.get(), last_test.to(INT64))
                    for leaf, bits in zip(leaves, left, strict=True):
                        leaf.set(bits.equals(0).select(leaf.get(), _first_bit(bits) + first_leaf))
                    test.set(last_test.to(INT64))
                word.set(last_word)
                for total, leaf in zip(totals, leaves, strict=True):
                    values = code.memory(masks.leaves).load(leaf.get(), lanes)
                    total.set(self._combine(total.get(), values))
            tree.set(last_tree)
            for total, numbers in zip(totals, rows, strict=True):
                self.totals.at(target).store(numbers * self.pitch, total.get())

    def _transpose(self, keys: Memory, rows: list[Value]) -> Memory:
        """Transpose the keys of these rows. They are made signed, as vector comparisons need."""
        code, lanes = self.code, self.code.isa.lanes
        by_column, columns = Memory(code.scratch + HALF_SCRATCH, INT32), code.size(self.columns)
        with code.loop(columns) as column:
            for number, each in enumerate(rows):
                found = keys.at(column).load(each * columns.to(INT32), lanes)
                place = (column * MASK_VECTORS + number) * lanes
                by_column.store(place, found.to(INT32) ^ -(2**31))
        return by_column

    def _apply_tests(
        self, masks: MaskLayout, keys: Memory, first: Value, end: Value
    ) -> list[Value]:
        code, lanes = self.code, self.code.isa.lanes
        left = [code.variable(code.constant(-1, INT32), lanes) for _ in range(MASK_VECTORS)]
        with code.loop(end, first) as number:
            place, threshold, kept = (code.memory(masks.tests)[number * 3 + n] for n in range(3))
            for vector, bits in enumerate(left):
                goes_right = keys.load(place.to(INT64) + vector * lanes, lanes) > threshold
                bits.set(goes_right.select(bits.get() & kept, bits.get()))
        return [bits.get() for bits in left]


def _first_bit(bits: Value) -> Value:
    name = f"llvm.ctlz.{type_suffix(bits.dtype, bits.lanes)}"
    zero_is_poison = bits.code.constant(False, BOOL)
    return bits.code.call(name, bits, zero_is_poison, returns=bits.dtype, lanes=bits.lanes)
