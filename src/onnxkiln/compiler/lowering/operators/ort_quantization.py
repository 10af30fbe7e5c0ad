"""The operators on 8-bit tensors that ONNX Runtime's quantizer and optimizer add to ONNX's."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering import registry
from onnxkiln.compiler.lowering.operators.activations import leaky_relu
from onnxkiln.compiler.lowering.operators.matmul import gemm, matmul
from onnxkiln.compiler.lowering.operators.ort_fusions import embed_layer_normalization
from onnxkiln.compiler.lowering.operators.pooling import average_pool, global_average_pool
from onnxkiln.compiler.lowering.operators.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    operand,
    quantize_linear,
)
from onnxkiln.compiler.lowering.operators.recurrent import lstm
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.maths import cast, sigmoid, where
from onnxkiln.compiler.tensor.movement import concat, expand, move_axis, reshape
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes.guards import ShapeError


def _requantized(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize_linear(x, scale, constant(0, like.dtype) if zero is None else zero)


def _binary(
    combine: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    result = combine(dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
    return _requantized(result, scale, zero, a)


lowers("QLinearAdd", domain="com.microsoft")(functools.partial(_binary, operator.add))
lowers("QLinearMul", domain="com.microsoft")(functools.partial(_binary, operator.mul))


@lowers("QLinearWhere", domain="com.microsoft")
def q_linear_where(condition: Tensor, *operands: Tensor) -> Tensor:
    if len(operands) != 8:
        raise ModelError(f"9 inputs are needed, not {len(operands) + 1}")
    return _binary(functools.partial(where, condition), *operands)


def _lower_quantized(name: str, function: Callable[..., Tensor]) -> None:
    """Register `function` of one tensor, with its attributes, for levels in and levels out."""

    @lowers(name, domain="com.microsoft", attributes_of=function)
    def quantized_form(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        **attributes: Any,
    ) -> Tensor:
        result = function(dequantize_linear(x, x_scale, x_zero), **attributes)
        return _requantized(result, scale, zero, x)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    """Here `opset` is an attribute: the version of Softmax that was quantized."""
    plain = registry.find("", "Softmax", max(opset, 1))
    assert plain is not None
    result = plain.lower(x, axis=axis)
    assert isinstance(result, Tensor)
    return result


_lower_quantized("QLinearLeakyRelu", leaky_relu)
_lower_quantized("QLinearSigmoid", sigmoid)
_lower_quantized("QLinearSoftmax", _softmax)


def _quantized_pool(name: str, pool: Callable[..., Tensor]) -> None:
    @lowers(name, domain="com.microsoft", attributes_of=pool)
    def quantized_form(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **window: Any,
    ) -> Tensor:
        if x.rank < 3:
            raise ShapeError(f"a tensor of rank {x.rank} cannot be pooled")
        channels = -1 if channels_last else 1
        result = pool(move_axis(dequantize_linear(x, x_scale, x_zero), channels, 1), **window)
        return _requantized(move_axis(result, 1, channels), scale, zero, x)


_quantized_pool("QLinearAveragePool", average_pool)
_quantized_pool("QLinearGlobalAveragePool", global_average_pool)


@lowers("QLinearConcat", domain="com.microsoft")
def q_linear_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise ModelError("each tensor needs a scale and a zero point")
    parts = map(dequantize_linear, triples[0::3], triples[1::3], triples[2::3])
    levels = [quantize_linear(part, scale, zero) for part in parts]
    return concat(levels, normalize_axis(axis, levels[0].rank))


@lowers("QGemm", domain="com.microsoft")
def q_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    result = gemm(
        operand(a, a_scale, a_zero, 1 if transA else 0),
        operand(b, b_scale, b_zero, 0 if transB else 1),
        None if bias is None else cast(bias, FLOAT32) * (a_scale * b_scale),
        alpha=alpha,
        beta=alpha,
        transA=transA,
        transB=transB,
    )
    return result if scale is None else _requantized(result, scale, zero, a)


@lowers("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    result = matmul(operand(a, a_scale, a_zero, -2), operand(b, b_scale, b_zero, -1))
    return result if bias is None else result + expand(bias, result.shape)


@lowers("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowers("QEmbedLayerNormalization", domain="com.microsoft")
def q_embed_layer_normalization(
    tokens: Tensor, segments: Tensor | None, *others: Tensor | None, epsilon: float = 1e-12
) -> list[Tensor]:
    """The others are five quantized weights, the mask, five scales and five zero points."""
    if len(others) != 16:
        raise ModelError(f"18 inputs are needed, not {len(others) + 2}")
    token_table, position_table, segment_table, scale, shift = (
        None if levels is None or step is None else dequantize_linear(levels, step, zero)
        for levels, step, zero in zip(others[:5], others[6:11], others[11:], strict=True)
    )
    if token_table is None or position_table is None or scale is None or shift is None:
        raise ModelError("only the segments' weights may be left out")
    tables = token_table, position_table, segment_table
    return embed_layer_normalization(
        tokens, segments, *tables, scale, shift, others[5], epsilon=epsilon
    )


@lowers("DynamicQuantizeLSTM", domain="com.microsoft", attributes_of=lstm)
def dynamic_quantize_lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Tensor | None,
    initial_memory: Tensor | None,
    peepholes: Tensor | None,
    weight_scale: Tensor,
    weight_zero: Tensor,
    recurrence_scale: Tensor,
    recurrence_zero: Tensor,
    **attributes: Any,
) -> list[Tensor]:
    """The input and the states stay in float32. ONNX Runtime rounds them to 8 bits at each step."""

    def restored(levels: Tensor, *parameters: Tensor) -> Tensor:
        if levels.rank != 3 or any(part.rank not in (1, 2) for part in parameters):
            raise ShapeError("weights must have rank 3, and their scales rank 1 or 2")
        scale, zero = (
            reshape(part, [part.shape[0], 1, *(part.shape[1:] or [1])]) for part in parameters
        )
        return move_axis(operand(levels, scale, zero, -1), 1, 2)

    weights = restored(weights, weight_scale, weight_zero)
    recurrence = restored(recurrence, recurrence_scale, recurrence_zero)
    states = initial, initial_memory
    return lstm(x, weights, recurrence, bias, lengths, *states, peepholes, **attributes)
