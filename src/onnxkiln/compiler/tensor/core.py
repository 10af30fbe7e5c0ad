"""Lazy tensors. Making one computes nothing: it only says what each element would be.

Whether a tensor is ever stored is decided later, by scheduling. Its `order`, the layout that it
has if it is, is fixed when it is made, and affects only speed.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.tensor import expr, layout, scope
from onnxkiln.compiler.tensor.expr import Expr, Op, ScalarOp
from onnxkiln.compiler.tensor.layout import AxisOrder
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

Operand: TypeAlias = "Tensor | float"

MOST_AXES = 64  # NumPy's own limit.
# A few bytes can describe a constant of any size. One that outgrows its weights by more than this
# factor and this allowance is left to the run, which counts its memory before it takes it.
MOST_GROWTH, FREE_BYTES = 64, 64 << 20


class ZeroRows(enum.Enum):
    """The rows to which a softmax gives zeros in place of NaN."""

    NONE = enum.auto()
    MASKED = enum.auto()  # Those in which a mask hides every score.
    ALL_NAN = enum.auto()


class SoftmaxOf(NamedTuple):
    """Along the last axis."""

    scores: Tensor
    zero_rows: ZeroRows = ZeroRows.NONE


class ProductOf(NamedTuple):
    """A matrix product of activations, which have the leading axes of the result."""

    left: Tensor
    right: Tensor


class Quantized(NamedTuple):
    """`(integers - zero) * scale`. Without a scale, the values are int32."""

    integers: Tensor
    zero: Tensor
    scale: Tensor | None = None


class BitsOf(NamedTuple):
    """The bits of an input or output whose type kernels do not have."""

    dtype: DType


class ShiftOf(NamedTuple):
    """The int8 levels that are 128 below these uint8 ones, or the other way round."""

    levels: Tensor


class CaseOf(NamedTuple):
    """These strings, with their case changed as StringNormalizer's `case_change_action` says."""

    texts: Tensor
    case: str


