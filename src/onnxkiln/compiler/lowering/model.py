"""Lowers a whole model: from its declared inputs to tensors that its caller can own."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.specs import TensorSpec
from onnxkiln.compiler.lowering import containers
from onnxkiln.compiler.lowering import operators as _registered  # noqa: F401
from onnxkiln.compiler.lowering.driver import Refusal, Walk, unknown_operators
from onnxkiln.compiler.lowering.maps import describe_objects, map_input
from onnxkiln.compiler.lowering.narrow import WIDE, Narrow, bits_type, encoded
from onnxkiln.compiler.lowering.types import SUPPORTED, texts_of
from onnxkiln.compiler.tensor.control import RanksDiffer, owned
from onnxkiln.compiler.tensor.core import BitsOf, Input, Tensor
from onnxkiln.compiler.tensor.expr import STRING, Origin
from onnxkiln.compiler.tensor.scope import Scope, Settings
from onnxkiln.compiler.tensor.strings import Maps, string_numbers
from onnxkiln.engine.header import ObjectTypes
from onnxkiln.graph.signature import MAP_TYPE, input_specs
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape


@dataclass(frozen=True)
class Lowered:
    scope: Scope
    inputs: list[Input]
    outputs: dict[Tensor, tuple[str, Shape]]  # The row-major memory of each output.
    specs: tuple[TensorSpec, ...]
    objects: ObjectTypes | None


def lower_model(model: ir.Model, settings: Settings) -> Lowered:
    try:
        with Scope(settings).entered() as scope:
            return _lower(model, scope)
    except Refusal as refusal:
        raise Refusal({**refusal.reasons, **unknown_operators(model)}) from None
    except RanksDiffer:
        raise UnsupportedError(
            "the native engine cannot run a model in which the rank of an output depends on the "
            "inputs, through an If or a Squeeze without axes. Fix their sizes with shapes=."
        ) from None


def _lower(model: ir.Model, scope: Scope) -> Lowered:
    graph, named_sizes = model.graph, dict[str, Dim]()
    walk = Walk(model.opset_imports, collections.ChainMap(), {})
    inputs = []
    for value, spec in zip(graph.inputs, input_specs(model), strict=True):
        if MAP_TYPE in value.meta or containers.is_container_type(value.type):
            take = map_input if MAP_TYPE in value.meta else containers.container_input
            walk.tensors[value], parts = take(value)
            inputs += parts
            continue
        try:
            inputs.append(declared_input(value, spec, named_sizes))
        except UnsupportedError as error:
            unknown = unknown_operators(model)
            also = f"; and {Refusal(unknown)}" if unknown else ""
            raise UnsupportedError(f"{error}{also}") from None
        walk.bind(value, inputs[-1])

    values = list(dict.fromkeys(graph.outputs))
    results = dict(zip(values, walk.finish(list(graph), values), strict=True))
    return finished(scope, walk, inputs, results, named_sizes)


def finished(
    scope: Scope,
    walk: Walk,
    inputs: list[Input],
    outputs: Mapping[ir.Value, Tensor],
    named_sizes: Mapping[str, Dim],
) -> Lowered:
    """Give each output its declared type, and memory of its own."""
    scope.move_to(Origin("", ""))
    outputs = {value: _as_declared(value, result, walk) for value, result in outputs.items()}
    names = {size: name for name, size in named_sizes.items()}
    specs = tuple(_spec(value.name or "", result, names) for value, result in outputs.items())
    stored: dict[str, Tensor] = {}
    for value, result in outputs.items():
        if isinstance(result, containers.Container):
            stored |= containers.output_parts(value, result)
        else:
            stored[value.name or ""] = result
    memory = owned([encoded(x) if isinstance(x, Narrow) else x for x in stored.values()])
    shaped = {}
    for tensor, (name, result) in zip(memory, stored.items(), strict=True):
        shaped[tensor] = name, result.shape
        if isinstance(result, Narrow):
            tensor.known_as = BitsOf(result.dtype)
    inputs = [*inputs, *scope.token_inputs]
    return Lowered(scope, inputs, shaped, specs, describe_objects(walk.tensors, outputs))


def _as_declared(output: ir.Value, result: Tensor, walk: Walk) -> Tensor:
    if containers.is_container(result):
        return containers.packed(result)
    return result if output.dtype == ir.DataType.FLOAT else walk.as_stored(output, result)


def _spec(name: str, result: Tensor, names: Mapping[Dim, str]) -> TensorSpec:
    if isinstance(result, Maps | containers.Container):
        return TensorSpec(name, np.dtype(object), None)
    shape = tuple(size if isinstance(size, int) else names.get(size) for size in result.shape)
    return TensorSpec(name, np.dtype(object) if result.dtype == STRING else result.dtype, shape)


def declared_input(value: ir.Value, spec: TensorSpec, named_sizes: dict[str, Dim]) -> Input:
    is_text = value.dtype == ir.DataType.STRING
    if not isinstance(value.type, ir.TensorType) or not (is_text or spec.dtype in SUPPORTED):
        raise UnsupportedError(f'the native engine cannot take input "{spec.name}": {value.type}')
    if spec.shape is None:
        raise UnsupportedError(
            f'the native engine needs the rank of input "{spec.name}". Give it with shapes='
        )

    def size(declared: int | str | None, axis: int) -> Dim:
        if isinstance(declared, str):
            own = dims.symbol(declared)  # A default need not fit the inputs that are given.
            return named_sizes.setdefault(declared, own) if value.const_value is None else own
        return dims.symbol(f"{spec.name}[{axis}]") if declared is None else declared

    shape = tuple(size(declared, axis) for axis, declared in enumerate(spec.shape))
    if is_text:
        texts = None if value.const_value is None else string_numbers(texts_of(value.const_value))
        return Input(spec.name, STRING, shape, texts)
    default = None if value.const_value is None else value.const_value.numpy()
    if spec.dtype not in WIDE:
        return Input(spec.name, spec.dtype, shape, default)
    dtype = bits_type(spec.dtype)
    bits = Input(spec.name, dtype, shape, None if default is None else default.view(dtype))
    bits.known_as = BitsOf(spec.dtype)
    return bits
