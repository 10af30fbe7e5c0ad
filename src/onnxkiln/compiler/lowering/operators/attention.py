"""The standard Attention operator."""

import math

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.operators.heads import (
    after_past,
    attend,
    capped,
    merge_heads,
    scaled_scores,
    split_heads,
    within,
    zero_fully_masked_rows,
)
from onnxkiln.compiler.lowering.operators.normalization import softmax
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import BOOL, INT64
from onnxkiln.compiler.tensor.maths import cast, positions, scalar, where
from onnxkiln.compiler.tensor.movement import expand, full, pad, unsqueeze, with_shape
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes.guards import ShapeError


@lowers("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Tensor]:
    """Softmax is computed in the type of the scores, which is at least float32."""
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if past_key is not None and key_counts is not None:
        raise ModelError("nonpad_kv_seqlen cannot be combined with a past")
    if min(left_window_size, right_window_size) < -1 or not 0 <= qk_matmul_output_mode <= 3:
        raise ModelError("a window size or qk_matmul_output_mode is not valid")
    if {query.rank, key.rank, value.rank} not in ({3}, {4}):
        raise ShapeError("the query, the key and the value must all have rank 3, or all rank 4")
    if merged := query.rank == 3:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    key, value = after_past(past_key, key), after_past(past_value, value)

    products = scaled_scores(query, key, scale)
    limited = capped(products, softcap)
    # Masks are added, so the product with a hidden key still passes on a NaN.
    bias = zeros = full(products.shape, 0, products.dtype)
    if mask is not None:
        bias = _as_bias(mask, zeros)
    place = positions(bias.shape, 2)
    if past_key is not None:
        place = place + scalar(past_key.shape[2])
    if key_counts is not None:
        counts = with_shape(cast(key_counts, INT64), query.shape[:1], "nonpad_kv_seqlen")
        counts = unsqueeze(counts, 1, 2, 3)
        place = place + counts - scalar(query.shape[2])
        bias = within(bias, last=counts - 1)
    if left_window_size >= 0:
        bias = within(bias, first=place - left_window_size)
    if is_causal or right_window_size >= 0:
        bias = within(bias, last=place if is_causal else place + right_window_size)

    scores = limited if bias is zeros else limited + bias
    weights = zero_fully_masked_rows(softmax(scores), bias)
    result = attend(cast(weights, value.dtype), value)
    stage = (products, limited, scores, weights)[qk_matmul_output_mode]
    return [cast(merge_heads(result) if merged else result, query.dtype), key, value, stage]


def _as_bias(mask: Tensor, zeros: Tensor) -> Tensor:
    """A mask that is too short hides the keys beyond it."""
    if not mask.rank:
        raise ShapeError("the mask must have an axis for the keys")
    keys = zeros.shape[3]
    guards().ordered(mask.shape[-1], keys, "the mask covers {} keys, but there are {}")
    widths = [*[(0, 0)] * (mask.rank - 1), (0, keys - mask.shape[-1])]
    if mask.dtype == BOOL:
        return where(expand(pad(mask, widths, False), zeros.shape), zeros, -math.inf)
    return expand(pad(cast(mask, zeros.dtype), widths, -math.inf), zeros.shape)
