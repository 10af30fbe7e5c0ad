"""Decides which tensors are stored, and which are computed inside the kernels that read them.

Tensors are visited from last to first. By the time that one is reached, every kernel that needs
it has said at which indices, so the choice rests on how often each element would be computed.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Computed, Elementwise, Tensor, View
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import Expr, Op, Origin, Rewriter
from onnxkiln.compiler.tensor.maths import Reduction
from onnxkiln.compiler.tensor.movement import locate
from onnxkiln.compiler.tensor.operations import (
    Assembly,
    Attention,
    AttentionChunks,
    Block,
    Branch,
    Joined,
    Operation,
    Piece,
    QuantizedRows,
    Repeat,
    Result,
    Template,
)
from onnxkiln.compiler.tensor.routines import Routine
from onnxkiln.compiler.tensor.scaled import ScaledRows
from onnxkiln.compiler.tensor.scope import Scope
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol

# Bounds the size of a kernel's code, and the depth of recursion over its expression.
_MOST_INLINED = 64
_LIGHT_OPERATORS = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.CAST, Op.MIN, Op.MAX}
_MOST_LIGHT_REPEATS = 4
_LEAST_IN_PIECES = 4096
# An epilogue works along a product's columns. Fewer than this leave most of its lanes idle.
_FEWEST_EPILOGUE_COLUMNS = 5
# Values known while preparing become weights unless that makes the weights much larger.
_SMALL_WEIGHT_BYTES = 1 << 16

Quantizer = QuantizedRows | ScaledRows


class LoopMapping(NamedTuple):
    loops: tuple[Symbol, ...]  # Those of the template.
    indices: dict[Symbol, Dim]  # The statement's own loop indices, in terms of them.


@dataclass(eq=False)
class FusedKernel:
    """One kernel, with the tensors that are computed inside it."""

    target: Tensor
    statement: Statement
    origins: list[Origin]
    template: Template | Attention | AttentionChunks | Quantizer | Routine | None = None
    mapping: LoopMapping | None = None
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    declined: str | None = None
    reduction: Origin | None = None  # Of the first reduction that is computed inside it.
    chained: tuple[FusedKernel, ...] = ()  # The layers before it that the same kernel runs.
    floats: Tensor | None = None  # What a quantizer also stores before it rounds it.

    @property
    def operator(self) -> str:
        """The ONNX operator that a profile charges this kernel to."""
        if isinstance(self.template, Attention | AttentionChunks):
            return "Attention"
        if self.template is not None:
            return self.template.origin.operator
        return (self.reduction or self.target.origin).operator or "Identity"

    def finished(self) -> Statement:
        """The statement with its formulas filled in, in the loops that its template has."""

        def resolve(read: expr.Read) -> Expr:
            if read in self.inlined:
                return self.inlined[read]
            return expr.Load(read.tensor, read.tensor.offset(read.index))

        loops, indices = self.mapping or (self.statement.loops, {})
        return Statement(loops, Rewriter(indices, resolve)(self.statement.body))


@dataclass(eq=False)
class ControlStep:
    """An operation, with the schedule of each of its blocks."""

    operation: Operation
    blocks: list[Schedule]


@dataclass(eq=False)
class Schedule:
    scope: Scope
    steps: list[FusedKernel | ControlStep]
    results: list[Tensor]
    captured: set[Tensor]  # What it reads from the scopes around it.
    private: set[Tensor]  # What is stored for one template or operation, and has no other reader.


class _Place(NamedTuple):
    """Where in a kernel a read happens."""

    loops: tuple[Symbol, ...]
    # How many of the outer loops nothing is hoisted out of.
    pinned: int

    def hoisted(self, node: Expr) -> _Place:
        """Where `node` runs, once it is moved out of the inner loops that it does not depend on."""
        loops = self.loops
        while len(loops) > self.pinned and loops[-1] not in node.symbols:
            loops = loops[:-1]
        return _Place(loops, self.pinned)

    @property
    def repeats(self) -> int:
        return math.prod(layout.typical(expr.extent(loop)) for loop in self.loops)


# Each read of one tensor, with the kernel that it is in.
_Reads = dict[tuple[FusedKernel, expr.Read], _Place]


def schedule(scope: Scope, results: Iterable[Tensor]) -> Schedule:
    return _Fusion(scope, list(results)).run()


class _Fusion:
    def __init__(self, scope: Scope, results: list[Tensor]) -> None:
        self._schedule = Schedule(scope, [], results, set(), set())
        self._reads: dict[Tensor, _Reads] = {}
        self._waiting: list[tuple[int, Tensor]] = []
        self._stored: collections.Counter[Tensor] = collections.Counter()
        self._store(*results, *scope.definitions)

    def run(self) -> Schedule:
        while self._waiting:
            _, tensor = heapq.heappop(self._waiting)
            self._decide(tensor, self._reads[tensor])
        self._schedule.steps.reverse()
        return self._schedule

    def _reads_of(self, tensor: Tensor) -> _Reads:
        if tensor not in self._reads:
            heapq.heappush(self._waiting, (-tensor.serial, tensor))
        return self._reads.setdefault(tensor, {})

    def _store(self, *tensors: Tensor) -> None:
        self._stored.update(set(tensors))
        for tensor in tensors:
            self._reads_of(tensor)

    def _note_reads(self, fused: FusedKernel, node: Expr, place: _Place) -> None:
        place = place.hoisted(node)
        if isinstance(node, expr.Read):
            reads = self._reads_of(node.tensor)
            earlier = reads.get((fused, node), place)
            reads[fused, node] = max(earlier, place, key=lambda where: where.repeats)
        elif isinstance(node, expr.Fold):
            place = place._replace(loops=(*place.loops, node.index))
        elif isinstance(node, expr.Guarded):
            place = place._replace(pinned=len(place.loops))
        for child in node.children():
            self._note_reads(fused, child, place)

    def _decide(self, tensor: Tensor, reads: _Reads) -> None:
        free = tensor not in self._stored
        if self._stored[tensor] == 1 and not reads:
            self._schedule.private.add(tensor)
        outside = tensor.serial < self._schedule.scope.serial
        if free and tensor.fixed and tensor.size == 1:
            number = expr.constant(value(tensor).item(), tensor.dtype)
            for fused, read in reads:
                fused.inlined[read] = number
        elif free and isinstance(tensor, Computed) and _is_worth_inlining(tensor, reads, outside):
            for (fused, read), place in reads.items():
                fused.inlined[read] = formula = tensor.define(read.index)
                fused.origins.append(tensor.origin)
                if isinstance(tensor, Reduction):
                    fused.reduction = tensor.origin
                self._note_reads(fused, formula, place)
        elif _is_weight(tensor, growth=8):
            pass
        elif outside:
            self._schedule.captured.add(tensor)
        elif isinstance(tensor, Template):
            self._add_template(tensor, reads if free else {})
        elif isinstance(tensor, Computed) and not _is_worth_pieces(tensor):
            if not self._store_in_quantizer(tensor, reads):
                self._add_map(tensor, tensor, tensor.define)
        elif isinstance(tensor, Assembly | Joined):
            for piece in reversed(tensor.pieces):
                self._add_map(tensor, piece.value, piece.value.at, piece)
        elif isinstance(tensor, Attention | AttentionChunks):
            self._add_attention(tensor)
        elif isinstance(tensor, Quantizer):
            self._add_quantizer(tensor)
        elif isinstance(tensor, Routine):
            nothing = Statement((), expr.Result(tensor.dtype))
            self._schedule.steps.append(FusedKernel(tensor, nothing, [tensor.origin], tensor))
            self._store(*tensor.sources)
        elif isinstance(tensor, Result):
            self._store(*tensor.sources)
        elif isinstance(tensor, Operation):
            blocks = [schedule(block.scope, block.results) for block in blocks_of(tensor)]
            self._schedule.steps.append(ControlStep(tensor, blocks))
            self._store(*tensor.sources, *(used for block in blocks for used in block.captured))

    def _add_map(
        self,
        target: Tensor,
        source: Tensor,
        element: Callable[[Shape], Expr],
        piece: Piece | None = None,
    ) -> None:
        loops = expr.loops_over(source.shape)
        index = expr.index_of(loops)
        combine = piece.combine if piece else None
        order = target.order if source.rank == target.rank and not combine else range(source.rank)
        nest = tuple(loops[axis] for axis in order if source.shape[axis] != 1)
        offset = target.offset(piece.place(index) if piece else index)
        statement = Statement(nest, expr.Store(target, offset, element(index), combine))
        fused = FusedKernel(target, statement, [target.origin])
        self._schedule.steps.append(fused)
        self._note_reads(fused, statement.body, _Place(nest, max(len(nest) - 1, 0)))

    def _add_template(self, tensor: Template, reads: _Reads) -> None:
        """Make the only kernel that reads a product its epilogue, or else store the product."""
        self._store(*tensor.sources)
        declined = "its result is read more than once" if reads else None
        *others, columns = map(layout.typical, tensor.epilogue_extents)
        if reads and columns < _FEWEST_EPILOGUE_COLUMNS and math.prod(others) >= _LEAST_IN_PIECES:
            declined = "it has too few columns to fill a vector"
        elif len(reads) == 1:
            ((fused, read),) = reads
            declined = "the next step is not elementwise, or is fused with another product"
            if fused.template is None and (
                mapping := _map_loops(fused.statement, tensor, read.index)
            ):
                fused.template, fused.mapping = tensor, mapping
                fused.inlined[read] = expr.Result(tensor.dtype)
                fused.origins.append(tensor.origin)
                return
        loops = expr.loops_over(tensor.epilogue_extents)
        position = layout.flatten(expr.index_of(loops), tensor.epilogue_extents)
        offset = tensor.offset(layout.unflatten(position, tensor.shape))
        statement = Statement(loops, expr.Store(tensor, offset, expr.Result(tensor.dtype), None))
        self._schedule.steps.append(
            FusedKernel(tensor, statement, [tensor.origin], tensor, declined=declined)
        )

    def _add_quantizer(self, tensor: Quantizer) -> None:
        (x,) = tensor.sources
        row, column = loops = expr.loops_over((dims.product(x.shape[:-1]), x.shape[-1]))
        element = x.at((*layout.unflatten(row.dim, x.shape[:-1]), column.dim))
        fused = FusedKernel(tensor, Statement(loops, element), [tensor.origin], tensor)
        self._schedule.steps.append(fused)
        self._note_reads(fused, element, _Place(loops, 1))

    def _store_in_quantizer(self, tensor: Computed, reads: _Reads) -> bool:
        """Have a kernel that rounds all of `tensor` also compute and store it, for other readers.

        A product's epilogue stores a tensor more cheaply, so that is left as it is.
        """
        if isinstance(tensor.anchor, Template) or isinstance(tensor, View):
            return False
        for (fused, read), place in reads.items():
            if not isinstance(fused.template, ScaledRows):
                continue
            (x,), statement = fused.template.sources, fused.statement
            position = layout.flatten(expr.index_of(statement.loops), statement.extents)
            is_whole = locate(x, [0] * x.rank)[0] is tensor and x.size == tensor.size
            if is_whole and tensor.offset(read.index) == position:
                formula = tensor.define(read.index)
                fused.inlined[read] = expr.Store(tensor, position, formula, None)
                fused.floats = tensor
                fused.origins.append(tensor.origin)
                self._note_reads(fused, formula, place)
                self._schedule.steps.remove(fused)
                self._schedule.steps.append(fused)  # It must run before the other readers.
                return True
        return False

    def _add_attention(self, tensor: Attention | AttentionChunks) -> None:
        origins = [tensor.origin]
        if isinstance(tensor, Attention):
            origins += tensor.origins
            self._store(*(x for x in (tensor.chunks, tensor.sinks) if x is not None))
        fused = FusedKernel(tensor, Statement(tensor.loops, tensor.score), origins, tensor)
        self._schedule.steps.append(fused)
        self._note_reads(fused, tensor.score, _Place(tensor.loops, len(tensor.loops)))
        self._store(*(locate(operand, [0] * operand.rank)[0] for operand in tensor.sources))


def _map_loops(statement: Statement, template: Template, index: Shape) -> LoopMapping | None:
    """How `statement` follows the template's loops, if it reads each element once, at `index`.

    It does if its loops are the digits of the element's position, in some order.
    """
    if statement.is_serial:
        return None
    # Splitting loops rewrites the formulas in a statement, so these ride along in a read.
    tracked = (layout.flatten(index, template.shape), *(loop.dim for loop in statement.loops))
    split = Statement(statement.loops, expr.Read(template, tracked))
    split = split.without_divisions()
    position, *old_indices = split.body.dims

    by_weight: dict[Dim, Symbol] = {}
    for loop in split.loops:
        line = dims.linear(position, loop)
        if line is None or line[0] in by_weight:
            return None
        by_weight[line[0]], position = loop, line[1]
    if position != 0:
        return None

    loops = expr.loops_over(template.epilogue_extents)
    flat = layout.flatten(expr.index_of(loops), template.epilogue_extents)
    digits: dict[Symbol, Dim] = {}
    weight: Dim = 1
    while weight in by_weight:
        loop = by_weight.pop(weight)
        extent = expr.extent(loop)
        above = flat // (weight * extent) if by_weight else 0
        digits[loop], weight = flat // weight - above * extent, weight * extent
    if by_weight or weight != template.size:
        return None
    moved = map(dims.substitution(digits), old_indices)
    return LoopMapping(loops, dict(zip(statement.loops, moved, strict=True)))


def blocks_of(operation: Operation) -> tuple[Block, ...]:
    if isinstance(operation, Branch):
        return operation.blocks
    return (operation.body,) if isinstance(operation, Repeat) else ()


def _is_worth_pieces(tensor: Computed) -> bool:
    """Written piece by piece, a Concat costs more steps, but a product can write its piece."""
    return isinstance(tensor, Joined) and layout.typical(tensor.size) >= _LEAST_IN_PIECES


def _is_weight(tensor: Tensor, growth: int) -> bool:
    limit = tensor.fixed_bytes * growth + _SMALL_WEIGHT_BYTES
    return tensor.fixed and layout.typical(tensor.nbytes) <= limit


def _is_worth_inlining(tensor: Computed, reads: _Reads, outside: bool) -> bool:
    # Of the two kernels of an attention, only one evaluates the scores in any run.
    decoders = {
        fused.template.chunks for fused, _ in reads if isinstance(fused.template, Attention)
    }
    reads = {read: at for read, at in reads.items() if read[0].template not in decoders - {None}}
    readers = {fused for fused, _ in reads}
    if not tensor.sources:
        return True
    if isinstance(tensor, View):
        return all(len(fused.inlined) < 2 * _MOST_INLINED for fused in readers)
    if outside or tensor.kept or len(readers) > 1 or _is_weight(tensor, growth=1):
        return False
    if any(len(fused.inlined) >= _MOST_INLINED for fused in readers):
        return False
    size = layout.typical(tensor.size)
    repeats = sum(place.repeats for place in reads.values()) / size
    if len(reads) == 1 and repeats <= 1.25:
        return True
    # One cheap step on one large operand costs less to repeat than to store, unless it could
    # ride in a product's epilogue for nothing.
    return (
        isinstance(tensor, Elementwise)
        and tensor.op in _LIGHT_OPERATORS
        and not isinstance(tensor.anchor, Template)
        and sum(layout.typical(source.size) == size for source in tensor.sources) <= 1
        and max(len(reads), repeats) <= _MOST_LIGHT_REPEATS
    )
