"""Reads a request's fields from a body of JSON, or from a form with a file."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.messages import read_object
from onnxkiln.serving.http.openai import requests

R = TypeVar("R", bound=requests.Request)

_PIECE_BYTES = 64 << 10


def from_json(kind: type[R]) -> Callable[[Request, bytes], Awaitable[R]]:
    async def read(_: Request, body: bytes) -> R:
        return kind.read(read_object(body))

    return read


def from_form(kind: type[R]) -> Callable[[Request, bytes], Awaitable[R]]:
    async def read(request: Request, body: bytes) -> R:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise HTTPError("send the file and the other fields as multipart/form-data")
        parser = MultiPartParser(request.headers, _pieces(body), max_files=1, max_fields=64)
        parser.spool_max_size = len(body)  # A recording is never written to the disk.
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise HTTPError(f"the form cannot be read: {error}") from None
        fields: dict[str, object] = {}
        for name, value in form.items():
            if name.endswith("[]"):
                fields[name[:-2]] = form.getlist(name)
            elif isinstance(value, UploadFile):
                fields[name] = await value.read()
            elif name == "file":
                raise HTTPError('"file" must be an uploaded file, not text', field=name)
            else:
                fields[name] = value
        await form.close()
        return kind.read(fields, strict=False)

    return read


async def _pieces(body: bytes) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]
        await asyncio.sleep(0)
