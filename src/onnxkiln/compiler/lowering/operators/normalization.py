"""Softmax and the normalizations."""

from onnxkiln.compiler.lowering.fused_attention import note_softmax
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.maths import exp, mean, reduce, sqrt
from onnxkiln.compiler.tensor.movement import expand, reshape
from onnxkiln.graph import dims
from onnxkiln.graph.shape_rules import normalize_axis


@lowers("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axes = [normalize_axis(axis, x.rank)]
    weights = exp(x - reduce("max", x, axes))
    result = weights * (1 / reduce("add", weights, axes))
    if axes == [x.rank - 1]:
        note_softmax(result, x)
    return result


@lowers("Softmax")
def softmax_of_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    return reshape(softmax(reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])), x.shape)


@lowers("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    centre = mean(x, axes)
    centred = x - centre
    inverse = 1 / sqrt(mean(centred * centred, axes) + epsilon)
    result = centred * inverse * expand(scale, x.shape)
    return [result if bias is None else result + expand(bias, x.shape), centre, inverse]
