"""One request to a /v1 route, from its body to the last byte of its answer.

The route itself runs on a thread, and is told through an Event when its client has left.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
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
from onnxkiln.serving.http.openai.replies import Body, Reply, event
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
    authorization: str = field(repr=False)  # The header, which tells clients apart.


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
        model, status, events = "", CLIENT_CLOSED, _EventStream(send)
        try:
            with Lease(self._budgets.answers) as room:
                with Lease(self._budgets.bodies) as held:
                    limit = min(settings.max_body, self._operation.most_bytes or settings.max_body)
                    body = await read_body(request, held, limit, settings.client_timeout)
                    fields = await self._operation.read(request, body)
                    del body
                    version = await self._repository.find(fields.model)
                    model = version.name
                    respond = self._respond(request, fields, version, events, room)
                    whole = await unless_disconnected(request, respond)
                status = int(HTTPStatus.OK)
                self._metrics.latency.labels(model).observe(time.perf_counter() - start)
                if whole is None:
                    await events.write(b"", is_last=True)
                else:  # It is sent only now, when the model is free for the next request.
                    room.resize(len(whole.data))
                    await write_body(send, {"content-type": whole.media_type}, [whole.data])
        except Exception as error:
            told = as_http_error(error)
            status = int(told.status)
            if not events.has_begun:
                raise
            if not isinstance(error, KilnError):
                log.exception("a stream of %s failed", model)
            await events.write(event(error_body(told, scope["path"])), is_last=True)
        finally:
            self._metrics.requests.labels(model, status).inc()

    async def _respond(
        self,
        request: Request,
        fields: R,
        version: Version[ServedTask],
        events: "_EventStream",
        room: Lease,
    ) -> Body | None:
        operation, settings = self._operation, self._settings
        with await version.open() as served:
            task = served.task_as(operation.task, fields.model)
            call = Call(task, settings, threading.Event(), request.headers.get("authorization", ""))
            try:
                async with asyncio.timeout(settings.request_timeout or None), served.turn():
                    await room.wait_for_answer(
                        operation.answer_bytes(fields, call.task), settings.client_timeout
                    )
                    return await _relay(
                        served, lambda: operation.answer(fields, call), call.cancel, events
                    )
            except TimeoutError:
                raise HTTPError(
                    f"the request took longer than the limit of {settings.request_timeout:g} s",
                    HTTPStatus.GATEWAY_TIMEOUT,
                ) from None


class _EventStream:
    """A response of server-sent events. An error before the first still gets its own status."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send = send

    async def write(self, chunk: bytes, *, is_last: bool = False) -> None:
        if not self.has_begun:
            self.has_begun = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})


async def _relay(
    served: ServedTask, answer: Callable[[], Reply], cancel: threading.Event, events: _EventStream
) -> Body | None:
    """Make the reply on one of the model's threads. Returns its body, or else sends its events."""
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes | None]()

    def produce() -> Body | None:
        if isinstance(reply := answer(), Body):
            return reply
        for chunk in reply:
            loop.call_soon_threadsafe(chunks.put_nowait, chunk)
        return None

    work = served.threads.submit(produce)
    work.add_done_callback(lambda _: loop.call_soon_threadsafe(chunks.put_nowait, None))
    try:
        while (chunk := await chunks.get()) is not None:
            await events.write(chunk)
    finally:
        cancel.set()
        if not work.done():  # Until then the model is in use.
            await asyncio.gather(asyncio.wrap_future(work), return_exceptions=True)
    return work.result()
