"""Quantization, and the operators on quantized tensors."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.lowering.narrow import WIDE, Narrow, rounded
from onnxkiln.compiler.lowering.operators.convolution import conv
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import converted, of_kind, stored_type
from onnxkiln.compiler.select.quantized import dequantized, requantized
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, UINT8
from onnxkiln.compiler.tensor.maths import (
    cast,
    clip,
    equal,
    extremes,
    maximum,
    minimum,
    rint,
    where,
)
from onnxkiln.compiler.tensor.movement import expand, remap, reshape, take, unsqueeze
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.guards import ShapeError


def _along(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for all of `x`, one axis or blocks, in a shape that broadcasts."""
    if parameter.size == 1:
        return reshape(parameter, ())
    axis = normalize_axis(axis, x.rank)
    if parameter.rank != (x.rank if block_size > 0 else 1):
        raise ShapeError("a scale or a zero point has the wrong rank")
    if block_size > 0:
        blocks = dims.ceil_divide(x.shape[axis], block_size)
        guards().equal(parameter.shape[axis], blocks, "there are {} scales for {} blocks")
        return remap(parameter, axis, x.shape[axis], lambda position: position // block_size)
    return reshape(parameter, [*parameter.shape, *[1] * (x.rank - 1 - axis)])


def _zero_point(zero: Tensor | None, dtype: DType) -> Tensor:
    if zero is not None and zero.dtype != dtype:
        raise ModelError(f"a zero point is {zero.dtype}, but its levels are {dtype}")
    return constant(0, dtype) if zero is None else zero


def _quantized(x: Tensor, scale: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    """Integer levels within the range of `dtype`, in the type of `zero`."""
    limits = ml_dtypes.iinfo(dtype)
    levels = rint(x / expand(scale, x.shape)) + expand(cast(zero, x.dtype), x.shape)
    return cast(clip(levels, limits.min, limits.max), zero.dtype)


@lowers("QuantizeLinear", since=10)
@lowers("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    types: Sequence[DType] = (),
) -> Tensor:
    """Division is in float32, the widest `precision`."""
    dtype = UINT8 if zero is None else types[2] if types else zero.dtype
    dtype = stored_type(output_dtype) if output_dtype else dtype
    zero = _zero_point(zero, WIDE.get(dtype, dtype))
    x = cast(x, FLOAT32)
    scale, zero = (_along(part, x, axis, block_size) for part in (cast(scale, FLOAT32), zero))
    if WIDE.get(dtype) == FLOAT32:
        return rounded(x / expand(scale, x.shape) + expand(zero, x.shape), dtype, bool(saturate))
    if dtype not in WIDE and (quick := requantized(x, scale, of_kind(zero, "iu"))) is not None:
        return quick
    levels = _quantized(x, scale, of_kind(zero, "iu"), dtype)
    return Narrow(dtype, levels) if dtype in WIDE else levels


@lowers("DequantizeLinear", since=10)
@lowers("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    parts = _zero_point(zero, of_kind(x, "iuf").dtype), of_kind(scale, "f")
    zero, scale = (_along(part, x, axis, block_size) for part in parts)
    result = (x - zero) * scale if x.dtype.kind == "f" else dequantized(x, zero, scale)
    return converted(result, stored_type(output_dtype)) if output_dtype else result


@lowers("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    both = reshape(extremes(unsqueeze(of_kind(x, "f"), 0) if not x.rank else x), [2])
    low, high = (reshape(take(both, 0, side, 1), ()) for side in (0, 1))
    low, high = minimum(low, 0), maximum(high, 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero = cast(rint(clip(-low / scale, 0, 255)), UINT8)
    return [_quantized(x, scale, zero, UINT8), scale, zero]


def operand(x: Tensor, scale: Tensor | None, zero: Tensor | None, axis: int) -> Tensor:
    """An operand whose parameters are for all of it, or for each place along `axis`."""

    def placed(part: Tensor) -> Tensor:
        return part if part.rank > 1 else _along(part, x, axis)

    zero = placed(_zero_point(zero, _bytes(x).dtype))
    return dequantized(x, zero, None if scale is None else placed(scale))


def _bytes(x: Tensor) -> Tensor:
    if x.dtype == FLOAT32:
        raise UnsupportedError("levels of 8-bit floats are not supported")
    if x.dtype.kind not in "iu" or x.dtype.itemsize != 1:
        raise ModelError(f"levels must be int8 or uint8, not {x.dtype}")
    return x


@lowers("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(operand(a, None, a_zero, -2), operand(b, None, b_zero, -1))


@lowers("QLinearMatMul", since=10)
def q_linear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    result = matmul(operand(a, a_scale, a_zero, -2), operand(b, b_scale, b_zero, -1))
    return quantize_linear(result, scale, zero, axis=-2)


@lowers("ConvInteger", since=10, attributes_of=conv)
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    return conv(operand(x, None, x_zero, 1), operand(weights, None, weight_zero, 0), **window)


@lowers("QLinearConv", since=10, attributes_of=conv)
def q_linear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    operands = operand(x, x_scale, x_zero, 1), operand(weights, weight_scale, weight_zero, 0)
    offset = None if bias is None else cast(bias, FLOAT32) * (x_scale * weight_scale)
    return quantize_linear(conv(*operands, offset, **window), scale, zero)
