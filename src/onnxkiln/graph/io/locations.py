"""Find where a serialized model says its external data is, without importing onnx."""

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
    if _has_no_location(message):
        return
    if kind != "tensor":
        for number, _, payload in fields(message):
            if payload is not None and number in _LEADS_TO[kind]:
                yield from _locations(payload, _LEADS_TO[kind][number])
    elif "location" in (entries := _external_data(message)):
        yield entries["location"]


def _external_data(tensor: memoryview) -> dict[str, str]:
    entries, is_external = {}, False
    for number, whole, payload in fields(tensor):
        is_external |= whole == _IS_EXTERNAL
        if payload is not None and number == _EXTERNAL_DATA:
            pair = {
                each.number: os.fsdecode(bytes(each.payload or b"")) for each in fields(payload)
            }
            entries[pair.get(1, "")] = pair.get(2, "")
    return entries if is_external else {}


def _has_no_location(message: memoryview) -> bool:
    return len(message) < _QUICKER_TO_SEARCH and _LOCATION not in bytes(message)
