"""The kernel of linear attention, as in Gated DeltaNet: a recurrence on one matrix for each head.

The columns of that matrix never mix. A unit is a strip of them, which stays in L1 while the kernel
goes through all positions.
"""

import math
from collections.abc import Callable

from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import INT32
from onnxkiln.compiler.tensor.routines import Recurrence
from onnxkiln.sizes import dims

# Enough independent sums to hide the latency of an FMA, and few enough for 16 registers.
_MOST_VECTORS = 4


def recurrence_kernel(isa: Isa, recurrence: Recurrence) -> Kernel:
    return _Writer(KernelCode(isa), recurrence).kernel()


class _Writer:
    def __init__(self, code: KernelCode, recurrence: Recurrence) -> None:
        self.code, self.recurrence, self.lanes = code, recurrence, code.isa.lanes
        self.vectors = min(math.ceil(recurrence.width / self.lanes), _MOST_VECTORS)
        self.strips = math.ceil(recurrence.width / (self.vectors * self.lanes))
        # The strip is contiguous here. In the state, its rows would compete for a few cache sets.
        self.strip = Memory(code.scratch, recurrence.dtype)
        self.masks: list[Value | None] = []

    def kernel(self) -> Kernel:
        code, own, span = self.code, self.recurrence, self.vectors * self.lanes
        first_state = code.memory(own.sources[3])
        last_state = code.memory(own, dims.product(own.result_shape))
        with code.loop(code.end, code.first) as unit:
            line, column = unit // self.strips, unit % self.strips * span
            left, lanes = (own.width - column).to(INT32), code.lane_numbers(self.lanes, INT32)
            self.masks = [
                lanes + number * self.lanes < left if own.width % span else None
                for number in range(self.vectors)
            ]
            corner = line * (own.depth * own.width) + column
            with code.loop(own.depth) as row:
                self._put(row, self._load(first_state.at(corner + row * own.width)))
            with code.loop(code.size(own.length)) as position:
                token = line // own.heads * code.size(own.length) + position
                self._step(token, line % own.heads, column)
            with code.loop(own.depth) as row:
                self._store(last_state.at(corner + row * own.width), self._get(row))
        units = own.batch * own.heads * self.strips
        work = units * own.length * own.depth * self.vectors
        return code.kernel("recurrence", units, 3 * work, flops=7 * self.lanes * work)

    def _step(self, token: Value, head: Value, column: Value) -> None:
        code, own = self.code, self.recurrence
        queries, keys, values, _, decays, *rates = map(code.memory, own.sources)
        line, result_heads = token * own.heads + head, max(own.heads, own.query_heads)
        key = keys.at((token * own.key_heads + head // (own.heads // own.key_heads)) * own.depth)
        decays = decays.at(line * code.size(own.decay_depth))

        def decayed(row: Value) -> list[Value]:
            decay = decays[0 if own.decay_depth == 1 else row]
            return [vector * decay for vector in self._get(row)]

        update = self._load(values.at(line * own.width + column))
        if own.has_rates:
            known = self._sum_of_rows(key, decayed)
            update = [(new - old) * rates[0][line] for new, old in zip(update, known, strict=True)]

        def updated(row: Value) -> list[Value]:
            vectors = [
                new.fma(key[row], old) for new, old in zip(update, decayed(row), strict=True)
            ]
            self._put(row, vectors)
            return vectors

        # The first of the queries that read this head does so while the state is updated.
        readers = result_heads // own.heads
        for reader in range(readers):
            result = token * result_heads + head * readers + reader
            query = queries.at(result // (result_heads // own.query_heads) * own.depth)
            sums = self._sum_of_rows(query, self._get if reader else updated)
            self._store(code.memory(own).at(result * own.width + column), sums)

    def _sum_of_rows(self, weights: Memory, rows: Callable[[Value], list[Value]]) -> list[Value]:
        zero = self.code.constant(0, self.recurrence.dtype)
        sums = [self.code.variable(zero.spread(self.lanes)) for _ in range(self.vectors)]
        with self.code.loop(self.recurrence.depth) as row:
            for total, vector in zip(sums, rows(row), strict=True):
                total.set(vector.fma(weights[row], total.get()))
        return [total.get() for total in sums]

    def _get(self, row: Value) -> list[Value]:
        start = self.strip.at(row * (self.vectors * self.lanes))
        return [start.load(number * self.lanes, self.lanes) for number in range(self.vectors)]

    def _put(self, row: Value, vectors: list[Value]) -> None:
        for number, vector in enumerate(vectors):
            self.strip.store((row * self.vectors + number) * self.lanes, vector)

    def _load(self, memory: Memory) -> list[Value]:
        return [memory.load(n * self.lanes, self.lanes, mask) for n, mask in enumerate(self.masks)]

    def _store(self, memory: Memory, vectors: list[Value]) -> None:
        for number, (vector, mask) in enumerate(zip(vectors, self.masks, strict=True)):
            memory.store(number * self.lanes, vector, mask)
