"""Builds int16 and int8 products, which round both factors in groups that each have a scale.

A row, or a pixel of a convolution, is rounded by itself. So a result depends on nothing that it
would not depend on in float32, and one outlier or NaN spoils no other row.
"""

import functools
import math

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.specs import Array
from onnxkiln.compiler.kernels.product import MOST_TAPS
from onnxkiln.compiler.llvm.microkernels.scaled import ScaledMicrokernel, scaled
from onnxkiln.compiler.llvm.microkernels.tile import WORD
from onnxkiln.compiler.select.blocks import hadamard
from onnxkiln.compiler.select.embeddings import tie
from onnxkiln.compiler.select.products import BELOW_FLOAT16, Geometry, panel_width, target_isa
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Constant, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT16, INT32, UINT32, Expr, Op
from onnxkiln.compiler.tensor.maths import bitcast, maximum, reduce, where
from onnxkiln.compiler.tensor.movement import (
    copy,
    expand,
    full,
    inside_all,
    locate,
    pad,
    remap,
    static,
)
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import Product
from onnxkiln.compiler.tensor.scaled import (
    LARGEST_NORM,
    LARGEST_VALUE_LEVEL,
    LONGEST_GROUP,
    ROUNDER,
    SMALLEST_SCALE,
    ScaledRows,
    ScaleGroup,
)
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

# Every instruction set's vectors divide this, so all cut a row alike.
_GRAIN = 16
# Groups of 64 cost a sixth more instructions than one scale a row, and leave a third of its error.
_INT8_GROUP = 64
# Weights are rounded this many at a time, so that they stay in the cache.
_WEIGHTS_AT_ONCE = 1 << 16


def scale_group(operands: Operands, depth: int) -> ScaleGroup:
    """The groups that cut a row of this depth with little padding."""
    if operands is Operands.INT16:
        length = math.ceil(depth / math.ceil(depth / LONGEST_GROUP) / _GRAIN) * _GRAIN
    else:  # A Hadamard matrix needs a power of 2.
        length = _INT8_GROUP if -depth % _INT8_GROUP <= depth // 8 else _INT8_GROUP // 2
    return ScaleGroup(operands, length, target_isa().microkernel(operands).left)


@scope.cached
def scaled_rows(x: Tensor, operands: Operands) -> ScaledRows:
    (depth,) = static(x.shape[-1:])
    group = scale_group(operands, depth)
    return ScaledRows(pad(x, [*[(0, 0)] * (x.rank - 1), (0, -depth % group.length)]), group)


def scaled_values(x: Tensor) -> tuple[Tensor, Tensor]:
    """Attention's `[..., key, feature]` values in int16, as their levels and each key's scale.

    A word of the levels holds one feature of two neighbouring keys. NaN and infinities count as 0.
    """
    keys = x.shape[-2]

    def finite(part: Tensor) -> Tensor:
        return where(abs(part) < math.inf, part, 0)

    # Compared as integers, magnitudes keep their order.
    peaks = bitcast(reduce(Op.MAX, bitcast(finite(abs(x)), INT32), [x.rank - 1]), FLOAT32)
    scales = copy(maximum(peaks * (1 / LARGEST_VALUE_LEVEL), SMALLEST_SCALE), tuple(range(x.rank)))

    def levels(half: int) -> Tensor:
        def key(pair: Dim) -> Dim:
            return dims.minimum(2 * pair + half, keys - 1)

        part, scale = (remap(y, x.rank - 2, dims.ceil_divide(keys, 2), key) for y in (x, scales))
        return bitcast(finite(part) * (1 / scale) + ROUNDER, INT32)

    return copy(levels(0) & 0xFFFF | levels(1) << 16, tuple(range(x.rank))), scales


