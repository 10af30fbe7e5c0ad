"""Winograd's algorithm for quantized 3×3 convolutions, which gives exactly the plain sums.

With small whole numbers as its points, transformed 8-bit levels and weights fit in 16 bits. That
costs nothing on a CPU that multiplies 8-bit levels in 16 bits anyway. The matrices are scaled to be
whole too, so each sum comes out times a gain, modulo 2**32. The gain's odd factor has an inverse,
and its power of two costs the top bits. The weights must prove that no sum needs those bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.compiler.select.products import target_isa
from onnxkiln.compiler.select.quantized import per_filter, per_tensor
from onnxkiln.compiler.select.winograd import (
    FEWEST_PATCHES,
    Matrices,
    convolve_patches,
    has_patches,
    is_wide_3x3,
    matrices_at,
    patches_of,
)
from onnxkiln.compiler.tensor.core import Constant, Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT16, INT32
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.movement import reshape, static
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.graph.operators.shape_rules import Window


class _Variant(NamedTuple):
    points: tuple[int, ...]
    denominator: int  # Of the filter's matrix.
    deferred: int  # This factor of its last row goes in the output's matrix, so that weights fit.
    fewest_patches: int

    @property
    def side(self) -> int:
        return len(self.points) - 1

    @property
    def lost_bits(self) -> int:
        return 2 * (self.denominator & -self.denominator).bit_length() - 2

    def matrices(self) -> Matrices:
        for_input, for_filter, for_output = matrices_at(self.points)
        moved = np.array([1] * len(self.points) + [self.deferred])
        whole = np.rint(for_filter * self.denominator / moved[:, None])
        return Matrices(for_input, whole, for_output * moved)

    def is_exact(self, weights: Array) -> bool:
        """Whether the transformed weights fit in int16, and every sum in the bits that are left."""
        growth = np.abs(self.matrices().for_filter).sum(1).max() ** 2
        # A level is within 255 of its zero, and the distances to both ends add up to 255.
        largest = 255 * max(np.maximum(sign * weights, 0).sum((1, 2, 3)).max() for sign in (1, -1))
        return bool(np.abs(weights).max() * growth < 2**15 and largest < 2 ** (31 - self.lost_bits))

    def without_gain(self, sums: Tensor) -> Tensor:
        inverse = pow(self.denominator**2 >> self.lost_bits, -1, 2**32)
        return sums * constant(np.uint32(inverse).astype(INT32)) >> self.lost_bits


# F(4×4, 3×3) makes the weights 8 times as large, and F(2×2, 3×3) 3.6 times.
_VARIANTS = (
    _Variant((0, 1, -1, 2, -2), 24, 4, 2 * FEWEST_PATCHES),
    _Variant((0, 1, -1), 2, 1, FEWEST_PATCHES),
)


def integer_winograd(
    x: Tensor, weights: Tensor, slides: Sequence[Window], group: int
) -> Tensor | None:
    """From channels-last to channels-last. None unless both operands are quantized and it pays."""
    isa = target_isa()
    if not isa.supports(Operands.INT16) or isa.microkernel(Operands.INT8).left != INT16:
        return None
    if isa.downloads_weights or not is_wide_3x3(weights, slides, group):
        return None
    if (image := per_tensor(x)) is None or (filters := per_filter(weights)) is None:
        return None

    def centred() -> Array:
        levels: Array = value(filters.integers).astype(INT16) - value(filters.zero)
        return levels

    suited = (v for v in _VARIANTS if has_patches(weights, slides, v.side, v.fewest_patches))
    if (variant := next((v for v in suited if v.is_exact(centred())), None)) is None:
        return None
    pixels = patches_of(image.integers, variant.side, [s.before for s in slides], image.zero)
    right = Constant(INT16, static(weights.shape), centred)
    sums = variant.without_gain(
        convolve_patches(variant.matrices(), pixels, x.shape[0], right, slides)
    )
    result = sums - cast(image.zero, INT32) * constant(centred().sum((1, 2, 3), INT32))
    if image.scale is None or filters.scale is None:
        return result
    return cast(result, FLOAT32) * (image.scale * reshape(filters.scale, [filters.scale.size]))
