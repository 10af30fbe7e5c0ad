"""Turns expressions into code, one element or one vector of elements at a time.

To vectorize a loop, its index becomes `lanes * vector + lane`. What a memory offset then does with
`lane` says whether the access is one value, neighbours, or a gather.
"""

from __future__ import annotations

import collections
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import assert_never

from onnxkiln.compiler.kernels.kernel import KernelCode
from onnxkiln.compiler.llvm import operators
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import CACHE_LINE
from onnxkiln.compiler.llvm.values import Number, Value, joined
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import Expr, Lookup, Op, Rewriter, Subject
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Atom, Derived, Dim, Monomial, SizeOp, Symbol

# A loop shorter than this is not worth masks and gathers.
SHORTEST_VECTOR_LOOP = 4
# A float32 total loses the digits of much smaller terms, so longer sums are added up in parts.
_LONGEST_RUNNING_SUM = 1024
# Short loops are unrolled, as long as that makes no more copies of a body than this.
_MOST_COPIES = 9
# Elements this close together are quicker to load all together and pick from than to gather.
WIDEST_STRIDE = 4


def interleaved_lanes(isa: Isa, count: int) -> int:
    """How many of `count` elements an epilogue takes at a time. LLVM splits them into vectors."""
    return max(math.gcd(isa.interleaved_vectors * isa.lanes, count), isa.lanes)


