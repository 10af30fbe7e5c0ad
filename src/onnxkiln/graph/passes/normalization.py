"""Recognise LayerNormalization, RMSNormalization and Softmax where they are spelled out.

The normalizing itself is fused first, with a scale of ones. A scale and a bias that follow are
then taken in one by one, so that every mixture of them is covered.
"""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import (
    attribute,
    constant,
    made_by,
    operand,
    operands,
    optional,
    scalar,
)
from onnxkiln.graph.operators.reductions import Reduction
from onnxkiln.graph.rewriting.pattern import Match, OpPattern, Pattern, Scalar, Var
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.dims import Shape

_ROOM_FOR_ONES = 2**17


def _deviation(x: Pattern) -> tuple[Pattern, Pattern]:
    """The root of the mean square of x, and its reciprocal."""
    guarded = OpPattern("ReduceMean", x**2 | x * x, name="variance") + Scalar(name="epsilon")
    root = OpPattern("Sqrt", guarded) | guarded**0.5
    return root, OpPattern("Reciprocal", root) | OpPattern("Div", 1, root) | guarded**-0.5


def _normalized(x: Pattern) -> Pattern:
    root, reciprocal = _deviation(x)
    return x / root | x * reciprocal


_X = Var("x")
_MEAN = OpPattern("ReduceMean", _X, name="mean")
_LAYER_NORM = _normalized(_X - _MEAN)
_RMS_NORM = _normalized(_X)
_GAIN = OpPattern("Mul", _deviation(_X - _MEAN)[1], Var("scale"), name="gain")
_KERAS_LAYER_NORM = _X * _GAIN + (Var("bias") - _MEAN * _GAIN)


def _reduced_axes(value: ir.Value, site: Site) -> list[int] | None:
    """Those that the value's maker names, and keeps with size 1."""
    maker = value.producer()
    assert maker is not None
    reduction = site.read(Reduction, maker)
    return sorted(reduction.axes()) if reduction.integers(1) and reduction.keeps_axes() else None


def _fuse(op_type: str, match: Match | None, site: Site) -> Outcome:
    if match is None:
        return None
    x = site[match["x"]]
    if refusal := site.lacks(op_type):
        return refusal
    if x.dtype != ir.DataType.FLOAT:
        return Declined("only float32 is sure to round as it did")
    if x.shape is None:
        return Declined("the rank of its input is not known")
    axes = _reduced_axes(match["variance"], site)
    if not axes or axes != _reduced_axes(match.values.get("mean", match["variance"]), site):
        return Declined("its means do not keep the same axes")
    if axes != list(range(axes[0], x.rank)):
        return Declined("it does not normalize the last axes")
    sizes = [size for size in x.shape[axes[0] :] if isinstance(size, int) and size > 0]
    if len(sizes) < len(axes) or not match.keeps_rank(x):
        return Declined("the size of the normalized axes is not fixed, or a constant adds axes")
    if "scale" in match.values:
        affine = [_fitted(match[name], x.shape, -len(axes), site) for name in ("scale", "bias")]
        if None in affine:
            return Declined("its scale or bias is not along the normalized axes")
    elif 4 * np.prod(sizes, dtype=object) > _ROOM_FOR_ONES:
        return Declined("the normalized axes are too large to store a scale for")
    else:
        affine = [site.constant(np.ones(sizes, np.float32))]
    epsilon = float(scalar(match["epsilon"]))
    fused = site.op(op_type, match["x"], *affine, axis=-len(axes), epsilon=epsilon)
    return Replacement(fused, match.nodes, allowance=_ROOM_FOR_ONES)


@rewrite("Add", "Div", "Mul")
def fuse_layer_norm(node: ir.Node, site: Site) -> Outcome:
    """(x - mean) / sqrt(variance + epsilon) -> LayerNormalization(x)."""
    pattern = _KERAS_LAYER_NORM if node.op_type == "Add" else _LAYER_NORM
    return _fuse("LayerNormalization", pattern.match(node), site)


