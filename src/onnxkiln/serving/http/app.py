"""The endpoints of the Open Inference Protocol, and of its repository extension."""

import asyncio
import hmac
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote_to_bytes

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from onnxkiln import __version__
from onnxkiln.base.errors import KilnError
from onnxkiln.serving.http import messages
from onnxkiln.serving.http.budget import Lease
from onnxkiln.serving.http.connection import read_body
from onnxkiln.serving.http.errors import HTTPError, status_of
from onnxkiln.serving.http.infer import Infer
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.repository import Repository
from onnxkiln.serving.http.settings import ServerSettings
from onnxkiln.serving.http.versions import Version

_HEALTH = ("/v2/health/live", "/v2/health/ready")
_FIRST_LOAD_SECONDS = 20  # How long the first question whether a model is ready may wait.


def create_app(settings: ServerSettings) -> ASGIApp:
    api = Endpoints(settings)
    models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    app = Starlette(
        routes=[
            *(Route(f"{model}/infer", api.infer, methods=["POST"]) for model in models),
            *(Route(f"{model}/ready", api.model_ready) for model in models),
            *(Route(model, api.model_metadata) for model in models),
            Route("/v2/health/live", api.live),
            Route("/v2/health/ready", api.ready),
            Route("/v2", api.server_metadata),
            Route("/v2/", api.server_metadata),
            Route("/v2/repository/index", api.index, methods=["POST"]),
            Route("/v2/repository/models/{name}/load", api.load, methods=["POST"]),
            Route("/v2/repository/models/{name}/unload", api.unload, methods=["POST"]),
            Route("/metrics", api.metrics),
        ],
        exception_handlers=dict.fromkeys((KilnError, HTTPException, Exception), _on_error),
        lifespan=api.lifespan,
    )
    app.router.redirect_slashes = False
    return _with_token_check(app, settings.token) if settings.token else app


class Endpoints:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._metrics = Metrics(settings.shared_folder)
        self._repository = Repository(settings, self._metrics)
        self.infer = Infer(settings, self._repository, self._metrics)

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        await self._repository.start()
        yield
        await self.infer.decoder.close()
        await self._repository.stop()
        self._metrics.close(os.getpid())

    async def live(self, _: Request) -> Response:
        return _json({"live": True})

    async def ready(self, _: Request) -> Response:
        ready = self._repository.ready
        return _json({"live": True, "ready": ready}, _health(ready))

    async def server_metadata(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_repository"]
        return _json({"name": "onnxkiln", "version": __version__, "extensions": extensions})

    async def model_ready(self, request: Request) -> Response:
        """A model is ready if it is open, or if only idleness closed it."""
        await self._catch_up()
        version = await self._version(request)
        if not (version.has_loaded or version.loading or version.withdrawn):
            version.refresh()
            if version.loading:
                await asyncio.wait([version.loading], timeout=_FIRST_LOAD_SECONDS)
        usable = version.served is not None or (version.has_loaded and not version.failure)
        ready = usable and not version.withdrawn
        return _json({"name": version.name, "ready": ready}, _health(ready))

    async def model_metadata(self, request: Request) -> Response:
        version = await self._version(request)
        numbers = sorted(self._repository.models[version.name], key=int)
        with await version.open() as served:
            return _json(
                {
                    "name": version.name,
                    "versions": numbers,
                    "platform": "onnx_onnxv1",
                    "inputs": [messages.describe_tensor(spec) for spec in served.session.inputs],
                    "outputs": [
                        messages.describe_tensor(spec, served.map_keys.get(spec.name))
                        for spec in served.session.outputs
                    ],
                }
            )

    async def index(self, request: Request) -> Response:
        only_ready = messages.optional(await self._options(request), "ready", bool)
        await self._repository.scan()
        await self._catch_up()
        versions = sorted(
            self._repository.versions(), key=lambda each: (each.name, int(each.number))
        )
        return _json([_state(each) for each in versions if each.served or not only_ready])

    async def load(self, request: Request) -> Response:
        parameters = messages.optional(await self._options(request), "parameters", dict) or {}
        if any(key == "config" or key.startswith("file:") for key in parameters):
            raise HTTPError("this server loads only the files in its folder, as they are")
        await self._repository.load(request.path_params["name"])
        return _json({})

    async def unload(self, request: Request) -> Response:
        await self._options(request)
        await self._repository.unload(request.path_params["name"])
        return _json({})

    async def metrics(self, _: Request) -> Response:
        self._repository.measure_queues()
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def _version(self, request: Request) -> Version:
        path = request.path_params
        return await self._repository.find(path["name"], path.get("version"))

    async def _options(self, request: Request) -> dict[str, Any]:
        limit = min(self._settings.max_body, messages.QUICK_BYTES)
        with Lease(self.infer.bodies) as lease:
            data = await read_body(request, lease, limit, self._settings.client_timeout)
            return messages.read_object(data) if data.strip() else {}

    async def _catch_up(self) -> None:
        """Apply the commands that other workers received, so that all report the same state."""
        self._repository.apply_commands()
        await asyncio.sleep(0)


def _state(version: Version) -> dict[str, str]:
    if version.served:
        state, reason = "READY", version.failure or ""
    elif version.loading:
        state, reason = "LOADING", ""
    else:
        unloaded = "unloaded" if version.has_loaded else "not used yet"
        state, reason = "UNAVAILABLE", version.failure or unloaded
    return {"name": version.name, "version": version.number, "state": state, "reason": reason}


def _with_token_check(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] == "http" and scope["path"] not in _HEALTH:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), token.encode())
            if not (matches and scheme.lower() == "bearer"):
                answer = _json(
                    {"error": "send the server's token as `Authorization: Bearer TOKEN`"},
                    HTTPStatus.UNAUTHORIZED,
                    {"www-authenticate": "Bearer"},
                )
        await answer(scope, receive, send)

    return guard


async def _on_error(request: Request, error: Exception) -> Response:
    try:
        unquote_to_bytes(request.scope["raw_path"]).decode()
    except UnicodeDecodeError:
        error = HTTPError("the path is not UTF-8")
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return _json({"error": message}, error.status_code, error.headers)
    if not isinstance(error, KilnError):  # Starlette passes it on to the log.
        message = f"internal error ({type(error).__name__}). The server's log has the cause"
        return _json({"error": message}, HTTPStatus.INTERNAL_SERVER_ERROR)
    status = status_of(error)
    busy = status == HTTPStatus.SERVICE_UNAVAILABLE
    return _json({"error": str(error)}, status, {"retry-after": "1"} if busy else None)


def _health(healthy: bool) -> HTTPStatus:
    return HTTPStatus.OK if healthy else HTTPStatus.BAD_REQUEST  # The protocol's "false" is a 4xx.


def _json(
    content: object, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
