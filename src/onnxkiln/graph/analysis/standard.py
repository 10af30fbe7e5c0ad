"""What the onnx package can tell about an operator that has no rule of its own here."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxkiln.graph.analysis.fact import MOST_ELEMENTS, Fact, unknown_size
from onnxkiln.graph.nodes import attribute, fill_of
from onnxkiln.graph.operators.schemas import Schema
from onnxkiln.sizes.dims import Dim

# Its sizes are taken for these, where it only copies or multiplies them. Elsewhere, only its ranks.
_EXACT = frozenset(
    {
        "DepthToSpace",
        "Det",
        "EyeLike",
        "GRU",
        "GridSample",
        "LSTM",
        "NonMaxSuppression",
        "OneHot",
        "RNN",
        "RandomNormal",
        "RandomUniform",
        "RoiAlign",
        "SpaceToDepth",
        "TopK",
    }
)
_REFUSALS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    ir.serde.SerdeError,
)


def result_types(
    node: ir.Node, rules: Schema, inputs: Sequence[Fact | None]
) -> list[ir.DataType | None]:
    """The element types that follow from the schema's constraints alone, which is quick."""
    if node.op_type == "Cast":
        return [ir.DataType(attribute(node, "to"))]
    if node.op_type == "ConstantOfShape":
        return [ir.DataType.from_numpy(fill_of(node).dtype)]
    sources = _type_sources(rules)
    types = []
    for index in range(len(node.outputs)):
        source = sources[min(index, len(sources) - 1)]
        if isinstance(source, tuple):
            known = (fact.dtype for i in source if i < len(inputs) and (fact := inputs[i]))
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


def ask_onnx(node: ir.Node, rules: Schema, inputs: Sequence[Fact | None]) -> list[Fact]:
    results = [Fact() for _ in node.outputs]
    names: dict[Dim, str] = {}

    def spelled(size: Dim) -> int | str:
        return size if isinstance(size, int) else names.setdefault(size, f"d{len(names)}")

    types, data = {}, {}
    for value, fact in zip(node.inputs, inputs, strict=True):
        if value is None or fact is None:
            continue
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
        if node.op_type in _EXACT and axis.HasField("dim_value") and axis.dim_value >= 0:
            return int(axis.dim_value)
        known = dims.get(axis.dim_param) if node.op_type in _EXACT else None
        return unknown_size() if known is None else known

    for value, fact in zip(node.outputs, results, strict=True):
        tensor = found.get(value.name or "", onnx.TypeProto()).tensor_type
        if tensor.elem_type:
            fact.dtype = ir.DataType(tensor.elem_type)
            fact.shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return results
