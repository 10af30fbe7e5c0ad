"""Remove nodes that do nothing, or whose work a neighbour does anyway."""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import (
    attribute,
    attributes,
    constant,
    made_by,
    operand,
    operands,
    producer,
)
from onnxkiln.graph.operators import is_random, operator
from onnxkiln.graph.operators.elementwise import Broadcasting
from onnxkiln.graph.operators.generators import ConstantOfShape
from onnxkiln.graph.operators.movement import Pad, Reshaping, Slice, Transpose
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.guards import Guards

# For each operator its neutral element, and the inputs at which it is neutral.
_NEUTRAL = {
    "Add": (0, (1, 0)),
    "And": (True, (1, 0)),
    "Div": (1, (1,)),
    "Mul": (1, (1, 0)),
    "Or": (False, (1, 0)),
    "Pow": (1, (1,)),
    "Sub": (0, (1,)),
}


def _bypass(node: ir.Node, condition: object = True) -> Outcome:
    return Replacement(operand(node, 0)) if condition else None


def _keeps_shape(node: ir.Node, x: ir.Value, site: Site) -> bool:
    return site[x].dims == site[node.outputs[0]].dims


@rewrite("Identity", "Concat", "Max", "Mean", "Min", "Sum")
def remove_single_input(node: ir.Node, site: Site) -> Outcome:
    """Concat(x) -> x."""
    return _bypass(node, len(node.inputs) == 1)


@rewrite("Split")
def remove_single_split(node: ir.Node, site: Site) -> Outcome:
    return _bypass(node, len(node.outputs) == 1)


@rewrite("Dropout")
def remove_dropout(node: ir.Node, site: Site) -> Outcome:
    """Dropout(x) -> x, unless it is training."""
    return _bypass(node, not is_random(node))


@rewrite("Cast", "CastLike")
def remove_cast_to_same_type(node: ir.Node, site: Site) -> Outcome:
    dtype = site[node.inputs[0]].dtype
    return _bypass(node, dtype is not None and dtype == site[node.outputs[0]].dtype)


@rewrite(*Reshaping.op_types(), "Expand", "Tile")
def remove_same_shape(node: ir.Node, site: Site) -> Outcome:
    """Reshape(x, the shape of x) -> x."""
    return _bypass(node, _keeps_shape(node, operand(node, 0), site))


@rewrite("Slice")
def remove_whole_slice(node: ir.Node, site: Site) -> Outcome:
    """x[0:] -> x. A reversal has the same shape, but is not whole."""
    x = site[node.inputs[0]]
    taken = site.read(Slice, node).taken().items()
    whole = (count == x.dims[axis] and (step > 0 or count == 1) for axis, (_, count, step) in taken)
    return _bypass(node, all(whole))


@rewrite("Gather")
def remove_gather_of_everything(node: ir.Node, site: Site) -> Outcome:
    """x[[0, 1, 2]] -> x, if that axis has three places."""
    indices = constant(node.inputs[1])
    if indices is None or indices.ndim != 1 or not _keeps_shape(node, operand(node, 0), site):
        return None
    return _bypass(node, np.array_equal(indices, np.arange(indices.size)))


@rewrite("Pad")
def remove_empty_pad(node: ir.Node, site: Site) -> Outcome:
    return _bypass(node, all(pair == (0, 0) for pair in site.read(Pad, node).widths()))


@rewrite("Transpose")
def remove_transpose_in_order(node: ir.Node, site: Site) -> Outcome:
    order = site.read(Transpose, node).order()
    return _bypass(node, order == sorted(order))


@rewrite("AveragePool", "MaxPool")
def remove_pool_of_one(node: ir.Node, site: Site) -> Outcome:
    given = attributes(node)
    single = {*given["kernel_shape"], *given.get("strides", ())} == {1}
    return _bypass(node, single and not any(given.get("pads", ())))


