"""Computes, with NumPy, the tensors whose values are known while preparing."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, assert_never

import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Computed, Constant, Elementwise, Tensor, View
from onnxkiln.compiler.tensor.expr import Expr, Lookup, MathFunction, Op, ScalarOp
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Atom, Derived, Dim, SizeOp


def _numpy_function(op: ScalarOp, dtype: DType) -> Callable[..., Any]:
    match op:
        case MathFunction("erf"):
            return np.vectorize(math.erf, otypes=[float])
        case MathFunction("sigmoid"):
            return lambda x: 1 / (1 + np.exp(-x))
        case MathFunction(name):
            function: Callable[..., Any] = getattr(np, name)
            return function
        case Op.DIV:
            return np.divide if dtype.kind == "f" else lambda a, b: (a - np.fmod(a, b)) // b
        case Op.BITCAST:
            return lambda x: x.view(dtype)
        case Op.REPLACE:
            return lambda _, new: new
        case Op.ADD:
            return np.add
        case Op.SUB:
            return np.subtract
        case Op.MUL:
            return np.multiply
        case Op.REM:
            return np.fmod
        case Op.MIN:
            return np.minimum
        case Op.MAX:
            return np.maximum
        case Op.NEG:
            return np.negative
        case Op.ABS:
            return np.abs
        case Op.LT:
            return np.less
        case Op.LE:
            return np.less_equal
        case Op.EQ:
            return np.equal
        case Op.AND:
            return np.bitwise_and
        case Op.OR:
            return np.bitwise_or
        case Op.XOR:
            return np.bitwise_xor
        case Op.NOT:
            return np.invert
        case Op.SHL:
            return np.left_shift
        case Op.SHR:
            return np.right_shift
        case Op.SELECT:
            return np.where
        case Op.CAST:
            return np.asarray
        case _:
            assert_never(op)


def _compute(op: ScalarOp, dtype: DType, *operands: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(_numpy_function(op, dtype)(*operands)).astype(dtype, copy=False)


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
        return _compute(tensor.op, tensor.dtype, *(known[source] for source in tensor.sources))
    if isinstance(tensor, View) and tensor.on_array:
        return tensor.on_array(known[tensor.source])
    assert isinstance(tensor, Computed)
    shape = static(tensor.shape)
    if tensor.size == 0:
        return np.empty(shape, tensor.dtype)
    loops = expr.loops_over(shape)
    grid = Grid(dict(zip(loops, np.indices(shape, sparse=True), strict=True)), known)
    return np.broadcast_to(grid.value(tensor.define(expr.index_of(loops))), shape)


class Grid:
    """Evaluates an expression at every index at once."""

    def __init__(self, loops: Mapping[Any, Array], known: Mapping[Tensor, Array]) -> None:
        self._loops, self._known = loops, known

    def value(self, node: Expr) -> Array:
        args = [self.value(arg) for arg in node.args]
        sizes = [self.index(dim) for dim in node.dims]
        match node:
            case expr.Number():
                return np.array(node.value, node.dtype)
            case expr.Size():
                return np.asarray(sizes[0], node.dtype)
            case expr.Guarded():
                return np.where(sizes[0] > 0, *args)
            case expr.Checked():
                if np.any((args[0] < -sizes[0]) | (args[0] >= sizes[0])):
                    raise ModelError(f"a constant index lies outside an axis of size {sizes[0]}")
                return np.asarray(args[0] % sizes[0])
            case expr.Read():
                array = self._known[node.tensor]
                if not array.size:
                    return np.zeros((), node.dtype)
                # An index is out of range only where a guard discards what it reads.
                pairs = zip(sizes, array.shape, strict=True)
                return np.asarray(array[tuple(np.clip(at, 0, size - 1) for at, size in pairs)])
            case expr.Apply():
                return _compute(node.op, node.dtype, *args)
            case expr.Fold() | expr.Load() | expr.Store() | expr.Result():
                raise AssertionError("no fixed tensor holds this")
            case _:
                assert_never(node)

    def index(self, dim: Dim) -> Any:
        terms = dims.terms(dim).items()
        return sum(math.prod(map(self._atom, monomial), start=c) for monomial, c in terms)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Lookup):
            return self.value(atom.expr)
        if not isinstance(atom, Derived):
            return self._loops[atom]
        first, *others = map(self.index, atom.operands)
        match atom.operation:
            case SizeOp.FLOOR:
                return first // np.maximum(others[0], 1)
            case SizeOp.MIN:
                return np.minimum(first, *others)
            case SizeOp.MAX:
                return np.maximum(first, *others)
            case SizeOp.CHOOSE:
                return np.where(first > 0, *others)
            case SizeOp.BROADCAST:
                return functools.reduce(lambda a, b: np.where(a == 1, b, a), others, first)
            case _:
                assert_never(atom.operation)
