"""What the onnx package can tell about an operator that has no rule of its own here."""

from __future__ import annotations

import functools

import onnx
import onnx_ir as ir

from onnxkiln.graph.fact import MOST_ELEMENTS, Fact, unknown_size
from onnxkiln.graph.nodes import operands, optional
from onnxkiln.graph.operators import Operator
from onnxkiln.graph.operators.schemas import Schema
from onnxkiln.sizes.dims import Dim

_REFUSALS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    ir.serde.SerdeError,
)


def result_types(op: Operator, rules: Schema) -> list[ir.DataType | None]:
    """The element types that follow from the schema's constraints alone, which is quick."""
    if (stated := op.dtype()) is not None:
        return [stated]
    sources = _type_sources(rules)
    types = []
    for index in range(len(op.node.outputs)):
        source = sources[min(index, len(sources) - 1)]
        if isinstance(source, tuple):
            known = (op.fact(i).dtype for i in source if optional(op.node, i))
            source = next((dtype for dtype in known if dtype is not None), None)
        types.append(source)
    return types


@functools.cache
def _type_sources(rules: Schema) -> list[ir.DataType | tuple[int, ...] | None]:
    """For each output its only type, or the inputs whose type it shares."""
    sources: list[ir.DataType | tuple[int, ...] | None] = []
    names = [formal.type_str for formal in rules.definition.inputs]
    for formal in rules.definition.outputs:
        first, *others = formal.types
        if not others and first.startswith("tensor("):
            sources.append(ir.DataType[first.removeprefix("tensor(").rstrip(")").upper()])
        else:
            shared = tuple(i for i, name in enumerate(names) if name == formal.type_str)
            sources.append(shared if formal.is_homogeneous else None)
    return sources


def ask_onnx(op: Operator, rules: Schema) -> list[Fact]:
    node = op.node
    results = [Fact() for _ in node.outputs]
    names: dict[Dim, str] = {}

    def spelled(size: Dim) -> int | str:
        return size if isinstance(size, int) else names.setdefault(size, f"d{len(names)}")

    types, data = {}, {}
    for value in operands(node):
        fact = op.facts[value]
        if fact.dtype is None:
            return results
        shape = None if fact.shape is None else [*map(spelled, fact.shape)]
        types[value.name or ""] = onnx.helper.make_tensor_type_proto(fact.dtype, shape)
        if fact.constant is not None and fact.constant.size <= MOST_ELEMENTS:
            data[value.name or ""] = ir.serde.serialize_tensor(fact.constant)
    try:
        proto = ir.serde.serialize_node(node)
        found = onnx.shape_inference.infer_node_outputs(rules.definition, proto, types, data)
    except _REFUSALS:
        return results
    dims = {name: size for size, name in names.items()}

    def size(axis: onnx.TensorShapeProto.Dimension) -> Dim:
        if op.sized_by_onnx and axis.HasField("dim_value") and axis.dim_value >= 0:
            return int(axis.dim_value)
        known = dims.get(axis.dim_param) if op.sized_by_onnx else None
        return unknown_size() if known is None else known

    for value, fact in zip(node.outputs, results, strict=True):
        tensor = found.get(value.name or "", onnx.TypeProto()).tensor_type
        if tensor.elem_type:
            fact.dtype = ir.DataType(tensor.elem_type)
            fact.shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return results
