"""Keeps denormal weights out of a product's inner loop, without changing its result.

Weight decay leaves unused channels with denormal weights, which many x86 cores take a hundred times
as long to multiply. Such a channel's weights are scaled up by a power of 2, and its inputs or its
results are scaled down by the same.
"""

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.compiler.select.products import Geometry, product
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.maths import where

_LEAST_NORMAL = np.finfo(FLOAT32).smallest_normal
_LIFT = 2.0**24  # It makes every denormal normal.
# A channel is lifted if no weight of it is larger than the first of these. Its inputs count as 0
# below the second, where their products with those weights round to 0 anyway.
_TINY_WEIGHT, _TINY_INPUT = 2.0**-50, 2.0**-102


def product_with_weights(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    """`products.product` in float32, where `right` is fixed."""
    sizes = np.abs(value(right))
    if not _is_denormal(sizes).any():
        return product(left, right, geometry)
    summed = tuple(geometry.summed_axes(right))
    by_column = _lifts(sizes, summed)
    by_depth = _lifts(sizes * by_column, (*range(right.rank - 2), right.rank - 1))
    if (lifts := by_depth.ravel()).max() > 1:
        least = constant(np.where(lifts > 1, _TINY_INPUT, 0), FLOAT32)
        left = where(abs(left) < least, 0, left) * constant(1 / lifts)
    result = product(left, right * constant(by_column) * constant(by_depth), geometry)
    return result * geometry.by_column(constant(1 / by_column)) if by_column.max() > 1 else result


def _is_denormal(sizes: Array) -> Array:
    return np.asarray((sizes < _LEAST_NORMAL) & (sizes > 0))


def _lifts(sizes: Array, axes: tuple[int, ...]) -> Array:
    """The factor for each channel, whose weights lie along `axes`."""
    is_tiny = sizes.max(axes, keepdims=True) <= _TINY_WEIGHT
    return np.where(is_tiny & _is_denormal(sizes).any(axes, keepdims=True), _LIFT, 1).astype(
        FLOAT32
    )
