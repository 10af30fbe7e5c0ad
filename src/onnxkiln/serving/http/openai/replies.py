"""What a route gives back: one body, or server-sent events."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import orjson


class Body(NamedTuple):
    media_type: str
    data: bytes


Reply = Body | Iterator[bytes]


def json_reply(document: Mapping[str, object]) -> Body:
    return Body("application/json", to_json(document))


def text_reply(text: str) -> Body:
    return Body("text/plain; charset=utf-8", text.encode())


def to_json(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def event(document: Mapping[str, object]) -> bytes:
    """JSON escapes line breaks, so no text can end the event or start another."""
    return b"data: %b\n\n" % to_json(document)
