"""ONNX Runtime's MultiHeadAttention, and its Attention, which includes the projection."""

import itertools
from collections.abc import Sequence
from typing import Any

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.lowering.operators.heads import (
    after_past,
    attend,
    merge_heads,
    scaled_scores,
    split_heads,
    within,
)
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.operators.normalization import softmax
from onnxkiln.compiler.lowering.operators.quantization import operand
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import INT64
from onnxkiln.compiler.tensor.maths import cast, positions, scalar, where
from onnxkiln.compiler.tensor.movement import (
    concat,
    expand,
    full,
    reshape,
    squeeze,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError


@lowers("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    if key is None or value is None:
        raise UnsupportedError("packed queries, keys and values are not supported")
    if query.rank != 3 or (key.rank, value.rank) not in ((3, 3), (4, 4)):
        raise ShapeError("the query must have rank 3, and the key and the value both 3 or both 4")
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    # A key and a value of rank 4 come from an earlier step, and have their biases already.
    given = [query, key, value][: 3 if key.rank == 3 else 1]
    if bias is not None:
        value_width = value.shape[2] if value.rank == 3 else value.shape[1] * value.shape[3]
        parts = _parts(bias, [query.shape[2], query.shape[2], value_width])
        given = [x + part for x, part in zip(given, parts, strict=False)]
    query, *others = (split_heads(x, num_heads) for x in given)
    key, value = others or (key, value)
    key, value = after_past(past_key, key), after_past(past_value, value)

    scores = scaled_scores(query, key, scale or None)
    if mask is not None:
        scores = scores + expand(
            _penalties(mask, scores.shape[0], scores.shape[3], mask_filter_value, scores.dtype),
            scores.shape,
        )
    if score_bias is not None:
        scores = scores + expand(score_bias, scores.shape)
    if unidirectional:  # ONNX Runtime lets a single query see every key.
        earlier = 0 if past_key is None else past_key.shape[2]
        earlier = dims.choose(query.shape[2] - 1, earlier, key.shape[2])
        last = positions(scores.shape, 2) + scalar(earlier)
        # It adds the mask, so the product with a hidden key still passes on a NaN.
        scores = scores + within(full(scores.shape, 0, scores.dtype), last=last)
    return [merge_heads(attend(softmax(scores), value)), key, value]


def _parts(x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    if not x.rank:
        raise ShapeError("a bias must have rank 1")
    *starts, total = itertools.accumulate(widths, initial=0)
    guards().equal(x.shape[-1], total, "there are {} query, key and value features, not {}")
    return [take(x, x.rank - 1, *part) for part in zip(starts, widths, strict=True)]


@scope.cached
def _penalties(mask: Tensor, batch: Dim, keys: Dim, penalty: float, dtype: DType) -> Tensor:
    """What a mask adds to the scores. It holds flags, or each item's end.

    After the ends may come each item's start, or offsets that only kernels for a GPU read.
    """
    if of_kind(mask, "iu").rank not in (1, 2, 3):
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")

    if mask.rank > 1:
        seen = unsqueeze(mask, *range(1, 5 - mask.rank)) > 0
    else:
        has_starts = dims.is_equal(mask.size, 2 * batch)
        ends_only = dims.is_equal(mask.size, batch) + dims.is_equal(mask.size, 3 * batch + 2)
        message = "a mask of {} numbers does not fit a batch of {}"
        guards().require(has_starts + ends_only, message, mask.size, batch)
        ends, starts = (
            unsqueeze(take(cast(mask, INT64), 0, first, batch), 1, 2, 3)
            for first in (0, batch * has_starts)
        )
        key = positions([batch, 1, 1, keys], 3)
        seen = (key < ends) & (key >= starts * scalar(has_starts))
    return where(seen, 0, constant(penalty, dtype))


@lowers("Attention", domain="com.microsoft", attributes_of=multi_head_attention)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> list[Tensor]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("do_rotary and past_present_share_buffer are not supported")
    if (x.rank, weights.rank) != (3, 2) or (past is not None and past.rank != 5):
        raise ShapeError("the input, the weights and the past must have ranks 3, 2 and 5")
    if qkv_hidden_sizes and (len(qkv_hidden_sizes) != 3 or min(qkv_hidden_sizes) < 1):
        raise ModelError("qkv_hidden_sizes must hold three positive sizes")
    projected = matmul(x, weights)
    if bias is not None:
        projected = projected + reshape(bias, weights.shape[1:])
    query, key, value = _parts(projected, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    past_key = past_value = None
    if past is not None:
        past = with_shape(past, [2, *past.shape[1:]], "the past")
        past_key, past_value = (squeeze(take(past, 0, side, 1), 0) for side in (0, 1))
    result, key, value = multi_head_attention(
        query, key, value, None, mask, score_bias, past_key, past_value, **attributes
    )
    if key.shape != value.shape:
        return [result]
    return [result, concat([unsqueeze(key, 0), unsqueeze(value, 0)], 0)]


@lowers("QAttention", domain="com.microsoft", attributes_of=multi_head_attention)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    x, weights = operand(x, x_scale, x_zero, -2), operand(weights, weight_scale, weight_zero, -1)
    return projected_attention(x, weights, bias, mask, past, **attributes)