@rewrite(*_NEUTRAL)
def remove_neutral_arithmetic(node: ir.Node, site: Site) -> Outcome:
    """x * 1 -> x, for exactly 1, and if the ones do not broadcast x."""
    neutral, places = _NEUTRAL[node.op_type]
    for place in places:
        array, x = constant(node.inputs[place]), operand(node, 1 - place)
        if array is None or not array.size or array.flat[0] != neutral or (array != neutral).any():
            continue
        if array.ndim == 0 or _keeps_shape(node, x, site):
            return Replacement(x)
    return None


@rewrite("Neg", "Not", "Abs", "Ceil", "Floor", "Relu", "Round", "Sign")
def remove_repeat(node: ir.Node, site: Site) -> Outcome:
    """Neg(Neg(x)) -> x, and Relu(Relu(x)) -> Relu(x)."""
    first = producer(node, 0, node.op_type)
    if first is None:
        return None
    return _bypass(first if node.op_type in ("Neg", "Not") else node)


@rewrite("Where")
def remove_decided_where(node: ir.Node, site: Site) -> Outcome:
    """Where(true, a, b) -> a, and Where(Not(c), a, b) -> Where(c, b, a)."""
    _, a, b = operands(node)
    if negation := producer(node, 0, "Not"):
        return Replacement(site.op("Where", negation.inputs[0], b, a))
    condition = constant(node.inputs[0])
    if condition is None or condition.any() != condition.all():
        return None
    taken = a if condition.all() else b
    return Replacement(taken) if _keeps_shape(node, taken, site) else None


@rewrite("Concat")
def remove_empty_parts(node: ir.Node, site: Site) -> Outcome:
    axis: int = attribute(node, "axis")

    def is_empty(part: ir.Value) -> bool:
        shape = site[part].shape or ()
        return -len(shape) <= axis < len(shape) and shape[axis] == 0

    parts = [part for part in operands(node) if not is_empty(part)]
    return Replacement(site.like(node, *parts)) if 0 < len(parts) < len(node.inputs) else None


@rewrite(*Broadcasting.op_types())
def remove_needless_expand(node: ir.Node, site: Site) -> Outcome:
    """Expand(a, s) + b -> a + b, if b has the whole shape anyway. A fill becomes a scalar."""
    inputs = operands(node)
    for place, value in enumerate(inputs) if site.read(Broadcasting, node).broadcasts_all else ():
        spread = made_by(value, "Expand", "ConstantOfShape")
        if spread is None:
            continue
        small = site[spread.inputs[0]].dims if spread.op_type == "Expand" else ()
        others = (site[other].dims for index, other in enumerate(inputs) if index != place)
        if broadcast_shapes(Guards(), small, *others) != site[node.outputs[0]].dims:
            continue
        maker = operator(spread)
        filled = isinstance(maker, ConstantOfShape) and site.constant(maker.fill())
        inputs[place] = filled or operand(spread, 0)
        return Replacement(site.like(node, *inputs))
    return None


_PLAIN = {
    ir.DataType[name]: ir.DataType[name].numpy()
    for name in (
        *("BOOL", "FLOAT16", "FLOAT", "DOUBLE"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
}


@rewrite("CastLike")
def resolve_cast_like(node: ir.Node, site: Site) -> Outcome:
    """CastLike(x, y) -> Cast(x), which does not read y."""
    dtype = site[node.inputs[1]].dtype
    if dtype is None:
        return None
    return Replacement(site.op("Cast", node.inputs[0], to=int(dtype), **node.attributes))


@rewrite("Cast")
def merge_casts(node: ir.Node, site: Site) -> Outcome:
    """Cast(Cast(x)) -> Cast(x), if the first only widens."""
    first = producer(node, 0, "Cast")
    if first is None:
        return None
    types = (site[first.inputs[0]].dtype, attribute(first, "to"), attribute(node, "to"))
    if not all(dtype in _PLAIN for dtype in types):
        return None
    source, middle = _PLAIN[types[0]], _PLAIN[types[1]]  # type: ignore[index]
    # Through a float, an integer would saturate where it otherwise wraps.
    alike = source.kind == "b" or (source.kind == "f") == (middle.kind == "f")
    if not (alike and np.can_cast(source, middle, "safe")):
        return None
    return Replacement(site.like(node, first.inputs[0]))