class Emitter:
    """Holds the values of the loop indices, and of the expressions that are already in scope."""

    def __init__(self, code: KernelCode) -> None:
        self.code = code
        self.lanes = 1
        self.mask: Value | None = None
        self._lane = expr.loop(1)
        self._known: collections.ChainMap[Expr | Atom, Value] = collections.ChainMap()
        self._spread = Rewriter({})
        self._spreading = functools.cache(_spreading)
        self._unroll = _MOST_COPIES
        # A vector access whose address depends on this index prefetches this many elements ahead.
        self.lookahead: tuple[Symbol, Dim] | None = None

    def nested(self, indices: dict[Symbol, Value] | None = None) -> Emitter:
        """An emitter for code that does not always run, or that runs for these indices."""
        inner = copy.copy(self)
        inner._known = self._known.new_child(dict((indices or {}).items()))
        return inner

    def hoist(self, root: Expr, *inner: Symbol) -> None:
        """Compute here whatever in `root` is the same for all values of the `inner` indices."""
        seen: set[Expr] = set()

        def visit(node: Expr, varying: frozenset[Symbol]) -> None:
            if node in seen or node in self._known:
                return
            seen.add(node)
            if not isinstance(node, expr.Store) and node.symbols.isdisjoint(varying):
                self.value(node)
            elif not isinstance(node, expr.Guarded):
                varying = varying | {node.index} if isinstance(node, expr.Fold) else varying
                for child in node.children():
                    visit(child, varying)
            for dim in () if isinstance(node, expr.Result) else node.dims:
                self.hoist_index(dim, *varying, expr.DATA)

        visit(root, frozenset([*inner, expr.RESULT]))

    def hoist_index(self, dim: Dim, *inner: Symbol) -> None:
        for atom in dim.atoms() if isinstance(dim, dims.Formula) else ():
            if expr.is_uniform(atom):
                continue
            if atom.symbols.isdisjoint(inner):
                self._atom(atom)
            elif isinstance(atom, Derived):
                for operand in atom.operands:
                    self.hoist_index(operand, *inner)

    def vectors(
        self, index: Symbol, lanes: int, number: Value, mask: Value | None = None
    ) -> Emitter:
        """An emitter for the vector of `index` with that number."""
        if lanes == 1:
            inner = self.nested({index: number})
            inner._spread = Rewriter({})
            return inner
        vector, lane, spread = self._spreading(index, lanes)
        inner = self.nested({vector: number, lane: self.code.lane_numbers(lanes)})
        inner.lanes, inner.mask, inner._lane, inner._spread = lanes, mask, lane, spread
        return inner

    def sweep(
        self, index: Symbol, lanes: int, start: Number = 0, stop: Value | None = None
    ) -> Iterator[tuple[Emitter, Value]]:
        """Loop from `start`, a multiple of `lanes`, to `stop`, another or the index's extent.

        Yields an emitter and the position of its first lane for each copy of the loop's body.
        """
        code, count = self.code, expr.extent(index)
        if stop is None and isinstance(count, int) and 0 < count <= min(self._unroll, 4) * lanes:
            for position in range(0, count, lanes):
                mask = (
                    code.lane_numbers(lanes) < count - position
                    if position + lanes > count
                    else None
                )
                inner = self.vectors(index, lanes, code.constant(position // lanes), mask)
                inner._unroll = self._unroll // math.ceil(count / lanes)
                yield inner, code.constant(position)
            return
        first, exact = code.value(start) // lanes, count % lanes == 0
        stop = code.size(count) if stop is None else stop
        if exact or not code.isa.cheap_masks:
            with code.loop(stop // lanes, first) as number:
                yield self.vectors(index, lanes, number), number * lanes
            first = stop // lanes
        if not exact:
            with code.loop((stop + (lanes - 1)) // lanes, first) as number:
                left = (stop - number * lanes).min(lanes).to(expr.INT32)
                mask = code.lane_numbers(lanes, expr.INT32) < left
                yield self.vectors(index, lanes, number, mask), number * lanes

    def spread(self, dim: Dim) -> Dim:
        """A formula in the index that this emitter sweeps, in terms of its vectors and lanes."""
        return self._spread.dim(dim)

    def run(self, root: Expr, result_value: Value | None = None) -> Value:
        """Emit an expression that is written in terms of the index that this emitter sweeps."""
        if result_value is not None:
            self._known[expr.Result(result_value.dtype)] = result_value
        return self.value(self._spread(root))

    def run_interleaved(self, stores: Sequence[expr.Store]) -> None:
        """Emit stores whose lanes take turns in memory, as one store that needs no gaps."""
        count, lanes = len(stores), self.lanes
        values = [self.run(store.value).spread(lanes) for store in stores]
        whole = joined(values + values[: (1 << (count - 1).bit_length()) - count])
        picks = [turn * lanes + lane for lane in range(lanes) for turn in range(count)]
        mask = self.mask
        if mask is not None:
            mask = mask.shuffle(mask, [pick % lanes for pick in picks])
        _, start = self._along_lanes(self.spread(stores[0].offset))
        memory, index = self.address(stores[0].tensor, start)
        memory.store(index, whole.shuffle(whole, picks), mask)

    def value(self, node: Expr) -> Value:
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: Expr) -> Value:
        match node:
            case expr.Number():
                return self.code.constant(node.value, node.dtype)
            case expr.Size():
                return self.index(node.dim)
            case expr.Load():
                return self._load(node.tensor, node.offset)
            case expr.Store():
                return self._store(node.tensor, node.combine, node.offset, self.value(node.value))
            case expr.Apply():
                return operators.apply(node.op, node.dtype, *map(self.value, node.args))
            case expr.Guarded():
                return self._guarded(node)
            case expr.Fold():
                return self._fold(node.op, node.index, node.body)
            case expr.Checked():
                return self._checked(self.value(node.position), node.size, node.subject)
            case expr.Read() | expr.Result():
                raise AssertionError("scheduling resolves reads, and the template gives its result")
            case _:
                assert_never(node)

    def index(self, dim: Dim) -> Value:
        """The value of a formula. The plan computes the parts that depend on no loop index."""
        parts = [
            functools.reduce(Value.__mul__, map(self._atom, atoms), self.code.size(factor))
            for atoms, factor in _by_loop_atoms(dim).items()
        ]
        parts.sort(key=lambda part: part.lanes)
        return functools.reduce(Value.__add__, parts) if parts else self.code.constant(0)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Lookup):
            return self.value(atom.expr)
        if atom not in self._known:
            assert isinstance(atom, Derived), f"{atom} is used outside its loop"
            self._known[atom] = _derive(atom, *map(self.index, atom.operands))
        return self._known[atom]

    def address(self, tensor: Tensor, offset: Dim) -> tuple[Memory, Value]:
        uniform = _by_loop_atoms(offset).get((), 0)
        return self.code.memory(tensor, uniform), self.index(offset - uniform)

    def _prefetch(self, memory: Memory, index: Value, start: Dim, slope: Dim | None) -> None:
        if self.lookahead and slope == 1 and self.lookahead[0] in dims.symbols(start):
            for lane in range(0, self.lanes, CACHE_LINE // memory.dtype.itemsize):
                memory.prefetch(index + self.code.size(self.lookahead[1]) + lane)

    def _along_lanes(self, offset: Dim) -> tuple[Dim | None, Dim]:
        """An offset's step from lane to lane, if it has one, and where it starts."""
        if self.lanes > 1 and expr.RESULT in dims.symbols(offset):  # Each lane has its own result.
            return None, 0
        return dims.linear(offset, self._lane) or (None, 0)

    def _load(self, tensor: Tensor, offset: Dim) -> Value:
        slope, start = self._along_lanes(offset)
        if slope in (0, 1):
            memory, index = self.address(tensor, start)
            self._prefetch(memory, index, start, slope)
            return memory.load(index, self.lanes if slope else 1, self.mask)
        if isinstance(slope, int) and abs(slope) <= WIDEST_STRIDE:
            memory, index = self.address(tensor, start)
            return memory.load_every(index, slope, self.lanes, self.mask)
        loaded = self.code.variable(self.code.constant(0, tensor.dtype), self.lanes)
        # A step that is either 0 or 1 comes from a size that might broadcast at run time.
        if slope is not None and dims.at_most(slope, 1) and dims.at_most(0, slope):
            memory, index = self.address(tensor, start)
            for step in self.code.cases(self.index(slope), (0, 1)):
                loaded.set(memory.load(index, self.lanes if step else 1, self.mask))
        else:
            memory, index = self.address(tensor, offset)
            loaded.set(memory.load(index, index.lanes, self.mask))
        return loaded.get()

    def _store(self, tensor: Tensor, combine: Op | None, offset: Dim, value: Value) -> Value:
        slope, start = self._along_lanes(offset)
        if isinstance(slope, int) and 1 < slope <= WIDEST_STRIDE and combine is None:
            memory, index = self.address(tensor, start)
            memory.store_every(index, slope, value.spread(self.lanes), self.mask)
            return value
        memory, index = self.address(tensor, start if slope == 1 else offset)
        if combine is not None and combine is not Op.REPLACE:
            value = operators.apply(combine, value.dtype, self._load(tensor, offset), value)
        self._prefetch(memory, index, start, slope)
        index = index if slope == 1 else index.spread(self.lanes)
        memory.store(index, value.spread(self.lanes), self.mask)
        return value

    def _guarded(self, node: expr.Guarded) -> Value:
        test = node.test
        # A boundary that falls between vectors is the same for all lanes.
        if self._lane not in dims.symbols(coarse := (test - 1) // self.lanes + 1):
            test = coarse
        holds = self.index(test) > 0
        lanes = self.lanes if {self._lane, expr.RESULT} & node.symbols else 1
        merged = self.code.variable(self.code.constant(0, node.dtype), lanes)
        for side, active in zip(node.args, (holds, ~holds), strict=True):
            inner = self.nested()
            if active.lanes > 1:
                inner.mask = active = active if self.mask is None else active & self.mask
            with self.code.when(active.any()):
                merged.set(active.select(inner.value(side), merged.get()))
        return merged.get()

    def _fold(self, op: Op, index: Symbol, body: Expr) -> Value:
        code, count = self.code, expr.extent(index)
        self.hoist(body, index)
        start = code.constant(expr.identity(op, body.dtype), body.dtype)
        across = self.lanes > 1 and not body.symbols.isdisjoint([self._lane, expr.RESULT])
        nests = any(index in fold.symbols for fold in body.folds())
        short = dims.at_most(count, SHORTEST_VECTOR_LOOP - 1)
        lanes = 1 if across or nests or short else code.isa.lanes
        # Several vectors at once are independent chains, which hides the latency of each.
        lanes *= next(n for n in (4, 2, 1) if n == 1 or (lanes > 1 and count % (n * lanes) == 0))

        def combined(*span: Value) -> Value:
            total = code.variable(start, self.lanes if across else lanes)
            for inner, _ in self.sweep(index, lanes, *span):
                term = inner.run(body)
                if lanes > 1 and inner.mask is not None:
                    term = inner.mask.select(term, start)
                total.set(operators.apply(op, body.dtype, total.get(), term))
            return total.get()

        stretch = _LONGEST_RUNNING_SUM * lanes
        if (op, body.dtype) != (Op.ADD, expr.FLOAT32) or dims.at_most(count, stretch):
            return combined() if across else operators.across_lanes(op, combined())
        whole = code.variable(start, self.lanes if across else lanes)
        with code.loop(code.size(count), step=stretch) as first:
            whole.set(combined(first, (first + stretch).min(code.size(count))) + whole.get())
        return whole.get() if across else operators.across_lanes(op, whole.get())

    def _checked(self, index: Value, limit: Dim, subject: Subject) -> Value:
        code, size = self.code, self.index(limit)
        outside = (index < -size) | (index >= size)
        bad = outside & self.mask if self.mask is not None and index.lanes > 1 else outside
        with code.when(bad.any()):
            lowest = operators.across_lanes(Op.MIN, bad.select(index, 2**63 - 1))
            code.fail(subject, lowest, size)
        return outside.select(0, (index < 0).select(index + size, index))


def _spreading(index: Symbol, lanes: int) -> tuple[Symbol, Symbol, Rewriter]:
    vector, lane = expr.loops_over((dims.ceil_divide(expr.extent(index), lanes), lanes))
    return vector, lane, Rewriter({index: vector.dim * lanes + lane.dim})


def _by_loop_atoms(dim: Dim) -> dict[Monomial, Dim]:
    """A formula as a sum of products of loop atoms, each with a uniform factor."""
    factors: dict[Monomial, Dim] = {}
    for monomial, coefficient in dims.terms(dim).items():
        varying = tuple(atom for atom in monomial if not expr.is_uniform(atom))
        uniform = tuple(atom for atom in monomial if expr.is_uniform(atom))
        factors[varying] = factors.get(varying, 0) + dims.from_terms({uniform: coefficient})
    return factors


def _is_power_of_two(dim: Dim) -> bool:
    return isinstance(dim, int) and dim.bit_count() == 1


def _vector_quotient(dividend: Value, divisor: Value) -> Value:
    """There is no vector division of integers, and float64 is exact for any index.

    AVX2 cannot convert vectors of int64 either, so they go through the low bits of a large float.
    """
    large = dividend.code.constant(1.5 * 2**52, expr.FLOAT64)
    bits = large.bits_as(expr.INT64)
    a, b = ((x + bits).bits_as(expr.FLOAT64) - large for x in (dividend, divisor))
    return ((a / b).intrinsic("floor") + large).bits_as(expr.INT64) - bits


def _derive(atom: Derived, first: Value, *others: Value) -> Value:
    match atom.operation:
        case SizeOp.FLOOR:
            divisor = others[0].max(1)
            if first.lanes > 1 and not _is_power_of_two(atom.operands[1]):
                return _vector_quotient(first, divisor)
            positive = dims.at_most(0, atom.operands[0])
            return first // divisor if positive else first.floor_divide(divisor)
        case SizeOp.MIN:
            return first.min(*others)
        case SizeOp.MAX:
            return first.max(*others)
        case SizeOp.CHOOSE:
            return (first > 0).select(*others)
        case SizeOp.BROADCAST:
            return functools.reduce(lambda a, b: a.equals(1).select(b, a), others, first)
        case _:
            assert_never(atom.operation)
