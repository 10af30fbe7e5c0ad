"""Quantized tensors, and products that multiply their 8-bit integers instead of their values.

A quantized operator is lowered as the float operator on `(integers - zero) * scale`. A product
that finds two such tensors behind its operands computes exactly, in integers.
"""

from collections.abc import Callable, Iterable

import numpy as np

from onnxkiln.base.specs import DType
from onnxkiln.compiler.select.blocks import BlockWeights, block_weights
from onnxkiln.compiler.select.products import Geometry, operands_for, product, target_isa
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Constant, Quantized, ShiftOf, Tensor, View, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT32, UINT8, Op
from onnxkiln.compiler.tensor.maths import bitcast, cast, clip, reduce
from onnxkiln.compiler.tensor.movement import expand, full, locate, pad, reshape, static, take
from onnxkiln.compiler.tensor.operations import Template
from onnxkiln.sizes import dims

# Adding this leaves the nearest integer in a float's lowest bits.
_ROUNDER = 1.5 * 2**23
_BLOCKS = (128, 64, 32, 16)


def dequantized(integers: Tensor, zero: Tensor, scale: Tensor | None = None) -> Tensor:
    """`zero` is of the type of `integers`. Both it and `scale` broadcast to their shape."""
    zero = expand(zero, integers.shape)
    scale = None if scale is None else expand(scale, integers.shape)
    result = cast(integers, INT32) - cast(zero, INT32)
    if scale is not None:
        result = cast(result, scale.dtype) * scale
    if integers.dtype.itemsize == 1:
        result.known_as = Quantized(integers, zero, scale)
    return result


def is_quantized(x: Tensor) -> bool:
    while isinstance(x, View):
        x = x.source
    return isinstance(x.known_as, Quantized)


def is_zero(x: Tensor) -> bool:
    """Whether every element is known to be 0 while preparing."""
    return x.fixed and not value(x).any()


def per_tensor(x: Tensor) -> Quantized | None:
    """The levels of `x`, if it is quantized with one zero and one scale. Those have rank 0."""
    found = _as_quantized(x, target_isa().left_bytes)
    found = found and _constant_along(found, range(x.rank))
    if found is None:
        return None
    return Quantized(found.integers, *(reshape(part, ()) for part in found[1:] if part is not None))


def per_filter(weights: Tensor) -> Quantized | None:
    """The levels of a convolution's weights, if each filter has one zero and one scale."""
    found = _as_quantized(weights, INT8)
    return found and _constant_along(found, range(1, weights.rank))


def on_levels(x: Tensor, rearrange: Callable[[Tensor, Tensor | float], Tensor]) -> Tensor:
    """Rearrange `x`, or its levels if it has them, so that it stays quantized.

    The second argument of `rearrange` is the level that stands for the value 0.
    """
    if (found := per_tensor(x)) is None:
        return rearrange(x, 0)
    return dequantized(rearrange(found.integers, found.zero), found.zero, found.scale)


def in_whole_steps(weights: Tensor) -> Tensor | None:
    """Pad symmetric `[..., depth, column]` weights to whole steps, so that rows need no padding."""
    found = _as_quantized(weights, INT8)
    found = found and _constant_along(found, [weights.rank - 2])
    if found is None or not is_zero(found.zero):
        return None
    isa = target_isa()
    step = isa.microkernel(operands_for(isa.left_bytes, found.integers)).per_step
    widths = [*[(0, 0)] * (weights.rank - 2), (0, -weights.shape[-2] % step), (0, 0)]
    return dequantized(pad(found.integers, widths), found.zero, found.scale)


