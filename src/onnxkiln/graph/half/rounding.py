"""Make float16 rounding real on ONNX Runtime's CPU provider.

That provider computes float16 nodes in float32, and drops the Casts between one and the next, so
nothing ever overflows. Here every float16 result passes through Casts that it cannot drop. What
one operator does inside is still float32, as it is in NumPy; a GPU may sum a product in float16.
"""

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.nodes import is_used
from onnxkiln.graph.rewriting.editor import Editor, redirect_uses

_FLOAT, _HALF = {"to": int(ir.DataType.FLOAT)}, {"to": int(ir.DataType.FLOAT16)}

# The provider keeps a pair of Casts that loses something and has other operators on both sides.
_ROUND_TRIP: tuple[tuple[str, dict[str, int]], ...] = (
    ("Cast", _FLOAT),
    ("Neg", {}),
    ("Cast", _HALF),
    ("Cast", _FLOAT),
    ("Neg", {}),
    ("Cast", _HALF),
)


def with_real_rounding(model: ir.Model) -> ir.Model:
    """A copy with the same inputs, outputs and tensor names. Run it with optimizations off."""
    model = model.clone()
    facts, editor = infer_model(model), Editor(model)
    for node in list(model.graph.all_nodes()):
        for value in node.outputs:
            if facts[value].dtype == ir.DataType.FLOAT16 and is_used(value):
                _round(value, node, editor)
    return model


def _round(value: ir.Value, maker: ir.Node, editor: Editor) -> None:
    steps: list[ir.Node] = []
    for operator, attributes in _ROUND_TRIP:
        steps.append(ir.node(operator, steps[-1].outputs if steps else [None], attributes))
    rounded = steps[-1].outputs[0]
    rounded.type, rounded.shape = value.type, value.shape
    redirect_uses(value, rounded)
    steps[0].replace_input_with(0, value)
    rounded.name, value.name = value.name, editor.fresh_name(f"{value.name}/unrounded")
    editor.insert(maker, steps)
    maker.append(steps)
