"""Computes, with NumPy, the tensors whose values are known while preparing."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import Array
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Computed, Constant, Elementwise, Tensor, View
from onnxkiln.compiler.tensor.expr import Expr, Lookup
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Atom, Derived, Dim


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# Operators that are not here go by their own name in NumPy.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "cast": np.asarray,
    "erf": np.vectorize(math.erf, otypes=[float]),
}

_INDEX_OPERATIONS: dict[str, Callable[..., Any]] = {
    "floor": lambda a, b: a // np.maximum(b, 1),
    "min": np.minimum,
    "max": np.maximum,
    "if": lambda test, yes, no: np.where(test > 0, yes, no),
    "stretch": lambda *sizes: functools.reduce(lambda a, b: np.where(a == 1, b, a), sizes),
}


def compute(op: str, dtype: np.dtype[Any], *operands: Array) -> Array:
    if op == "bitcast":
        return operands[0].view(dtype)
    with np.errstate(all="ignore"):
        result = (_OPERATORS.get(op) or getattr(np, op))(*operands)
        return np.asarray(result).astype(dtype, copy=False)


def value(tensor: Tensor) -> Array:
    """The elements of a fixed tensor."""
    assert tensor.fixed
    needed, waiting = {tensor}, [tensor]
    while waiting:
        fresh = set(waiting.pop().sources) - needed
        needed |= fresh
        waiting += fresh
    ordered = sorted(needed, key=lambda other: other.serial)
    last_reader = {source: other for other in ordered for source in other.sources}
    known: dict[Tensor, Array] = {}
    for other in ordered:
        known[other] = _from_sources(other, known)
        for source in other.sources:
            if last_reader[source] is other:
                known.pop(source, None)
    return known[tensor]


def _from_sources(tensor: Tensor, known: Mapping[Tensor, Array]) -> Array:
    if isinstance(tensor, Constant):
        return tensor.load()
    if isinstance(tensor, Elementwise):
        return compute(tensor.op, tensor.dtype, *(known[source] for source in tensor.sources))
    if isinstance(tensor, View) and tensor.on_array:
        return tensor.on_array(known[tensor.source])
    assert isinstance(tensor, Computed)
    shape = static(tensor.shape)
    if tensor.size == 0:
        return np.empty(shape, tensor.dtype)
    loops = expr.loops_over(shape)
    grid = _Grid(dict(zip(loops, np.indices(shape, sparse=True), strict=True)), known)
    return np.broadcast_to(grid.value(tensor.define(expr.index_of(loops))), shape)


class _Grid:
    """Evaluates an expression at every index at once."""

    def __init__(self, loops: Mapping[Any, Array], known: Mapping[Tensor, Array]) -> None:
        self._loops, self._known = loops, known

    def value(self, node: Expr) -> Array:
        args = [self.value(arg) for arg in node.args]
        sizes = [self._index(dim) for dim in node.dims]
        match node.op:
            case "constant":
                return np.array(node.data, node.dtype)
            case "size":
                return np.asarray(sizes[0], node.dtype)
            case "guarded":
                return np.where(sizes[0] > 0, *args)
            case "checked":
                if np.any((args[0] < -sizes[0]) | (args[0] >= sizes[0])):
                    raise ModelError(f"a constant index lies outside an axis of size {sizes[0]}")
                return np.asarray(args[0] % sizes[0])
            case "read":
                array = self._known[node.data]
                if not array.size:
                    return np.zeros((), node.dtype)
                # An index is out of range only where a guard discards what it reads.
                pairs = zip(sizes, array.shape, strict=True)
                return np.asarray(array[tuple(np.clip(at, 0, size - 1) for at, size in pairs)])
        return compute(node.op, node.dtype, *args)

    def _index(self, dim: Dim) -> Any:
        terms = dims.terms(dim).items()
        return sum(math.prod(map(self._atom, monomial), start=c) for monomial, c in terms)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Lookup):
            return self.value(atom.expr)
        if isinstance(atom, Derived):
            return _INDEX_OPERATIONS[atom.operation](*map(self._index, atom.operands))
        return self._loops[atom]