def requantized(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    """The 8-bit levels of a layer's result, or None unless the scale and the zero are fixed.

    Its sums already round differently from the reference's, so a reciprocal serves as well as a
    division. The levels are stored in the type that the next product reads.
    """
    if zero.dtype.itemsize != 1 or not all(part.fixed and part.size == 1 for part in (scale, zero)):
        return None
    step, byte = value(scale).item(), target_isa().left_bytes
    level = value(zero).item() - int(np.iinfo(zero.dtype).min) + int(np.iinfo(byte).min)
    if not 1e-30 < step < 1e30:
        return None
    own = per_tensor(x)
    if own is not None and [_number(own.scale), _number(own.zero)] == [step, level]:
        levels = own.integers
    elif isinstance(x.anchor, Template):
        low = _ROUNDER + int(np.iinfo(byte).min) - level
        rounded = clip(x * (1 / step) + _ROUNDER, low, low + 255)
        levels = cast(bitcast(rounded, INT32) + level, byte)
    else:
        return None
    return levels if byte == zero.dtype else _shifted(levels, zero.dtype)


def _number(x: Tensor | None) -> float | None:
    return value(x).item() if x is not None and x.fixed else None


def quantized_product(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor | None:
    """The product in integers, if both operands are quantized in a way that allows it."""
    a, b = _as_quantized(left, target_isa().left_bytes), _as_quantized(right, INT8)
    if a is None or b is None:
        return None
    # A zero or a scale that varies along the sum cannot be factored out of it.
    left_axes = range(0 if geometry.tap_axes else left.rank - 1, left.rank)
    a, b = _constant_along(a, left_axes), _constant_along(b, geometry.summed_axes(right))
    return None if a is None or b is None else integer_product(a, b, geometry)


def as_blocks(weights: Tensor) -> BlockWeights | None:
    """A fixed `[depth, column]` matrix that is quantized by column or in blocks of depth."""
    found = _as_quantized(weights, UINT8)
    if found is None or found.scale is None or weights.rank != 2:
        return None
    levels, zeros, scales = (value(part).T for part in (*found[:2], found.scale))
    for block in (size for size in _BLOCKS if levels.shape[1] % size == 0):
        parts = [part.reshape(len(levels), -1, block) for part in (levels, zeros, scales)]
        if all((part == part[..., :1]).all() for part in parts[1:]):
            return block_weights(parts[0], parts[1][..., :1], parts[2][..., :1])
    return None


def integer_product(left: Quantized, right: Quantized, geometry: Geometry) -> Tensor:
    """Zeros and scales have size 1 along what is summed, and padding counts as the value 0."""
    fill = reshape(left.zero, ()) if geometry.tap_axes else 0

    def centred_times(weights: Tensor) -> Tensor:
        if is_zero(left.zero):
            return product(left.integers, weights, geometry, fill)
        totals = geometry.by_column(column_sums(weights, geometry))
        offsets = geometry.by_row(cast(left.zero, INT32)) * totals
        return product(left.integers, weights, geometry, fill) - offsets

    row_sums = None
    if not is_zero(right.zero):
        row_sums = centred_times(full([*right.integers.shape[:-1], 1], 1, INT8))
    result = centred_times(right.integers)
    if row_sums is not None:
        result = result - row_sums * geometry.by_column(cast(right.zero, INT32))
    if left.scale is None or right.scale is None:
        return result
    return cast(result, FLOAT32) * (geometry.by_row(left.scale) * geometry.by_column(right.scale))


def column_sums(weights: Tensor, geometry: Geometry) -> Tensor:
    axes = tuple(geometry.summed_axes(weights))
    if not weights.fixed:
        return reduce(Op.ADD, cast(weights, INT32), axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(static(weights.shape))]
    return Constant(INT32, shape, lambda: value(weights).sum(axes, INT32, keepdims=True))


def _as_quantized(x: Tensor, dtype: DType) -> Quantized | None:
    """The integers of `x` as `dtype`, arranged as `x` is."""
    if isinstance(x, View):
        found = _as_quantized(x.source, dtype)
        if found is None:
            return None
        integers, zero, scale = found
        return Quantized(x.over(integers), x.over(zero), None if scale is None else x.over(scale))
    if not isinstance(own := x.known_as, Quantized):
        return None
    if own.integers.dtype == dtype:
        return own
    return Quantized(_shifted(own.integers, dtype), _shifted(own.zero, dtype), own.scale)


@scope.cached
def _shifted(x: Tensor, dtype: DType) -> Tensor:
    """Move from uint8 to int8 or back, by 128. Differences stay as they are."""
    if isinstance(x, View):
        return x.over(_shifted(x.source, dtype))
    if isinstance(x.known_as, ShiftOf):
        return x.known_as.levels
    result = bitcast(bitcast(x, UINT8) ^ constant(0x80, UINT8), dtype)
    result.known_as = ShiftOf(x)
    return result


def _constant_along(found: Quantized, axes: Iterable[int]) -> Quantized | None:
    """Cut the zero and the scale to size 1 along `axes`, if neither varies along them."""
    loops = expr.loops_over(found.integers.shape)
    parts = [part for part in found[1:] if part is not None]
    for axis in axes:
        for number, part in enumerate(parts):
            if loops[axis] in dims.symbols(locate(part, expr.index_of(loops))[1]):
                return None
            parts[number] = take(part, axis, 0, 1)
    return Quantized(found.integers, *map(_single, parts))


def _single(x: Tensor) -> Tensor:
    """The single constant that `x` broadcasts, which can be folded, or else `x` itself."""
    base = locate(x, [0] * x.rank)[0]
    return reshape(base, [1] * x.rank) if base.fixed and base.size == 1 else x
