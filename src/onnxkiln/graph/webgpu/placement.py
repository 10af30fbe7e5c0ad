"""Predict which nodes ONNX Runtime will leave on the CPU, by following its own steps.

It first folds constants and fixed Reshape targets, and merges duplicates. Of the rest, a node goes
to the CPU if the provider has no kernel for it, or if it continues a chain of CPU work that began
at a Shape. Its other fusions are not predicted.
"""

import math
from collections.abc import Hashable, Iterator

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import (
    attribute,
    attributes,
    constant,
    graphs,
    is_constant,
    is_used,
    made_by,
    operand,
    operands,
    producer,
    subgraphs,
)
from onnxkiln.graph.operators import Kind, is_random, operator
from onnxkiln.graph.webgpu.kernels import missing_kernel, reads_on_host

_SMALL_CONSTANT = 100  # Elements. ONNX Runtime will keep a copy of one this small on the CPU.
_SHARED_CONSTANT = 8  # And it merges equal ones up to this size.


def running_nodes(model: ir.Model, facts: Facts) -> list[ir.Node]:
    """The nodes that are left after ONNX Runtime's basic optimizations."""
    folded: set[ir.Value] = set()
    nodes = []
    for node in model.graph.all_nodes():
        fixed = all(is_constant(value) or value in folded for value in operands(node))
        if (fixed and _can_be_folded(node)) or _has_fixed_elements(node, facts):
            folded.update(node.outputs)
        else:
            nodes.append(node)
    needed = {value for graph in graphs(model.graph) for value in graph.outputs}
    running = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(operands(node)[: 1 if _has_folded_target(node, facts) else None])
            running.append(node)
    return [node for node in _distinct(running[::-1]) if not _is_dropped(node, facts)]


def nodes_on_cpu(running: list[ir.Node], build: str, facts: Facts) -> dict[ir.Node, str]:
    """Those of the running nodes that this build leaves on the CPU, each with the reason."""
    computed = {value for node in running for value in node.outputs}
    on_cpu: dict[ir.Node, str] = {}
    from_shapes: set[ir.Value] = set()

    def needs_no_gpu(node: ir.Node, index: int, value: ir.Value | None) -> bool:
        if value is None or facts[value].dtype == ir.DataType.FLOAT16:
            return value is None
        if value in computed:
            return value in from_shapes and not reads_on_host(node, index)
        size = math.prod(facts[value].static_shape or ())
        return value.is_graph_input() or size <= _SMALL_CONSTANT

    for node in running:
        follows = any(value in from_shapes for value in node.inputs)
        if reason := missing_kernel(build, node, facts):
            on_cpu[node] = reason
        elif follows and all(needs_no_gpu(node, *each) for each in enumerate(node.inputs)):
            on_cpu[node] = "it continues arithmetic on shapes, which stays on the CPU"
        if (follows and node in on_cpu) or (node.op_type == "Shape" and node not in on_cpu):
            from_shapes.update(node.outputs)
    return on_cpu


def _can_be_folded(node: ir.Node) -> bool:
    # Weights stay quantized until they are used.
    return not (is_random(node) or subgraphs(node) or operator(node).dequantizes)


def _has_fixed_elements(node: ir.Node, facts: Facts) -> bool:
    elements = facts[node.outputs[0]].elements if node.op_type == "Shape" else None
    return elements is not None and all(isinstance(size, int) for size in elements.flat)


def _has_folded_target(reshape: ir.Node, facts: Facts) -> bool:
    """Whether a Concat of sizes can be written with numbers, 0 for "as it is" and one -1."""
    concat = producer(reshape, 1, "Concat") if reshape.op_type == "Reshape" else None
    if concat is None or attribute(reshape, "allowzero", 0):
        return False
    sizes, target = facts[operand(reshape, 0)].shape or (), facts[concat.outputs[0]].elements
    if target is None or len(target) != len(concat.inputs):
        return False
    unknown = 0
    for axis, (value, size) in enumerate(zip(concat.inputs, target, strict=True)):
        if isinstance(size, int):
            unknown += size == -1
            continue
        unsqueeze = made_by(value, "Unsqueeze")
        gather = unsqueeze and producer(unsqueeze, 0, "Gather")
        direct = gather is not None and producer(gather, 0, "Shape") is not None
        unknown += not (direct and sizes[axis : axis + 1] == (size,))
    return unknown <= 1


def _distinct(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """The first of each set of nodes with one operator, the same attributes and equal inputs."""
    equal: dict[ir.Value | None, Hashable] = {}
    seen: dict[Hashable, ir.Node] = {}

    def identity(value: ir.Value | None) -> Hashable:
        array = constant(value)
        if array is not None and array.size <= _SHARED_CONSTANT:
            return array.dtype, array.shape, array.tobytes()
        return equal.get(value, value)

    for node in nodes:
        inputs = tuple(map(identity, node.inputs))
        key = node.graph, node.op_identifier(), inputs, repr(attributes(node)), len(node.outputs)
        unique = is_random(node) or subgraphs(node) or node.outputs[0].is_graph_output()
        first = node if unique else seen.setdefault(key, node)
        equal.update(zip(node.outputs, first.outputs, strict=True))
        if first is node:
            yield node


def _is_dropped(node: ir.Node, facts: Facts) -> bool:
    if node.domain:
        return False
    if node.op_type == "Identity":
        return not (node.outputs[0].is_graph_output() and operand(node, 0).producer() is None)
    if node.op_type == "Cast":
        same = attribute(node, "to") == facts[operand(node, 0)].dtype
        return same and not node.outputs[0].is_graph_output()
    return node.op_type == "Dropout" and not (
        is_random(node) or any(map(is_used, node.outputs[1:]))
    )


def host_nodes(model: ir.Model) -> set[ir.Node]:
    """Nodes that compute only from shapes and constants, or only to give shapes and bounds.

    They belong on the CPU in int64, and are not rewritten.
    """
    nodes = [node for node in model.graph.all_nodes() if not node.domain and not subgraphs(node)]
    from_shapes: set[ir.Node | None] = set()
    for node in nodes:
        fixed = all(is_constant(v) or v.producer() in from_shapes for v in operands(node))
        if operator(node).kind is Kind.MEASUREMENT or (fixed and not is_random(node)):
            from_shapes.add(node)
    to_shapes: set[ir.Node] = set()
    for node in reversed(nodes):
        uses = [use for value in node.outputs for use in value.uses()]
        sizes = all(reads_on_host(*use) or use.node in to_shapes for use in uses)
        if sizes and not any(value.is_graph_output() for value in node.outputs):
            to_shapes.add(node)
    return {node for node in nodes if node in from_shapes or node in to_shapes}
