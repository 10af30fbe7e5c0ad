"""Find or change where a serialized model says its external data is, without importing onnx."""

import os
import re
from collections.abc import Iterator, Mapping

from onnxkiln.base.protobuf import fields, header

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


def relocate(model: memoryview, location: str, starts: Mapping[str, int]) -> bytes:
    """Point a model at one file, within which each of its data files begins at `starts[name]`."""

    def moved(message: memoryview, kind: str) -> bytes:
        if _has_no_location(message):
            return bytes(message)
        if kind == "tensor":
            return _moved_tensor(message, location, starts)
        parts: list[bytes | memoryview] = []
        for number, whole, payload in fields(message):
            if payload is not None and number in _LEADS_TO[kind]:
                parts.append(_field(number, moved(payload, _LEADS_TO[kind][number])))
            else:
                parts.append(whole)
        return b"".join(parts)

    return moved(model, "model")


def _locations(message: memoryview, kind: str) -> Iterator[str]:
    if _has_no_location(message):
        return
    if kind != "tensor":
        for number, _, payload in fields(message):
            if payload is not None and number in _LEADS_TO[kind]:
                yield from _locations(payload, _LEADS_TO[kind][number])
    elif "location" in (entries := _external_data(message)):
        yield entries["location"]


def _moved_tensor(tensor: memoryview, location: str, starts: Mapping[str, int]) -> bytes:
    entries = _external_data(tensor)
    if not entries:
        return bytes(tensor)
    start = starts[entries["location"]]
    entries |= {"location": location, "offset": str(start + int(entries.get("offset", 0)))}
    for key in entries:
        if key.startswith("prepacked"):  # ONNX Runtime's: name|offset;length;checksum|offset;...
            entries[key] = re.sub(
                r"(?<=\|)\d+(?=;)", lambda at: str(start + int(at[0])), entries[key]
            )
    kept = [field.whole for field in fields(tensor) if field.number != _EXTERNAL_DATA]
    pairs = [_field(1, os.fsencode(key)) + _field(2, os.fsencode(entries[key])) for key in entries]
    return b"".join([*kept, *(_field(_EXTERNAL_DATA, pair) for pair in pairs)])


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


def _field(number: int, payload: bytes) -> bytes:
    return header(number, len(payload)) + payload
