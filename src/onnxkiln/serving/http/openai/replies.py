"""What a route gives back: one body, or server-sent events."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import orjson

EVENT_STREAM = "text/event-stream"


class Reply(NamedTuple):
    media_type: str
    chunks: Iterator[bytes]


def json_reply(document: Mapping[str, object]) -> Reply:
    return Reply("application/json", iter([to_json(document)]))


def text_reply(text: str) -> Reply:
    return Reply("text/plain; charset=utf-8", iter([text.encode()]))


def to_json(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def event(document: Mapping[str, object]) -> bytes:
    """JSON escapes line breaks, so no text can end the event or start another."""
    return b"data: %b\n\n" % to_json(document)
