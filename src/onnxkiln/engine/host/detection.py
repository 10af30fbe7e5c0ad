"""NonMaxSuppression and RoiAlign."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxkiln.base.specs import Array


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
    eligible = np.ones(scores.shape, bool) if least_score is None else scores > least_score
    selected = []
    for image, label in np.argwhere(eligible.any(axis=2)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _survivors(lows[image, ranked].T, highs[image, ranked].T, overlap, limit)
        selected += [(image, label, ranked[rank]) for rank in kept]
    return np.array(selected, np.int64).reshape(-1, 3)


def _survivors(lows: Array, highs: Array, most_overlap: Array | float, limit: int) -> Iterator[int]:
    """Boxes are columns, best first."""
    areas = (highs - lows).prod(axis=0)
    left = np.arange(len(areas))
    while len(left) and limit > 0:
        best, left, limit = left[0], left[1:], limit - 1
        yield int(best)
        start = np.maximum(lows[:, left], lows[:, best, None])
        end = np.minimum(highs[:, left], highs[:, best, None])
        shared = np.maximum(end - start, 0).prod(axis=0)
        left = left[~(shared / (areas[best] + areas[left] - shared) > most_overlap)]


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
