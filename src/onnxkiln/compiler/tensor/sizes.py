"""Reads small integer tensors as sizes, so that shape arithmetic leaves nothing to run."""

import functools
import itertools
import operator
from collections.abc import Callable

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import INT64, Expr, Lookup, Rewriter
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


_OPERATORS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncating_divide,
    "rem": lambda a, b: a - b * _truncating_divide(a, b),
    "min": dims.minimum,
    "max": dims.maximum,
    "neg": operator.neg,
    "abs": lambda a: dims.maximum(a, -a),
    "lt": dims.is_less,
    "le": lambda a, b: dims.is_less(a, b + 1),
    "eq": dims.is_equal,
    "select": dims.choose,
}
_LOGIC: dict[str, Callable[..., Dim]] = {
    "and": dims.minimum,
    "or": dims.maximum,
    "xor": lambda a, b: 1 - dims.is_equal(a, b),
    "not": lambda a: 1 - a,
    "cast": lambda a: 1 - dims.is_equal(a, 0),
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
    memo = scope.current().memo
    if ("sizes", tensor) not in memo:
        indices = itertools.product(*map(range, static(tensor.shape)))
        found = [_try(tensor.at(index)) for index in indices]
        if None in found:
            fresh = [Symbol("measured", -LARGEST_SIZE, LARGEST_SIZE) for _ in found]
            Measure([row_major(cast(tensor, INT64))], fresh)
            found = [new.dim if old is None else old for old, new in zip(found, fresh, strict=True)]
        memo["sizes", tensor] = tuple(found)
    result: Shape = memo["sizes", tensor]
    return result


def size(tensor: Tensor) -> Dim:
    """The only element of a tensor, as a formula."""
    return sizes(reshape(tensor, ()))[0]


def lengths(tensor: Tensor) -> Shape:
    """The elements of a tensor as sizes of axes, which cannot be negative."""
    for length in sizes(tensor):
        scope.guards().ordered(0, length, "a size cannot be {1}")
    return tuple(dims.maximum(length, 0) for length in sizes(tensor))


def foreseen(tensor: Tensor) -> Dim | None:
    """The only element of a tensor as a formula, unless the run would have to read it."""
    return _try(tensor.at([0] * tensor.rank))


def _try(element: Expr) -> Dim | None:
    try:
        return _formula(element, _DEEPEST)
    except _NotASize:
        return None


def _formula(node: Expr, depth: int) -> Dim:
    memo = scope.current().memo
    if node not in memo:
        if not depth or node.dtype.kind == "f":
            raise _NotASize
        memo[node] = _derive(node, functools.partial(_formula, depth=depth - 1))
    result: Dim = memo[node]
    return result


def _derive(node: Expr, formula: Callable[[Expr], Dim]) -> Dim:
    index = tuple(_without_lookups(dim, formula) for dim in node.dims)
    match node.op, index:
        case "constant", _:
            return int(node.data)
        case "size", (dim,):
            return dim
        case "guarded", (int(test),):
            return formula(node.args[0 if test > 0 else 1])
        case "checked", (int(limit),):
            position = formula(node.args[0])
            if isinstance(position, int) and -limit <= position < limit:
                return position % limit
        case "read", _ if node.data.fixed and not dims.symbols(*index):
            return int(value(node.data)[static(index)])
        case "read", _ if isinstance(node.data, Computed):
            return formula(node.data.define(index))
        case "fold", _:
            op, loop = node.data
            if isinstance(loop.extent, int) and 0 < loop.extent <= _LONGEST_FOLD:
                parts = (Rewriter({loop: at})(node.args[0]) for at in range(loop.extent))
                return functools.reduce(_OPERATORS[op], map(formula, parts))
        case op, _ if node.dtype.kind == "b" and op in _LOGIC:
            return _LOGIC[op](*map(formula, node.args))
        case op, _ if op == "cast" or op in _OPERATORS:
            result = (
                formula(node.args[0]) if op == "cast" else _OPERATORS[op](*map(formula, node.args))
            )
            if isinstance(result, int):
                return int(np.array(result % 2**64, np.uint64).astype(node.dtype))
            # A size that wraps around in 32 bits is no size in the source model either.
            if node.dtype in (expr.BOOL, expr.INT32, INT64):
                return result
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
