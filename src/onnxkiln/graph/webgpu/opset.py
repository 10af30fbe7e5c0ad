"""Lower a new opset to one that WebGPU has kernels for.

ONNX Runtime matches a kernel to the opset in which its operator last changed. Since opset 21 most
operators changed only by gaining element types, and that alone sends a Conv to the CPU.
"""

import onnx_ir as ir

from onnxkiln.base.report import Rewrite
from onnxkiln.graph.analysis.facts import Facts, infer_model
from onnxkiln.graph.operators.schemas import schema
from onnxkiln.graph.webgpu.kernels import BUILDS, missing_kernel

LOWER_OPSET = "lower_opset"

_SUPPORTED = 21
_NEWEST_READ = 25  # What later opsets changed has not been compared with opset 21.


def lower_opset(model: ir.Model) -> list[Rewrite]:
    if not _SUPPORTED < model.opset_imports.get("", 0) <= _NEWEST_READ:
        return []
    facts = infer_model(model)
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    missing = [(b, node) for node in nodes for b in BUILDS if missing_kernel(b, node, facts)]
    facts.opset = _SUPPORTED
    gained = {str(node.name): None for b, node in missing if not missing_kernel(b, node, facts)}
    if not gained:
        return []
    for node in nodes:
        if not _means_the_same(node, facts):
            reason = f'{node.op_type} "{node.name}" needs more than opset {_SUPPORTED} has'
            return [Rewrite(LOWER_OPSET, tuple(gained), reason)]
    model.opset_imports[""] = _SUPPORTED
    return [Rewrite(LOWER_OPSET, tuple(gained))]


def _means_the_same(node: ir.Node, facts: Facts) -> bool:
    old = schema(node.op_type, _SUPPORTED)
    if old is None or not node.attributes.keys() <= old.attributes.keys():
        return False
    if node.attributes.get_int("ceil_mode", 0) or len(node.inputs) not in old.inputs:
        return False  # Opset 22 changed the size of a pool with ceil_mode.
    sides = (old.definition.inputs, node.inputs), (old.definition.outputs, node.outputs)
    return all(
        dtype is None or f"tensor({dtype.name.lower()})" in formal.types
        for formals, values in sides
        for formal, value in zip(formals, values, strict=False)
        if value is not None
        for dtype in [facts[value].dtype]
    )
