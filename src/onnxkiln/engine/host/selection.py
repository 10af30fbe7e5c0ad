"""Running totals, sorting, and picking elements by their values."""

import numpy as np

from onnxkiln.base.specs import Array

# With more elements than this, finding each row's threshold first is quicker than sorting them all.
_MOST_SORTED = 512


def accumulate(x: Array, axis: Array, *, op: str, exclusive: int, reverse: int) -> Array:
    function, result = getattr(np, op), np.empty_like(x)
    source, target = (a.swapaxes(int(axis), 0)[:: -1 if reverse else 1] for a in (x, result))
    if exclusive:
        target[:1] = function.identity
        source, target = source[:-1], target[1:]
    function.accumulate(source, axis=0, dtype=x.dtype, out=target)
    return result


def non_zero(x: Array) -> Array:
    return np.array(np.atleast_1d(x).nonzero(), np.int64)


def compress(x: Array, condition: Array, *, axis: int) -> Array:
    return x.compress(condition[: x.shape[axis]], axis)


def unique(x: Array, *, axis: int, ascending: int) -> tuple[Array, ...]:
    _, firsts, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    if not ascending:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return x.take(firsts, axis), firsts, inverse.reshape(-1), counts


def top_k(x: Array, k: Array, *, axis: int, largest: int) -> tuple[Array, Array]:
    """NaN is above every number. Among equal elements, the one with the lower index comes first."""
    count, keys = k.item(), x.swapaxes(axis, -1)
    if largest and x.dtype.kind == "f" and np.isnan(keys).any():
        keys = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)
    if largest:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    candidates = _least(keys, count) if keys.size > _MOST_SORTED else None
    if candidates is None:
        order = keys.argsort(kind="stable")[..., :count]
    else:
        ranks = np.take_along_axis(keys, candidates, -1).argsort(kind="stable")
        order = np.take_along_axis(candidates, ranks, -1)
    order = order.swapaxes(axis, -1)
    return np.take_along_axis(x, order, axis), order


def _least(keys: Array, count: int) -> Array | None:
    """The positions of the least keys of each row, in order. None if NaN is among them."""
    threshold = np.partition(keys, count - 1)[..., count - 1, None]
    if not count or np.isnan(threshold).any():
        return None
    chosen = keys <= threshold
    if np.count_nonzero(chosen) > threshold.size * count:
        below, tied = keys < threshold, keys == threshold
        chosen = below | (tied & (tied.cumsum(-1) <= count - below.sum(-1, keepdims=True)))
    positions: Array = np.flatnonzero(chosen) % keys.shape[-1]
    return positions.reshape(*keys.shape[:-1], count)
