"""Builds a product in the format that its layer was given. The result is always float32."""

import numpy as np

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.formats import Format
from onnxkiln.compiler.select import formats
from onnxkiln.compiler.select.blocks import BlockWeights, block_product, int8_block_product
from onnxkiln.compiler.select.denormals import product_with_weights
from onnxkiln.compiler.select.products import Geometry, is_bound_by_reading, product, target_isa
from onnxkiln.compiler.select.quantized import (
    as_blocks,
    column_sums,
    integer_product,
    is_quantized,
    quantized_product,
)
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Constant, Quantized, Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT32, UINT16, UINT32
from onnxkiln.compiler.tensor.maths import (
    bitcast,
    cast,
    clip,
    extremes,
    is_nan,
    maximum,
    rint,
    where,
)
from onnxkiln.compiler.tensor.movement import static, take

# Keeps a row or a channel of zeros from dividing by zero.
_SMALLEST_STEP = 1e-30


def has_kernel(x: Tensor) -> bool:
    """Whether the product kernel can take this operand."""
    return x.dtype == FLOAT32 or (x.dtype == INT32 and is_quantized(x))


def multiply(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    """`products.product` of float32 or quantized operands. Only one with weights has a format."""
    if (exact := quantized_product(left, right, geometry)) is not None:
        return exact
    if (left.dtype, right.dtype) != (FLOAT32, FLOAT32):
        raise UnsupportedError("zero points that vary along a sum are not supported")
    if not right.fixed or right.size == 0:
        return product(left, right, geometry)
    if geometry.tap_axes:
        format_ = formats.convolution_format(static(right.shape)[-2])
    else:
        format_ = formats.matrix_format(is_stacked=right.rank > 2 or bool(geometry.batch))
    return _PRODUCTS[formats.record(format_)](left, right, geometry)


def multiply_packed(left: Tensor, weights: BlockWeights, allows_int8: bool) -> Tensor | None:
    """Rows times weights that stay in their blocks, or None if the format needs them unpacked.

    `allows_int8` says that the model itself asks for 8-bit activations.
    """
    rows = Geometry.of_rows(left.shape[:-1])
    if allows_int8:
        return block_product(left, weights, rows, in_integers=True)
    if (format_ := formats.packed_format()) is Format.BF16:
        return None
    return block_product(left, weights, rows, formats.record(format_) is Format.INT8_BLOCKS)


def _in_float32(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    if is_bound_by_reading(right, geometry) and (blocks := as_blocks(right)):
        return block_product(left, blocks, geometry, in_integers=False)
    return product_with_weights(left, right, geometry)


def _in_bfloat16(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    return product(_bfloat16(left), _bfloat16(right), geometry)


def _in_int8(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    return (_int8_by_image if geometry.tap_axes else _int8_by_row)(left, right, geometry)


_PRODUCTS = {
    Format.F32: _in_float32,
    Format.BF16: _in_bfloat16,
    Format.INT8: _in_int8,
    Format.INT8_BLOCKS: int8_block_product,
}


@scope.cached
def _bfloat16(x: Tensor) -> Tensor:
    """Round to bfloat16, with ties to even. The result holds its bits as uint16."""
    bits = bitcast(x, UINT32)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return cast(where(is_nan(x), 0x7FC0, rounded), UINT16)


def _int8_weights(right: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """The weights as int8 levels, and the step between levels for each column."""
    largest = np.abs(value(right)).max(tuple(geometry.summed_axes(right)), keepdims=True)
    step = np.maximum(largest / 127, _SMALLEST_STEP)
    levels = Constant(INT8, static(right.shape), lambda: np.rint(value(right) / step).astype(INT8))
    return levels, constant(step)


@scope.cached
def _row_ranges(x: Tensor) -> tuple[Tensor, Tensor]:
    both = extremes(x, [x.rank - 1])
    return take(both, x.rank - 1, 0, 1), take(both, x.rank - 1, 1, 1)


def _step(low: Tensor, high: Tensor) -> Tensor:
    return maximum((high - low) * (1 / 255), _SMALLEST_STEP)


@scope.cached
def _quantized_rows(x: Tensor) -> Tensor:
    byte, (low, high) = target_isa().left_bytes, _row_ranges(x)
    return cast(rint((x - low) * (1 / _step(low, high))) + int(np.iinfo(byte).min), byte)


def _int8_by_row(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    """Each row spreads its own range over all 256 levels: it is `origin + step * level`."""
    least = int(np.iinfo(target_isa().left_bytes).min)
    levels = _quantized_rows(left)
    low, high = _row_ranges(left)
    weights, weight_step = _int8_weights(right, geometry)
    totals = geometry.by_column(cast(column_sums(weights, geometry), FLOAT32))
    shift = geometry.by_row(low - _step(low, high) * least) * totals
    sums = cast(product(levels, weights, geometry), FLOAT32)
    return (sums * geometry.by_row(_step(low, high)) + shift) * geometry.by_column(weight_step)


def _int8_by_image(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    """A convolution sums over several pixels, so it quantizes with one step for each image."""
    byte = target_isa().left_bytes
    middle, axes = int(np.iinfo(byte).min) + 128, range(1, left.rank)
    both = extremes(left, axes)
    largest = maximum(-take(both, left.rank - 1, 0, 1), take(both, left.rank - 1, 1, 1))
    step = maximum(largest * (1 / 127), _SMALLEST_STEP)
    levels = cast(clip(rint(left * (1 / step)), -127, 127) + middle, byte)
    weights, weight_step = _int8_weights(right, geometry)
    zeros = constant(middle, byte), constant(np.zeros(static(weight_step.shape), INT8))
    sums = integer_product(Quantized(levels, zeros[0]), Quantized(weights, zeros[1]), geometry)
    return cast(sums, FLOAT32) * (geometry.by_row(step) * geometry.by_column(weight_step))
