"""3×3 convolutions with a quarter of the multiplications, by Winograd's F(4×4, 3×3).

Each 6×6 patch of the input and each filter is evaluated as a polynomial at six points. The
convolution is then one matrix product for each pair of points, and interpolation gives 4×4 outputs.
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyvander

from onnxkiln.base.specs import Array
from onnxkiln.compiler.kernels.transform import MOST_CHANNELS
from onnxkiln.compiler.select.products import Geometry, product
from onnxkiln.compiler.select.quantized import is_quantized
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Constant, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.movement import (
    contiguous_along,
    full,
    inside_all,
    locate,
    reshape,
    static,
    transpose,
)
from onnxkiln.compiler.tensor.operations import Transform
from onnxkiln.graph.operators.shape_rules import Window
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

# With infinity as the sixth. Points near 1 in size keep the error to about 2e-6 of the largest
# output, a quarter of what the usual 0, ±1, ±2 give.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
_OUT, _IN = 4, 6

# With fewer channels than this, the transforms take most of what the products save.
_FEWEST_CHANNELS = 48
# The weights grow fourfold, so reading them outweighs the saving unless there are enough patches
# or, where the image's size is free, they stay small.
_FEWEST_PATCHES = 16
_MOST_WEIGHTS_AT_ANY_SIZE = 256 * 256


def _matrices() -> tuple[Array, Array, Array]:
    """Those for the input, the filter and the output."""
    others = [[q for q in _POINTS if q != p] for p in _POINTS]
    for_input = [np.append(polyfromroots(roots), 0) for roots in others] + [polyfromroots(_POINTS)]
    scales = [np.prod(np.subtract(p, roots)) for p, roots in zip(_POINTS, others, strict=True)]
    for_filter = np.vstack([polyvander(_POINTS, 2) / np.c_[scales], np.eye(3)[-1]])
    for_output = np.vstack([polyvander(_POINTS, _OUT - 1), np.eye(_OUT)[-1]]).T
    return np.array(for_input).round(12), for_filter, for_output


def suits_winograd(x: Tensor, weights: Tensor, slides: Sequence[Window], group: int) -> bool:
    filters, channels, *_ = static(weights.shape)
    if "winograd" in scope.current().settings.skip:
        return False
    if [(slide.size, slide.stride, slide.dilation) for slide in slides] != [(3, 1, 1)] * 2:
        return False
    if group != 1 or not weights.fixed or is_quantized(x) or scope.current().precision != "f32":
        return False
    if not _FEWEST_CHANNELS <= min(filters, channels) <= max(filters, channels) <= MOST_CHANNELS:
        return False
    patches = dims.product(dims.ceil_divide(slide.count, _OUT) for slide in slides)
    if isinstance(patches, int):
        return patches >= _FEWEST_PATCHES
    return filters * channels <= _MOST_WEIGHTS_AT_ANY_SIZE


def winograd(x: Tensor, weights: Tensor, slides: Sequence[Window]) -> Tensor:
    """From channels-last to channels-last, with weights as ONNX has them."""
    filters, channels, *_ = static(weights.shape)
    for_input, for_filter, for_output = _matrices()
    down, across = (dims.ceil_divide(slide.count, _OUT) for slide in slides)
    images, padded = x.shape[0], (down * _IN, across * _IN)
    patches = _transform(x, for_input, _OUT, [slide.before for slide in slides], padded)

    def transformed_weights() -> Array:
        both = np.kron(for_filter, for_filter).astype(FLOAT32)
        by_tap = value(weights).reshape(filters, channels, 9).T.reshape(9, -1)
        return np.reshape(both @ by_tap, (_IN, _IN, channels, filters))

    def place(point: Shape, row: Shape, _: Shape) -> Shape:
        return row[0], row[1] * _IN + point[0], row[2] * _IN + point[1]

    order = (2, 3, 0, 4, 1, 5)
    geometry = Geometry((_IN, _IN), (images, down, across), place, order=order)
    sums = product(
        patches, Constant(FLOAT32, (_IN, _IN, channels, filters), transformed_weights), geometry
    )
    sums = reshape(transpose(sums, order), (images, *padded, filters))
    return _transform(sums, for_output, _IN, (0, 0), [slide.count for slide in slides])


def _transform(
    x: Tensor, matrix: Array, step: int, before: Sequence[Dim], size: Sequence[Dim]
) -> Tensor:
    """Transform the patches that start every `step` pixels, from `before` outside the image."""
    x = contiguous_along(x, -1)

    def pixel(patch: Shape, within: Shape) -> tuple[Dim, Dim]:
        index = [at * step + d - pad for at, d, pad in zip(patch[1:], within, before, strict=True)]
        return locate(x, (patch[0], *index, 0))[1], inside_all(index, x.shape[1:])

    sources = locate(x, [0] * 4)[0], full(x.shape[-1:], 0, FLOAT32)
    return Transform((x.shape[0], *size, x.shape[-1]), matrix.tolist(), pixel, sources)
