"""Find where a serialized model says its external data is, without importing onnx."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from onnxkiln.base.protobuf import fields
from onnxkiln.base.system import read_at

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

_QUICKER_TO_SEARCH = 4096  # Below this size, a byte search is faster than parsing the fields.
_SEARCHED_AT_ONCE = 1 << 20


def external_locations(model: memoryview) -> list[str]:
    """A damaged model names none. Reading it will say what is wrong."""
    try:
        return sorted(set(_locations(model, "model")))
    except (ValueError, RecursionError):
        return []


def external_locations_in(path: Path) -> list[str]:
    """The same for a file. It is not mapped, so cutting it short meanwhile crashes nothing."""
    with path.open("rb", buffering=0) as file:
        whole = _FileSlice(file.fileno(), 0, os.fstat(file.fileno()).st_size)
        return external_locations(whole[:])


class _FileSlice:
    """A part of a file that can be sliced like a memoryview. Only short slices are read."""

    def __init__(self, descriptor: int, start: int, stop: int) -> None:
        self._descriptor, self._offsets = descriptor, range(start, stop)

    def __len__(self) -> int:
        return len(self._offsets)

    def __bytes__(self) -> bytes:
        return read_at(self._descriptor, self._offsets.start, len(self))

    def __getitem__(self, part: slice) -> memoryview:
        offsets = self._offsets[part]
        inner = _FileSlice(self._descriptor, offsets.start, offsets.stop)
        if len(inner) < _QUICKER_TO_SEARCH:
            return memoryview(bytes(inner))
        return cast(memoryview, inner)


def _locations(message: memoryview, kind: str) -> Iterator[str]:
    # An attribute's list has a field for each number, and a forest's lists have millions.
    if (kind == "attribute" or len(message) < _QUICKER_TO_SEARCH) and not _has_location(message):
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


def _has_location(message: memoryview) -> bool:
    starts = range(0, len(message), _SEARCHED_AT_ONCE)
    pieces = (message[start : start + _SEARCHED_AT_ONCE + len(_LOCATION)] for start in starts)
    return any(_LOCATION in bytes(piece) for piece in pieces)
