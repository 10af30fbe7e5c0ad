"""Just enough of protobuf's encoding to keep large weights out of it.

Protobuf copies every byte that it parses or serializes, and stops at 2 GB. So the weights of the
main graph are lifted out before parsing, and streamed back in while writing.
"""

from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import onnx

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WORTH_LIFTING = 4096


class CutOff(ValueError):
    """A field reaches past the end of its message."""


class _Field(NamedTuple):
    number: int
    whole: memoryview
    payload: memoryview | None  # Only a length-delimited field has one.


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """Parse a model without its large weights, which come as views, by initializer position."""
    head: list[bytes | memoryview] = []
    graph: list[bytes | memoryview] = []
    lifted: dict[int, memoryview] = {}
    position = 0
    for field in _fields(data):
        if field.number != _GRAPH or field.payload is None:
            head.append(field.whole)
            continue
        for member in _fields(field.payload):
            if member.number != _INITIALIZER or member.payload is None:
                graph.append(member.whole)
                continue
            tensor, raw = _lift(member.payload)
            graph += [_header(_INITIALIZER, len(tensor)), tensor]
            if raw is not None:
                lifted[position] = raw
            position += 1
    if graph:
        head += [_header(_GRAPH, sum(map(len, graph))), *graph]
    return onnx.ModelProto.FromString(b"".join(head)), lifted


def write_model(
    file: BinaryIO, model: onnx.ModelProto, weights: Sequence[tuple[onnx.TensorProto, memoryview]]
) -> None:
    """Write `model`, which loses its graph, with more initializers given as header and bytes."""
    graph: list[bytes | memoryview] = [model.graph.SerializeToString()]
    for tensor, raw in weights:
        opening = tensor.SerializeToString() + _header(_RAW_DATA, len(raw))
        graph += [_header(_INITIALIZER, len(opening) + len(raw)), opening, raw]
    model.ClearField("graph")
    file.writelines([model.SerializeToString(), _header(_GRAPH, sum(map(len, graph))), *graph])


def _lift(tensor: memoryview) -> tuple[bytes | memoryview, memoryview | None]:
    if len(tensor) < _WORTH_LIFTING:
        return tensor, None
    rest, raw = [], None
    for field in _fields(tensor):
        if field.number == _RAW_DATA and field.payload is not None:
            raw = field.payload
        else:
            rest.append(field.whole)
    return (tensor, None) if raw is None else (b"".join(rest), raw)


def _fields(message: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(message):
        tag, body = _varint(message, start)
        kind = tag & 7
        if tag >> 3 == 0 or kind not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise ValueError("not a protobuf field")
        if kind == _DELIMITED:
            length, body = _varint(message, body)
            end = body + length
        elif kind == _VARINT:
            end = _varint(message, body)[1]
        else:
            end = body + (8 if kind == _FIXED64 else 4)
        if end > len(message):
            raise CutOff
        yield _Field(
            tag >> 3, message[start:end], message[body:end] if kind == _DELIMITED else None
        )
        start = end


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise CutOff if start + 10 > len(data) else ValueError("not a protobuf number")


def _header(number: int, length: int) -> bytes:
    header = bytearray([number << 3 | _DELIMITED])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])
