"""Keep large weights out of protobuf.

Protobuf copies every byte that it parses or serializes, and stops at 2 GB. So the weights of the
main graph are lifted out before parsing, and streamed back in while writing.
"""

from collections.abc import Sequence
from typing import BinaryIO

import onnx

from onnxkiln.base.protobuf import fields, header

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_WORTH_LIFTING = 4096


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """Parse a model without its large weights, which come as views, by initializer position."""
    head: list[bytes | memoryview] = []
    graph: list[bytes | memoryview] = []
    lifted: dict[int, memoryview] = {}
    position = 0
    for field in fields(data):
        if field.number != _GRAPH or field.payload is None:
            head.append(field.whole)
            continue
        for member in fields(field.payload):
            if member.number != _INITIALIZER or member.payload is None:
                graph.append(member.whole)
                continue
            tensor, raw = _lift(member.payload)
            graph += [header(_INITIALIZER, len(tensor)), tensor]
            if raw is not None:
                lifted[position] = raw
            position += 1
    if graph:
        head += [header(_GRAPH, sum(map(len, graph))), *graph]
    return onnx.ModelProto.FromString(b"".join(head)), lifted


def write_model(
    file: BinaryIO, model: onnx.ModelProto, weights: Sequence[tuple[onnx.TensorProto, memoryview]]
) -> None:
    """Write `model`, which loses its graph, with more initializers given as header and bytes."""
    graph: list[bytes | memoryview] = [model.graph.SerializeToString()]
    for tensor, raw in weights:
        opening = tensor.SerializeToString() + header(_RAW_DATA, len(raw))
        graph += [header(_INITIALIZER, len(opening) + len(raw)), opening, raw]
    model.ClearField("graph")
    file.writelines([model.SerializeToString(), header(_GRAPH, sum(map(len, graph))), *graph])


def _lift(tensor: memoryview) -> tuple[bytes | memoryview, memoryview | None]:
    if len(tensor) < _WORTH_LIFTING:
        return tensor, None
    rest, raw = [], None
    for field in fields(tensor):
        if field.number == _RAW_DATA and field.payload is not None:
            raw = field.payload
        else:
            rest.append(field.whole)
    return (tensor, None) if raw is None else (b"".join(rest), raw)
