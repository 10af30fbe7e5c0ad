"""A loop nest around one store, and changes to its loops that keep its meaning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.expr import Expr, MathFunction, Op, Rewriter, ScalarOp
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Derived, Dim, Shape, SizeOp, Symbol

# Rough cycles for 16 elements. Anything else counts as 1.
_FUNCTION_COSTS = {"sqrt": 6, "exp": 8, "log": 12, "erf": 10, "tanh": 10, "sin": 20, "cos": 20}
_FUNCTION_COSTS |= {"acos": 20, "asin": 20, "atan": 14, "expm1": 14, "pow": 60, "sigmoid": 12}
_FUNCTION_COSTS |= dict.fromkeys(["acosh", "asinh", "atanh", "cosh", "sinh", "tan"], 400)
_COSTS: dict[ScalarOp, int] = {MathFunction(name): n for name, n in _FUNCTION_COSTS.items()}
_COSTS[Op.DIV] = 4


@dataclass(frozen=True)
class Statement:
    loops: tuple[Symbol, ...]  # Outermost first.
    body: Expr  # A store, except for the scores of attention.

    @property
    def extents(self) -> Shape:
        return tuple(map(expr.extent, self.loops))

    @property
    def is_serial(self) -> bool:
        """Whether two turns may write to one place, so that their order matters."""
        return isinstance(self.body, expr.Store) and self.body.combine is not None

    def formulas(self) -> Iterator[Dim]:
        return (dim for node in self.body.walk() for dim in node.dims)

    def replacing(self, old: Sequence[Symbol], new: Sequence[Symbol], by: Shape) -> Statement:
        """Put the loops `new` in place of the neighbours `old`, whose indices become `by`."""
        at = self.loops.index(old[0]) if old else 0
        loops = (*self.loops[:at], *new, *self.loops[at + len(old) :])
        return Statement(loops, Rewriter(dict(zip(old, by, strict=True)))(self.body))

    def flattened(self, loops: Sequence[Symbol]) -> Statement:
        """Make one loop of these neighbours."""
        extents = tuple(map(expr.extent, loops))
        flat = expr.loop(dims.product(extents))
        return self.replacing(loops, [flat], layout.unflatten(flat.dim, extents))

    def without_divisions(self) -> Statement:
        """Split each loop whose index is divided by a factor of its extent."""
        for atom in (atom for dim in self.formulas() for atom in _quotients(dim)):
            dividend, divisor = atom.operands
            for index in self.loops:
                slope, _ = dims.linear(dividend, index) or (0, 0)
                if slope == 0 or not expr.is_uniform(slope):
                    continue
                period, left = dims.long_divide(divisor, slope)
                if left == 0 and period not in (1, index.extent) and dims.at_most(0, period):
                    count, left = dims.long_divide(expr.extent(index), period)
                    if left == 0:
                        outer, inner = expr.loops_over((count, period))
                        joined = outer.dim * period + inner.dim
                        split = self.replacing([index], [outer, inner], (joined,))
                        return split.without_divisions()
        return self

    def with_long_inner_loop(self) -> Statement:
        """Join the innermost loops for as long as every index steps evenly through them."""
        if len(self.loops) < 2:
            return self
        outer, inner = self.loops[-2:]
        for dim in self.formulas():
            if not _steps_evenly(dim, outer, inner):
                return self
        return self.flattened([outer, inner]).with_long_inner_loop()


def _steps_evenly(dim: Dim, outer: Symbol, inner: Symbol) -> bool:
    far, near = dims.linear(dim, outer), dims.linear(dim, inner)
    return far is not None and near is not None and far[0] == near[0] * expr.extent(inner)


def _quotients(dim: Dim) -> Iterator[Derived]:
    for atom in dim.atoms() if isinstance(dim, dims.Formula) else ():
        if (
            isinstance(atom, Derived)
            and atom.operation is SizeOp.FLOOR
            and not expr.is_uniform(atom)
        ):
            yield atom


def cost(node: Expr, index: Symbol | None = None) -> tuple[Dim, Dim]:
    """Cycles for 16 elements: those spent at every turn of the loop `index`, and those before."""
    totals: dict[bool, Dim] = {True: 0, False: 0}
    seen, waiting = {node}, [node]
    while waiting:
        part = waiting.pop()
        own: Dim = _COSTS.get(part.op, 1) if isinstance(part, expr.Apply) else 1
        if isinstance(part, expr.Fold):
            each_turn, once = cost(part.body, part.index)
            own = each_turn * expr.extent(part.index) + once
        else:
            fresh = set(part.children()) - seen
            seen |= fresh
            waiting += fresh
        totals[index is None or index in part.symbols] += own
    return totals[True], totals[False]
