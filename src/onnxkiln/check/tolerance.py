"""The error that a check allows when the user names none, and how each output is compared."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxkiln.check.compare import Rule
from onnxkiln.graph.nodes import made_by
from onnxkiln.graph.operators import Kind, is_random, operator
from onnxkiln.graph.operators.movement import Reshaping

# Shares of the largest reference value. docs/checking.md gives the reason for each.
BY_PRECISION = {"f32": 1e-3, "f16": 2e-2, "bf16": 5e-2, "int8": 1e-1}

# The reference's Sigmoid is off by up to 2e-7 however small its result is. A detector that finds
# nothing in noise gives only such results, and they must not fail a more accurate engine.
LEAST_PROBABILITY_SCALE = 1e-3

_STORED_PRECISIONS = {ir.DataType.FLOAT16: "f16", ir.DataType.BFLOAT16: "bf16"}


def default_tolerance(model: ir.Model, precision: str = "f32") -> float:
    return BY_PRECISION[lowest_precision(model, precision)]


def lowest_precision(model: ir.Model, precision: str = "f32") -> str:
    """The lowest of the precision asked for and those of the model's own arithmetic."""
    found = [precision, *(_STORED_PRECISIONS.get(dtype, "f32") for dtype in _dtypes(model))]
    if quantizes_activations(model):
        found.append("int8")
    return max(found, key=BY_PRECISION.__getitem__)


def quantizes_activations(model: ir.Model) -> bool:
    """A last bit that differs then moves a value by a level, which the next layer amplifies."""
    return any(operator(node).quantizes() for node in model.graph.all_nodes())


def output_rules(model: ir.Model) -> dict[str, Rule]:
    inexact = _fed_by_floats(model)
    return {
        str(value.name): Rule(
            exact=value not in inexact,
            least_scale=LEAST_PROBABILITY_SCALE if _is_sigmoid(value) else 0.0,
        )
        for value in model.graph.outputs
    }


def _is_sigmoid(value: ir.Value | None) -> bool:
    while node := made_by(value, "Identity", "Transpose", *Reshaping.op_types()):
        value = node.inputs[0]
    return made_by(value, "Sigmoid") is not None


def _fed_by_floats(model: ir.Model) -> set[ir.Value]:
    """The values in which rounding could excuse a difference."""
    sources = [*model.graph.inputs, *model.graph.initializers.values()]
    inexact = {value for value in sources if value.dtype is None or value.dtype.is_floating_point()}
    for node in model.graph:
        measures = operator(node).kind is Kind.MEASUREMENT
        reads_floats = not measures and not inexact.isdisjoint(node.inputs)
        if reads_floats or _may_make_floats(node):
            inexact.update(node.outputs)
    return inexact


def _dtypes(model: ir.Model) -> set[ir.DataType]:
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    declared = {value.dtype for value in [*values, *model.graph.inputs] if value.dtype is not None}
    return declared.union(*(_named_dtypes(node) for node in model.graph.all_nodes()))


def _named_dtypes(node: ir.Node) -> Iterator[ir.DataType]:
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            yield attribute.value.dtype
        elif name in ("to", "dtype") and attribute.type == ir.AttributeType.INT:
            yield ir.DataType(attribute.as_int())


def _may_make_floats(node: ir.Node) -> bool:
    kinds = {attribute.type for attribute in node.attributes.values()}
    return (
        bool(kinds & {ir.AttributeType.FLOAT, ir.AttributeType.FLOATS, ir.AttributeType.GRAPH})
        or is_random(node)
        or any(dtype.is_floating_point() for dtype in _named_dtypes(node))
    )
