"""Kernels that rank elements with a binary heap: TopK and non-maximum suppression."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.scan import true_lanes, vectors
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, INT64
from onnxkiln.compiler.tensor.routines import Survivors, TopIndices
from onnxkiln.sizes import dims

_LOW_HALF = 0xFFFFFFFF


@dataclass(frozen=True)
class _Ranking:
    """Orders the elements of `x` by entries: int64 words, each of which stands for one element.

    The entry of an element of up to 32 bits holds its key above its inverted index, so that one
    comparison orders two. The entry of a wider element is its index.
    """

    x: Memory
    largest: bool = True

    def key(self, value: Value) -> Value:
        """A signed integer that is greater for a better value."""
        signed = INT64 if value.dtype.itemsize == 8 else INT32
        top = 8 * signed.itemsize - 1
        if value.dtype.kind == "f":
            bits = value.bits_as(signed)
            size = bits & (2**top - 1)
            key = value.equals(value).select((bits < 0).select(-size, size), 2**top - 1)
        else:
            is_wide_unsigned = value.dtype.kind == "u" and value.dtype.itemsize >= 4
            key = value.to(signed) ^ (-(2**top) if is_wide_unsigned else 0)
        return key if self.largest else ~key

    @property
    def _is_packed(self) -> bool:
        return self.x.dtype.itemsize <= 4

    def entry(self, index: Value) -> Value:
        if not self._is_packed:
            return index
        return (self.key(self.x[index]).to(INT64) << 32) | (index ^ _LOW_HALF)

    def index(self, entry: Value) -> Value:
        return ~entry & _LOW_HALF if self._is_packed else entry

    def entry_key(self, entry: Value) -> Value:
        return (entry >> 32).to(INT32) if self._is_packed else self.key(self.x[entry])

    def is_worse(self, a: Value, b: Value) -> Value:
        if self._is_packed:
            return a < b
        first, second = self.entry_key(a), self.entry_key(b)
        return (first < second) | (first.equals(second) & (a > b))


@dataclass(frozen=True)
class _Heap:
    """A binary heap, in which no entry sorts `before` its parent."""

    code: Code
    entries: Memory
    before: Callable[[Value, Value], Value]

    def arrange(self, size: Value) -> None:
        with self.code.loop(size // 2) as turn:
            parent = size // 2 - 1 - turn
            self.sift_down(self.entries[parent], size, parent)

    def sift_down(self, entry: Value, size: Value, start: Number = 0) -> None:
        """Put `entry` in the place of the one at `start`."""
        hole = self.code.variable(start)
        with self.code.repeat() as leave_if:
            left = hole.get() * 2 + 1
            leave_if(left >= size)
            right = (left + 1).min(size - 1)
            first, second = self.entries[left], self.entries[right]
            takes_right = self.before(second, first)
            child = takes_right.select(second, first)
            leave_if(~self.before(child, entry))
            self.entries[hole.get()] = child
            hole.set(left + takes_right.to(INT64))
        self.entries[hole.get()] = entry

    def pop(self, size: Value) -> Value:
        """Take out the root, which leaves `size - 1` entries."""
        root = self.entries[0]
        self.sift_down(self.entries[size - 1], size - 1)
        return root


def top_indices_kernel(isa: Isa, top: TopIndices) -> Kernel:
    """A unit is a row. Its result is a heap of the best so far, with the worst at the root."""
    code = KernelCode(isa)
    length, count = code.size(top.length), code.size(top.shape[-1])
    with code.loop(code.end, code.first) as row:
        ranking = _Ranking(code.memory(top.sources[0]).at(row * length), top.largest)
        best = code.memory(top).at(row * count)
        heap = _Heap(code, best, ranking.is_worse)
        with code.loop(count) as index:
            best[index] = ranking.entry(index)
        heap.arrange(count)
        for at, mask in vectors(code, length, count):
            better = ranking.key(ranking.x.load(at, isa.lanes, mask)) > ranking.entry_key(best[0])
            with true_lanes(code, better if mask is None else better & mask) as lane:
                entry = ranking.entry(at + lane)
                with code.when(ranking.is_worse(best[0], entry)):
                    heap.sift_down(entry, count)
        with code.loop(count) as turn:
            best[count - 1 - turn] = ranking.index(heap.pop(count - turn))
    rows = dims.choose(top.size, dims.product(top.shape[:-1]), 0)
    return code.kernel("top", rows, rows * (top.length // 4 + 200 * top.shape[-1]))


def survivors_kernel(isa: Isa, found: Survivors) -> Kernel:
    """A unit is a worker that takes a share of the rows. It pops boxes off a heap, best first."""
    code = KernelCode(isa)
    boxes, scores, most_overlap, *least_score = map(code.memory, found.sources)
    length, most, rows = code.size(found.boxes), code.size(found.most), found.images * found.classes
    with code.loop(code.end, code.first) as worker:
        entries = code.memory(found, found.result_words).at(worker * code.size(found.working_words))
        kept = [Memory(entries.at(length).address, FLOAT32).at(most * part) for part in range(5)]
        turns = (code.size(rows) - worker - 1) // code.size(found.workers) + 1
        with code.loop(turns) as turn:
            row = turn * code.size(found.workers) + worker
            ranking, size = _Ranking(scores.at(row * length)), code.variable(0)
            for at, mask in vectors(code, length):
                score = ranking.x.load(at, isa.lanes, mask)
                passes = score > least_score[0][0] if least_score else score.equals(score)
                with true_lanes(code, passes if mask is None else passes & mask) as lane:
                    entries[size.get()] = ranking.entry(at + lane)
                    size.set(size.get() + 1)
            heap = _Heap(code, entries, lambda a, b: a > b)
            heap.arrange(size.get())
            result, count = code.memory(found).at(row * (most + 1)), code.variable(0)
            image = boxes.at(row // code.size(found.classes) * length * 4)
            with code.repeat() as leave_if:
                leave_if(size.get().equals(0) | (count.get() >= most))
                number = ranking.index(heap.pop(size.get()))
                size.set(size.get() - 1)
                box = _box(image.at(number * 4), found.centred)
                with code.when(~_overlaps_any(code, box, kept, count.get(), most_overlap[0])):
                    for column, part in zip(kept, box, strict=True):
                        column[count.get()] = part
                    count.set(count.get() + 1)
                    result[count.get()] = number
            result[0] = count.get()
    return code.kernel("suppress", found.workers, rows * (found.boxes + 100))


def _box(numbers: Memory, centred: bool) -> list[Value]:
    """Its two lower sides, its two upper sides and its area."""
    pairs = [(numbers[axis], numbers[axis + 2]) for axis in (0, 1)]
    lows = [a - b * 0.5 if centred else a.min(b) for a, b in pairs]
    highs = [a + b * 0.5 if centred else a.max(b) for a, b in pairs]
    return [*lows, *highs, (highs[0] - lows[0]) * (highs[1] - lows[1])]


def _overlaps_any(
    code: Code, box: list[Value], kept: list[Memory], count: Value, most_overlap: Value
) -> Value:
    lanes = code.isa.lanes
    overlaps, at = code.variable(count < 0), code.variable(0)
    with code.repeat() as leave_if:
        leave_if(overlaps.get() | (at.get() >= count))
        mask = code.lane_numbers(lanes, INT32) < (count - at.get()).min(lanes).to(INT32)
        others = [column.load(at.get(), lanes, mask) for column in kept]
        height, width = (
            (others[axis + 2].min(box[axis + 2]) - others[axis].max(box[axis])).max(0)
            for axis in (0, 1)
        )
        shared = height * width
        overlaps.set((mask & (shared / (others[4] + box[4] - shared) > most_overlap)).any())
        at.set(at.get() + lanes)
    return overlaps.get()
