"""Resize and Upsample, one axis after another.

Sizes and coordinates are computed in float32, in ONNX Runtime's order of operations, since the
last bit decides which element is the nearest.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Computed, Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, INT64, Expr, Op
from onnxkiln.compiler.tensor.maths import (
    Reduction,
    cast,
    clip,
    equal,
    floor,
    maximum,
    minimum,
    positions,
    reduce,
    scalar,
    where,
)
from onnxkiln.compiler.tensor.movement import remap, replaced, reshape, take, unsqueeze
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size, sizes
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

# A coordinate this close to a half counts as one.
_TIE = 1e-6

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": floor,
    "ceil": lambda at: -floor(-at),
    "round_prefer_floor": lambda at: floor(at) + cast(at - floor(at) > 0.5 + _TIE, FLOAT32),
    "round_prefer_ceil": lambda at: floor(at) + cast(at - floor(at) >= 0.5 - _TIE, FLOAT32),
}
# Before opset 11, the nearest element is the one below when enlarging and the one above otherwise.
_BY_DIRECTION = "by direction"

# With a whole scale, these coordinates and roundings just repeat each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", _BY_DIRECTION),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (centred, rounding)
        for centred in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
_TRANSFORMS = {transform for transform, _ in _REPEATING} | {"align_corners", "tf_crop_and_resize"}


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Dim
    new: Dim
    scale: Tensor
    whole_scale: int | None = None  # If it is known to be a whole number.


@dataclass(frozen=True)
class _Method:
    mode: str
    transform: str = "asymmetric"
    rounding: str = _BY_DIRECTION
    antialias: bool = False
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    extrapolation: float = 0.0


@lowers("Upsample", since=7)
def upsample(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return resize_asymmetrically(x, constant(scales, FLOAT32), mode=mode)


@lowers("Upsample", since=9)
@lowers("Resize", since=10)
def resize_asymmetrically(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return _resized(x, _by_scales(x, range(x.rank), scales), _Method(mode), None)


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = coordinate_transformation_mode
    if transform not in _TRANSFORMS or nearest_mode not in _ROUNDINGS:
        raise ModelError(f"{transform!r} coordinates rounded by {nearest_mode!r} are not valid")
    roi, scales, lengths = (
        t if t is not None and t.size != 0 else None for t in (roi, scales, lengths)
    )
    chosen = normalize_axes(range(x.rank) if axes is None else axes, x.rank)
    if scales is not None and lengths is None:
        # ONNX aligns the corner of the unrounded size, and the runtimes that of the rounded one.
        if transform == "align_corners" and not scales.fixed:
            raise UnsupportedError("align_corners needs sizes, or scales that are constant")
        resized = _by_scales(x, chosen, scales)
    elif lengths is not None and scales is None:
        resized = _by_sizes(x, chosen, sizes(lengths), keep_aspect_ratio_policy)
    else:
        raise ModelError("exactly one of scales and sizes must be given")
    method = _Method(
        mode,
        transform,
        nearest_mode,
        bool(antialias),
        cubic_coeff_a,
        bool(exclude_outside),
        extrapolation_value,
    )
    return _resized(x, resized, method, roi)


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[_Axis]:
    def scaled(number: int, scale: Tensor) -> _Axis:
        old = x.shape[number]
        guards().require(size((scale > 0) & (scale < np.inf)), "a scale must be above 0 and finite")
        ratio = _ratio(value(scale).item()) if scale.fixed else None
        if ratio is None:
            new = size(cast(scale * scalar(old, FLOAT32), INT64))
            return _Axis(number, old, dims.maximum(new, 0), scale)
        whole = ratio.numerator if ratio.denominator == 1 else None
        return _Axis(number, old, old * ratio.numerator // ratio.denominator, scale, whole)

    return list(map(scaled, axes, _elements(scales, len(axes))))


def _ratio(scale: float) -> Fraction | None:
    """A simple fraction that gives the sizes which `scale` gives, so that they stay formulas.

    A scale that was rounded down from a fraction has none: it may fall short of a whole size.
    """
    ratio = Fraction(scale).limit_denominator(1024)
    return ratio if ratio <= scale and np.float32(ratio) == scale else None


def _by_sizes(x: Tensor, axes: Sequence[int], wanted: Shape, policy: str) -> list[_Axis]:
    if len(wanted) != len(axes):
        raise ShapeError(f"{len(axes)} axes cannot take {len(wanted)} sizes")
    stretched = []
    for number, new in zip(axes, wanted, strict=True):
        guards().ordered(0, new, "a size of {1} is not valid")
        old, new = x.shape[number], dims.maximum(new, 0)
        factor, rest = dims.long_divide(new, old) if old != 0 else (1, new)
        whole = factor if isinstance(factor, int) and factor > 0 and rest == 0 else None
        stretched.append(
            _Axis(number, old, new, scalar(new, FLOAT32) / scalar(old, FLOAT32), whole)
        )
    if policy == "stretch":
        return stretched
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"keep_aspect_ratio_policy {policy!r} is not valid")
    pick = minimum if policy == "not_larger" else maximum
    scale = functools.reduce(pick, (axis.scale for axis in stretched))

    def kept(axis: _Axis) -> _Axis:
        new = size(cast(scale * scalar(axis.old, FLOAT32) + 0.5, INT64))
        return _Axis(axis.number, axis.old, dims.maximum(new, 0), scale)

    return list(map(kept, stretched))


def _elements(numbers: Tensor, count: int) -> list[Tensor]:
    numbers = reshape(cast(numbers, FLOAT32), [count])
    return [reshape(take(numbers, 0, at, 1), ()) for at in range(count)]


def _resized(x: Tensor, axes: Sequence[_Axis], method: _Method, roi: Tensor | None) -> Tensor:
    if method.mode not in ("nearest", "linear", "cubic"):
        raise ModelError(f"mode {method.mode!r} is not valid")
    if method.mode != "nearest" and x.dtype.kind != "f":
        raise UnsupportedError(f"{method.mode} interpolation of {x.dtype} is not supported")
    crops = method.transform == "tf_crop_and_resize"
    if crops and roi is None:
        raise ModelError("tf_crop_and_resize needs a region")
    region = _elements(roi, 2 * len(axes)) if crops and roi is not None else []
    repeats = method.mode == "nearest" and (method.transform, method.rounding) in _REPEATING
    beyond = []
    for n, axis in sorted(enumerate(axes), key=lambda pair: _turn(pair[1], x)):
        usable = axis.old + dims.is_equal(axis.new, 0)
        guards().require(usable, "an empty axis cannot be resized to {}", axis.new)
        if axis.whole_scale == 1:
            continue
        if axis.whole_scale and repeats:
            x = _repeated(x, axis.number, axis.whole_scale)
            continue
        at = _coordinates(axis, method.transform, region[n :: len(axes)])
        x = (_nearest if method.mode == "nearest" else _interpolated)(x, axis, at, method)
        if crops:
            beyond.append(_along((at < 0) | (at > scalar(axis.old - 1, FLOAT32)), axis, x.rank))
    return where(functools.reduce(operator.or_, beyond), method.extrapolation, x) if beyond else x


def _turn(axis: _Axis, x: Tensor) -> int:
    """Steps along slow axes read whole lines, so they take the turns when the tensor is largest."""
    speed = x.order.index(axis.number)
    return speed if layout.typical(axis.new) < layout.typical(axis.old) else 2 * x.rank - speed


def _repeated(x: Tensor, axis: int, times: int) -> Tensor:
    return remap(x, axis, x.shape[axis] * times, lambda position: position // times)


def _along(line: Tensor, axis: _Axis, rank: int) -> Tensor:
    return reshape(line, replaced([1] * rank, axis.number, axis.new))


def _coordinates(axis: _Axis, transform: str, region: Sequence[Tensor]) -> Tensor:
    """Where each new element lies among the old ones."""
    at, scale = cast(positions([axis.new], 0), FLOAT32), axis.scale
    old, new = scalar(axis.old, FLOAT32), scalar(axis.new, FLOAT32)
    centred = (at + 0.5) / scale - 0.5
    match transform:
        case "asymmetric":
            moved = at / scale
        case "half_pixel":
            moved = centred
        case "half_pixel_symmetric":
            shift = cast(old / 2 * (1 - new / (scale * old)), FLOAT64)
            moved = cast(shift + cast(at + 0.5, FLOAT64) / cast(scale, FLOAT64) - 0.5, FLOAT32)
        case "pytorch_half_pixel":
            moved = where(new > 1, centred, 0)
        case "tf_half_pixel_for_nn":
            moved = (at + 0.5) / scale
        case "align_corners":
            moved = where(new > 1, at * (old - 1) / (new - 1), 0)
        case _:
            start, end = region
            spread = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
            moved = where(new > 1, spread, 0.5 * (start + end) * (old - 1))
    return where(equal(scale, 1), at, moved)


def _clamped(at: Tensor, axis: _Axis) -> Tensor:
    """Whole coordinates as indices. Clamping comes last, so that even NaN gives one in range."""
    return clip(cast(at, INT64), 0, scalar(axis.old - 1))


def _picked(x: Tensor, axis: _Axis, at: Tensor) -> Tensor:
    indices = _clamped(at, axis)

    def define(index: Shape) -> Expr:
        return x.at(replaced(index, axis.number, indices.at([index[axis.number]]).lookup))

    shape = replaced(x.shape, axis.number, axis.new)
    return Computed(x.dtype, shape, define, [x, indices], x.order)


def _nearest(x: Tensor, axis: _Axis, at: Tensor, method: _Method) -> Tensor:
    if method.rounding == _BY_DIRECTION:
        return _picked(x, axis, where(axis.scale < 1, _ROUNDINGS["ceil"](at), floor(at)))
    return _picked(x, axis, _ROUNDINGS[method.rounding](at))


def _interpolated(x: Tensor, axis: _Axis, at: Tensor, method: _Method) -> Tensor:
    """Blend the neighbours within reach. Antialiasing widens that reach when shrinking."""
    radius = 1 if method.mode == "linear" else 2
    squeeze = minimum(axis.scale, 1) if method.antialias else constant(1, FLOAT32)
    reach = dims.clamp(size(cast(-floor(-radius / squeeze), INT64)), 1, radius * axis.old + 2)
    taps = 2 * reach
    at = unsqueeze(at, 1)
    neighbours = floor(at) + cast(positions([taps], 0) - scalar(reach - 1), FLOAT32)
    weights = _filter(abs(neighbours - at) * squeeze, method)
    if method.exclude_outside:
        weights = where((neighbours >= 0) & (neighbours < scalar(axis.old, FLOAT32)), weights, 0)
    if method.antialias or method.exclude_outside:
        weights = weights / reduce(Op.ADD, weights, [1])
    indices, weights = _clamped(neighbours, axis), cast(weights, x.dtype)

    def term(index: Shape, tap: Shape) -> Expr:
        entry = (index[axis.number], *tap)
        neighbour = x.at(replaced(index, axis.number, indices.at(entry).lookup))
        return expr.apply(Op.MUL, neighbour, weights.at(entry))

    shape, sources = replaced(x.shape, axis.number, axis.new), [x, indices, weights]
    if not isinstance(taps, int) or taps > 4:
        return Reduction(Op.ADD, x.dtype, shape, (taps,), term, sources, x.order)

    def unrolled(index: Shape) -> Expr:
        terms = (term(index, (tap,)) for tap in range(taps))
        return functools.reduce(functools.partial(expr.apply, Op.ADD), terms)

    return Computed(x.dtype, shape, unrolled, sources, x.order)


def _filter(distance: Tensor, method: _Method) -> Tensor:
    if method.mode == "linear":
        return maximum(1 - distance, 0)
    return cubic_weight(distance, method.cubic_coefficient)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))
