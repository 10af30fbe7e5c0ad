"""Reads small integer tensors as sizes, so that shape arithmetic leaves nothing to run."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import assert_never

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import INT64, Expr, Lookup, Op, Rewriter, ScalarOp
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.movement import reshape, row_major, static
from onnxkiln.compiler.tensor.operations import Measure
from onnxkiln.engine.plan import LARGEST_SIZE
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol

# Shape arithmetic is a few operators deep. Anything deeper is left to the run.
_DEEPEST = 100
_LONGEST_FOLD = 64
LONGEST_LIST = 1 << 14


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    quotient = dims.maximum(a, -a) // dims.maximum(b, -b)
    return dims.choose(-a * b, -quotient, quotient)


_OPERATORS: dict[ScalarOp, Callable[..., Dim]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: _truncating_divide,
    Op.REM: lambda a, b: a - b * _truncating_divide(a, b),
    Op.MIN: dims.minimum,
    Op.MAX: dims.maximum,
    Op.NEG: operator.neg,
    Op.ABS: lambda a: dims.maximum(a, -a),
    Op.LT: dims.is_less,
    Op.LE: lambda a, b: dims.is_less(a, b + 1),
    Op.EQ: dims.is_equal,
    Op.SELECT: dims.choose,
    Op.CAST: lambda a: a,
}
_LOGIC: dict[ScalarOp, Callable[..., Dim]] = {
    Op.AND: dims.minimum,
    Op.OR: dims.maximum,
    Op.XOR: lambda a, b: 1 - dims.is_equal(a, b),
    Op.NOT: lambda a: 1 - a,
    Op.CAST: lambda a: 1 - dims.is_equal(a, 0),
}


class _NotASize(Exception):
    """The element depends on data, or on arithmetic that formulas cannot express."""


def sizes(tensor: Tensor) -> Shape:
    """The elements of an integer or bool tensor as formulas, in row-major order.

    Those that depend on data become new symbols, which the run reads when it gets here.
    """
    if dims.symbols(*tensor.shape):
        raise UnsupportedError("a list of sizes has a length that is not known while preparing")
    if (length := static([tensor.size])[0]) > LONGEST_LIST:
        raise UnsupportedError(f"a list of sizes has {length:,}; the limit is {LONGEST_LIST:,}")
    if tensor.fixed:
        return tuple(map(int, value(tensor).flat))
    return _varying_sizes(tensor)


@scope.cached
def _varying_sizes(tensor: Tensor) -> Shape:
    indices = itertools.product(*map(range, static(tensor.shape)))
    found = [_try(tensor.at(index)) for index in indices]
    if None not in found:
        return tuple(size for size in found if size is not None)
    fresh = [Symbol("measured", -LARGEST_SIZE, LARGEST_SIZE) for _ in found]
    Measure([row_major(cast(tensor, INT64))], fresh)
    return tuple(new.dim if old is None else old for old, new in zip(found, fresh, strict=True))


def size(tensor: Tensor) -> Dim:
    """The only element of a tensor, as a formula."""
    return sizes(reshape(tensor, ()))[0]


def lengths(tensor: Tensor) -> Shape:
    """The elements of a tensor as sizes of axes, which cannot be negative."""
    for length in sizes(tensor):
        scope.guards().ordered(0, length, "a size cannot be {1}")
    return tuple(dims.maximum(length, 0) for length in sizes(tensor))


def all_foreseen(tensor: Tensor) -> Shape | None:
    """The elements of a small tensor as formulas, unless the run would have to read one."""
    if not isinstance(tensor.size, int) or not 0 < tensor.size <= _LONGEST_FOLD:
        return None
    indices = itertools.product(*map(range, static(tensor.shape)))
    found = [_try(tensor.at(index)) for index in indices]
    return None if None in found else tuple(size for size in found if size is not None)


def foreseen(tensor: Tensor) -> Dim | None:
    """The only element of a tensor as a formula, unless the run would have to read it."""
    return _try(tensor.at([0] * tensor.rank))


def _try(element: Expr) -> Dim | None:
    try:
        return _formula(element, _DEEPEST)
    except _NotASize:
        return None


def _formula(node: Expr, depth: int) -> Dim:
    known = scope.current().formulas
    if node not in known:
        if not depth or node.dtype.kind == "f":
            raise _NotASize
        known[node] = _derive(node, functools.partial(_formula, depth=depth - 1))
    return known[node]


def _derive(node: Expr, formula: Callable[[Expr], Dim]) -> Dim:
    index = tuple(_without_lookups(dim, formula) for dim in node.dims)
    match node:
        case expr.Number():
            return int(node.value)
        case expr.Size():
            return index[0]
        case expr.Guarded():
            if isinstance(test := index[0], int):
                return formula(node.inside if test > 0 else node.outside)
        case expr.Checked():
            if isinstance(limit := index[0], int):
                position = formula(node.position)
                if isinstance(position, int) and -limit <= position < limit:
                    return position % limit
        case expr.Read():
            if node.tensor.fixed and not dims.symbols(*index):
                return int(value(node.tensor)[static(index)])
            if isinstance(node.tensor, Computed):
                return formula(node.tensor.define(index))
        case expr.Fold():
            if isinstance(count := node.index.extent, int) and 0 < count <= _LONGEST_FOLD:
                parts = (Rewriter({node.index: at})(node.body) for at in range(count))
                return functools.reduce(_OPERATORS[node.op], map(formula, parts))
        case expr.Apply():
            if node.dtype.kind == "b" and node.op in _LOGIC:
                return _LOGIC[node.op](*map(formula, node.args))
            if node.op in _OPERATORS:
                result = _OPERATORS[node.op](*map(formula, node.args))
                if isinstance(result, int):
                    return int(np.array(result % 2**64, np.uint64).astype(node.dtype))
                # A size that wraps around in 32 bits is no size in the source model either.
                if node.dtype in (expr.BOOL, expr.INT32, INT64):
                    return result
        case expr.Load() | expr.Store() | expr.Result():
            pass
        case _:
            assert_never(node)
    raise _NotASize


def _without_lookups(dim: Dim, formula: Callable[[Expr], Dim]) -> Dim:
    if expr.DATA not in dims.symbols(dim):
        return dim

    def plain(atom: dims.Atom) -> Dim:
        if isinstance(atom, Lookup):
            return formula(atom.expr)
        return atom.rebuilt(lambda inner: _without_lookups(inner, formula))

    terms = dims.terms(dim)
    return dims.dot(terms.values(), (dims.product(map(plain, monomial)) for monomial in terms))
