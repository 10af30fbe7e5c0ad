"""Protobuf's encoding, for walking a message without parsing or copying it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class CutOff(ValueError):
    """A field reaches past the end of its message."""


class Field(NamedTuple):
    number: int
    whole: memoryview
    payload: memoryview | None  # Only a length-delimited field has one.


def fields(message: memoryview) -> Iterator[Field]:
    """Give the fields in their stored order, or raise ValueError."""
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
        yield Field(tag >> 3, message[start:end], message[body:end] if kind == _DELIMITED else None)
        start = end


def payloads_at(message: memoryview, path: Sequence[int]) -> Iterator[memoryview]:
    """The contents of the fields that these numbers lead to, through nested messages."""
    for number, _, payload in fields(message):
        if number == path[0] and payload is not None:
            yield from payloads_at(payload, path[1:]) if path[1:] else [payload]


def header(number: int, length: int) -> bytes:
    """The bytes that open a length-delimited field."""
    opening = bytearray()
    for value in (number << 3 | _DELIMITED, length):
        while value >= 0x80:
            opening.append(value & 0x7F | 0x80)
            value >>= 7
        opening.append(value)
    return bytes(opening)


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise CutOff if start + 10 > len(data) else ValueError("not a protobuf number")
