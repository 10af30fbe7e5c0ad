"""ONNX Runtime's GroupQueryAttention, whose cache holds a different length for each batch item."""

from typing import NamedTuple

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.kernels.decoding import CHUNK
from onnxkiln.compiler.lowering.operators.heads import (
    attend,
    capped,
    merge_heads,
    scaled_scores,
    split_heads,
    within,
    zero_fully_masked_rows,
)
from onnxkiln.compiler.lowering.operators.normalization import rms_normalization, softmax
from onnxkiln.compiler.lowering.operators.rotary import rotate, rows_at
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.cache import open_past
from onnxkiln.compiler.tensor.core import Computed, Tensor, View, constant
from onnxkiln.compiler.tensor.expr import INT64, Expr, Op
from onnxkiln.compiler.tensor.maths import (
    cast,
    equal,
    generate,
    maximum,
    minimum,
    positions,
    reduce,
    remainder,
    scalar,
    where,
)
from onnxkiln.compiler.tensor.movement import (
    concat,
    expand,
    replaced,
    reshape,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import lengths, size
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError


class _Step(NamedTuple):
    """Where the new positions fall. All the layers of a model share one."""

    total: Dim  # The most positions that an item has afterwards.
    longest_past: Dim
    starts: Tensor  # [batch]: how many positions of the past count.
    places: Tensor  # [batch, position]
    last_seen: Tensor  # [batch, 1, position, 1]: as `places`, but never beyond an item's end.
    ends: Tensor  # [batch, 1, 1, 1]: the last position that is no padding.


@scope.cached
def _step(last_places: Tensor, total_length: Tensor, batch: Dim, length: Dim) -> _Step:
    (total,) = lengths(reshape(total_length, [1]))
    guards().ordered(length, total, "{} new positions exceed a total_sequence_length of {}")
    ends = cast(reshape(last_places, [batch]), INT64)
    # A first prompt starts at 0 and is padded at its end. Later steps have no padding.
    starts = (ends + 1 - scalar(length)) * scalar(dims.is_less(length, total))
    fits = (minimum(starts, ends) >= 0) & (ends < scalar(total))
    misfits = size(reduce(Op.ADD, cast(~fits, INT64), [0]))
    message = "seqlens_k does not fit {} new positions and a total_sequence_length of {}"
    guards().require(1 - misfits, message, length, total)
    longest = size(maximum(reduce(Op.MAX, starts, [0]), 0))
    places = unsqueeze(starts, 1) + positions([1, length], 1)
    ends = unsqueeze(ends, 1, 2, 3)
    last_seen = minimum(unsqueeze(places, 1, 3), ends)
    return _Step(total, longest, starts, places, last_seen, ends)


@scope.cached
def _step_in_place(
    last_places: Tensor, total_length: Tensor, batch: Dim, length: Dim, past: Dim
) -> _Step:
    """A stream appends in place only while no item has padding, so every place is a formula."""
    total = past + length
    guards().equal(lengths(reshape(total_length, [1]))[0], total)
    padded = ~equal(cast(reshape(last_places, [batch]), INT64), scalar(total - 1))
    guards().require(1 - size(reduce(Op.ADD, cast(padded, INT64), [0])), "an item has padding")
    starts = generate([batch], lambda _: past)
    places = generate([batch, length], lambda at: past + at[1])
    ends = generate([batch, 1, 1, 1], lambda _: total - 1)
    return _Step(total, past, starts, places, unsqueeze(places, 1, 3), ends)


class _Window(NamedTuple):
    """Where the rows of a sliding-window cache lie among the keys of a step, for each item."""

    step: _Step  # Counted from the step's first key.
    lead: Tensor  # How many keys of zeros come before the past.
    first_kept: Tensor
    kept: Tensor  # How many rows the cache holds afterwards.


@scope.cached
def _in_window(step: _Step, capacity: Dim, window: int) -> _Window:
    """The keys start at a whole chunk of positions, however many the cache has evicted.

    So each sum has the order that it has in a full cache, and does not depend on earlier steps.
    """
    guards().ordered(window, capacity, "a window of {} does not fit in a cache of {} positions")

    def held(total: Tensor) -> Tensor:
        """A full cache evicts all but the window at once."""
        slack = scalar(dims.maximum(capacity - window, 0) + 1)
        return minimum(total, remainder(maximum(total - window, 0), slack) + window)

    totals = reshape(step.ends, step.starts.shape) + 1
    evicted = step.starts - held(step.starts)
    lead = remainder(evicted, CHUNK)
    origin = evicted - lead
    shifted = _Step(
        dims.minimum(step.total, capacity + CHUNK - 1 + step.places.shape[1]),
        0,
        step.starts - origin,
        step.places - unsqueeze(origin, 1),
        step.last_seen - unsqueeze(origin, 1, 2, 3),
        step.ends - unsqueeze(origin, 1, 2, 3),
    )
    return _Window(shifted, lead, totals - held(totals) - origin, held(totals))


def _after_window(past: Tensor, new: Tensor, window: _Window) -> Tensor:
    """For each item: zeros, the rows that the cache holds, the new positions, and zeros."""
    old = with_shape(cast(past, new.dtype), replaced(new.shape, 2, past.shape[2]), "the past")
    lead, starts, zero = window.lead, window.step.starts, expr.constant(0, new.dtype)

    def define(index: Shape) -> Expr:
        row, since = (index[2] - each.at(index[:1]).lookup for each in (lead, starts))
        earlier = expr.guarded(row + 1, old.at(replaced(index, 2, row)), zero)
        fresh = expr.guarded(new.shape[2] - since, new.at(replaced(index, 2, since)), zero)
        return expr.guarded(-since, earlier, fresh)

    shape = replaced(new.shape, 2, window.step.total)
    return Computed(new.dtype, shape, define, [old, new, lead, starts])


def _rows_from(x: Tensor, first: Tensor, count: Tensor, capacity: Dim) -> Tensor:
    """For each item, `count` positions from `first` on, and then zeros."""

    def define(index: Shape) -> Expr:
        kept = x.at(replaced(index, 2, index[2] + first.at(index[:1]).lookup))
        return expr.guarded(count.at(index[:1]).lookup - index[2], kept, expr.constant(0, x.dtype))

    return Computed(x.dtype, replaced(x.shape, 2, capacity), define, [x, first, count])


@lowers("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    places: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    if {k_quant_type, v_quant_type} != {"NONE"} or (key_scale, value_scale) != (None, None):
        raise UnsupportedError("a quantized cache is not supported")
    if qk_output or (sliding_window_cache and bias is not None):
        raise UnsupportedError("qk_output, and a bias with sliding_window_cache, are not supported")
    query, key, value = _operands(query, key, value, num_heads, kv_num_heads)
    sizes = last_places, total_length, query.shape[0], query.shape[2]
    cache = open_past(past_key, 2)
    step = _step(*sizes) if cache is None else _step_in_place(*sizes, cache.length)
    if query_norm is not None:
        query = rms_normalization(query, query_norm, epsilon=qk_norm_epsilon)
    if key_norm is not None:
        key = rms_normalization(key, key_norm, epsilon=qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = step.places if places is None else _given_places(places, step)
        cos, sin = rows_at(cos, places), rows_at(sin, places)
        query, key = (
            rotate(x, take(cos, 1, 0, x.shape[2]), take(sin, 1, 0, x.shape[2]), rotary_interleaved)
            for x in (query, key)
        )
    if sliding_window_cache and cache is None:
        if past_key is None or past_value is None or past_key.rank != 4 or local_window_size < 1:
            raise ModelError("sliding_window_cache needs a past of rank 4 and a local_window_size")
        guards().equal(key.shape[2], query.shape[2], "there are {} new keys for {} queries")
        capacity = past_key.shape[2]
        guards().equal(past_value.shape[2], capacity, "the past has {} values, but {} keys")
        window = _in_window(step, capacity, local_window_size)
        step = window.step
        key, value = _after_window(past_key, key, window), _after_window(past_value, value, window)
        present = [_rows_from(x, window.first_kept, window.kept, capacity) for x in (key, value)]
    else:
        present = [_appended(past_key, key, step), _appended(past_value, value, step)]
        key, value = (take(x, 2, 0, step.total) for x in present)

    if sinks is None and smooth_softmax == 1:
        sinks = constant([0] * num_heads, query.dtype)
    scores = capped(scaled_scores(query, key, scale or None), softcap)
    if bias is not None:
        scores = scores + expand(_cut(bias, step.total), scores.shape)
    scores = within(scores, last=step.last_seen if causal else step.ends)
    if windowed := local_window_size >= 0:
        # ONNX Runtime has two kernels, which differ on the window of a query that is padding.
        stops_at_end = causal and (sinks is not None or softcap)
        anchor = step.last_seen if stops_at_end else unsqueeze(step.places, 1, 3)
        scores = within(scores, first=anchor + (1 - local_window_size))
    if sinks is not None:  # A sink is one more score, which has no value.
        sinks = unsqueeze(with_shape(sinks, [num_heads], "head_sink"), 1, 2)
        scores = concat([scores, expand(sinks, (*scores.shape[:3], 1))], 3)
    weights = zero_fully_masked_rows(softmax(scores)) if windowed else softmax(scores)
    return [merge_heads(attend(take(weights, 3, 0, step.total), value)), *present]


@scope.cached
def _given_places(places: Tensor, step: _Step) -> Tensor:
    """`position_ids` as ONNX Runtime reads them: a first prompt counts on from the first one."""
    if places.rank != 2:
        raise ShapeError(f"position_ids must have rank 2, not {places.rank}")
    batch, length = step.places.shape
    guards().ordered(batch * length, places.size, "there are {} positions, but {} position_ids")
    later = dims.is_less(length, step.total)
    flat = reshape(cast(places, INT64), [places.size])
    read = View(flat, (batch, length), lambda at: [(at[0] * length + at[1]) * later])
    return read + positions(read.shape, 1) * scalar(1 - later)


def _operands(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, shared_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    if min(heads, shared_heads) < 1 or (key is None) != (value is None):
        raise ModelError("there must be heads, and either both a key and a value or neither")
    if key is None or value is None:
        packed = split_heads(query, heads + 2 * shared_heads)
        key, value = (take(packed, 1, heads + n * shared_heads, shared_heads) for n in (0, 1))
        return take(packed, 1, 0, heads), key, value
    query = split_heads(query, heads)
    key, (batch, _, length, features) = split_heads(key, shared_heads), query.shape
    # A layer that shares another's cache brings no keys of its own.
    count = length if guards().simplest(key.shape[2]) == guards().simplest(length) else key.shape[2]
    message = "there are {} new keys for {} queries"
    guards().require(dims.is_equal(count, length) + dims.is_equal(count, 0), message, count, length)
    shape = (batch, shared_heads, count, features)
    key = with_shape(key, shape, "the key")
    return query, key, with_shape(split_heads(value, shared_heads), shape, "the value")


def _cut(bias: Tensor, total: Dim) -> Tensor:
    if bias.rank != 4:
        raise ShapeError(f"attention_bias must have rank 4, not {bias.rank}")
    guards().ordered(total, bias.shape[3], "there are {} keys, but attention_bias covers {}")
    return take(bias, 3, 0, total)


def _appended(past: Tensor | None, new: Tensor, step: _Step) -> Tensor:
    """Each item's past, its new positions, and then zeros. A past with room keeps its length."""
    if past is not None and past.rank != 4:
        raise ShapeError(f"a past must have rank 4, not {past.rank}")
    if (cache := open_past(past, 2)) is not None and new.shape[2] == step.places.shape[1]:
        return concat([cast(cache, new.dtype), new], 2)
    room = 0 if past is None else past.shape[2]
    old = take(new, 2, 0, 0) if past is None else past
    old = with_shape(cast(old, new.dtype), replaced(new.shape, 2, room), "the past")
    starts, needed = step.starts, step.longest_past
    if new.shape[2] != step.places.shape[1]:  # With no new positions, the past holds them all.
        shared = dims.is_less(new.shape[2], step.places.shape[1])
        starts = where(scalar(shared) > 0, reshape(step.ends, starts.shape) + 1, starts)
        needed = dims.choose(shared, step.total, needed)
    guards().ordered(needed, room, "seqlens_k needs a past of {}, but it has {}")

    def define(index: Shape) -> Expr:
        since = index[2] - starts.at(index[:1]).lookup
        fresh = new.at(replaced(index, 2, since))
        fresh = expr.guarded(new.shape[2] - since, fresh, expr.constant(0, new.dtype))
        return fresh if room == 0 else expr.guarded(-since, old.at(index), fresh)

    shape = replaced(new.shape, 2, dims.maximum(room, step.total))
    return Computed(new.dtype, shape, define, [old, new, starts])
