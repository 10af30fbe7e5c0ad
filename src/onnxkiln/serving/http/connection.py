"""Moves bodies to and from clients that may be slow, stalled or gone."""

import asyncio
import json
import zlib
from collections import deque
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from onnxkiln.serving.http.budget import Lease
from onnxkiln.serving.http.errors import CLIENT_CLOSED, HTTPError
from onnxkiln.serving.http.settings import ServerSettings

T = TypeVar("T")

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PIECE_BYTES = 256 << 10
_MOST_HEAD_BYTES = 1 << 20
_FEW_PIPELINED = 16
_LOST = "onnxkiln.connection_lost"  # In a request's scope: the Future of its connection's end.


class Connection(HttpToolsProtocol):
    """Ends when a request's headers are late, a write stalls, or the server's time to stop is up.

    The last two abort it, as closing first waits until the client has read everything.
    """

    def __init__(self, settings: ServerSettings, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._settings = settings
        self._stall: asyncio.TimerHandle | None = None
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._head_bytes: int | None = None  # None unless headers are arriving.
        self._lost = self.loop.create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any unsent byte pauses writing.
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_due.cancel()
        self._lost.set_result(None)
        self.resume_writing()
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MOST_HEAD_BYTES:
                self.send_400_response(f"The headers are over {_MOST_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self.scope["state"][_LOST] = self._lost

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_bytes = None
        self._headers_due.cancel()
        self._unanswered.append(self.cycle)
        self._keep_reading()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._keep_reading()

    def _keep_reading(self) -> None:
        """Only by reading does the server see a client leave."""
        if len(self._unanswered) <= _FEW_PIPELINED:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered.popleft()
        if not self._unanswered:
            self._await_request()

    def _await_request(self) -> None:
        """Unlike uvicorn's keep-alive timeout, this one is not put off by bytes that trickle in."""
        timeout = self._settings.client_timeout
        self._headers_due = self.loop.call_later(timeout, self.transport.close)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = self.loop.call_later(self._settings.client_timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(self._settings.shutdown_timeout, self.transport.abort)


async def read_body(request: Request, lease: Lease, limit: int, timeout: float) -> bytes:
    """The body, decompressed. `timeout` is how long it may pause."""
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPError(
            f'Content-Encoding "{encoding:.40}" is not supported. Use gzip or deflate',
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
        )
    body = _Buffer("the body", lease, limit)
    body.check_size(int(request.headers.get("content-length", 0)))
    more = True
    while more:
        try:
            async with asyncio.timeout(timeout):
                message = await request.receive()
        except TimeoutError:
            raise HTTPError("the body stopped arriving", HTTPStatus.REQUEST_TIMEOUT) from None
        if message["type"] != "http.request":
            raise HTTPError("the client left before the body had arrived", CLIENT_CLOSED)
        body.append(message.get("body", b""))
        more = message.get("more_body", False)
    if encoding != "identity" and body.size:
        packed, body = body.pieces, _Buffer("the decompressed body", lease, limit)
        for piece in _inflate(packed):
            body.append(piece)
            await asyncio.sleep(0)
    return b"".join(body.pieces)


async def unless_disconnected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, and cancel it if the client leaves. The body must have been read."""

    def cancel(_: object) -> None:
        if is_running:  # The work may have ended since this call was scheduled.
            deadline.reschedule(0)

    lost, is_running = request.scope["state"][_LOST], True
    try:
        async with asyncio.timeout(None) as deadline:
            lost.add_done_callback(cancel)
            try:
                return await work
            finally:
                is_running = False
                lost.remove_done_callback(cancel)
    except TimeoutError:
        raise HTTPError("the client left before its answer was ready", CLIENT_CLOSED) from None


def json_response(
    content: object, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


async def write_body(
    send: Send, headers: Mapping[str, str], parts: Sequence[bytes | memoryview]
) -> None:
    """Send a piece at a time, so that the transport never holds a copy of the whole."""
    size = sum(map(len, parts))
    fields = [(k.encode(), v.encode()) for k, v in {**headers, "content-length": str(size)}.items()]
    await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": fields})
    if size <= _PIECE_BYTES:
        return await send({"type": "http.response.body", "body": b"".join(parts)})
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            piece = bytes(part[start : start + _PIECE_BYTES])
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
    return await send({"type": "http.response.body"})


class _Buffer:
    def __init__(self, name: str, lease: Lease, limit: int) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self._name, self._lease, self._limit = name, lease, limit

    def append(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.size += len(piece)
        self.check_size(self.size)
        if not self._lease.grow(len(piece)):
            raise HTTPError(
                "the server holds too much request data. Try again later",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )

    def check_size(self, size: int) -> None:
        if size > self._limit:
            raise HTTPError(
                f"{self._name} is over the limit of {self._limit} bytes",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )


def _inflate(packed: Sequence[bytes]) -> Iterator[bytes]:
    """Inflate a piece at a time, so that a bomb is stopped at the limit."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    for data in packed:
        piece = b""
        while data or len(piece) == _PIECE_BYTES:
            try:
                piece = inflater.decompress(data, _PIECE_BYTES)
            except zlib.error as error:
                raise HTTPError(f"the body cannot be decompressed: {error}") from None
            if inflater.unused_data:
                raise HTTPError("the body goes on after its compressed data")
            data = inflater.unconsumed_tail
            yield piece
    if not inflater.eof:
        raise HTTPError("the compressed body is cut short")
