"""Slices, gathers and scatters."""

from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.expr import Expr
from onnxkiln.compiler.tensor.movement import checked_index, static, take
from onnxkiln.compiler.tensor.sizes import sizes
from onnxkiln.graph.dims import Shape
from onnxkiln.graph.shape_rules import normalize_axes, normalize_axis, sliced


@lowers("Slice", since=10)
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts = sizes(starts)
    chosen = normalize_axes(range(len(firsts)) if axes is None else static(sizes(axes)), x.rank)
    strides = [1] * len(firsts) if steps is None else sizes(steps)
    for axis, start, end, step in zip(chosen, firsts, sizes(ends), strides, strict=True):
        x = take(x, axis, *sliced(x.shape[axis], start, end, step), step)
    return x


@lowers("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    position, end = checked_index(indices, x.shape[axis]), axis + indices.rank

    def define(index: Shape) -> Expr:
        return x.at([*index[:axis], position(index[axis:end]), *index[end:]])

    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Computed(x.dtype, shape, define, [x, indices])
