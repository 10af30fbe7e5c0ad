"""Find the arithmetic on sizes. It belongs on the CPU in int64, and is not rewritten."""

import onnx_ir as ir

from onnxkiln.graph.nodes import is_constant, is_random, operands, subgraphs
from onnxkiln.graph.webgpu.kernels import reads_on_host

# Operators whose second input indexes their first, and may be int32.
INDEXED = frozenset({"Gather", "GatherElements", "ScatterElements"})


def is_index(node: ir.Node, position: int) -> bool:
    return position == 1 and (node.op_type in INDEXED or node.op_type == "GatherND")


def host_nodes(model: ir.Model) -> set[ir.Node]:
    """Nodes that compute only from shapes and constants, or only to give shapes and bounds."""
    nodes = [node for node in model.graph.all_nodes() if not node.domain and not subgraphs(node)]
    from_shapes: set[ir.Node | None] = set()
    for node in nodes:
        fixed = all(is_constant(v) or v.producer() in from_shapes for v in operands(node))
        if node.op_type in ("Shape", "Size") or (fixed and not is_random(node)):
            from_shapes.add(node)
    to_shapes: set[ir.Node] = set()
    for node in reversed(nodes):
        uses = [use for value in node.outputs for use in value.uses()]
        sizes = all(reads_on_host(*use) or use.node in to_shapes for use in uses)
        if sizes and not any(value.is_graph_output() for value in node.outputs):
            to_shapes.add(node)
    return {node for node in nodes if node in from_shapes or node in to_shapes}
