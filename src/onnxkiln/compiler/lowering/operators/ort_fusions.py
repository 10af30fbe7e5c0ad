"""Operators that ONNX Runtime's optimizers make out of several standard ones."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators import activations
from onnxkiln.compiler.lowering.operators.activations import gelu, swish
from onnxkiln.compiler.lowering.operators.convolution import conv
from onnxkiln.compiler.lowering.operators.indexing import gather
from onnxkiln.compiler.lowering.operators.matmul import gemm, matmul
from onnxkiln.compiler.lowering.operators.normalization import (
    layer_normalization,
    rms_normalization,
)
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, Op
from onnxkiln.compiler.tensor.maths import (
    cast,
    clip,
    equal,
    mean,
    positions,
    reduce,
    sigmoid,
    sqrt,
    tanh,
)
from onnxkiln.compiler.tensor.movement import (
    concat,
    expand,
    full,
    move_axis,
    squeeze,
    static,
    take,
    with_shape,
)
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes.guards import ShapeError

# Each activation, with the names of its parameters in the order that the node gives them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (clip, ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (activations.relu, ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + expand(addend, x.shape)


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"activation {name!r} is not supported")
    function, keywords = _ACTIVATIONS[name]
    if len(parameters) != len(keywords):
        raise ModelError(f"{name} takes {len(keywords)} parameters, not {len(parameters)}")
    return function(x, **dict(zip(keywords, parameters, strict=True)))


@lowers("Gelu", "BiasGelu", domain="com.microsoft")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias))


@lowers("FastGelu", domain="com.microsoft")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="tanh")


@lowers("QuickGelu", domain="com.microsoft")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@lowers("FusedMatMul", domain="com.microsoft")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, rows_first: int, transposed: int) -> Tensor:
        x = move_axis(x, 0, -2) if rows_first and x.rank > 2 else x
        return move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    result = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return result if alpha == 1 else result * alpha


@lowers("FusedGemm", domain="com.microsoft", attributes_of=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    given = [p for p in (activation_alpha, activation_beta, activation_gamma) if p is not None]
    return _activated(gemm(a, b, c, **attributes), activation, given)


@lowers("FusedConv", domain="com.microsoft", attributes_of=conv)
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    result = _plus(conv(x, weights, bias, **window), residual)
    return _activated(result, activation, activation_params)


@lowers("SimplifiedLayerNormalization")
@lowers("SimplifiedLayerNormalization", domain="com.microsoft")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    result = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    inverse = 1 / sqrt(mean(x * x, range(normalize_axis(axis, x.rank), x.rank)) + epsilon)
    return [result, cast(inverse, FLOAT32) if stash_type == 1 else inverse]


@lowers("SkipLayerNormalization", domain="com.microsoft")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _plus(_plus(x, bias), skip)
    return [*layer_normalization(total, scale, shift, epsilon=epsilon), total]


@lowers("SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = _plus(_plus(x, bias), skip)
    result, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return [result, None, inverse, total]


@lowers("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    places: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """`mask_index_type` only says whether the second output is used."""
    if (tokens.rank, token_table.rank) != (2, 2):
        raise ShapeError("the token ids and their table must have rank 2")
    if (segments is None) != (segment_table is None):
        raise ModelError("segment ids and their table must be given together")
    places = positions(tokens.shape, 1) if places is None else places
    total = _plus(gather(token_table, tokens), gather(position_table, places))
    if segments is not None and segment_table is not None:
        total = _plus(total, gather(segment_table, segments))
    counts = full(tokens.shape[:1], 0, INT32)
    if mask is not None:
        seen = cast(equal(with_shape(mask, tokens.shape, "the mask"), 1), INT32)
        counts = squeeze(reduce(Op.ADD, seen, [1]), 1)
    return [layer_normalization(total, scale, shift, epsilon=epsilon)[0], counts, total]


@lowers("CausalConvWithState", domain="com.microsoft")
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    """A depthwise convolution whose state is the last inputs that it read, as in LFM2 and Mamba."""
    if ndim != 1 or channels_last or state_window:
        raise UnsupportedError("channels_last, state_window and an ndim over 1 are not supported")
    if activation not in ("none", "silu", "swish"):
        raise UnsupportedError(f"activation {activation!r} is not supported")
    if x.rank != 3 or weights.rank != 3:
        raise ShapeError("the input and the weights must have rank 3")
    channels, _, taps = static(weights.shape)
    shape = (x.shape[0], channels, (taps - 1) * dilation)
    earlier = full(shape, 0, x.dtype) if past is None else with_shape(past, shape, "the state")
    joined = concat([earlier, x], 2)
    y = conv(joined, weights, bias, dilations=[dilation], group=channels)
    return [y if activation == "none" else swish(y), take(joined, 2, x.shape[2], shape[2])]
