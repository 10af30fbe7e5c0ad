"""The inputs and outputs of a model: what they declare, and pinning their free sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.errors import InputError
from onnxkiln.base.merged import stack_shapes
from onnxkiln.base.specs import LONGEST_AXIS, TensorSpec, clean_axis
from onnxkiln.graph.fact import FactTable
from onnxkiln.graph.nodes import attribute, graphs, made_by, operand
from onnxkiln.sizes.dims import Dim, symbols

Shapes = Mapping[str, Sequence[int | None]]

# A key of `value.meta`: the TypeProto of an input or output that holds maps, which onnx_ir lacks.
MAP_TYPE = "onnxkiln.map_type"


def input_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    return tuple(map(_spec, model.graph.inputs))


def output_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    """As the file declares them or, after a clean-up, as far as possible as they were inferred."""
    return tuple(map(_spec, model.graph.outputs))


def map_keys(model: ir.Model) -> dict[str, list[Any]]:
    """The sorted keys of each output that a ZipMap makes."""
    found = {}
    for output in model.graph.outputs:
        value = output
        while (node := made_by(value, "Identity")) is not None:
            value = operand(node, 0)
        if (node := value.producer()) is not None and node.op_type == "ZipMap":
            keys = attribute(node, "classlabels_strings") or attribute(
                node, "classlabels_int64s", ()
            )
            found[str(output.name)] = sorted(set(keys))
    return found


def container_types(model: ir.Model) -> dict[str, str]:
    """The types of the inputs and outputs that are no tensors, as ONNX Runtime spells them."""

    def spelled(declared: onnx.TypeProto) -> str:
        if declared.HasField("sequence_type"):
            return f"seq({spelled(declared.sequence_type.elem_type)})"
        if declared.HasField("optional_type"):
            return f"optional({spelled(declared.optional_type.elem_type)})"
        if declared.HasField("map_type"):
            key = ir.DataType(declared.map_type.key_type).name.lower()
            return f"map({key},{spelled(declared.map_type.value_type)})"
        return f"tensor({ir.DataType(declared.tensor_type.elem_type).name.lower()})"

    return {
        str(edge.name): spelled(edge.meta.get(MAP_TYPE) or ir.serde.serialize_value(edge).type)
        for edge in (*model.graph.inputs, *model.graph.outputs)
        if MAP_TYPE in edge.meta or isinstance(edge.type, ir.SequenceType | ir.OptionalType)
    }


def clean_shape(shape: ir.Shape) -> tuple[int | str | None, ...]:
    """Each axis as a size, a name that means something, or None."""
    return tuple(clean_axis(axis if isinstance(axis, int) else axis.value) for axis in shape)


def pin_shapes(model: ir.Model, shapes: Shapes) -> None:
    """Fix sizes of inputs. A named size is fixed in every input and output that has it."""
    inputs = {value.name: value for value in model.graph.inputs}
    named: dict[str, int] = {}
    for name, sizes in stack_shapes(model.metadata_props, shapes).items() if shapes else ():
        if name not in inputs:
            known = ", ".join(f'"{known}"' for known in inputs)
            raise InputError(f'a shape was given for "{name}", but the inputs are {known}')
        stored = inputs[name].shape
        declared = (None,) * len(sizes) if stored is None else clean_shape(stored)
        _check_pins(name, declared, sizes, named)
        inputs[name].shape = ir.Shape(
            [
                axis if size is None else int(size)
                for axis, size in zip(declared, sizes, strict=True)
            ]
        )
    for value in (*model.graph.inputs, *model.graph.outputs) if named else ():
        if value.shape is not None:
            axes = clean_shape(value.shape)
            value.shape = ir.Shape([named.get(a, a) if isinstance(a, str) else a for a in axes])


def _check_pins(
    name: str,
    declared: Sequence[int | str | None],
    sizes: Sequence[int | None],
    named: dict[str, int],
) -> None:
    given = f'the shape {tuple(sizes)} given for "{name}"'
    if len(sizes) != len(declared):
        raise InputError(f"{given} has {len(sizes)} axes, but the input has {len(declared)}")
    for index, (axis, size) in enumerate(zip(declared, sizes, strict=True)):
        if size is None:
            continue
        if not isinstance(size, int | np.integer) or not 0 <= size <= LONGEST_AXIS:
            raise InputError(f"{given} must hold sizes from 0 to {LONGEST_AXIS}, or None")
        if isinstance(axis, int) and axis != size:
            raise InputError(f"{given} does not fit: the model fixes axis {index} at {axis}")
        if isinstance(axis, str) and named.setdefault(axis, int(size)) != size:
            raise InputError(f"{given} makes {axis} {size}, but it is already {named[axis]}")


def _spec(value: ir.Value) -> TensorSpec:
    """Strings, sequences and values of unknown type all have the dtype `object`."""
    name, optional = value.name or "", value.is_graph_input() and value.const_value is not None
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return TensorSpec(name, np.dtype(object), None, isinstance(value.type, ir.OptionalType))
    shape = None if value.shape is None else clean_shape(value.shape)
    return TensorSpec(name, value.type.dtype.numpy(), shape, optional)


def annotate_outputs(model: ir.Model, facts: FactTable) -> None:
    """Declare what the facts show. A declared axis stays unless it is stale or has a known size."""
    names: dict[Dim, str | None] = {}
    for value in model.graph.inputs:
        sizes = facts[value].shape
        if value.shape is not None and sizes is not None:
            for size, axis in zip(sizes, clean_shape(value.shape), strict=True):
                if not isinstance(axis, int):
                    names[size] = axis
    free, taken = symbols(*names), set(names.values())

    def best(size: Dim, declared: int | str | None) -> int | str | None:
        if isinstance(size, int):
            return size
        if isinstance(declared, int):
            return names.get(size) if size.symbols <= free else declared
        return names.get(size, declared) if declared is None or declared in taken else declared

    for graph in graphs(model.graph):
        for value in graph.outputs:
            fact = facts[value]
            if value.is_graph_input() or fact.dtype is None:
                continue
            if value.type is None:
                value.type = ir.TensorType(fact.dtype)
            if fact.shape is not None:
                fits = value.shape is not None and len(value.shape) == fact.rank
                old = clean_shape(value.shape) if value.shape and fits else [None] * fact.rank
                value.shape = ir.Shape(list(map(best, fact.shape, old)))
