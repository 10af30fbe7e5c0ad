"""Builds products: chooses the panels, packs the right operand and locates the left one."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.options import NARROW_WEIGHTS
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.kernels.product import MOST_TAPS
from onnxkiln.compiler.llvm.halves import are_plain_weights
from onnxkiln.compiler.llvm.isa import Isa, isa_for
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.tile import TileShape
from onnxkiln.compiler.select.embeddings import tie
from onnxkiln.compiler.tensor import expr, layout, scope
from onnxkiln.compiler.tensor.core import Constant, Tensor, View, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    UINT8,
    UINT16,
    UINT32,
    Expr,
    Op,
)
from onnxkiln.compiler.tensor.layout import AxisOrder
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.movement import (
    contiguous_along,
    copy,
    expand,
    inside_all,
    locate,
    move_axis,
    pad,
    reshape,
    static,
)
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import Choices, Product
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

_BY_LEFT_TYPE = {
    FLOAT32: Operands.F32,
    FLOAT64: Operands.F64,
    UINT16: Operands.BF16,
    INT16: Operands.INT16,
    INT8: Operands.INT8,
    UINT8: Operands.INT8,
}
_BY_NARROW_WEIGHTS = {FLOAT16: Operands.F32_BY_F16, UINT16: Operands.F32_BY_BF16}
_FEW_ROWS, _LARGE_WEIGHTS = 32, 1 << 16
BELOW_FLOAT16 = (1 << 13) - 1  # The bits of a float32 that neither 16-bit type has.


@dataclass(frozen=True)
class Geometry:
    """`out[batch, row, n]` sums `left[*place(batch, row, tap), k] * right[batch, tap, k, n]`.

    `right` broadcasts over the batch. Only a product with taps may have places outside `left`.
    With `choices`, the first axis of `right` holds the matrices that the batch chooses from.
    """

    batch: Shape
    rows: Shape
    place: Callable[[Shape, Shape, Shape], Sequence[Dim]]
    tap_axes: int = 0
    order: AxisOrder | None = None
    choices: Choices | None = None

    @staticmethod
    def of_rows(rows: Shape) -> "Geometry":
        """All of `left`'s leading axes are rows of one product."""
        return Geometry((), rows, lambda _, row, __: row)

    def summed_axes(self, right: Tensor) -> range:
        return range(right.rank - 2 - self.tap_axes, right.rank - 1)

    def by_row(self, x: Tensor) -> Tensor:
        """Line up with the result a tensor that is like `left`, but of size 1 along the sum."""
        if x.size == 1:
            return reshape(x, ())
        split = len(self.batch)

        def place(index: Shape) -> list[Dim]:
            at = self.place(index[:split], index[split:-1], (0,) * self.tap_axes)
            return [
                0 if size == 1 else position
                for position, size in zip((*at, 0), x.shape, strict=True)
            ]

        return View(x, (*self.batch, *self.rows, 1), place, self.order)

    def by_column(self, x: Tensor) -> Tensor:
        """Line up with the result a tensor that is like `right`, but of size 1 along the sum."""
        batch = x.shape[: self.summed_axes(x).start]
        return reshape(x, (*batch, *[1] * len(self.rows), x.shape[-1]))


def product(left: Tensor, right: Tensor, geometry: Geometry, fill: Tensor | float = 0) -> Tensor:
    """The product that `geometry` describes. Places outside `left` count as `fill`.

    Both operands are float32, float64, int16 or bfloat16 (as uint16), or else `left` is of the
    instruction set's `left_bytes` and `right` is int8.
    """
    batch, tap_axes = geometry.batch, geometry.tap_axes
    taps = static(right.shape[right.rank - 2 - tap_axes : -2])
    if math.prod(taps) > MOST_TAPS:
        raise UnsupportedError(f"a window of more than {MOST_TAPS} taps is not supported")
    operands = operands_for(left.dtype, right)
    microkernel = target_isa().microkernel(operands)
    if left.dtype != microkernel.left:
        left = _widened(left, microkernel.left)
        fill = _widened(fill, microkernel.left) if isinstance(fill, Tensor) else fill
    per_step = microkernel.per_step
    depth, columns = dims.ceil_divide(left.shape[-1], per_step), right.shape[-1]
    width = panel_width(columns, microkernel)
    rows_in_memory = _in_whole_steps(left, depth * per_step)
    packed = _packed(right, tap_axes, width, depth, per_step)
    if right.fixed and right.dtype == FLOAT32:
        if is_bound_by_reading(right, geometry) if right.rank == 2 else geometry.choices:
            packed, first_width = _in_16_bits(packed), width
            operands = _BY_NARROW_WEIGHTS.get(packed.dtype, operands)
            width = panel_width(columns, target_isa().microkernel(operands))
            if width != first_width:
                packed = _in_16_bits(_packed(right, tap_axes, width, depth, per_step))
        if right.rank == 2:
            tie([right], functools.partial(_weight, packed), transposed=True)
    starts = packed if geometry.choices else expand(packed, (*batch, *packed.shape[-5:]))
    filler = fill if isinstance(fill, Tensor) else constant(fill, left.dtype)
    padding = copy(expand(filler, [depth * per_step]))

    def locate_left(at_batch: Shape, row: Shape, tap: Shape) -> tuple[Dim, Dim]:
        index = geometry.place(at_batch, row, tap)
        exists = inside_all(index, left.shape) if taps else 1
        return locate(rows_in_memory, (*index, 0))[1], exists

    def locate_right(at_batch: Shape) -> Dim:
        return 0 if geometry.choices else locate(starts, (*at_batch, 0, 0, 0, 0, 0))[1]

    base = locate(rows_in_memory, [0] * left.rank)[0]
    sources = (base, packed, padding if taps else base)
    return Product(
        operands,
        microkernel.sums,
        batch,
        geometry.rows,
        columns,
        taps,
        depth,
        width,
        locate_left,
        locate_right,
        sources,
        geometry.order,
    ).choosing(geometry.choices)


