"""The operators on boxes. Their work depends on the boxes themselves, so the host does it."""

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import INT64
from onnxkiln.compiler.tensor.movement import move_axis, reshape, with_shape
from onnxkiln.sizes.guards import ShapeError


@lowers("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> list[Tensor]:
    if scores.rank != 3:
        raise ShapeError("the scores must have rank 3")
    boxes = with_shape(boxes, (scores.shape[0], scores.shape[2], 4), "the boxes")
    limits = [None if x is None else reshape(x, ()) for x in (most, most_overlap, least_score)]
    return host(
        "detection.suppress",
        [boxes, scores, *limits],
        [(INT64, ["selected", 3])],
        centred=bool(center_point_box),
    )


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
    (pooled,) = host(
        "detection.align_regions",
        [move_axis(of_kind(x, "f"), 1, -1), with_shape(regions, (count, 4), "the regions"), images],
        [(x.dtype, [count, output_height, output_width, x.shape[1]])],
        bins=[output_height, output_width],
        samples=sampling_ratio,
        scale=spatial_scale,
        half_pixel=transform == "half_pixel",
        average=mode == "avg",
    )
    return move_axis(pooled, -1, 1)
