"""The value of one element, as an expression over loop indices.

Expressions are interned, so equal ones are the same object.
"""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, assert_never, cast

import numpy as np

from onnxkiln.base.specs import DType
from onnxkiln.engine import objects
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Atom, Derived, Dim, Formula, Shape, Symbol

if TYPE_CHECKING:
    from onnxkiln.compiler.tensor.core import Tensor

BOOL, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "float16", "float32", "float64"))
INT8, INT16, INT32, INT64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
UINT8, UINT16, UINT32, UINT64 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64"))
STRING = objects.STRING

# Every formula that depends on a tensor's contents has this among its symbols.
DATA = Symbol("data", extent=1)
# And every expression that depends on a template's result has this.
RESULT = Symbol("result", extent=2)


class Op(enum.StrEnum):
    """The elementwise operators."""

    ADD, SUB, MUL, DIV, REM = "add", "sub", "mul", "div", "rem"
    MIN, MAX, NEG, ABS = "min", "max", "neg", "abs"
    LT, LE, EQ = "lt", "le", "eq"
    AND, OR, XOR, NOT, SHL, SHR = "and", "or", "xor", "not", "shl", "shr"
    SELECT, CAST, BITCAST = "select", "cast", "bitcast"
    REPLACE = "replace"  # The second of two operands.


@dataclass(frozen=True)
class MathFunction:
    """A function of floats, by its name in C's maths library."""

    name: str


ScalarOp: TypeAlias = Op | MathFunction


class Origin(NamedTuple):
    """The ONNX node that a tensor or a guard comes from."""

    name: str
    operator: str
    inputs: tuple[tuple[str, Shape], ...] = ()  # For error messages: names and shapes.
    sources: tuple[str, ...] = ()  # For profiles: the nodes that rewrites have fused into it.


# The message of a failed index check, which may show the index and the size, and the node at fault.
Subject: TypeAlias = tuple[str, Origin]

_interned: weakref.WeakValueDictionary[tuple[object, ...], _Node] = weakref.WeakValueDictionary()


class _Interning(type):
    def __call__(cls, *fields: Any) -> _Node:
        # By its text, a NaN equals itself and -0.0 differs from 0.0.
        key = (cls, repr(fields[0]), fields[1]) if cls is Number else (cls, *fields)
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = super().__call__(*fields)
        return node


class _Node(metaclass=_Interning):
    dtype: DType
    # For code that treats all kinds alike: the expressions, formulas and free symbols in this one.
    args: tuple[Expr, ...]
    dims: Shape
    symbols: frozenset[Symbol]

    def _holds(self, dtype: DType, args: tuple[Expr, ...] = (), formulas: Shape = ()) -> None:
        self.dtype, self.args, self.dims = dtype, args, formulas
        self.symbols = dims.symbols(*formulas).union(*(arg.symbols for arg in args))

    @functools.cached_property
    def lookup(self) -> Dim:
        """This int64 value as a formula, for use in an index. It must already be in range."""
        return Lookup(cast("Expr", self)).dim

    def children(self) -> Iterator[Expr]:
        yield from self.args
        for dim in self.dims:
            yield from _lookups(dim)

    def walk(self) -> Iterator[Expr]:
        """This expression and everything in it, each once."""
        waiting = [cast("Expr", self)]
        seen = set(waiting)
        while waiting:
            yield (expr := waiting.pop())
            for child in expr.children():
                if child not in seen:
                    seen.add(child)
                    waiting.append(child)

    def folds(self) -> list[Fold]:
        return [node for node in self.walk() if isinstance(node, Fold)]


class Number(_Node):
    def __init__(self, value: float, dtype: DType, /) -> None:
        self.value = value
        self._holds(dtype)


class Size(_Node):
    """An integer formula."""

    def __init__(self, dim: Dim, /) -> None:
        self.dim = dim
        self._holds(INT64, (), (dim,))


class Read(_Node):
    """An element of a tensor. Scheduling turns it into the tensor's formula, or a `Load`."""

    def __init__(self, tensor: Tensor, index: Shape, /) -> None:
        self.tensor, self.index = tensor, index
        self._holds(tensor.dtype, (), index)


class Load(_Node):
    """An element of the memory of a stored tensor."""

    def __init__(self, tensor: Tensor, offset: Dim, /) -> None:
        self.tensor, self.offset = tensor, offset
        self._holds(tensor.dtype, (), (offset,))


