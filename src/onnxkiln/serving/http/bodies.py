"""Reads request bodies within two limits: one for each body, and one for all that are held."""

import asyncio
import zlib
from http import HTTPStatus

from starlette.requests import Request

from onnxkiln.serving.http.errors import HTTPError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_LEAST_BUDGET = 256 << 20
_STALL_SECONDS = 60


class Budget:
    """The bytes that requests in progress may hold. Used from the event loop only."""

    def __init__(self, max_body: int) -> None:
        self.max_body = max_body
        self.free = max(4 * max_body, _LEAST_BUDGET)


class Body:
    """One request's body, which counts against the budget until the `with` block ends."""

    def __init__(self, request: Request, budget: Budget) -> None:
        self._request = request
        self._budget = budget
        self._held = 0

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.free += self._held

    async def read(self) -> bytes:
        headers = self._request.headers
        encoding = headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPError(
                f'Content-Encoding "{encoding:.40}" is not supported. Use gzip or deflate',
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            )
        self._check_size(int(headers.get("content-length", 0)), "the body")
        body = await self._receive()
        if encoding != "identity" and body:
            body = await self._inflate(body)
        return body

    async def _receive(self) -> bytes:
        chunks = []
        while True:
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    message = await self._request.receive()
            except TimeoutError:
                raise HTTPError("the body stopped arriving", HTTPStatus.REQUEST_TIMEOUT) from None
            if message["type"] != "http.request":
                raise HTTPError("the client left before the body had arrived")
            chunks.append(message.get("body", b""))
            self._hold(len(chunks[-1]))
            self._check_size(self._held, "the body")
            if not message.get("more_body"):
                return b"".join(chunks)

    async def _inflate(self, packed: bytes) -> bytes:
        """Inflate a piece at a time, so that a bomb is stopped at the limit."""
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        pieces, size = [], 0
        while not inflater.eof:
            try:
                piece = inflater.decompress(packed, 1 << 20)
            except zlib.error as error:
                raise HTTPError(f"the body cannot be decompressed: {error}") from None
            packed = inflater.unconsumed_tail
            if not (piece or packed or inflater.eof):
                raise HTTPError("the compressed body is cut short")
            pieces.append(piece)
            size += len(piece)
            self._check_size(size, "the decompressed body")
            self._hold(len(piece))
            await asyncio.sleep(0)
        if inflater.unused_data:
            raise HTTPError("the body goes on after its compressed data")
        return b"".join(pieces)

    def _check_size(self, size: int, what: str) -> None:
        if size > self._budget.max_body:
            raise HTTPError(
                f"{what} is over the limit of {self._budget.max_body} bytes (--max-body)",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )

    def _hold(self, size: int) -> None:
        if size > self._budget.free:
            raise HTTPError(
                "the server holds too much request data. Try again later",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )
        self._budget.free -= size
        self._held += size