def scaled_product(operands: Operands, left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    """`products.product` of float32 rows and fixed, finite weights."""
    taps = static(right.shape[geometry.summed_axes(right).start : -2])
    if math.prod(taps) > MOST_TAPS:
        raise UnsupportedError(f"a window of more than {MOST_TAPS} taps is not supported")
    rows, columns = scaled_rows(left, operands), right.shape[-1]
    microkernel = scaled(target_isa().microkernel(operands), rows.group)
    width = panel_width(columns, microkernel)
    packed = _packed(right, geometry.tap_axes, microkernel, width)
    if right.rank == 2 and operands is Operands.INT16:
        tie([right], functools.partial(_weight, packed, rows.group, width), transposed=True)
    starts = expand(packed, (*geometry.batch, *packed.shape[-4:]))

    def locate_left(batch: Shape, row: Shape, tap: Shape) -> tuple[Dim, Dim]:
        index = geometry.place(batch, row, tap)
        return rows.offset((*index, 0)), inside_all(index, left.shape) if taps else 1

    # A group whose scale is 0 adds nothing, whatever its levels are.
    padding = copy(full(rows.shape[-1:], 0, INT32)) if taps else rows
    product = Product(
        operands,
        FLOAT32,
        geometry.batch,
        geometry.rows,
        columns,
        taps,
        rows.count,
        width,
        locate_left,
        lambda batch: locate(starts, (*batch, 0, 0, 0, 0))[1],
        (rows, packed, padding),
        geometry.order,
    )
    product.group = rows.group
    return product


@scope.cached
def _packed(right: Tensor, tap_axes: int, microkernel: ScaledMicrokernel, width: int) -> Tensor:
    """`[..., panel, tap, group, word]`, as `microkernels/scaled.py` describes it."""
    *outer, depth, columns = static(right.shape)
    batch, length = outer[: len(outer) - tap_axes], microkernel.group.length
    taps, panels = math.prod(outer[len(batch) :]), math.ceil(columns / width)
    shape = (panels, taps, math.ceil(depth / length), microkernel.column_bytes * width // WORD)

    def load() -> Array:
        weights = value(right).reshape(-1, taps, depth, columns)
        words = np.empty((len(weights), *shape), INT32)
        step = math.ceil(_WEIGHTS_AT_ONCE / (len(weights) * taps * depth * width))
        for first in range(0, panels, step):
            part = weights[..., first * width : (first + step) * width]
            part = np.pad(part, [(0, 0), (0, 0), (0, -depth % length), (0, -part.shape[3] % width)])
            part = part.reshape(*part.shape[:2], -1, length, part.shape[3])
            words[:, first : first + step] = _panels(part, microkernel, width)
        return words.reshape(*batch, *shape)

    return Constant(INT32, (*batch, *shape), load)


def _panels(weights: Array, microkernel: ScaledMicrokernel, width: int) -> Array:
    """From `[batch, tap, group, element, column]` to `[batch, panel, tap, group, word]`."""
    group, per_step = microkernel.group, microkernel.integers.per_step
    levels, scales = _rounded(np.ascontiguousarray(weights), group)
    fields = [(levels.astype(microkernel.right), per_step), (scales, 1)]
    if group.zero_level:
        fields.append((levels.sum(-2, keepdims=True).astype(INT32) * -group.zero_level, 1))

    def as_words(array: Array, per_step: int) -> Array:
        *outer, elements, columns = array.shape
        array = array.reshape(*outer, elements // per_step, per_step, columns // width, width)
        array = np.ascontiguousarray(array.transpose(0, 5, 1, 2, 3, 6, 4))
        return array.reshape(*array.shape[:4], -1).view(INT32)

    return np.concatenate([as_words(*field) for field in fields], -1)


def _rounded(weights: Array, group: ScaleGroup) -> tuple[Array, Array]:
    """The levels, as floats, and the scales of groups that lie along the last axis but one."""
    if group.is_rotated:
        weights = hadamard(group.length) / group.length @ weights
    scales = np.abs(weights).max(-2, keepdims=True) / group.largest_level
    scales = np.maximum(scales, FLOAT32.type(SMALLEST_SCALE))
    levels = weights / scales
    if group.is_rotated:
        return np.rint(levels), scales
    scales *= np.maximum(np.sqrt(np.square(levels).sum(-2, keepdims=True)) / LARGEST_NORM, 1)
    # Weights that were trained in 16 bits mostly need no rounding if their scale is a power of 2.
    is_short = ~np.any(weights.view(UINT32) & BELOW_FLOAT16, -2, keepdims=True)
    scales = np.where(is_short, np.ldexp(FLOAT32.type(1), np.frexp(scales)[1]), scales)
    levels = np.rint(weights / scales)
    # Only a weight of 0 gets the level 0, because only that makes NaN of an infinity.
    np.sign(weights, out=levels, where=levels == 0)
    return levels, scales


def _weight(packed: Tensor, group: ScaleGroup, width: int, column: Dim, depth: Dim) -> Expr:
    """One weight of an int16 matrix, as float32."""

    def word(row: Dim) -> Expr:
        return packed.at((column // width, 0, depth // group.length, row * width + column % width))

    shift = expr.apply(Op.CAST, expr.size(depth % 2 * 16), dtype=INT32)
    level = expr.apply(Op.SHR, word(depth % group.length // 2), shift)
    level = expr.apply(Op.CAST, expr.apply(Op.CAST, level, dtype=INT16), dtype=FLOAT32)
    return expr.apply(Op.MUL, level, expr.apply(Op.BITCAST, word(group.length // 2), dtype=FLOAT32))
