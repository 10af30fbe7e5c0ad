"""What the ONNX standard says about an operator at an opset."""

import functools
from dataclasses import dataclass

import onnx
import onnx.defs
import onnx_ir as ir

NEWEST_STUDIED = 29

# bfloat16, the floats of 8 bits and fewer and the integers of fewer, which NumPy itself lacks.
NARROW_TYPES = [t for t in ir.DataType if t and t.numpy().type.__module__ == "ml_dtypes"]


@dataclass(frozen=True, eq=False)
class Schema:
    """The parts of an `onnx.defs.OpSchema` that are asked for often, as plain Python."""

    definition: onnx.defs.OpSchema
    since: int
    inputs: range
    outputs: range
    optional_inputs: frozenset[int]
    attributes: dict[str, int]  # Name -> AttributeProto type.
    required_attributes: frozenset[str]


@functools.cache
def schema(op_type: str, opset: int, domain: str = "") -> Schema | None:
    """None for an operator that the standard does not have at that opset."""
    try:
        found = onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    return Schema(
        found,
        found.since_version,
        range(found.min_input, found.max_input + 1),
        range(found.min_output, found.max_output + 1),
        frozenset(i for i, formal in enumerate(found.inputs) if formal.option == optional),
        {name: int(entry.type) for name, entry in found.attributes.items()},  # type: ignore[call-overload]
        frozenset(name for name, attribute in found.attributes.items() if attribute.required),
    )


@functools.cache
def studied_schema(op_type: str, opset: int, domain: str = "") -> Schema | None:
    """None also for a version of an operator that is newer than the rules written for it."""
    found = schema(op_type, opset, domain)
    return found if found is not None and found.since <= NEWEST_STUDIED else None


@functools.cache
def accepts(op_type: str, opset: int, dtype: int, index: int = 0) -> bool:
    """Whether the operator exists at this opset and takes that element type at that input."""
    found = schema(op_type, opset)
    if found is None:
        return False
    name = onnx.TensorProto.DataType.Name(dtype).lower()
    return f"tensor({name})" in found.definition.inputs[index].types
