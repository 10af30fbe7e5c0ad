"""Quantized tensors, and products that multiply their 8-bit levels instead of their values.

Every quantized operator is lowered as its plain twin on tensors that are `(levels - zero) * scale`.
A product that finds two of those behind its operands computes exactly, in integers.
"""

from collections.abc import Iterable
from typing import NamedTuple

from onnxkiln.base.specs import DType
from onnxkiln.compiler.llvm.dots import left_bytes
from onnxkiln.compiler.select.products import Geometry, once, product
from onnxkiln.compiler.select.settings import settings
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Constant, Tensor, View, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT8, INT32, UINT8
from onnxkiln.compiler.tensor.maths import bitcast, cast, reduce
from onnxkiln.compiler.tensor.movement import expand, full, locate, reshape, static, take
from onnxkiln.sizes import dims


class Levels(NamedTuple):
    """`(levels - zero) * scale`. Without a scale, the values are int32."""

    levels: Tensor
    zero: Tensor
    scale: Tensor | None = None


def dequantized(levels: Tensor, zero: Tensor, scale: Tensor | None = None) -> Tensor:
    """`zero` is of the type of `levels`. Both it and `scale` broadcast to their shape."""
    zero = expand(zero, levels.shape)
    scale = None if scale is None else expand(scale, levels.shape)
    result = cast(levels, INT32) - cast(zero, INT32)
    if scale is not None:
        result = cast(result, scale.dtype) * scale
    if levels.dtype.itemsize == 1:
        scope.current().memo["levels", result] = Levels(levels, zero, scale)
    return result


def is_quantized(x: Tensor) -> bool:
    while isinstance(x, View):
        x = x.source
    return ("levels", x) in scope.current().memo


def quantized_product(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor | None:
    """The product in integers, if both operands are quantized in a way that allows it."""
    a, b = _levels_behind(left, left_bytes(settings().isa)), _levels_behind(right, INT8)
    if a is None or b is None:
        return None
    # What varies along a sum cannot be taken out of it.
    left_axes = range(0 if geometry.tap_axes else left.rank - 1, left.rank)
    a, b = _thinned(a, left_axes), _thinned(b, geometry.summed_axes(right))
    return None if a is None or b is None else integer_product(a, b, geometry)


def integer_product(left: Levels, right: Levels, geometry: Geometry) -> Tensor:
    """Zeros and scales have size 1 along what is summed, and padding counts as the value 0."""
    fill = reshape(left.zero, ()) if geometry.tap_axes else 0

    def centred_times(weights: Tensor) -> Tensor:
        totals = geometry.by_column(column_sums(weights, geometry))
        offsets = geometry.by_row(cast(left.zero, INT32)) * totals
        return product(left.levels, weights, geometry, fill) - offsets

    row_sums = None
    if not right.zero.fixed or value(right.zero).any():
        row_sums = centred_times(full([*right.levels.shape[:-1], 1], 1, INT8))
    result = centred_times(right.levels)
    if row_sums is not None:
        result = result - row_sums * geometry.by_column(cast(right.zero, INT32))
    if left.scale is None or right.scale is None:
        return result
    return cast(result, FLOAT32) * (geometry.by_row(left.scale) * geometry.by_column(right.scale))


def column_sums(weights: Tensor, geometry: Geometry) -> Tensor:
    axes = tuple(geometry.summed_axes(weights))
    if not weights.fixed:
        return reduce("add", cast(weights, INT32), axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(static(weights.shape))]
    return Constant(INT32, shape, lambda: value(weights).sum(axes, INT32, keepdims=True))


def _levels_behind(x: Tensor, dtype: DType) -> Levels | None:
    """The levels of `x` as `dtype`, arranged as `x` is."""
    if isinstance(x, View):
        found = _levels_behind(x.source, dtype)
        if found is None:
            return None
        levels, zero, scale = found
        return Levels(x.over(levels), x.over(zero), None if scale is None else x.over(scale))
    own: Levels | None = scope.current().memo.get(("levels", x))
    if own is None or own.levels.dtype == dtype:
        return own
    return own._replace(levels=_shifted(own.levels, dtype), zero=_shifted(own.zero, dtype))


def _shifted(x: Tensor, dtype: DType) -> Tensor:
    """Move from uint8 to int8 or back, by 128. Differences stay as they are."""
    if isinstance(x, View):
        return x.over(_shifted(x.source, dtype))
    return once("shifted", x, lambda: bitcast(bitcast(x, UINT8) ^ constant(0x80, UINT8), dtype))


def _thinned(found: Levels, axes: Iterable[int]) -> Levels | None:
    """Cut the zero and the scale to size 1 along `axes`, if neither varies along them."""
    loops = expr.loops_over(found.levels.shape)
    parts = [part for part in found[1:] if part is not None]
    for axis in axes:
        for number, part in enumerate(parts):
            if loops[axis] in dims.symbols(locate(part, expr.index_of(loops))[1]):
                return None
            parts[number] = take(part, axis, 0, 1)
    return Levels(found.levels, *map(_single, parts))


def _single(x: Tensor) -> Tensor:
    """`x`, or the one weight that it repeats. Unlike a broadcast to free sizes, that can fold."""
    base = locate(x, [0] * x.rank)[0]
    return reshape(base, [1] * x.rank) if base.fixed and base.size == 1 else x
