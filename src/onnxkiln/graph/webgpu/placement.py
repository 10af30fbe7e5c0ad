"""Predict which nodes ONNX Runtime will leave on the CPU, by following its own steps.

It first folds what is constant. Of the rest, a node goes to the CPU if the provider has no kernel
for it, or if it continues a chain of CPU work that began at a Shape. Fusions are not predicted.
"""

import math

import onnx_ir as ir

from onnxkiln.graph.inference.facts import Facts
from onnxkiln.graph.nodes import attribute, is_constant, is_random, operand, operands, subgraphs
from onnxkiln.graph.webgpu.kernels import missing_kernel, reads_on_host

_SMALL_CONSTANT = 100  # Elements. ONNX Runtime will keep a copy of one this small on the CPU.


def running_nodes(model: ir.Model, facts: Facts) -> list[ir.Node]:
    """The nodes that are left when ONNX Runtime has folded constants and dropped no-ops."""
    folded: set[ir.Value] = set()
    running = []
    for node in model.graph.all_nodes():
        fixed = all(is_constant(value) or value in folded for value in operands(node))
        if (fixed and _can_be_folded(node)) or _is_fixed_shape(node, facts):
            folded.update(node.outputs)
        elif not _is_dropped(node, facts):
            running.append(node)
    return running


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
    return not (is_random(node) or subgraphs(node) or node.op_type == "DequantizeLinear")


def _is_fixed_shape(node: ir.Node, facts: Facts) -> bool:
    shape = facts[operand(node, 0)].shape if node.op_type == "Shape" else None
    if shape is None:
        return False
    wanted = list(shape)[attribute(node, "start", 0) : attribute(node, "end")]
    return all(isinstance(size, int) for size in wanted)


def _is_dropped(node: ir.Node, facts: Facts) -> bool:
    if node.domain:
        return False
    if node.op_type == "Identity":
        return not (node.outputs[0].is_graph_output() and operand(node, 0).producer() is None)
    if node.op_type == "Cast":
        same = attribute(node, "to") == facts[operand(node, 0)].dtype
        return same and not node.outputs[0].is_graph_output()
    return node.op_type == "Dropout" and not is_random(node)
