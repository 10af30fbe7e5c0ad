"""Builds a product in the format that its layer was given. The result is always float32."""

import functools
from collections.abc import Callable

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.formats import Format
from onnxkiln.compiler.select import formats
from onnxkiln.compiler.select.blocks import BlockWeights, block_product, int8_block_product
from onnxkiln.compiler.select.denormals import product_with_weights
from onnxkiln.compiler.select.products import Geometry, is_bound_by_reading, product
from onnxkiln.compiler.select.quantized import (
    as_blocks,
    is_quantized,
    quantized_product,
)
from onnxkiln.compiler.select.scaled import scaled_product
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, UINT16, UINT32
from onnxkiln.compiler.tensor.maths import (
    bitcast,
    cast,
    is_nan,
    where,
)
from onnxkiln.compiler.tensor.operands import Operands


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
    return _PRODUCTS[formats.record(formats.product_format(right, geometry))](left, right, geometry)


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


_PRODUCTS: dict[Format, Callable[[Tensor, Tensor, Geometry], Tensor]] = {
    Format.F32: _in_float32,
    Format.BF16: _in_bfloat16,
    Format.INT16: functools.partial(scaled_product, Operands.INT16),
    Format.INT8: functools.partial(scaled_product, Operands.INT8),
    Format.INT8_BLOCKS: int8_block_product,
}


@scope.cached
def _bfloat16(x: Tensor) -> Tensor:
    """Round to bfloat16, with ties to even. The result holds its bits as uint16."""
    bits = bitcast(x, UINT32)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return cast(where(is_nan(x), 0x7FC0, rounded), UINT16)
