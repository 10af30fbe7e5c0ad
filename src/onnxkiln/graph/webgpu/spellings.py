"""Spell operators that a build has no kernel for in terms of those that both have."""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, operand, operands, scalar
from onnxkiln.graph.operators.generators import ConstantOfShape
from onnxkiln.graph.operators.movement import Slice
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Rule, Site, rewrite
from onnxkiln.graph.webgpu.placement import host_nodes

_INT32 = ir.DataType.INT32
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_LONGEST_INDEX = 1024


def spelling_rules(model: ir.Model) -> list[Rule]:
    on_host = host_nodes(model)

    def unless_on_host(rule: Rule) -> Rule:
        def propose(node: ir.Node, site: Site) -> Outcome:
            # Before opset 11, Clip and the comparisons lack the forms that these rules use.
            return None if node in on_host or site.opset < 11 else rule.propose(node, site)

        return Rule(rule.op_types, propose)

    rules = (
        choose_by_where,
        logic_by_integers,
        signs,
        remainder,
        is_nan,
        prelu,
        softplus,
        slice_by_gather,
    )
    return [*map(unless_on_host, rules), fill_by_expand]


@rewrite("Max", "Min")
def choose_by_where(node: ir.Node, site: Site) -> Outcome:
    """Max(a, b) -> Where(a > b, a, b), or Clip(a, b) for a constant."""
    dtype = site[node.outputs[0]].dtype
    if len(node.inputs) != 2 or dtype not in (*_FLOATS, _INT32):
        return None
    for x, other in (operands(node), operands(node)[::-1]) if dtype in _FLOATS else ():
        bound = scalar(other)
        if (
            bound is not None
            and np.isfinite(bound)
            and site[other].rank <= len(site[x].shape or ())
        ):
            # An absent bound would be the largest finite number, and so clip an infinity.
            bounds = (bound, np.inf) if node.op_type == "Max" else (-np.inf, bound)
            limits = (site.constant(each, bound.dtype) for each in bounds)
            return Replacement(site.op("Clip", x, *limits))
    a, b = operands(node)
    chosen = site.op("Where", site.op("Greater" if node.op_type == "Max" else "Less", a, b), a, b)
    if dtype in _FLOATS:  # A NaN in `b` is chosen already.
        chosen = site.op("Where", site.op("Equal", a, a), chosen, a)
    return Replacement(chosen)


@rewrite("And", "Or", "Xor")
def logic_by_integers(node: ir.Node, site: Site) -> Outcome:
    """And(a, b) -> a * b != 0, Or(a, b) -> a + b != 0 and Xor(a, b) -> a - b != 0."""
    numbers = [site.op("Cast", value, to=int(_INT32)) for value in operands(node)]
    combined = site.op({"And": "Mul", "Or": "Add", "Xor": "Sub"}[node.op_type], *numbers)
    return Replacement(site.op("Cast", combined, to=int(ir.DataType.BOOL)))


@rewrite("Abs", "Neg")
def signs(node: ir.Node, site: Site) -> Outcome:
    """Neg(x) -> 0 - x and Abs(x) -> Max(x, 0 - x), in int32."""
    x = operand(node, 0)
    if site[x].dtype != _INT32:
        return None
    negated = site.op("Sub", site.constant(0, np.int32), x)
    return Replacement(negated if node.op_type == "Neg" else site.op("Max", x, negated))


@rewrite("Mod")
def remainder(node: ir.Node, site: Site) -> Outcome:
    """Mod(a, b) -> a - a / b * b in int32, moved by `b` where it should have the sign of `b`."""
    a, b = operands(node)
    if site[a].dtype != _INT32:
        return None
    rest = site.op("Sub", a, site.op("Mul", site.op("Div", a, b), b))
    if attribute(node, "fmod", 0):
        return Replacement(rest)
    zero = site.constant(0, np.int32)
    aligned = site.op("Where", site.op("Less", b, zero), site.op("Neg", rest), rest)
    moved = site.op("Add", rest, site.op("Where", site.op("Less", aligned, zero), b, zero))
    return Replacement(moved)


@rewrite("IsNaN")
def is_nan(node: ir.Node, site: Site) -> Outcome:
    """IsNaN(x) -> Not(Equal(x, x)). The shader sees two buffers, so it cannot fold that away."""
    x = operand(node, 0)
    return Replacement(site.op("Not", site.op("Equal", x, x))) if site[x].dtype in _FLOATS else None


@rewrite("PRelu")
def prelu(node: ir.Node, site: Site) -> Outcome:
    """PRelu(x, slope) -> Where(x < 0, x * slope, x)."""
    x, slope = operands(node)
    if (dtype := site[x].dtype) not in _FLOATS:
        return None
    negative = site.op("Less", x, site.constant(0, dtype.numpy()))
    return Replacement(site.op("Where", negative, site.op("Mul", x, slope), x))


@rewrite("Softplus")
def softplus(node: ir.Node, site: Site) -> Outcome:
    """Softplus(x) -> Relu(x) + Log(1 + Exp(-|x|)), which cannot overflow."""
    x = operand(node, 0)
    if (dtype := site[x].dtype) not in _FLOATS:
        return None
    small = site.op("Exp", site.op("Neg", site.op("Abs", x)))
    one = site.constant(1, dtype.numpy())
    # Where 1 + small rounds away most of `small`, the logarithm's series is the more exact.
    series = site.op(
        "Mul", small, site.op("Sub", one, site.op("Mul", small, site.constant(0.5, dtype.numpy())))
    )
    tiny = site.op("Less", small, site.constant(2**-8, dtype.numpy()))
    tail = site.op("Where", tiny, series, site.op("Log", site.op("Add", one, small)))
    return Replacement(site.op("Add", site.op("Relu", x), tail))


@rewrite("Slice")
def slice_by_gather(node: ir.Node, site: Site) -> Outcome:
    """Slice(x) -> Gather(x, positions), for int32 that is too large to be sliced as float32."""
    x = operand(node, 0)
    if site[x].dtype != _INT32:
        return None
    result = x
    for axis, (start, end, step) in site.read(Slice, node).constant_bounds().items():
        size = site[x].fixed_size(axis)
        if size is None or step <= 0 or len(kept := range(size)[start:end:step]) > _LONGEST_INDEX:
            return None
        result = site.op("Gather", result, site.constant(kept, np.int32), axis=axis)
    return Replacement(result)


@rewrite("ConstantOfShape")
def fill_by_expand(node: ir.Node, site: Site) -> Outcome:
    """ConstantOfShape(shape) -> Expand(value, shape), for floats of a free shape."""
    result = site[node.outputs[0]]
    if result.dtype not in _FLOATS or result.static_shape is not None:
        return None
    value = site.read(ConstantOfShape, node).fill()
    return Replacement(site.op("Expand", site.constant(value), operand(node, 0)))


@rewrite("Conv", "ConvTranspose")
def state_kernel_shape(node: ir.Node, site: Site) -> Outcome:
    """Conv(x, w) -> Conv<kernel_shape>(x, w), from which JSEP takes its other defaults."""
    weight = site[node.inputs[1]].static_shape
    if "kernel_shape" in node.attributes or weight is None:
        return None
    return Replacement(site.like(node, *node.inputs, kernel_shape=list(weight[2:])))
