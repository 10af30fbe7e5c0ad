"""Narrow a float32 model to float16, behind float32 inputs and outputs."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxkiln.graph.analysis.facts import Facts, infer_model
from onnxkiln.graph.half.hazards import find_hazards, fits
from onnxkiln.graph.half.measure import Samples, measure_peaks, peak_of, runs
from onnxkiln.graph.nodes import (
    attribute,
    attributes,
    constant,
    graphs,
    is_used,
    operands,
    subgraphs,
    tensors,
)
from onnxkiln.graph.operators import Kind, Role, operator
from onnxkiln.graph.operators.indexing import Scatter
from onnxkiln.graph.operators.schemas import schema
from onnxkiln.graph.rewriting.editor import Editor, drop_constant, redirect_uses
from onnxkiln.graph.webgpu.kernels import BUILDS, takes

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

_LARGE_WEIGHT = 1024  # Elements. A smaller constant is not worth a Cast, and may be a table.


def narrow_to_half(
    model: ir.Model, samples: Samples, *, keep: Collection[str] = frozenset(), webgpu: bool = False
) -> dict[str, str]:
    """Rewrite a cleaned-up model in place. Returns why each node that stays float32 does, by name.

    `keep` names more nodes to leave. With `webgpu`, so are those that float16 would take off it.
    """
    facts, peaks = infer_model(model), measure_peaks(model, samples)
    hazards = find_hazards(model.graph, facts, peaks)
    kept, unable, narrowed = {}, set(), []
    for node in model.graph.all_nodes():
        if all(facts[value].dtype != FLOAT for value in (*operands(node), *node.outputs)):
            continue
        if node.name in keep:
            kept[str(node.name)] = "it was asked for"
        elif node in hazards and operator(node).kind is not Kind.MEASUREMENT:
            kept[str(node.name)] = hazards[node]
        elif reason := _obstacle(node, model.graph, facts, webgpu):
            kept[str(node.name)] = reason
            unable.add(node)
        else:
            narrowed.append(node)
    lacking = _lacking_forms(model, list(dict.fromkeys(map(_form, narrowed))), narrowed, samples)
    for node in (node for node in narrowed if _form(node) in lacking):
        kept[str(node.name)] = f"ONNX Runtime lacks this form of {node.op_type} in float16"
        unable.add(node)
    editor = Editor(model)
    _narrow([node for node in narrowed if node not in unable], facts, editor)
    if facts.opset >= 7:
        _store_in_half(model, unable, editor)
    return kept


def _form(node: ir.Node) -> str:
    return f"{node.op_type} {attributes(node)} {[value is None for value in node.inputs]}"


def _lacking_forms(
    model: ir.Model, forms: Sequence[str], nodes: Sequence[ir.Node], samples: Samples
) -> list[str]:
    """Those that fail when they are narrowed. No table lists them, so they are found by halving."""
    chosen, trial = {node.name for node in nodes if _form(node) in forms}, model.clone()
    _narrow([n for n in trial.graph if n.name in chosen], infer_model(trial), Editor(trial))
    if not forms or runs(trial, samples):
        return []
    if len(forms) == 1:
        return list(forms)
    halves = forms[: len(forms) // 2], forms[len(forms) // 2 :]
    return [form for half in halves for form in _lacking_forms(model, half, nodes, samples)]


def _obstacle(node: ir.Node, main: ir.Graph, facts: Facts, webgpu: bool) -> str | None:
    """Why the node cannot be given float16 tensors, however harmless its numbers."""
    found = None if node.domain else schema(node.op_type, facts.opset)
    if node.graph is not main or subgraphs(node):
        return "ranges cannot be measured inside a subgraph"
    if found is None or any(facts[value].dtype is None for value in tensors(node)):
        return "its operator, or the type of one of its tensors, is not known"
    op = operator(node)
    if op.is_random() or op.kind is Kind.QUANTIZATION or node.op_type == "BitCast":
        return "float16 would change its noise, its scales or its bits"
    if isinstance(op, Scatter) and not op.replaces():
        return "runtimes lack a scatter with a reduction in float16"
    inputs = _float_slots(found.definition.inputs, _data_inputs(node), facts)
    outputs = _float_slots(found.definition.outputs, node.outputs, facts)
    follows_inputs = {each.type_str for each in outputs} <= {each.type_str for each in inputs}
    if any("tensor(float16)" not in each.types for each in (*inputs, *outputs)) or not (
        follows_inputs or node.op_type == "Cast"
    ):
        return f"{node.op_type} has a slot that must be float32"
    name = node.op_type
    if webgpu and any(takes(b, name, FLOAT) and not takes(b, name, HALF) for b in BUILDS):
        return f"WebGPU has no float16 kernel for {name}"
    return None


def _data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Those that become float16. Scales and regions stay float32."""
    sizes = operator(node).inputs_as(Role.SIZE)
    return [None if at in sizes else value for at, value in enumerate(node.inputs)]


