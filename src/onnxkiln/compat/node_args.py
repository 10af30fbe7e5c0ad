"""Describes a session's inputs and outputs as ONNX Runtime does, with the names of their axes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from onnxkiln.base.protobuf import fields, header, payloads_at
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.system import map_file

AxisNames = Mapping[str, Sequence[str | None]]

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}

# Numbers of fields in onnx.proto.
_GRAPH, _INPUT, _OUTPUT, _NAME, _DIM_PARAM = 7, 11, 12, 1, 2
_PATH_TO_DIMS = (2, 1, 2, 1)  # type, tensor_type, shape, dim


@dataclass(frozen=True)
class NodeArg:
    """It can be unpacked, but it is not a tuple, because programs hash it and format it with %."""

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)

    def __iter__(self) -> Iterator[Any]:
        return iter(astuple(self))


def described(
    spec: TensorSpec, types: Mapping[str, str], names: AxisNames, sizes: Mapping[str, int]
) -> NodeArg:
    """`types` has the values that are not tensors, and `sizes` the overridden dimensions."""
    shape = list(spec.shape or ())
    if len(written := names.get(spec.name, ())) == len(shape):
        shape = [name if axis is None else axis for axis, name in zip(shape, written, strict=True)]
    tensor = f"tensor({_TYPE_NAMES.get(spec.dtype.name, spec.dtype.name)})"
    shape = [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in shape]
    return NodeArg(spec.name, types.get(spec.name, tensor), shape)


def axis_names(model: object) -> AxisNames:
    """The names of axes as the file spells them.

    Our specs drop names that mean nothing, such as "?". Libraries take them to mean a free size.
    """
    with suppress(OSError, ValueError):  # It is not an ONNX file, but a .kiln file or an address.
        if isinstance(model, str | bytes):
            return {
                _text(value, _NAME) or "": [
                    _text(dim, _DIM_PARAM) for dim in payloads_at(value, _PATH_TO_DIMS)
                ]
                for graph in payloads_at(_contents(model), [_GRAPH])
                for number, _, value in fields(graph)
                if number in (_INPUT, _OUTPUT) and value is not None
            }
    return {}


def without_axis_names(model: str | bytes) -> bytes:
    """A copy of an ONNX file without the names of the axes of its inputs and outputs."""
    data = _contents(model)
    paths = [(_GRAPH, side, *_PATH_TO_DIMS, _DIM_PARAM) for side in (_INPUT, _OUTPUT)]
    return b"".join(_without(data, paths))


def _without(message: memoryview, paths: Sequence[Sequence[int]]) -> Iterator[bytes | memoryview]:
    for number, whole, payload in fields(message):
        further = [path[1:] for path in paths if path[0] == number]
        if not further or payload is None:
            yield whole
        elif all(further):
            parts = list(_without(payload, further))
            yield from (header(number, sum(map(len, parts))), *parts)


def _contents(model: str | bytes) -> memoryview:
    return map_file(Path(model)) if isinstance(model, str) else memoryview(model)


def _text(message: memoryview, number: int) -> str | None:
    return next((str(text, "utf-8") for text in payloads_at(message, [number])), None)
