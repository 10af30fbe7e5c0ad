"""The elements of small integer tensors, which is how models compute shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph.analysis.fact import Fact, Unknown
from onnxkiln.graph.analysis.shapes import slice_bounds
from onnxkiln.graph.nodes import attribute, fill_of
from onnxkiln.sizes.dims import Dim, at_most, choose, is_equal, is_less, maximum, minimum, product

# A rule takes the node, the fact about its result, whose shape is static, and one for each input.
# What it gives is reshaped to that shape.
ElementRule = Callable[..., Any]
ELEMENT_RULES: dict[str, ElementRule] = {}


def elements(*op_types: str) -> Callable[[ElementRule], ElementRule]:
    def register(rule: ElementRule) -> ElementRule:
        ELEMENT_RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _divide(a: Dim, b: Dim) -> Dim:
    """Div rounds towards zero."""
    if not at_most(1, b):
        raise Unknown
    if at_most(0, a):
        return a // b
    return choose(-a, -(-a // b), a // b)


def _remainder(a: Dim, b: Dim) -> Dim:
    if not (at_most(0, a) and at_most(1, b)):  # Only here do both kinds of Mod agree.
        raise Unknown
    return a % b


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Abs": lambda a: maximum(a, -a),
    "Add": operator.add,
    "And": minimum,
    "Div": _divide,
    "Equal": is_equal,
    "Greater": lambda a, b: is_less(b, a),
    "GreaterOrEqual": lambda a, b: is_less(b, a + 1),
    "Less": is_less,
    "LessOrEqual": lambda a, b: is_less(a, b + 1),
    "Max": lambda *all_: functools.reduce(maximum, all_),
    "Min": lambda *all_: functools.reduce(minimum, all_),
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": maximum,
    "Sub": operator.sub,
    "Where": choose,
}


@elements(*_ARITHMETIC)
def arithmetic(node: ir.Node, result: Fact, *inputs: Fact) -> list[Dim]:
    columns = [np.broadcast_to(fact.array, result.static_shape or ()).flat for fact in inputs]
    return list(map(_ARITHMETIC[node.op_type], *columns))


@elements("Shape")
def shape_of(node: ir.Node, result: Fact, x: Fact) -> list[Dim]:
    return list(x.dims[attribute(node, "start") : attribute(node, "end")])


@elements("Size")
def size_of(node: ir.Node, result: Fact, x: Fact) -> list[Dim]:
    return [product(x.dims)]


@elements("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
def unchanged(node: ir.Node, result: Fact, x: Fact, *rest: Fact | None) -> Array:
    return x.array


@elements("Cast")
def cast(node: ir.Node, result: Fact, x: Fact) -> list[Dim]:
    if result.dtype == ir.DataType.BOOL:
        return [1 - is_equal(element, 0) for element in x.vector]
    return x.vector


@elements("Concat")
def concat(node: ir.Node, result: Fact, *parts: Fact) -> Array:
    return np.concatenate([part.array for part in parts], attribute(node, "axis"))


@elements("Gather")
def gather(node: ir.Node, result: Fact, x: Fact, indices: Fact) -> Array:
    return x.array.take(np.array(indices.numbers, np.int64), attribute(node, "axis", 0))


@elements("Slice")
def slice_(node: ir.Node, result: Fact, x: Fact, *rest: Fact | None) -> Array:
    array = x.array
    for axis, (first, count, step) in slice_bounds(node, x, *rest).items():
        if not (isinstance(first, int) and isinstance(count, int)):
            raise Unknown
        array = array.take(np.array([first + step * i for i in range(count)], np.int64), axis)
    return array


@elements("Transpose")
def transpose(node: ir.Node, result: Fact, x: Fact) -> Array:
    return x.array.transpose(attribute(node, "perm"))


@elements("Expand")
def expand(node: ir.Node, result: Fact, x: Fact, target: Fact) -> Array:
    return np.broadcast_to(x.array, result.static_shape or ())


@elements("ConstantOfShape")
def constant_of_shape(node: ir.Node, result: Fact, target: Fact) -> Array:
    return np.full(result.static_shape or (), int(fill_of(node)), object)


@elements("ReduceProd", "ReduceSum")
def reduce_all(node: ir.Node, result: Fact, x: Fact, axes: Fact | None = None) -> list[Dim]:
    if product(result.dims) != 1:
        raise Unknown
    return [product(x.vector) if node.op_type == "ReduceProd" else sum(x.vector)]
