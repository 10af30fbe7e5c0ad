"""Find the external data files that a serialized model names, without importing onnx."""

import os
from collections.abc import Iterator

from onnxkiln.base.protobuf import fields

# For each message of onnx.proto, the fields that can lead to a tensor.
_LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA = 13
_IS_EXTERNAL = b"\x70\x01"  # data_location = EXTERNAL
_LOCATION = b"\x0a\x08location"  # key = "location"

_QUICKER_TO_SEARCH = 4096  # Bytes that are searched sooner than they are walked.


def external_locations(model: memoryview) -> list[str]:
    """A damaged model names none. Reading it will say what is wrong."""
    try:
        return sorted(set(_locations(model, "model")))
    except (ValueError, RecursionError):
        return []


def _locations(message: memoryview, kind: str) -> Iterator[str]:
    if len(message) < _QUICKER_TO_SEARCH and _LOCATION not in bytes(message):
        return
    if kind != "tensor":
        for number, _, payload in fields(message):
            if payload is not None and number in _LEADS_TO[kind]:
                yield from _locations(payload, _LEADS_TO[kind][number])
    elif any(field.whole == _IS_EXTERNAL for field in fields(message)):
        for number, _, payload in fields(message):
            if payload is not None and number == _EXTERNAL_DATA:
                entry = {field.number: bytes(field.payload or b"") for field in fields(payload)}
                if entry.get(1) == b"location":
                    yield os.fsdecode(entry.get(2, b""))
