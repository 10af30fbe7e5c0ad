"""The value of one element, as an expression over loop indices.

Expressions are interned, so equal ones are the same object. Besides the elementwise operators:

    constant   `data` is the number
    size       the integer formula `dims[0]`
    read       element `dims` of the tensor `data`; scheduling turns it into a formula or a load
    load       element `dims[0]` of the memory of the stored tensor `data`
    guarded    `args[0]` where `dims[0] > 0`, else `args[1]`; the other side touches no memory
    fold       `args[0]` combined by the operator `data[0]` over the loop index `data[1]`
    checked    the index `args[0]` into an axis of size `dims[0]`; the run fails outside it
    result     what the kernel's template has just computed: a sum of products, or a score
    store      writes `args[0]` to element `dims[0]` of a tensor; the root of a kernel
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxkiln.base.specs import DType
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Atom, Derived, Dim, Formula, Shape, Symbol

BOOL, INT8, UINT8, UINT16, INT32, UINT32, INT64, FLOAT16, FLOAT32, FLOAT64 = (
    np.dtype(name) for name in ("?", "i1", "u1", "u2", "i4", "u4", "i8", "f2", "f4", "f8")
)

# Every formula that depends on a tensor's contents has this among its symbols.
DATA = Symbol("data", extent=1)
# And every expression that depends on a template's result has this.
RESULT = Symbol("result", extent=2)

_COMPARISONS = {"lt", "le", "eq"}


class Expr:
    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...], sizes: Shape, data: Any):
        self.op, self.dtype, self.args, self.dims, self.data = op, dtype, args, sizes, data
        free = dims.symbols(*sizes).union(*(arg.symbols for arg in args))
        if op == "fold":
            free = free - {data[1]} | dims.symbols(data[1].extent)
        self.symbols: frozenset[Symbol] = free

    @functools.cached_property
    def lookup(self) -> Dim:
        """This int64 value as a formula, for use in an index. It must already be in range."""
        return Lookup(self).dim

    def children(self) -> Iterator[Expr]:
        yield from self.args
        for dim in self.dims:
            yield from _lookups(dim)

    def walk(self) -> Iterator[Expr]:
        """This expression and everything in it, each once."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (expr := waiting.pop())
            for child in expr.children():
                if child not in seen:
                    seen.add(child)
                    waiting.append(child)


class Lookup(Atom):
    """An index that is read from a tensor."""

    def __init__(self, expr: Expr) -> None:
        super().__init__(0, dims.WIDEST, expr.symbols | {DATA})
        self.expr = expr


def _lookups(dim: Dim) -> Iterator[Expr]:
    if isinstance(dim, Formula) and DATA in dim.symbols:
        for atom in dim.atoms():
            if isinstance(atom, Lookup):
                yield atom.expr
            elif isinstance(atom, Derived):
                for operand in atom.operands:
                    yield from _lookups(operand)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def make(
    op: str, dtype: DType, args: tuple[Expr, ...] = (), sizes: Shape = (), data: Any = None
) -> Expr:
    key = (op, dtype, args, sizes, repr(data) if op == "constant" else data)
    expr = _interned.get(key)
    if expr is None:
        expr = _interned[key] = Expr(op, dtype, args, sizes, data)
    return expr


def constant(value: float, dtype: DType) -> Expr:
    return make("constant", dtype, data=np.array(value, dtype).item())


def size(dim: Dim) -> Expr:
    return constant(dim, INT64) if isinstance(dim, int) else make("size", INT64, sizes=(dim,))


def result(dtype: DType) -> Expr:
    return make("result", dtype, sizes=(RESULT.dim,))


def result_type(op: str, last_operand: DType) -> DType:
    return BOOL if op in _COMPARISONS else last_operand


def apply(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    return make(op, result_type(op, args[-1].dtype) if dtype is None else dtype, args)


def guarded(test: Dim, inside: Expr, outside: Expr) -> Expr:
    if dims.at_most(1, test) or inside is outside:
        return inside
    if dims.at_most(test, 0):
        return outside
    return make("guarded", inside.dtype, (inside, outside), (test,))


def fold(op: str, index: Symbol, body: Expr) -> Expr:
    return make("fold", body.dtype, (body,), data=(op, index))


def identity(op: str, dtype: DType) -> float:
    """What a fold starts from."""
    if op not in ("min", "max"):
        return {"add": 0, "mul": 1}[op]
    if dtype.kind == "b":
        return op == "min"
    if dtype.kind == "f":
        return np.inf if op == "min" else -np.inf
    return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min


def loop(extent: Dim) -> Symbol:
    return Symbol("i", extent=extent)


def extent(index: Symbol) -> Dim:
    assert index.extent is not None
    return index.extent


def loops_over(shape: Shape) -> tuple[Symbol, ...]:
    return tuple(map(loop, shape))


def index_of(loops: tuple[Symbol, ...]) -> Shape:
    return tuple(0 if index.extent == 1 else index.dim for index in loops)


def is_uniform(item: Dim | Atom) -> bool:
    """Whether this is one number for a whole kernel, so that the plan can compute it."""
    return isinstance(item, int) or all(symbol.extent is None for symbol in item.symbols)


def replace(root: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """`root` with what `change` gives in place of each part for which it gives something."""

    @functools.cache
    def visit(node: Expr) -> Expr:
        args = node.args
        return change(node) or make(
            node.op, node.dtype, tuple(map(visit, args)), node.dims, node.data
        )

    return visit(root)


class Rewriter:
    """Replaces loop indices by formulas, and reads by whatever `resolve` makes of them."""

    def __init__(
        self, values: Mapping[Symbol, Dim], resolve: Callable[[Expr], Expr] | None = None
    ) -> None:
        self._values, self._resolve = values, resolve
        self._exprs: dict[Expr, Expr] = {}
        self._atoms: dict[Atom, Dim] = dict(values.items())
        self._touched = {*values, DATA} if resolve else set(values)

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._exprs:
            self._exprs[expr] = self._rewrite(expr)
        return self._exprs[expr]

    def _rewrite(self, expr: Expr) -> Expr:
        if self._resolve is None and expr.symbols.isdisjoint(self._values):
            return expr
        if self._resolve is not None and expr.op == "read":
            return self(self._resolve(expr))
        args, sizes = tuple(map(self, expr.args)), tuple(map(self.dim, expr.dims))
        if expr.op == "guarded":
            return guarded(sizes[0], *args)
        if expr.op == "size":
            return size(sizes[0])
        return make(expr.op, expr.dtype, args, sizes, expr.data)

    def dim(self, dim: Dim) -> Dim:
        if not isinstance(dim, Formula) or dim.symbols.isdisjoint(self._touched):
            return dim
        factors = (dims.product(map(self._atom, monomial)) for monomial in dim.terms)
        return dims.dot(dim.terms.values(), factors)

    def _atom(self, atom: Atom) -> Dim:
        if atom not in self._atoms:
            if atom.symbols.isdisjoint(self._touched):
                self._atoms[atom] = atom.dim
            elif isinstance(atom, Lookup):
                self._atoms[atom] = self(atom.expr).lookup
            else:
                self._atoms[atom] = atom.rebuilt(self.dim)
        return self._atoms[atom]
