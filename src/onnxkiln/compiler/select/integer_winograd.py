"""Winograd's algorithm for quantized 3×3 convolutions, which gives exactly the plain sums.

With small whole numbers as its points, transformed 8-bit levels and weights fit in 16 bits. That
costs nothing on a CPU that multiplies 8-bit levels in 16 bits anyway. The matrices are scaled to be
whole too, so each sum comes out times a gain, modulo 2**32. The gain's odd factor has an inverse,
and its power of two costs the top bits. The weights must prove that no sum needs those bits.

The weights stay in 8 bits, and the kernel transforms them as it goes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.compiler.kernels.integer_winograd import PANEL_VECTORS, TRANSFORM_COST
from onnxkiln.compiler.select.products import target_isa
from onnxkiln.compiler.select.quantized import is_zero, per_filter, per_tensor
from onnxkiln.compiler.select.winograd import Matrices, is_wide_3x3, matrices_at, patches_of
from onnxkiln.compiler.tensor.core import Constant, Quantized, Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT16, INT32
from onnxkiln.compiler.tensor.integer_winograd import IntegerWinograd
from onnxkiln.compiler.tensor.layout import typical
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.movement import copy, pad, reshape, static, transpose
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import Transform
from onnxkiln.graph.operators.shape_rules import Window
from onnxkiln.sizes import dims


class _Variant(NamedTuple):
    points: tuple[int, ...]
    denominator: int  # Of the filter's matrix.

    @property
    def side(self) -> int:
        return len(self.points) - 1

    @property
    def lost_bits(self) -> int:
        return 2 * (self.denominator & -self.denominator).bit_length() - 2

    def matrices(self) -> Matrices:
        """Each row of the filter's matrix starts with 1. Its factor goes in the output's matrix."""
        for_input, for_filter, for_output = matrices_at(self.points)
        whole = np.rint(for_filter * self.denominator)
        factors = np.append(whole[:-1, 0], self.denominator)
        return Matrices(for_input, whole / factors[:, None], for_output * factors)

    def cost(self, slides: Sequence[Window]) -> int:
        """Multiplications for one image, one channel and one filter."""
        patches = math.prod(math.ceil(typical(slide.count) / self.side) for slide in slides)
        return (self.side + 2) ** 2 * (patches + TRANSFORM_COST)

    def is_exact(self, weights: Array) -> bool:
        """Whether every sum fits in the bits that are left."""
        # A level is within 255 of its zero, and the distances to both ends add up to 255.
        largest = 255 * max(np.maximum(sign * weights, 0).sum((1, 2, 3)).max() for sign in (1, -1))
        return bool(largest < 2 ** (31 - self.lost_bits))

    def without_gain(self, sums: Tensor) -> Tensor:
        inverse = pow(self.denominator**2 >> self.lost_bits, -1, 2**32)
        return sums * constant(np.uint32(inverse).astype(INT32)) >> self.lost_bits


# F(4×4, 3×3) and F(2×2, 3×3). The first makes levels 100 times as large, and weights 49 times.
_VARIANTS = (_Variant((0, 1, -1, 2, -2), 24), _Variant((0, 1, -1), 2))


def integer_winograd(
    x: Tensor, weights: Tensor, slides: Sequence[Window], group: int
) -> Tensor | None:
    """From channels-last to channels-last. None unless both operands are quantized and it pays."""
    isa = target_isa()
    if not isa.supports(Operands.INT16) or isa.microkernel(Operands.INT8).left != INT16:
        return None
    if not is_wide_3x3(weights, slides, group):
        return None
    if (image := per_tensor(x)) is None or (filters := per_filter(weights)) is None:
        return None

    centred = value(filters.integers).astype(INT16) - value(filters.zero)
    direct_cost = 9 * math.prod(typical(slide.count) for slide in slides)
    suited = [each for each in _VARIANTS if each.cost(slides) < direct_cost]
    suited.sort(key=lambda each: each.cost(slides))
    if (variant := next((each for each in suited if each.is_exact(centred)), None)) is None:
        return None
    _, for_filter, for_output = variant.matrices()
    shape = (x.shape[0], *(slide.count for slide in slides), weights.shape[0])
    sources = _transformed(image, slides, variant), *_packed(filters)
    sums = IntegerWinograd(shape, for_filter.tolist(), for_output.tolist(), sources)
    result = variant.without_gain(sums)
    if not is_zero(image.zero):
        result = result - cast(image.zero, INT32) * constant(centred.sum((1, 2, 3), INT32))
    if image.scale is None or filters.scale is None:
        return result
    return cast(result, FLOAT32) * (image.scale * reshape(filters.scale, [filters.scale.size]))


def _transformed(image: Quantized, slides: Sequence[Window], variant: _Variant) -> Tensor:
    """`[point, patch, channel]`. A step multiplies two channels, so an odd last one gets a mate."""
    levels = pad(image.integers, [(0, 0), (0, 0), (0, 0), (0, image.integers.shape[-1] % 2)])
    pixels = patches_of(levels, variant.side, [slide.before for slide in slides], image.zero)
    (images, *_, channels), size = levels.shape, variant.side + 2
    down, across = (dims.ceil_divide(slide.count, variant.side) for slide in slides)
    matrix = variant.matrices().for_input.tolist()
    patches = Transform(INT16, (images, down * size, across * size, channels), matrix, pixels)
    split = reshape(patches, (images, down, size, across, size, channels))
    return copy(transpose(split, (2, 4, 0, 1, 3, 5)))


def _packed(filters: Quantized) -> list[Tensor]:
    """The levels and any zero points, as `IntegerWinograd` has them."""
    count, channels, *_ = static(filters.integers.shape)
    lanes = target_isa().lanes
    panels, pairs = math.ceil(count / (PANEL_VECTORS * lanes)), math.ceil(channels / 2)
    zeros = np.zeros(panels * PANEL_VECTORS * lanes, INT8)
    zeros[:count] = value(filters.zero).ravel()

    def load() -> Array:
        levels = np.empty((len(zeros), 2 * pairs, 9), INT8)
        levels[:] = zeros[:, None, None]
        levels[:count, :channels] = value(filters.integers).reshape(count, channels, 9)
        split = levels.reshape(panels, PANEL_VECTORS, lanes, pairs, 2, 9)
        return split.transpose(0, 3, 1, 5, 2, 4)

    packed = Constant(INT8, (panels, pairs, PANEL_VECTORS, 9, lanes, 2), load)
    return [packed, constant(zeros.repeat(2), INT16)] if zeros.any() else [packed]
