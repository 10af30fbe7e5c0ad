"""Rotary position embeddings."""

from collections.abc import Sequence

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators.heads import merge_heads, split_heads
from onnxkiln.compiler.lowering.operators.indexing import gather
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import INT64
from onnxkiln.compiler.tensor.maths import cast, generate, positions, where
from onnxkiln.compiler.tensor.movement import (
    concat,
    expand,
    remap,
    reshape,
    squeeze,
    take,
    unsqueeze,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn the first features of `[batch, head, position, feature]` in pairs.

    `cos` and `sin` are `[batch, position, pair]`. A pair is two neighbours if `interleaved`, and
    otherwise one feature from each half.
    """
    if (cos.rank, sin.rank) != (3, 3):
        raise ShapeError("the cosines or the sines have the wrong rank")
    pairs = guards().equal(cos.shape[2], sin.shape[2], "there are {} cosines for {} sines")
    guards().ordered(2 * pairs, x.shape[3], "{} features cannot be turned in a head of {}")
    cos, sin = (expand(unsqueeze(table, 1), (*x.shape[:3], pairs)) for table in (cos, sin))
    if interleaved:
        cos, sin = (remap(table, 3, 2 * pairs, lambda at: at // 2) for table in (cos, sin))
        partner = remap(x, 3, 2 * pairs, lambda at: at + 1 - 2 * (at % 2))
        signs = cast(generate([2 * pairs], lambda at: 2 * (at[0] % 2) - 1), x.dtype)
        turned = [take(x, 3, 0, 2 * pairs) * cos + partner * signs * sin]
    else:
        real, imaginary = take(x, 3, 0, pairs), take(x, 3, pairs, pairs)
        turned = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    return concat([*turned, take(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)], 3)


@scope.cached
def rows_at(table: Tensor, places: Tensor) -> Tensor:
    """The rows of a table of cosines or sines, looked up once for all layers."""
    if table.rank != 2:
        raise ShapeError(f"a table of cosines or sines must have rank 2, not {table.rank}")
    return gather(table, places)


@lowers("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    places: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    return _embedding(x, cos, sin, places, interleaved, num_heads, rotary_embedding_dim)


@lowers("RotaryEmbedding", domain="com.microsoft")
def ort_rotary_embedding(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """ONNX Runtime reads `scale`, and does nothing with it."""
    if is_packed_batching:
        raise UnsupportedError("is_packed_batching is not supported")
    if x.rank not in (3, 4) or (cos.rank, sin.rank) != (2, 2):
        raise ShapeError("the input must have rank 3 or 4, and the tables rank 2")
    if places.rank < 2:  # One number: the first position.
        places = positions([1, x.shape[-2]], 1) + reshape(cast(places, INT64), ())
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    if rotary_embedding_dim:
        cos, sin = (_in_rows_of(table, rotary_embedding_dim // 2) for table in (cos, sin))
    return _embedding(x, cos, sin, places, interleaved, heads, rotary_embedding_dim)


@lowers("MRotaryEmbedding", domain="com.microsoft")
def multimodal_rotary_embedding(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """Each pair of features turns by one of three positions: in time, in height or in width."""
    if is_packed_batching or mrope_layout not in (0, 1):
        raise UnsupportedError("is_packed_batching and an mrope_layout over 1 are not supported")
    if x.rank not in (3, 4) or (places.rank, cos.rank, sin.rank) != (3, 2, 2):
        raise ShapeError("the input must have rank 3 or 4, the positions 3, and the tables 2")
    if len(mrope_section) != 3 or min(mrope_section) < 0:
        raise ModelError("mrope_section must be three sizes")
    guards().equal(places.shape[0], 3, "position_ids must have {1} sets of positions, not {0}")
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    sections = tuple(mrope_section)
    cos, sin = (_by_section(table, places, sections, mrope_layout) for table in (cos, sin))
    if scale != 1:
        cos, sin = cos * scale, sin * scale
    return _embedding(x, cos, sin, None, interleaved, heads, rotary_embedding_dim)


@scope.cached
def _by_section(table: Tensor, places: Tensor, sections: tuple[int, ...], layout: int) -> Tensor:
    """`[batch, position, pair]`. The sections follow one another, or in layout 1 take turns."""
    pairs = np.arange(sum(sections))
    guards().equal(table.shape[1], len(pairs), "the tables have {} pairs, but the sections {}")
    sets = np.repeat(range(3), sections)
    if layout == 1:
        sets = np.where(pairs < 3 * np.take(sections, pairs % 3), pairs % 3, 0)
    rows = gather(table, places)
    time, height, width = (squeeze(take(rows, 0, number, 1), 0) for number in range(3))
    return where(constant(sets == 0), time, where(constant(sets == 1), height, width))


def _in_rows_of(table: Tensor, pairs: int) -> Tensor:
    """ONNX Runtime reads a table that is wider than the rotated part as one run of short rows."""
    rows, width = table.shape
    if width == pairs:
        return table
    guards().ordered(pairs, width, "{} pairs of features are turned, but the tables have {}")
    return reshape(take(reshape(table, [table.size]), 0, 0, rows * pairs), [rows, pairs])


def _embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    places: Tensor | None,
    interleaved: int,
    heads: Dim,
    turned_features: int,
) -> Tensor:
    split = x if x.rank == 4 else split_heads(x, heads)
    if places is not None:
        cos, sin = rows_at(cos, places), rows_at(sin, places)
    result = rotate(split, cos, sin, interleaved)
    wanted = turned_features or split.shape[3]
    guards().equal(2 * cos.shape[2], wanted, "the tables turn {} features, not {}")
    return result if x.rank == 4 else merge_heads(result)
