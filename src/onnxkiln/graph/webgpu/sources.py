"""Give integers a known range where they enter the graph: at an input, or at a Cast."""

import math

import numpy as np
import onnx_ir as ir

from onnxkiln.base.report import Rewrite
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.analysis.ranges import Ranges, find_spans
from onnxkiln.graph.intervals import FLOAT32_INTEGERS, Interval
from onnxkiln.graph.nodes import is_used, made_by, operand
from onnxkiln.graph.operators import Role, operator
from onnxkiln.graph.rewriting.editor import Editor
from onnxkiln.graph.rewriting.rule import Site
from onnxkiln.graph.webgpu.placement import host_nodes

NARROW_INPUTS = "narrow_inputs"
BOUND_INDICES = "bound_indices"

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


def narrow_int64_inputs(model: ir.Model) -> list[Rewrite]:
    """Declare int64 inputs as int32, and widen them again for now. This changes the signature."""
    editor, rewrites = Editor(model), []
    for value in model.graph.inputs:
        if value.type != ir.TensorType(ir.DataType.INT64):
            continue
        name = (str(value.name),)
        if value.is_graph_output() or value.const_value is not None:
            rewrites.append(Rewrite(NARROW_INPUTS, name, "it has a default, or is also an output"))
            continue
        value.type = ir.TensorType(ir.DataType.INT32)
        if uses := value.uses():
            widened = ir.node("Cast", [value], {"to": int(ir.DataType.INT64)})
            model.opset_imports.setdefault("", 17)  # A model may use only other domains.
            editor.insert(model.graph[0], [widened])
            for node, index in uses:
                node.replace_input_with(index, widened.outputs[0])
        rewrites.append(Rewrite(NARROW_INPUTS, name))
    return rewrites


def bound_indices(model: ir.Model) -> list[Rewrite]:
    """Clamp unbounded integers to the span beyond which their size makes no difference."""
    ranges = Ranges(infer_model(model))
    on_host, editor, rewrites = host_nodes(model), Editor(model), []
    chosen = [
        (value, span)
        for value, span in reversed(find_spans(model, ranges).items())
        if span.within(FLOAT32_INTEGERS)
        and _is_source(value, ranges)
        and value.producer() not in on_host
        and not all(_takes_any_range(*use) or use.node in on_host for use in value.uses())
    ]
    for value, span in chosen:
        maker, uses = value.producer(), value.uses()
        site = Site(ranges.facts, portable=True)
        clamped = _clamp(site, value, span)
        assert value.graph is not None
        editor.insert(maker or value.graph[0], site.nodes, site.constants)
        for node, index in uses:
            node.replace_input_with(index, clamped)
        rewrites.append(Rewrite(BOUND_INDICES, (str((maker or value).name),)))
        if maker is not None and not is_used(value):
            editor.remove(maker)
    return rewrites


def _takes_any_range(node: ir.Node, position: int) -> bool:
    return node.op_type == "Cast" or Role.INDEX in operator(node).role(position)


def _is_source(value: ir.Value, ranges: Ranges) -> bool:
    dtype = ranges.facts[value].dtype
    if dtype not in _INTEGERS or ranges[value].within(FLOAT32_INTEGERS):
        return False
    if (cast := made_by(value, "Cast")) is None:
        return value.is_graph_input()
    # From double, rounding to float32 could cross an integer. From int64, int32 wraps around.
    source = ranges.facts[operand(cast, 0)].dtype
    return source in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32)


def _clamp(site: Site, value: ir.Value, span: Interval) -> ir.Value:
    """Clip in float32, which both builds can: it rounds only numbers that are outside the span."""
    maker, dtype = value.producer(), site[value].dtype
    assert dtype is not None
    x = value if maker is None else operand(maker, 0)
    if site[x].dtype != ir.DataType.FLOAT:
        x = site.op("Cast", x, to=int(ir.DataType.FLOAT))
    low, high = float(math.floor(span.low)), float(math.ceil(span.high))
    if site.opset < 11:
        x = site.op("Clip", x, min=low, max=high)
    else:
        x = site.op("Clip", x, site.constant(low, np.float32), site.constant(high, np.float32))
    return site.op("Cast", x, to=int(dtype))