def operands_for(left: DType, right: Tensor) -> Operands:
    operands = _BY_LEFT_TYPE[left]
    is_faster = operands is Operands.INT8 and _has_small_pairs(right)
    return Operands.INT8_SMALL_PAIRS if is_faster else operands


def _has_small_pairs(right: Tensor) -> bool:
    """Whether the CPU has a faster step for such weights, and these prove that it cannot saturate.

    That holds for all weights of 7 bits, which is what a quantizer's `reduce_range` gives.
    """
    if not (right.fixed and target_isa().supports(Operands.INT8_SMALL_PAIRS)):
        return False
    weights = value(right)
    pairs = weights[..., :-1:2, :].astype(INT16) + weights[..., 1::2, :]
    return bool((np.abs(pairs) <= 128).all())


def is_bound_by_reading(right: Tensor, geometry: Geometry) -> bool:
    """Whether memory may limit the product: its weights are large, and a run may have few rows."""
    if NARROW_WEIGHTS in scope.current().settings.skip or geometry.batch or geometry.tap_axes:
        return False
    rows = dims.product(geometry.rows)
    fewest = dims.substitution(dict.fromkeys(dims.symbols(rows), 1))(rows)
    return dims.at_most(fewest, _FEW_ROWS) and dims.at_most(_LARGE_WEIGHTS, right.size)


@scope.cached
def _in_16_bits(packed: Tensor) -> Tensor:
    """The same numbers as float16 or bfloat16, if one of those holds them all exactly.

    Widening bfloat16 takes two instructions, which pays off only in a language model's decoding.
    """
    floats, shape = value(packed), static(packed.shape)
    if not (floats.view(UINT32) & BELOW_FLOAT16).any():
        with np.errstate(over="ignore"):
            fits = np.array_equal(floats.astype(FLOAT16), floats)
        if fits and (target_isa().converts_float16 or are_plain_weights(floats)):
            return Constant(FLOAT16, shape, lambda: value(packed).astype(FLOAT16))
        if scope.current().settings.language_model and not (floats.view(UINT32) & 0xFFFF).any():
            return Constant(
                UINT16, shape, lambda: (value(packed).view(UINT32) >> 16).astype(UINT16)
            )
    return packed


def _weight(packed: Tensor, column: Dim, depth: Dim) -> Expr:
    """One weight of a packed matrix, as float32."""
    width = packed.shape[-2]
    stored = packed.at((column // width, 0, depth, column % width, 0))
    if packed.dtype != UINT16:
        return expr.apply(Op.CAST, stored, dtype=FLOAT32)
    bits = expr.apply(Op.CAST, stored, dtype=UINT32)
    return expr.apply(
        Op.BITCAST, expr.apply(Op.SHL, bits, expr.constant(16, UINT32)), dtype=FLOAT32
    )


def target_isa() -> Isa:
    return isa_for(scope.current().settings.cpu)


def panel_width(columns: Dim, microkernel: Microkernel) -> int:
    """The fastest width. Wide panels waste more on padding, and narrow tiles are slower."""
    isa = target_isa()
    count = layout.typical(columns)

    def time(tile: TileShape) -> float:
        rows, vectors = tile
        loads_a_product = (vectors + rows) / (vectors * rows)
        return math.ceil(count / (vectors * isa.lanes)) * vectors * (1 + loads_a_product / 2)

    return min(reversed(microkernel.shapes), key=time).vectors * isa.lanes


@scope.cached
def _widened(x: Tensor, dtype: DType) -> Tensor:
    return x.over(_widened(x.source, dtype)) if isinstance(x, View) else cast(x, dtype)


@scope.cached
def _in_whole_steps(left: Tensor, depth: Dim) -> Tensor:
    widths = [(0, 0)] * (left.rank - 1)
    return contiguous_along(pad(left, [*widths, (0, depth - left.shape[-1])]), -1)


@scope.cached
def _packed(right: Tensor, tap_axes: int, width: int, depth: Dim, per_step: int) -> Tensor:
    """`[..., panel, tap, depth, width, per_step]`, padded with zeros."""
    batch = right.shape[: right.rank - 2 - tap_axes]
    taps = dims.product(right.shape[len(batch) : -2])
    panels = dims.ceil_divide(right.shape[-1], width)
    extra = [(0, depth * per_step - right.shape[-2]), (0, panels * width - right.shape[-1])]
    widths = [*[(0, 0)] * (right.rank - 2), *extra]
    split = (*batch, taps, depth, per_step, panels, width)
    if not right.fixed:
        padded = reshape(pad(right, widths), split)
        return copy(move_axis(move_axis(padded, -2, -5), -2, -1))

    def load() -> Array:
        array = value(right)
        if any(after for _, after in extra):
            array = np.pad(array, [static(pair) for pair in widths])
        return np.moveaxis(array.reshape(static(split)), (-2, -3), (-5, -1))

    return Constant(right.dtype, static((*batch, panels, taps, depth, width, per_step)), load)
