"""The operators on boxes."""

import math

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.operators.selection import non_zero
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.core import Tensor, View, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, INT64, Op
from onnxkiln.compiler.tensor.maths import cast, maximum, positions, reduce, scalar
from onnxkiln.compiler.tensor.movement import (
    checked_index,
    concat,
    copy,
    move_axis,
    remap,
    reshape,
    take,
    with_shape,
)
from onnxkiln.compiler.tensor.routines import PooledRegions, Survivors
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError

# A bin is sampled at every pixel that it spans, inside its image or not.
_MOST_IMAGES_A_BIN = 1024


@lowers("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if scores.rank != 3:
        raise ShapeError("the scores must have rank 3")
    boxes = with_shape(boxes, (scores.shape[0], scores.shape[2], 4), "the boxes")
    overlap = constant(0, FLOAT32) if most_overlap is None else reshape(most_overlap, ())
    _require((overlap >= 0) & (overlap <= 1), "the overlap threshold must be between 0 and 1")
    limits = [overlap] if least_score is None else [overlap, reshape(least_score, ())]
    images, classes, count = scores.shape
    room = dims.minimum(dims.maximum(0 if most is None else size(most), 0), count)
    boxes, scores, *limits = (cast(of_kind(x, "f"), FLOAT32) for x in (boxes, scores, *limits))
    survivors = Survivors(boxes, scores, limits, room, bool(center_point_box))
    rows = reshape(take(survivors, 0, 0, survivors.result_words), (images, classes, 1 + room))
    kept = take(rows, 2, 1, room)
    places = non_zero(positions(kept.shape, 2) < take(rows, 2, 0, 1))
    along = [checked_index(places, extent) for extent in kept.shape]
    numbers = View(
        kept,
        (1, places.shape[1]),
        lambda index: [place((axis, index[1])) for axis, place in enumerate(along)],
    )
    return move_axis(concat([take(places, 0, 0, 2), numbers], 0), 0, 1)


def _require(test: Tensor, message: str, *details: Dim) -> None:
    """Refuse a run in which any element of `test` is false."""
    failures = cast(~test, INT32)
    failures = reduce(Op.ADD, failures, range(test.rank)) if test.rank else failures
    guards().require(dims.is_equal(size(failures), 0), message, *details)


@lowers("RoiAlign", since=10)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    usual = "half_pixel" if opset >= 16 else "output_half_pixel"
    transform = coordinate_transformation_mode or usual
    if mode not in ("avg", "max") or transform not in ("half_pixel", "output_half_pixel"):
        raise ModelError(f"mode {mode!r} with {transform!r} coordinates is not valid")
    if (x.rank, images.rank) != (4, 1) or min(output_height, output_width, sampling_ratio + 1) < 1:
        raise ShapeError("the ranks of the inputs or the sizes in the attributes are not valid")
    (count,) = of_kind(images, "i").shape
    # ONNX gives x before y.
    ends = remap(with_shape(regions, (count, 4), "the regions"), 1, 4, lambda n: n + 1 - n % 2 * 2)
    ends = cast(of_kind(ends, "f"), x.dtype) * spatial_scale - 0.5 * (transform == "half_pixel")
    starts = take(ends, 1, 0, 2)
    extents = take(ends, 1, 2, 2) - starts
    extents = extents if transform == "half_pixel" else maximum(extents, 1)
    corners = concat([starts, extents], 1)
    bins = output_height, output_width
    longest = scalar(dims.maximum(*x.shape[2:]) * _MOST_IMAGES_A_BIN * max(bins), x.dtype)
    is_sane = abs(corners) < math.inf
    is_sane = is_sane if sampling_ratio else is_sane & (corners <= longest)
    _require(is_sane, "a region is not finite, or is far larger than its image")
    has_pixels = dims.is_less(0, x.shape[2] * x.shape[3]) + dims.is_equal(count, 0)
    guards().require(has_pixels, "an empty image has no regions")
    images = copy(cast(images, INT64))
    _require(
        (images >= 0) & (images < scalar(x.shape[0])),
        "a region belongs to none of the {} images",
        x.shape[0],
    )
    pooled = PooledRegions(
        move_axis(of_kind(x, "f"), 1, -1),
        corners,
        images,
        bins,
        sampling_ratio,
        mode == "avg",
    )
    return move_axis(pooled, -1, 1)
