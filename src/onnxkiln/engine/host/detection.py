"""NonMaxSuppression and RoiAlign."""

import math
from collections.abc import Sequence

import numpy as np

from onnxkiln.base.specs import Array

# How many boxes are compared with one another at once.
_BLOCK = 128


def suppress(
    boxes: Array,
    scores: Array,
    most: Array | None,
    most_overlap: Array | None,
    least_score: Array | None,
    *,
    centred: bool,
) -> Array:
    """The image, class and number of each box that overlaps no better one too much."""
    limit, overlap = 0 if most is None else int(most), 0 if most_overlap is None else most_overlap
    if not 0 <= overlap <= 1:
        raise ValueError(f"the overlap threshold is {overlap}, and must be between 0 and 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    corners = np.concatenate([lows, highs], axis=-1)
    eligible = np.ones(scores.shape, bool) if least_score is None else scores > least_score
    selected = []
    for image, label in np.argwhere(eligible.any(axis=2)).tolist():
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _survivors(corners[image], ranked, overlap, max(limit, 0))
        selected += [(image, label, box) for box in kept.tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _survivors(corners: Array, ranked: Array, most_overlap: Array | float, limit: int) -> Array:
    """Go through the boxes from the best, a block at a time, until enough are kept."""
    kept = ranked[:0]
    for start in range(0, len(ranked), _BLOCK):
        if len(kept) >= limit:
            break
        block = ranked[start : start + _BLOCK]
        if len(kept):
            block = block[~(_overlaps(corners[kept], corners[block]) > most_overlap).any(axis=0)]
        beats = np.triu(_overlaps(corners[block], corners[block]) > most_overlap, 1)
        beaten = np.zeros(len(block), bool)
        for box in np.flatnonzero(beats.any(axis=1)):
            if not beaten[box]:
                beaten |= beats[box]
        kept = np.concatenate([kept, block[~beaten]])
    return kept[:limit]


def _overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, for each of the first boxes with each of the second."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None, :]
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    area_a, area_b = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = sides[0] * sides[1]
    return np.asarray(shared / (area_a + area_b - shared))


def align_regions(
    x: Array,
    regions: Array,
    images: Array,
    *,
    bins: Sequence[int],
    samples: int,
    scale: float,
    half_pixel: bool,
    average: bool,
) -> Array:
    """Pool each region of a channels-last image into `bins`."""
    if len(images) and not 0 <= images.min() <= images.max() < len(x):
        raise ValueError(f"a region belongs to none of the {len(x)} images")
    if not np.isfinite(regions).all():
        raise ValueError("a region is not finite")
    corners = regions[:, [1, 0, 3, 2]] * scale - (0.5 if half_pixel else 0)
    extents = corners[:, 2:] - corners[:, :2]
    extents = extents if half_pixel else np.maximum(extents, 1)
    pooled = np.zeros((len(regions), *bins, x.shape[-1]), x.dtype)
    for number, image in enumerate(images):
        (rows, row_weights), (columns, column_weights) = (
            _taps(corners[number, n], extents[number, n], bins[n], samples, x.shape[1 + n])
            for n in (0, 1)
        )
        if not (rows.size and columns.size):
            continue
        # [bin row, bin column, tap row, tap column, channel]
        values = x[image][rows[:, None, :, None], columns[None, :, None, :]]
        weights = row_weights[:, None, :, None] * column_weights[None, :, None, :]
        if average:
            count = rows.shape[1] * columns.shape[1] // 4
            pooled[number] = np.einsum("hwijc,hwij->hwc", values, weights) / count
        else:
            pooled[number] = (values * weights[..., None]).max(axis=(2, 3))
    return pooled


def _taps(start: Array, extent: Array, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """For each bin along an axis, the two pixels around each of its samples, and their weights."""
    step = extent / bins
    count = samples or max(math.ceil(step), 0)
    if count > max(samples, 1024 * size):
        raise ValueError("a region is far larger than its image")
    numbers = np.arange(max(bins, count), dtype=step.dtype)
    at = start + numbers[:bins, None] * step + (numbers[:count] + 0.5) * step / count
    near = (at >= -1) & (at <= size)
    at = np.clip(at, 0, size - 1)
    below = np.floor(at)
    pixels = np.hstack([below, np.minimum(below + 1, size - 1)]).astype(np.int64)
    return pixels, np.hstack([near * (1 - (at - below)), near * (at - below)])
