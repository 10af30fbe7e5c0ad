"""3×3 convolutions with a quarter of the multiplications, by Winograd's F(4×4, 3×3).

Each 6×6 patch of the input and each filter is evaluated as a polynomial at six points. The
convolution is then one matrix product for each pair of points, and interpolation gives 4×4 outputs.

Every output then carries rounding errors from its whole patch, not only from its own window. So a
patch with an outlier, a NaN or a window of zeros is computed directly, which each run decides.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyvander

from onnxkiln.base.formats import Format
from onnxkiln.base.options import WINOGRAD
from onnxkiln.base.specs import Array
from onnxkiln.compiler.kernels.transform import MOST_CHANNELS
from onnxkiln.compiler.select import formats
from onnxkiln.compiler.select.products import Geometry, product, target_isa
from onnxkiln.compiler.select.quantized import is_quantized
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Constant, Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, Expr, Op, guarded
from onnxkiln.compiler.tensor.maths import Reduction, reduce
from onnxkiln.compiler.tensor.movement import (
    contiguous_along,
    copy,
    expand,
    inside_all,
    locate,
    reshape,
    static,
    transpose,
)
from onnxkiln.compiler.tensor.operations import DirectPatches, Patches, Transform
from onnxkiln.graph.operators.shape_rules import Window
from onnxkiln.graph.passes.affine import are_round_numbers
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

# With infinity as the sixth. Points near 1 in size keep the error to about 2e-6 of the largest
# output, a quarter of what the usual 0, ±1, ±2 give.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
_OUT = 4

# With fewer channels than this, the transforms take most of what the products save.
_FEWEST_CHANNELS = 48
# The weights grow fourfold, so reading them outweighs the saving unless there are enough patches
# or, where the image's size is free, they stay small.
_FEWEST_PATCHES = 16
_MOST_WEIGHTS_AT_ANY_SIZE = 256 * 256
# An output's error is 2e-6 of its patch's largest window, so at most this many times its own share.
_WIDEST_RATIO = 32
_DEAD_FILTER = 1e-6  # Training leaves some filters with no larger weight. They count nothing.


class Matrices(NamedTuple):
    """Each transforms one axis."""

    for_input: Array
    for_filter: Array
    for_output: Array


def matrices_at(points: Sequence[float]) -> Matrices:
    """Those that evaluate at these points and infinity. A patch has one output fewer a side."""
    others = [[q for q in points if q != p] for p in points]
    for_input = [np.append(polyfromroots(roots), 0) for roots in others] + [polyfromroots(points)]
    scales = [np.prod(np.subtract(p, roots)) for p, roots in zip(points, others, strict=True)]
    for_filter = np.vstack([polyvander(points, 2) / np.c_[scales], np.eye(3)[-1]])
    outputs = len(points) - 1
    for_output = np.vstack([polyvander(points, outputs - 1), np.eye(outputs)[-1]]).T
    return Matrices(np.array(for_input).round(12), for_filter, for_output)


def is_wide_3x3(weights: Tensor, slides: Sequence[Window], group: int) -> bool:
    """Whether a convolution has the shape that Winograd's algorithm needs."""
    filters, channels, *_ = static(weights.shape)
    return (
        WINOGRAD not in scope.current().settings.skip
        and [(slide.size, slide.stride, slide.dilation) for slide in slides] == [(3, 1, 1)] * 2
        and group == 1
        and weights.fixed
        and _FEWEST_CHANNELS <= min(filters, channels) <= max(filters, channels) <= MOST_CHANNELS
    )


def _has_patches(weights: Tensor, slides: Sequence[Window]) -> bool:
    """Whether an image has enough patches to repay larger weights."""
    filters, channels, *_ = static(weights.shape)
    patches = dims.product(dims.ceil_divide(slide.count, _OUT) for slide in slides)
    if isinstance(patches, int):
        return patches >= _FEWEST_PATCHES
    return filters * channels <= _MOST_WEIGHTS_AT_ANY_SIZE


def suits_winograd(x: Tensor, weights: Tensor, slides: Sequence[Window], group: int) -> bool:
    if not is_wide_3x3(weights, slides, group) or is_quantized(x):
        return False
    if not formats.allows_winograd():
        return False
    if not _has_patches(weights, slides):
        return False
    if reason := _needs_plain_sums(value(weights)):
        scope.current().report(WINOGRAD, reason)
    return not reason


