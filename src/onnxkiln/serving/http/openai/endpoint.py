"""One request to a /v1 route, from its body to the last byte of its answer.

The route itself runs on a thread, and is told through an Event when its client has left.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Generic, TypeVar

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from onnxkiln.base.errors import KilnError
from onnxkiln.serving.http.budget import Budgets, Lease
from onnxkiln.serving.http.connection import read_body, unless_disconnected, write_body
from onnxkiln.serving.http.errors import CLIENT_CLOSED, HTTPError, as_http_error, error_body
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.openai import requests
from onnxkiln.serving.http.openai.replies import EVENT_STREAM, Reply, event
from onnxkiln.serving.http.openai.served import ServedTask
from onnxkiln.serving.http.repository import Repository
from onnxkiln.serving.http.settings import ServerSettings
from onnxkiln.serving.http.versions import Version, log

R = TypeVar("R", bound=requests.Request)
T = TypeVar("T")


@dataclass(frozen=True)
class Call(Generic[T]):
    """What a route gets beside the request's fields."""

    task: T
    settings: ServerSettings
    cancel: threading.Event


@dataclass(frozen=True)
class Operation(Generic[R, T]):
    """What one route does: the kind of model that it needs, and how it reads and answers."""

    task: type[T]
    read: Callable[[Request, bytes], Awaitable[R]]
    answer: Callable[[R, Call[T]], Reply]
    most_bytes: int | None = requests.MOST_JSON_BYTES  # Of a body, if less than --max-body.
    answer_bytes: Callable[[R, T], int] = lambda request, task: 0  # An estimate, if it is large.


class Endpoint(Generic[R, T]):
    def __init__(
        self,
        operation: Operation[R, T],
        settings: ServerSettings,
        repository: Repository[ServedTask],
        metrics: Metrics,
        budgets: Budgets,
    ) -> None:
        self._operation = operation
        self._settings = settings
        self._repository = repository
        self._metrics = metrics
        self._budgets = budgets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start, settings = Request(scope, receive), time.perf_counter(), self._settings
        model, status, response = "", CLIENT_CLOSED, _Response(send)
        try:
            with Lease(self._budgets.answers) as room:
                with Lease(self._budgets.bodies) as held:
                    limit = min(settings.max_body, self._operation.most_bytes or settings.max_body)
                    body = await read_body(request, held, limit, settings.client_timeout)
                    fields = await self._operation.read(request, body)
                    del body
                    version = await self._repository.find(fields.model)
                    model = version.name
                    respond = self._respond(fields, version, response, room)
                    await unless_disconnected(request, respond)
                status = int(HTTPStatus.OK)
                self._metrics.latency.labels(model).observe(time.perf_counter() - start)
                await response.finish(room)
        except Exception as error:
            told = as_http_error(error)
            status = int(told.status)
            if not response.is_streaming:
                raise
            if not isinstance(error, KilnError):
                log.exception("a stream of %s failed", model)
            await response.write(event(error_body(told, scope["path"])), is_last=True)
        finally:
            self._metrics.requests.labels(model, status).inc()

    async def _respond(
        self, fields: R, version: Version[ServedTask], response: "_Response", room: Lease
    ) -> None:
        operation, settings = self._operation, self._settings
        with await version.open() as served:
            call = Call(served.task_as(operation.task, fields.model), settings, threading.Event())
            try:
                async with asyncio.timeout(settings.request_timeout or None), served.turn():
                    await room.wait_for_answer(
                        operation.answer_bytes(fields, call.task), settings.client_timeout
                    )
                    await _relay(
                        served, lambda: operation.answer(fields, call), call.cancel, response
                    )
            except TimeoutError:
                raise HTTPError(
                    f"the request took longer than the limit of {settings.request_timeout:g} s",
                    HTTPStatus.GATEWAY_TIMEOUT,
                ) from None


class _Response:
    """Events go out as they come. Any other body waits until it is whole, and the model is free."""

    def __init__(self, send: Send) -> None:
        self.media_type = ""
        self.is_streaming = False
        self._send = send
        self._chunks: list[bytes] = []

    async def write(self, chunk: bytes, *, is_last: bool = False) -> None:
        if self.media_type != EVENT_STREAM:
            return self._chunks.append(chunk)
        if not self.is_streaming:
            self.is_streaming = True
            headers = [(b"content-type", EVENT_STREAM.encode()), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        return await self._send(
            {"type": "http.response.body", "body": chunk, "more_body": not is_last}
        )

    async def finish(self, room: Lease) -> None:
        if self.media_type == EVENT_STREAM:
            return await self.write(b"", is_last=True)
        room.resize(sum(map(len, self._chunks)))
        return await write_body(self._send, {"content-type": self.media_type}, self._chunks)


async def _relay(
    served: ServedTask, answer: Callable[[], Reply], cancel: threading.Event, response: _Response
) -> None:
    """Make the reply on one of the model's threads, and pass its chunks to the response."""
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes | None]()

    def produce() -> None:
        response.media_type, made = answer()
        for chunk in made:
            loop.call_soon_threadsafe(chunks.put_nowait, chunk)

    work = loop.run_in_executor(served.threads, produce)
    work.add_done_callback(lambda _: chunks.put_nowait(None))
    try:
        while (chunk := await chunks.get()) is not None:
            await response.write(chunk)
    finally:
        cancel.set()
        await asyncio.gather(work, return_exceptions=True)  # Until then the model is in use.
    work.result()