class Store(_Node):
    """The root of a kernel. `combine`, if any, joins the value to what is already there."""

    def __init__(self, tensor: Tensor, offset: Dim, value: Expr, combine: Op | None, /) -> None:
        self.tensor, self.offset, self.value, self.combine = tensor, offset, value, combine
        self._holds(tensor.dtype, (value,), (offset,))


class Apply(_Node):
    def __init__(self, op: ScalarOp, operands: tuple[Expr, ...], dtype: DType, /) -> None:
        self.op = op
        self._holds(dtype, operands)


class Guarded(_Node):
    """`inside` where `test > 0`, and `outside` elsewhere. The other side touches no memory."""

    def __init__(self, test: Dim, inside: Expr, outside: Expr, /) -> None:
        self.test, self.inside, self.outside = test, inside, outside
        self._holds(inside.dtype, (inside, outside), (test,))


class Fold(_Node):
    """`body` combined by `op` over every value of the loop index."""

    def __init__(self, op: Op, index: Symbol, body: Expr, /) -> None:
        self.op, self.index, self.body = op, index, body
        self._holds(body.dtype, (body,))
        self.symbols = self.symbols - {index} | dims.symbols(extent(index))


class Checked(_Node):
    """A position on an axis of `size`, counted from its front. The run fails if it is outside."""

    def __init__(self, position: Expr, size: Dim, subject: Subject, /) -> None:
        self.position, self.size, self.subject = position, size, subject
        self._holds(INT64, (position,), (size,))


class Result(_Node):
    """What the kernel's template has just computed: a sum of products, or a score."""

    def __init__(self, dtype: DType, /) -> None:
        self._holds(dtype, (), (RESULT.dim,))


Expr: TypeAlias = Number | Size | Read | Load | Store | Apply | Guarded | Fold | Checked | Result


def rebuilt(node: Expr, args: tuple[Expr, ...], formulas: Shape) -> Expr:
    """A node like this one, with other `args` and `dims`."""
    match node:
        case Number() | Result():
            return node
        case Size():
            return size(*formulas)
        case Read():
            return Read(node.tensor, formulas)
        case Load():
            return Load(node.tensor, *formulas)
        case Store():
            return Store(node.tensor, formulas[0], args[0], node.combine)
        case Apply():
            return Apply(node.op, args, node.dtype)
        case Guarded():
            return guarded(formulas[0], *args)
        case Fold():
            return Fold(node.op, node.index, *args)
        case Checked():
            return Checked(args[0], formulas[0], node.subject)
        case _:
            assert_never(node)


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


def constant(value: float, dtype: DType) -> Expr:
    return Number(np.array(value, dtype).item(), dtype)


def size(dim: Dim) -> Expr:
    return constant(dim, INT64) if isinstance(dim, int) else Size(dim)


def result_type(op: ScalarOp, last_operand: DType) -> DType:
    return BOOL if op in (Op.LT, Op.LE, Op.EQ) else last_operand


def apply(op: ScalarOp, *args: Expr, dtype: DType | None = None) -> Expr:
    return Apply(op, args, result_type(op, args[-1].dtype) if dtype is None else dtype)


def guarded(test: Dim, inside: Expr, outside: Expr) -> Expr:
    if dims.at_most(1, test) or inside is outside:
        return inside
    if dims.at_most(test, 0):
        return outside
    return Guarded(test, inside, outside)


def identity(op: Op, dtype: DType) -> float:
    """What a fold starts from."""
    if op not in (Op.MIN, Op.MAX):
        return {Op.ADD: 0, Op.MUL: 1}[op]
    if dtype.kind == "b":
        return op is Op.MIN
    if dtype.kind == "f":
        return np.inf if op is Op.MIN else -np.inf
    return np.iinfo(dtype).max if op is Op.MIN else np.iinfo(dtype).min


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
        return change(node) or rebuilt(node, tuple(map(visit, node.args)), node.dims)

    return visit(root)


class Rewriter:
    """Replaces loop indices by formulas, and reads by whatever `resolve` makes of them."""

    def __init__(
        self, values: Mapping[Symbol, Dim], resolve: Callable[[Read], Expr] | None = None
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
        if self._resolve is not None and isinstance(expr, Read):
            return self(self._resolve(expr))
        return rebuilt(expr, tuple(map(self, expr.args)), tuple(map(self.dim, expr.dims)))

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
