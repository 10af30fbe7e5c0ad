"""Pad and CenterCropPad."""

from collections.abc import Callable, Sequence

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.axes import spread
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.expr import Expr
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.movement import inside, pad, replaced, take
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import sizes
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

Widths = Sequence[tuple[Dim, Dim]]


def _reflected(position: Dim, size: Dim) -> Dim:
    period = dims.maximum(2 * size - 2, 1)
    return dims.minimum(position % period, period - position % period)


# Which element of an axis stands in for a position outside it.
_BORDERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "edge": lambda position, size: dims.clamp(position, 0, size - 1),
    "reflect": _reflected,
    "wrap": lambda position, size: position % dims.maximum(size, 1),
}


@lowers("Pad", since=2)
def pad_(
    x: Tensor,
    pads: Tensor,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    opset: int = 11,
) -> Tensor:
    if fill is not None and opset < 11:  # Then it is a float32 attribute.
        fill = cast(fill, x.dtype)
    if fill is not None and fill.dtype != x.dtype:
        raise ModelError(f"{x.dtype} cannot be padded with {fill.dtype}")
    chosen = tuple(range(x.rank)) if axes is None else sizes(axes)
    filler = 0 if fill is None or fill.size == 0 else fill
    return _padded(x, _widths(sizes(pads), chosen, x.rank), mode, filler)


def _widths(pads: Shape, axes: Shape, rank: int) -> Widths:
    """What comes before and after every axis, given that for `axes`, which may depend on data."""
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    halves = pads[: len(axes)], pads[len(axes) :]
    return list(zip(*(spread(axes, half, [0] * rank) for half in halves), strict=True))


def _padded(x: Tensor, widths: Widths, mode: str, fill: Tensor | float) -> Tensor:
    if mode == "constant":
        return pad(x, widths, fill)
    if mode not in _BORDERS:
        raise ModelError(f"mode {mode!r} is not valid")
    for axis, (before, after) in enumerate(widths):
        kept = x.shape[axis] + dims.minimum(before, 0) + dims.minimum(after, 0)
        guards().ordered(0, kept, "padding leaves an axis of size {1}")
        x = take(x, axis, dims.maximum(-before, 0), dims.maximum(kept, 0))
    return _continued(x, [(dims.maximum(a, 0), dims.maximum(b, 0)) for a, b in widths], mode)


def _continued(x: Tensor, widths: Widths, mode: str) -> Tensor:
    """Pad `x` with its own elements. Only the ends of a line are not read as whole vectors."""
    grown = [axis for axis, width in enumerate(widths) if width != (0, 0)]
    for axis in grown:
        possible = x.shape[axis] + dims.is_equal(sum(widths[axis]), 0)
        guards().require(possible, f"an empty axis cannot be padded in mode {mode}")

    def define(index: Shape) -> Expr:
        direct = [position - before for position, (before, _) in zip(index, widths, strict=True)]
        border = list(direct)
        for axis in grown:
            border[axis] = _BORDERS[mode](direct[axis], x.shape[axis])
        if not x.rank or (line := x.order[-1]) not in grown:
            return x.at(border)
        position, size = direct[line], x.shape[line]
        before, after = widths[line]
        outside = x.at(border)
        if mode == "reflect" and dims.at_most(dims.maximum(before, after), size - 1):
            mirrored = (
                x.at(replaced(border, line, at)) for at in (-position, 2 * size - 2 - position)
            )
            outside = expr.guarded(-position, *mirrored)
        return expr.guarded(inside(position, size), x.at(replaced(border, line, position)), outside)

    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return Computed(x.dtype, shape, define, [x], x.order)


@lowers("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen, wanted = normalize_axes(range(x.rank) if axes is None else axes, x.rank), sizes(shape)
    if len(chosen) != len(wanted):
        raise ShapeError(f"{len(chosen)} axes cannot take {len(wanted)} sizes")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(chosen, wanted, strict=True):
        growth = size - x.shape[axis]
        before = dims.choose(growth, growth // 2, -(-growth // 2))
        widths[axis] = before, growth - before
    return pad(x, widths)
