"""Guards the reference against INT_MIN / -1, on which ONNX Runtime crashes.

Dividing by 1 there gives the same quotient, once that has wrapped around, and the same remainder.
"""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.builder import Builder
from onnxkiln.graph.nodes import operands, stored_tensor
from onnxkiln.graph.operators import operator
from onnxkiln.graph.rewriting.editor import Editor

_TRAPPING = (ir.DataType.INT32, ir.DataType.INT64)


def guard_divisions(model: ir.Model) -> None:
    """Rewrite, in place, each Div and Mod whose operands are known to be int32 or int64."""
    opset = model.opset_imports.get("", 0)
    found = [
        (node, dtype)
        for node in model.graph.all_nodes()
        if opset >= 7 and (dtype := _trapping_type(node)) is not None
    ]
    if not found:
        return
    editor = Editor(model)
    for node, dtype in found:
        build, (a, b) = Builder(opset), operands(node)
        least, minus_one, two = (
            build.constant(number, dtype.numpy()) for number in (np.iinfo(dtype.numpy()).min, -1, 2)
        )
        traps = build.op("And", build.op("Equal", a, least), build.op("Equal", b, minus_one))
        safe = build.op("Add", b, build.op("Mul", build.op("Cast", traps, to=int(dtype)), two))
        editor.insert(node, build.nodes, build.constants)
        node.replace_input_with(1, safe)


def _trapping_type(node: ir.Node) -> ir.DataType | None:
    if len(operands(node)) != 2 or operator(node).integer_divisor() is None:
        return None
    a, b = operands(node)
    stored = None if b.is_graph_input() else stored_tensor(b)
    dtype = a.dtype or b.dtype or (stored.dtype if stored else None)
    if dtype not in _TRAPPING:
        return None
    return dtype if stored is None or (stored.numpy() == -1).any() else None
