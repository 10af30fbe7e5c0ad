"""The inference endpoint: one request, from its body to the last byte of its answer.

No step holds the event loop for long, and a request whose client has left stops wherever it is.
"""

import asyncio
import time
from collections.abc import Iterable
from functools import partial
from http import HTTPStatus

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from onnxkiln.base.errors import KilnError
from onnxkiln.base.signature import Signature
from onnxkiln.runtime.batching.submission import Answer
from onnxkiln.serving.http import messages
from onnxkiln.serving.http.budget import Budgets, Lease
from onnxkiln.serving.http.connection import read_body, unless_disconnected, write_body
from onnxkiln.serving.http.decoder import JsonDecoderPool
from onnxkiln.serving.http.errors import status_of
from onnxkiln.serving.http.messages import Inference, Part
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.repository import Repository
from onnxkiln.serving.http.served import ServedSession
from onnxkiln.serving.http.settings import ServerSettings
from onnxkiln.serving.http.versions import Version

_JSON_LENGTH = "inference-header-content-length"
_FEW_MAPS = 4096
_SMALL_BYTES = 16 << 10  # Converting this much takes about as long as the rest of a request.


class Infer:
    def __init__(
        self,
        settings: ServerSettings,
        repository: Repository[ServedSession],
        metrics: Metrics,
        budgets: Budgets,
    ) -> None:
        self.decoder = JsonDecoderPool()
        self._budgets = budgets
        self._settings = settings
        self._repository = repository
        self._metrics = metrics
        self._converting = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start = Request(scope, receive), time.perf_counter()
        model, status = "", int(HTTPStatus.INTERNAL_SERVER_ERROR)
        with Lease(self._budgets.answers) as lease:
            try:
                path = request.path_params
                version = await self._repository.find(path["name"], path.get("version"))
                model = version.name
                text, binary = await self._respond(request, version, lease)
                status = int(HTTPStatus.OK)
                self._metrics.latency.labels(model).observe(time.perf_counter() - start)
            except KilnError as error:
                status = status_of(error)
                raise
            finally:
                self._metrics.requests.labels(model, status).inc()
            lease.resize(sum(map(len, text + binary)))
            headers = {"content-type": "application/octet-stream" if binary else "application/json"}
            if binary:
                headers[_JSON_LENGTH] = str(sum(map(len, text)))
            await write_body(send, headers, text + binary)

    async def _respond(
        self, request: Request, version: Version[ServedSession], lease: Lease
    ) -> tuple[list[Part], list[Part]]:
        """The response's JSON, and the binary data that follows it."""

        async def respond(body: bytes) -> tuple[list[Part], list[Part]]:
            with await version.open() as served:
                json_length = request.headers.get(_JSON_LENGTH)
                inference = await self._decode(body, json_length, served.signature)
                answer = await self._run(inference, served, lease)
            parts = messages.write_inference(
                inference, version.name, version.number, answer, served.map_keys
            )
            return await self._encode(parts)

        settings = self._settings
        with Lease(self._budgets.bodies) as held:
            body = await read_body(request, held, settings.max_body, settings.client_timeout)
            return await unless_disconnected(request, respond(body))

    async def _decode(
        self, body: bytes, json_length: str | None, signature: Signature
    ) -> Inference:
        size = messages.bytes_to_parse(body, json_length, signature)
        if size > messages.QUICK_BYTES:
            return await self.decoder.decode(body, json_length, signature)
        await self._take_turn(size)
        return messages.read_inference(body, json_length, signature)

    async def _run(self, inference: Inference, served: ServedSession, lease: Lease) -> Answer:
        """Run the request, and get room for its answer.

        Only the run tells how much room that is. If there is too little, the answer is dropped and
        computed again once there is enough, so that a waiting request holds only its inputs.
        """

        async def run(timeout: float | None) -> Answer:
            outputs = await served.batcher.infer(inference.inputs, timeout)
            convert = partial(messages.as_tensors, inference, outputs, served.map_keys)
            is_long = any(len(outputs[name]) > _FEW_MAPS for name in served.map_keys)
            return await asyncio.to_thread(convert) if is_long else convert()

        limits = inference.timeout, self._settings.request_timeout
        start, timeout = time.monotonic(), min(filter(None, limits), default=None)
        answer = await run(timeout)
        size = messages.response_bytes(inference, answer)
        if lease.try_resize(size):
            return answer
        del answer

        def time_left() -> float | None:
            return timeout and max(start + timeout - time.monotonic(), 0)

        patience, left = self._settings.client_timeout, time_left()
        await lease.wait_for_answer(size, patience if left is None else min(patience, left))
        return await run(time_left())

    async def _encode(self, parts: Iterable[tuple[Part, bool]]) -> tuple[list[Part], list[Part]]:
        text: list[Part] = []
        binary: list[Part] = []
        for part, is_binary in parts:
            (binary if is_binary else text).append(part)
            if isinstance(part, bytes):
                await self._take_turn(len(part))
        return text, binary

    async def _take_turn(self, size: int) -> None:
        """Let one conversion through in each pass of the event loop, however many are waiting."""
        if size > _SMALL_BYTES:
            async with self._converting:
                await asyncio.sleep(0)
