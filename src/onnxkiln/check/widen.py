"""Let ONNX Runtime run a model of narrow types, which it cannot take from Python or give to it.

It has next to no bfloat16 kernels either, so that type is computed in float32, as on `native`.
"""

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import DType
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.nodes import attribute, defined_values, graphs
from onnxkiln.graph.operators.schemas import NARROW_TYPES
from onnxkiln.graph.rewriting.editor import Editor

_FLOAT, _BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16


def widen_narrow_types(model: ir.Model) -> dict[str, DType]:
    """Make narrow inputs and outputs float32, in place. Returns the types that they had."""
    graph = model.graph
    edges = {
        value: value.type.dtype
        for value in (*graph.inputs, *graph.outputs)
        if isinstance(value.type, ir.TensorType) and value.type.dtype in NARROW_TYPES
    }
    types = {str(value.name): dtype.numpy() for value, dtype in edges.items()}
    rounding = [node for node in graph.all_nodes() if attribute(node, "to") == _BFLOAT16]
    for value in (value for each in graphs(graph) for value in defined_values(each)):
        if value.dtype == _BFLOAT16 or (value in edges and value.producer() is None):
            _widen_stored(value)
    if not edges and not rounding:
        return types

    editor, opset = Editor(model), model.opset_imports.get("", 0)
    for node in rounding:
        wide = _cast_after(node.outputs[0], editor, opset)
        node.outputs[0].type = node.outputs[0].shape = None
        for user, index in node.outputs[0].uses():
            if user is not wide.producer():
                user.replace_input_with(index, wide)
    for value, dtype in edges.items():
        if dtype != _BFLOAT16 and value.producer() is not None:
            _cast_after(value, editor, opset)
        elif dtype != _BFLOAT16 and (uses := value.uses()):
            builder = Builder(opset)
            narrow = builder.op("Cast", value, to=int(dtype))
            editor.insert(graph[0], builder.nodes)
            for user, index in uses:
                user.replace_input_with(index, narrow)
    return types


def _widen_stored(value: ir.Value) -> None:
    value.type = ir.TensorType(_FLOAT)  # The old type is shared with the model that was cloned.
    if value.const_value is not None:
        value.const_value = ir.Tensor(value.const_value.numpy().astype(np.float32), name=value.name)


def _cast_after(value: ir.Value, editor: Editor, opset: int) -> ir.Value:
    """The value in float32, which takes its name and its place among the graph's outputs."""
    builder, maker = Builder(opset), value.producer()
    assert maker is not None and maker.graph is not None
    wide = builder.op("Cast", value, to=int(_FLOAT))
    editor.insert(maker, builder.nodes)
    maker.append(builder.nodes)
    wide.dtype, wide.name, value.name = _FLOAT, value.name, wide.name
    maker.graph.outputs[:] = [wide if each is value else each for each in maker.graph.outputs]
    return wide