@rewrite("Div", "Mul")
def fuse_rms_norm(node: ir.Node, site: Site) -> Outcome:
    """x / sqrt(mean(x * x) + epsilon) -> RMSNormalization(x)."""
    return _fuse("RMSNormalization", _RMS_NORM.match(node), site)


def _fitted(value: ir.Value, shape: Shape, axis: int, site: Site) -> ir.Value | None:
    """`value` in exactly the normalized shape, if it varies along no other axis."""
    own, wanted = site[value].dims, shape[axis:]
    if own == wanted:
        return value
    array = constant(value)
    if array is None or len(own) > len(shape) or any(size != 1 for size in own[: -len(wanted)]):
        return None
    trailing = array.reshape(array.shape[-len(wanted) :])
    if not all(isinstance(size, int) for size in wanted) or (
        trailing.size != 1 and trailing.shape != wanted
    ):
        return None
    return site.constant(np.broadcast_to(trailing, wanted).copy())  # type: ignore[arg-type]


def _take_in(op_type: str, node: ir.Node, site: Site) -> Outcome:
    for place in (0, 1):
        norm, other = made_by(node.inputs[place], op_type), operand(node, 1 - place)
        if norm is None or len(norm.outputs) > 1 or optional(norm, 2) or other in norm.outputs:
            continue
        x, scale = operands(norm)
        ones = constant(scale)
        if site[x].dtype != ir.DataType.FLOAT or site[scale].dtype != ir.DataType.FLOAT:
            continue
        if node.op_type == "Mul" and (ones is None or (ones != 1).any()):
            continue
        fitted = _fitted(other, site[x].dims, attribute(norm, "axis", -1), site)
        if fitted is not None:
            affine = (fitted,) if node.op_type == "Mul" else (scale, fitted)
            return Replacement(site.like(norm, x, *affine), [norm], allowance=_ROOM_FOR_ONES)
    return None


@rewrite("Add", "Mul")
def extend_layer_norm(node: ir.Node, site: Site) -> Outcome:
    """LayerNormalization(x, ones) * scale + bias -> LayerNormalization(x, scale, bias)."""
    return _take_in("LayerNormalization", node, site)


@rewrite("Mul")
def extend_rms_norm(node: ir.Node, site: Site) -> Outcome:
    """RMSNormalization(x, ones) * scale -> RMSNormalization(x, scale)."""
    return _take_in("RMSNormalization", node, site)


_SHIFTED = _X - OpPattern("ReduceMax", _X, name="largest")
_WEIGHTS = OpPattern("Exp", _SHIFTED)
_TOTAL = OpPattern("ReduceSum", _WEIGHTS, name="total")
_SOFTMAXES = {
    "Div": ("Softmax", _WEIGHTS / _TOTAL),
    "Sub": ("LogSoftmax", _SHIFTED - OpPattern("Log", _TOTAL)),
}


@rewrite(*_SOFTMAXES)
def fuse_softmax(node: ir.Node, site: Site) -> Outcome:
    """exp(x - max(x)) / sum(exp(x - max(x))) -> Softmax(x), and likewise its logarithm."""
    op_type, pattern = _SOFTMAXES[node.op_type]
    match = pattern.match(node)
    if match is None:
        return None
    x = site[match["x"]]
    if x.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or not x.shape:
        return Declined("its input is not float32 or float64 of a known rank")
    axes = _reduced_axes(match["largest"], site)
    if not axes or len(axes) > 1 or axes != _reduced_axes(match["total"], site):
        return Declined("the maximum and the sum do not keep one and the same axis")
    if site.opset < 13 and axes != [x.rank - 1]:
        return Declined(f"before opset 13, {op_type} works only along the last axes")
    return Replacement(site.op(op_type, match["x"], axis=axes[0]), match.nodes)
