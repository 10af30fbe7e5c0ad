"""Compute ahead whatever is the same in every run."""

import math

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.evaluate import evaluate
from onnxkiln.graph.nodes import (
    attribute,
    constant_tensor,
    is_constant,
    operands,
    scalar,
    subgraphs,
)
from onnxkiln.graph.operators import Kind, operator
from onnxkiln.graph.operators.normalization import QuantizeLinear
from onnxkiln.graph.rewriting.rule import (
    ALLOWANCE,
    Declined,
    Outcome,
    Replacement,
    Site,
    freed_bytes,
    rewrite,
)


@rewrite("Constant")
def store_constant(node: ir.Node, site: Site) -> Outcome:
    """Constant -> an initializer."""
    tensor = constant_tensor(node)
    if tensor is None:
        return None
    size = 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes
    return Replacement(site.tensor(tensor), allowance=size)


@rewrite()
def fold_known_elements(node: ir.Node, site: Site) -> Outcome:
    """Gather(Shape(x), 1) -> 3, if that axis is 3 in every run."""
    fact = site[node.outputs[0]]
    if fact.elements is None or fact.dtype is None:
        return None
    return Replacement(
        site.constant(np.reshape(fact.numbers, fact.elements.shape), fact.dtype.numpy())
    )


@rewrite()
def fold_constant_node(node: ir.Node, site: Site) -> Outcome:
    """Op(constants) -> constants."""
    inputs = operands(node)
    if not inputs or any(value.const_value is None for value in inputs):
        return None
    op = operator(node)
    # Runtimes look for the two ends of a quantization around an operator, to run it in integers.
    if isinstance(op, QuantizeLinear) or node.op_type == "Identity" or subgraphs(node):
        return None
    if op.is_random():
        return Declined("it draws new numbers in every run")
    for value in inputs:
        if not is_constant(value):
            return Declined(f'"{value.name}" is only a default, which a caller may override')
    results = [site[value] for value in node.outputs]
    if any(
        fact.dtype in (None, ir.DataType.STRING) for fact in (*results, *(site[v] for v in inputs))
    ):
        return None
    largest = max(math.prod(site[value].static_shape or ()) for value in inputs)
    if op.kind is Kind.SELECTION and largest <= ALLOWANCE:
        size = elements = 0  # Not known until it runs, but never much more than its inputs have.
    elif any(fact.static_shape is None for fact in results):
        return None
    else:
        counts = [(math.prod(fact.static_shape or ()), fact.dtype) for fact in results]
        size = sum(count * dtype.bitwidth // 8 for count, dtype in counts if dtype is not None)
        elements = sum(count for count, _ in counts)
    # The native compiler would rather have a shared weight again, transposed or widened.
    if size > ALLOWANCE + freed_bytes([node]) and (site.portable or elements > largest):
        return Declined(f"storing the result would take {size:,} bytes")
    arrays = evaluate(node, site.facts)
    return None if arrays is None else Replacement([site.constant(array) for array in arrays])


@rewrite("If")
def inline_taken_branch(node: ir.Node, site: Site) -> Outcome:
    """If(true) -> the nodes of its then_branch."""
    condition = scalar(node.inputs[0])
    branch: ir.Graph = attribute(node, "then_branch" if condition else "else_branch")
    if condition is None or branch.inputs or len(branch.outputs) != len(node.outputs):
        return None
    # The one rule that takes its pattern apart, which it may since nothing can object to it.
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for value in results:
        value.shape = value.shape if is_constant(value) else None
    branch.remove(nodes)
    site.nodes += nodes
    site.constants += [branch.initializers.pop(name) for name in list(branch.initializers)]
    return Replacement(results)
