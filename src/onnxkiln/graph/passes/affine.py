"""Let a convolution or a product take in the scales, shifts and transposes around it."""

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph.nodes import attribute, constant, made_by, operand, optional, producer
from onnxkiln.graph.operators.movement import Transpose
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Site, rewrite

_CONVOLUTIONS = ("Conv", "ConvTranspose")


def are_round_numbers(weights: Array) -> bool:
    """Whether weights are whole, or whole steps of 1/256 of their range, as those that count are.

    Their sums over a mask are exact in any order, and a model may compare or truncate them.
    """
    steps = np.ldexp(weights, max(8 - np.frexp(abs(weights).max())[1], 0))
    return bool((steps == np.rint(steps)).all())


def _channels(linear: ir.Node, weight: Array) -> int:
    if linear.op_type == "ConvTranspose":
        return int(weight.shape[1] * attribute(linear, "group", 1))
    return int(
        weight.shape[1 if linear.op_type == "Gemm" and not attribute(linear, "transB") else 0]
    )


def _scaled(linear: ir.Node, weight: Array, scale: Array) -> Array:
    if linear.op_type == "Gemm" and not attribute(linear, "transB"):
        return weight * scale
    if linear.op_type == "ConvTranspose":  # Its weight is [groups * inputs, outputs, ...].
        groups = attribute(linear, "group", 1)
        grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))


def _weight(linear: ir.Node) -> Array | None:
    weight = constant(linear.inputs[1])
    if weight is None or weight.ndim < 2 or not weight.size:
        return None
    groups = attribute(linear, "group", 1)
    return weight if groups > 0 and weight.shape[0] % groups == 0 else None


def _fold(linear: ir.Node, weight: Array, scale: Array | None, shift: Array, site: Site) -> Outcome:
    """linear * scale + shift, both of them float64 and one for each channel."""
    given = optional(linear, 2)
    bias = np.zeros_like(shift) if given is None else constant(given)
    if bias is None or bias.shape != shift.shape:
        return Declined("the bias is not a constant for each channel")
    if weight.dtype not in (np.float32, np.float64):
        return Declined(f"the weights would be rounded again in {weight.dtype}")
    with np.errstate(all="ignore"):
        bias = bias * np.float64(attribute(linear, "beta", 1))
        bias = (bias * (1 if scale is None else scale) + shift).astype(weight.dtype)
        scaled = weight if scale is None else _scaled(linear, weight, scale).astype(weight.dtype)
    if not (np.isfinite(bias).all() and np.isfinite(scaled).all()):
        return Declined("the new weights would not be finite")
    if are_round_numbers(weight) and not are_round_numbers(scaled):
        return Declined("the weights are round numbers, whose exact sums the scale would spoil")
    weights = linear.inputs[1] if scale is None else site.constant(scaled)
    biases = site.constant(bias) if bias.any() or linear.op_type == "Gemm" else None
    return Replacement(site.like(linear, linear.inputs[0], weights, biases, beta=None), [linear])


@rewrite("BatchNormalization")
def fold_batch_norm(node: ir.Node, site: Site) -> Outcome:
    """BatchNormalization(Conv(x, w, b)) -> Conv(x, w', b')."""
    linear = producer(node, 0, *_CONVOLUTIONS, "Gemm")
    if linear is None or (linear.op_type == "Gemm" and site[linear.outputs[0]].rank != 2):
        return None
    if attribute(node, "training_mode") or len(node.outputs) > 1:
        return Declined("it is training, and so takes its statistics from the batch")
    weight, arrays = _weight(linear), [constant(value) for value in node.inputs[1:]]
    wanted = None if weight is None else (_channels(linear, weight),)
    vectors = [a.astype(np.float64) for a in arrays if a is not None and a.shape == wanted]
    if weight is None or len(vectors) < 4:
        return Declined("the weights and statistics are not all constants for each channel")
    gain, shift, mean, variance = vectors
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return _fold(linear, weight, scale, shift - mean * scale, site)


@rewrite("Add", "Div", "Mul", "Sub")
def fold_scale_or_shift(node: ir.Node, site: Site) -> Outcome:
    """Conv(x, w, b) * c -> Conv(x, w * c, b * c), and likewise for / + and -."""
    place = 0 if made_by(node.inputs[0], *_CONVOLUTIONS) or node.op_type == "Div" else 1
    conv, array = producer(node, place, *_CONVOLUTIONS), constant(operand(node, 1 - place))
    weight = None if conv is None or array is None else _weight(conv)
    if conv is None or array is None or weight is None:
        return None
    shape, channels = (1,) * (weight.ndim - array.ndim) + array.shape, _channels(conv, weight)
    if len(shape) > weight.ndim or shape[1] not in (1, channels) or array.size != shape[1]:
        return None
    vector = np.broadcast_to(array.reshape(-1), channels).astype(np.float64)
    if node.op_type == "Add":
        return _fold(conv, weight, None, vector, site)
    if node.op_type == "Sub" and place == 0:
        return _fold(conv, weight, None, -vector, site)
    if node.op_type == "Sub":
        return _fold(conv, weight, -np.ones(channels), vector, site)
    with np.errstate(all="ignore"):
        scale = vector if node.op_type == "Mul" else 1 / vector
    return _fold(conv, weight, scale, np.zeros(channels), site)


def _is_matrix_product(node: ir.Node, site: Site) -> bool:
    a, b = site[node.inputs[0]], site[node.inputs[1]]
    return a.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and a.rank == b.rank == 2


@rewrite("Add")
def fuse_bias(node: ir.Node, site: Site) -> Outcome:
    """MatMul(a, b) + c -> Gemm(a, b, c), if c does not broadcast the product."""
    for place in (0, 1):
        product, bias = producer(node, place, "MatMul", "Gemm"), operand(node, 1 - place)
        if product is None or optional(product, 2) or bias is product.outputs[0]:
            continue
        if not _is_matrix_product(product, site) or site[bias].rank > 2:
            continue
        sizes = zip(site[bias].dims[::-1], site[product.outputs[0]].dims[::-1], strict=False)
        if all(size in (1, whole) for size, whole in sizes):
            settings = {**product.attributes, "beta": None}
            return Replacement(site.op("Gemm", *product.inputs[:2], bias, **settings), [product])
    return None


@rewrite("Gemm", "MatMul")
def fuse_transpose(node: ir.Node, site: Site) -> Outcome:
    """MatMul(Transpose(a), b) -> Gemm(a, b, transA=1)."""
    if node.op_type == "MatMul" and site.opset < 11:  # Until then, Gemm needs a bias.
        return None
    for place, flag in enumerate(("transA", "transB")):
        transpose = producer(node, place, "Transpose")
        swaps = transpose is not None and site.read(Transpose, transpose).order() == [1, 0]
        if transpose and swaps and _is_matrix_product(node, site):
            inputs = list(node.inputs)
            inputs[place] = transpose.inputs[0]
            settings = {**node.attributes, flag: int(not attribute(node, flag))}
            return Replacement(site.op("Gemm", *inputs, **settings))
    return None