def _needs_plain_sums(weights: Array) -> str | None:
    """Why a model may rely on the exact results of these weights, as when it counts in a mask."""
    if not np.isfinite(weights).all():
        return "a weight is not finite"
    if 2 * np.count_nonzero(weights) < weights.size:
        return "most weights are 0, so an output may ignore the channels that set its patch's scale"
    if any(abs(each).max() > _DEAD_FILTER and are_round_numbers(each) for each in weights):
        return "a filter's weights are round numbers, whose sums may have to be exact"
    return None


def winograd(x: Tensor, weights: Tensor, slides: Sequence[Window]) -> Tensor:
    """From channels-last to channels-last, with weights as ONNX has them."""
    formats.record(Format.F32)
    x = contiguous_along(x, -1)
    pixels = patches_of(x, _OUT, [slide.before for slide in slides], constant(0, FLOAT32))
    direct = DirectPatches(_uneven_patches(x, slides), pixels, _by_vector(weights))
    matrices, (filters, channels, *_) = matrices_at(_POINTS), static(weights.shape)
    images, size = x.shape[0], len(matrices.for_input)
    down, across = (dims.ceil_divide(slide.count, _OUT) for slide in slides)
    padded = (images, down * size, across * size)
    patches = Transform(FLOAT32, (*padded, channels), matrices.for_input.tolist(), pixels)

    def transformed_weights() -> Array:
        both = np.kron(matrices.for_filter, matrices.for_filter).astype(FLOAT32)
        by_tap = value(weights).reshape(filters, channels, 9).T.reshape(9, -1)
        transformed: Array = both @ by_tap
        return transformed.reshape(size, size, channels, filters)

    def place(point: Shape, row: Shape, _: Shape) -> Shape:
        return row[0], row[1] * size + point[0], row[2] * size + point[1]

    order = (2, 3, 0, 4, 1, 5)
    geometry = Geometry((size, size), (images, down, across), place, order=order)
    right = Constant(FLOAT32, (size, size, channels, filters), transformed_weights)
    sums = reshape(transpose(product(patches, right, geometry), order), (*padded, filters))
    shape = (images, *(slide.count for slide in slides), filters)
    results = patches_of(sums, size, (0, 0), constant(0, FLOAT32))
    return Transform(FLOAT32, shape, matrices.for_output.tolist(), results, direct)


def patches_of(x: Tensor, step: int, before: Sequence[Dim], fill: Tensor) -> Patches:
    """The patches that start every `step` pixels, from `before` outside the image."""
    x = contiguous_along(x, -1)

    def pixel(patch: Shape, within: Shape) -> tuple[Dim, Dim]:
        index = [at * step + d - pad for at, d, pad in zip(patch[1:], within, before, strict=True)]
        return locate(x, (patch[0], *index, 0))[1], inside_all(index, x.shape[1:])

    return Patches(locate(x, [0] * 4)[0], copy(expand(fill, x.shape[-1:])), pixel)


def _uneven_patches(x: Tensor, slides: Sequence[Window]) -> Tensor:
    """Whether the windows of each patch differ too much in their sums of squares, or any is huge.

    A value that could overflow in the transforms has an infinite square, and that compares as NaN.
    """
    by_pixel = reduce(Op.ADD, x * x, [3])

    def in_window(index: Shape, tap: Shape) -> Expr:
        place = list(map(Window.position, slides, index[1:], tap))
        term = by_pixel.at((index[0], *place, 0))
        return guarded(inside_all(place, x.shape[1:3]), term, expr.constant(0, FLOAT32))

    counts = [slide.count for slide in slides]
    by_window = Reduction(Op.ADD, FLOAT32, (x.shape[0], *counts), (3, 3), in_window, [by_pixel])

    def in_patch(index: Shape, within: Shape) -> Expr:
        place = zip(index[1:], within, counts, strict=True)
        return by_window.at((index[0], *(dims.minimum(at * _OUT + d, n - 1) for at, d, n in place)))

    shape = (x.shape[0], *(dims.ceil_divide(count, _OUT) for count in counts))
    least, most = (
        Reduction(op, FLOAT32, shape, (_OUT, _OUT), in_patch, [by_window])
        for op in (Op.MIN, Op.MAX)
    )
    return ~(most - least * _WIDEST_RATIO**2 <= 0)


def _by_vector(weights: Tensor) -> Tensor:
    """The plain weights, in the layout that `DirectPatches` has."""
    filters, channels, *kernel = static(weights.shape)
    lanes = target_isa().lanes
    vectors = math.ceil(filters / lanes)

    def load() -> Array:
        padded = np.pad(value(weights), [(0, vectors * lanes - filters), *[(0, 0)] * 3])
        return padded.reshape(vectors, lanes, channels, *kernel).transpose(0, 3, 4, 2, 1)

    return Constant(FLOAT32, (vectors, *kernel, channels, lanes), load)