class Tensor:
    # Keeps NumPy from treating a tensor as a sequence in `numpy_number * tensor`.
    __array_ufunc__ = None

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[Dim],
        order: AxisOrder | None = None,
        sources: Sequence[Tensor] = (),
    ) -> None:
        if len(shape) > MOST_AXES:
            raise UnsupportedError(f"a tensor has {len(shape)} axes; the limit is {MOST_AXES}")
        if dtype == expr.STRING:  # Tensors are padded with 0, so that is the empty string.
            scope.current().strings.setdefault("", 0)
        self.dtype, self.shape, self.sources = dtype, tuple(shape), tuple(sources)
        self.order = layout.natural(len(shape)) if order is None else order
        self.serial = next(scope.serials)
        self.origin = scope.current().origin
        # The latest tensor behind this one that is more than elementwise work or a rearrangement.
        self.anchor: Tensor = self
        # Whether the value is known while preparing, and how many bytes of weights it comes from.
        self.fixed, self.fixed_bytes = False, 0
        # What its lowering says that it is, where the choice of a later kernel depends on that.
        self.known_as: SoftmaxOf | ProductOf | Quantized | ShiftOf | BitsOf | CaseOf | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @functools.cached_property
    def distinct(self) -> int:
        """About how many elements there are, not counting those that broadcasting repeats."""
        return layout.typical(self.size)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def at(self, index: Sequence[Dim]) -> Expr:
        return expr.Read(self, tuple(index))

    def offset(self, index: Sequence[Dim]) -> Dim:
        """Where an element lies, in elements, if this tensor is stored."""
        return layout.flatten(index, self.shape, self.order)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value until the model runs")

    def __add__(self, other: Operand) -> Tensor:
        return elementwise(Op.ADD, self, other)

    def __radd__(self, other: float) -> Tensor:
        return elementwise(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise(Op.SUB, self, other)

    def __rsub__(self, other: float) -> Tensor:
        return elementwise(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise(Op.MUL, self, other)

    def __rmul__(self, other: float) -> Tensor:
        return elementwise(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        """Division. Integers round toward zero, and give 0 for a divisor of 0."""
        return elementwise(Op.DIV, self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return elementwise(Op.DIV, other, self)

    def __neg__(self) -> Tensor:
        return elementwise(Op.NEG, self)

    def __abs__(self) -> Tensor:
        return elementwise(Op.ABS, self)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise(Op.AND, self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise(Op.XOR, self, other)

    def __invert__(self) -> Tensor:
        return elementwise(Op.NOT, self)

    def __lshift__(self, other: Operand) -> Tensor:
        return elementwise(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return elementwise(Op.SHR, self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise(Op.LT, self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise(Op.LE, other, self)


class Input(Tensor):
    """An input of the model. `default` stands in if the caller leaves it out."""

    def __init__(self, name: str, dtype: DType, shape: Shape, default: Array | None) -> None:
        super().__init__(dtype, shape)
        self.name, self.default = name, default


class Constant(Tensor):
    """A weight. `load` is called whenever it is needed, so that big ones do not pile up.

    If loading is slow, `identify` gives a key that constants share if their contents are the same.
    Such a weight is loaded once for all of a model's entry points, and only after they are planned.
    """

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[int],
        load: Callable[[], Array],
        identify: Callable[[], Hashable] | None = None,
    ) -> None:
        super().__init__(dtype, shape)
        self.load, self.identify = load, identify
        self.fixed, self.fixed_bytes = True, math.prod(shape) * dtype.itemsize

    def at(self, index: Sequence[Dim]) -> Expr:
        if self.size == 1:
            return expr.constant(self.load().item(), self.dtype)
        return super().at(index)


class Computed(Tensor):
    """A tensor with a formula for each element. `sources` are all the tensors that it reads."""

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[Dim],
        define: Callable[[Shape], Expr],
        sources: Sequence[Tensor] = (),
        order: AxisOrder | None = None,
    ) -> None:
        super().__init__(dtype, shape, order, sources)
        self.define = define
        self.kept = False  # Whether to store it even where it could be computed in passing.
        if not dims.symbols(*self.shape) and all(source.fixed for source in sources):
            body = define(expr.index_of(expr.loops_over(self.shape)))
            sizeless = all(symbol.extent is not None for symbol in body.symbols)
            self.fixed_bytes = max((source.fixed_bytes for source in sources), default=0)
            modest = layout.typical(self.nbytes) <= self.fixed_bytes * MOST_GROWTH + FREE_BYTES
            self.fixed = sizeless and modest and not body.folds()


class View(Computed):
    """Elements of one tensor in another arrangement. `whole` views show each exactly once."""

    def __init__(
        self,
        source: Tensor,
        shape: Sequence[Dim],
        place: Callable[[Shape], Sequence[Dim]],
        order: AxisOrder | None = None,
        whole: bool = False,
        on_array: Callable[[Array], Array] | None = None,
    ) -> None:
        super().__init__(source.dtype, shape, lambda at: source.at(place(at)), [source], order)
        self.source, self.place, self.whole, self.on_array = source, place, whole, on_array
        self.distinct = min(self.distinct, source.distinct)
        if whole:
            self.anchor = source.anchor

    def over(self, source: Tensor) -> View:
        """The same arrangement of another tensor of the source's shape."""
        return View(source, self.shape, self.place, self.order, self.whole, self.on_array)


class Elementwise(Computed):
    def __init__(self, op: ScalarOp, operands: Sequence[Tensor], dtype: DType) -> None:
        guards = scope.guards()
        shape = broadcast_shapes(guards, *(operand.shape for operand in operands))
        self.op = op
        # The operands' shapes, with sizes that the guards make equal to ours spelled as ours.
        self.shapes = [match_sizes(operand.shape, shape) for operand in operands]

        def define(index: Shape) -> Expr:
            reads = (x.at(place) for x, place in zip(operands, self.places(index), strict=True))
            return expr.apply(op, *reads, dtype=dtype)

        leader = max(operands, key=lambda t: (not t.fixed, t.distinct, t.serial))
        added = len(shape) - leader.rank
        order = (*range(added), *(axis + added for axis in leader.order))
        self.shape = shape
        super().__init__(dtype, shape, define, operands, order)
        self.distinct = max(operand.distinct for operand in operands)
        moving = [operand.anchor for operand in operands if not operand.fixed]
        self.anchor = max(moving, key=lambda anchor: anchor.serial, default=self)

    def places(self, index: Shape) -> list[Shape]:
        """Where each operand is read for the element at `index`."""
        return [layout.stretch_index(index, shape, self.shape) for shape in self.shapes]


def match_sizes(shape: Shape, target: Shape) -> Shape:
    simplest = scope.guards().simplest
    return tuple(
        wanted if simplest(size) == simplest(wanted) else size
        for size, wanted in zip(shape, target[len(target) - len(shape) :], strict=True)
    )


def constant(value: Array | float | Sequence[float], dtype: DType | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    return Constant(array.dtype, array.shape, lambda: array)


def elementwise(op: ScalarOp, *operands: Operand, dtype: DType | None = None) -> Tensor:
    """Apply an operator with broadcasting. Plain numbers take the type of the tensors."""
    alike = operands[1:] if op == Op.SELECT else operands
    types = {operand.dtype for operand in alike if isinstance(operand, Tensor)}
    if len(types) != 1:
        raise ModelError(
            f"operands must have one type, not {' and '.join(sorted(map(str, types)))}"
        )
    (common,) = types
    if expr.STRING in (common, dtype) and op not in (Op.EQ, Op.SELECT, Op.BITCAST):
        raise UnsupportedError("strings can only be moved, compared and looked up")
    tensors = [x if isinstance(x, Tensor) else constant(x, common) for x in operands]
    return Elementwise(op, tensors, expr.result_type(op, common) if dtype is None else dtype)