def _float_slots(
    formals: Sequence[OpSchema.FormalParameter], values: Sequence[ir.Value | None], facts: Facts
) -> list[OpSchema.FormalParameter]:
    last = len(formals) - 1  # It may be variadic.
    return [formals[min(at, last)] for at, v in enumerate(values) if v and facts[v].dtype == FLOAT]


def _narrow(nodes: list[ir.Node], facts: Facts, editor: Editor) -> None:
    """Put a Cast on every edge of these nodes, then drop those between two of them."""
    halves: dict[ir.Value, ir.Value] = {}
    widened: list[ir.Node] = []
    for node in nodes:
        for index, value in enumerate(_data_inputs(node)):
            if value is None or not (value in halves or facts[value].dtype == FLOAT):
                continue
            if value not in halves and operator(node).kind is not Kind.MEASUREMENT:
                halves[value] = _half_of(value, node, editor)
            node.replace_input_with(index, halves.get(value, value))
            drop_constant(value)
        if node.op_type == "Cast" and attribute(node, "to") == FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", int(HALF))
        for value in node.outputs:
            if facts[value].dtype == FLOAT and value.name:
                widened.append(_widen(value, node, editor))
                halves[widened[-1].outputs[0]] = value
    for cast in widened:
        (wide,), (half,) = cast.outputs, operands(cast)
        if not is_used(wide):
            editor.remove(cast, cascade=False)
            half.name = wide.name  # A comparison with the source finds tensors by their names.


def _half_of(value: ir.Value, user: ir.Node, editor: Editor) -> ir.Value:
    name = editor.fresh_name(f"{value.name}/half")
    if (array := constant(value)) is not None:
        half = ir.val(name, const_value=ir.Tensor(array.astype(np.float16), name=name))
        editor.insert(user, [], [half])
        return half
    cast = ir.node("Cast", [value], {"to": int(HALF)}, outputs=[ir.Value(name=name)])
    editor.insert(user, [cast])
    return cast.outputs[0]


def _widen(value: ir.Value, maker: ir.Node, editor: Editor) -> ir.Node:
    """Make `value` float16, and let a Cast of it take over its name and its readers."""
    wide = ir.Value(type=value.type, shape=value.shape, doc_string=value.doc_string)
    wide.metadata_props.update(value.metadata_props)
    redirect_uses(value, wide)
    wide.name, value.name = value.name, editor.fresh_name(f"{value.name}/half")
    value.type = None if value.type is None else ir.TensorType(HALF)
    cast = ir.node("Cast", [value], {"to": int(FLOAT)}, outputs=[wide])
    editor.insert(maker, [cast])
    maker.append(cast)
    return cast


def _store_in_half(model: ir.Model, users: set[ir.Node], editor: Editor) -> None:
    """Halve the large weights of nodes that compute in float32 only because they have to."""
    for graph in graphs(model.graph):
        for value in list(graph.initializers.values()):
            array = constant(value)
            if array is None or array.dtype != np.float32 or array.size < _LARGE_WEIGHT:
                continue
            readers = set(value.consumers())
            plain = not any(operator(node).kind is Kind.QUANTIZATION for node in readers)
            if readers and readers <= users and plain and fits(peak_of(array)):
                cast = ir.node("Cast", [_half_of(value, graph[0], editor)], {"to": int(FLOAT)})
                editor.insert(graph[0], [cast])
                for node, index in value.uses():
                    node.replace_input_with(index, cast.outputs[0])
                drop_constant(value)
