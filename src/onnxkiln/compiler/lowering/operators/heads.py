"""The steps that all attention operators share, on tensors of `[batch, head, position, feature]`.

Whatever is done to the scores is elementwise, so that `attend` becomes one attention kernel.
"""

import math

from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Computed, SoftmaxOf, Tensor, ZeroRows
from onnxkiln.compiler.tensor.expr import INT32, Op
from onnxkiln.compiler.tensor.maths import cast, clip, equal, reduce, scalar, sqrt, tanh, where
from onnxkiln.compiler.tensor.movement import (
    concat,
    contiguous_along,
    move_axis,
    remap,
    reshape,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """From `[batch, position, head * feature]`."""
    if x.rank != 3 or dims.at_most(heads, 0):
        raise ShapeError(f"a tensor of rank {x.rank} cannot be split into {heads} heads")
    features = x.shape[2] // heads
    guards().require(
        dims.is_equal(features * heads, x.shape[2]),
        "{} features cannot be split into {} heads",
        x.shape[2],
        heads,
    )
    return move_axis(reshape(x, [*x.shape[:2], heads, features]), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, features = x.shape
    return reshape(move_axis(x, 1, 2), [batch, length, heads * features])


def after_past(past: Tensor | None, new: Tensor) -> Tensor:
    if past is not None and past.rank != 4:
        raise ShapeError(f"a past must have rank 4, not {past.rank}")
    return new if past is None else concat([past, new], 2)


def scaled_scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """`[batch, head, query, key]`. The usual scale stands in for None."""
    batch, heads, _, features = of_kind(query, "f").shape
    products = matmul(query, move_axis(_for_each_head(key, batch, heads, "the keys"), 2, 3))
    return products * (1 / sqrt(scalar(features, query.dtype)) if scale is None else scale)


def capped(scores: Tensor, softcap: float) -> Tensor:
    return tanh(scores * (1 / softcap)) * softcap if softcap > 0 else scores


def within(scores: Tensor, first: Tensor | None = None, last: Tensor | None = None) -> Tensor:
    """Hide the keys before position `first` and after `last`, which broadcast to the scores."""
    # With the shape of the scores, the comparisons are made in the kernel and never stored.
    key = Computed(
        INT32, scores.shape, lambda at: expr.apply(Op.CAST, expr.size(at[3]), dtype=INT32)
    )
    if first is not None:
        scores = where(key >= _as_int32(first, scores.shape[3]), scores, -math.inf)
    if last is not None:
        scores = where(key <= _as_int32(last, scores.shape[3]), scores, -math.inf)
    return scores


@scope.cached
def _as_int32(position: Tensor, keys: Dim) -> Tensor:
    return cast(clip(position, -1, scalar(keys)), INT32)


def zero_fully_masked_rows(weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Softmax gives NaN to a query that sees no key. Give it zeros instead, and keep other NaNs.

    `bias` is what masks added to the scores. A row that it hides gets zeros whatever its products.
    """
    assert isinstance(weights.known_as, SoftmaxOf)
    scores = weights.known_as.scores
    for x in [scores] if bias is None else [scores, bias]:
        weights = where(equal(reduce(Op.MAX, x, [x.rank - 1]), -math.inf), 0, weights)
    weights.known_as = SoftmaxOf(scores, ZeroRows.MASKED)
    return weights


def attend(weights: Tensor, value: Tensor) -> Tensor:
    batch, heads = weights.shape[:2]
    return matmul(weights, _for_each_head(value, batch, heads, "the values"))


def _for_each_head(x: Tensor, batch: Dim, heads: Dim, name: str) -> Tensor:
    """A view that shows each head of keys or values to its group of neighbouring query heads."""
    x = contiguous_along(with_shape(x, [batch, *x.shape[1:]], name), -1)
    own = x.shape[1]
    if own == heads:
        return x
    group = heads // dims.maximum(own, 1)
    guards().require(
        dims.is_equal(group * own, heads), "{} query heads cannot share {} heads", heads, own
    )
    return remap(x, 1, heads, lambda head: head // group)
