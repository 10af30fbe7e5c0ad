"""The routes, and the endpoints of the Open Inference Protocol and its repository extension."""

import asyncio
import hmac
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
from onnxkiln.serving.http.budget import Budgets, Lease
from onnxkiln.serving.http.connection import json_response, read_body
from onnxkiln.serving.http.errors import HTTPError, as_http_error, error_body
from onnxkiln.serving.http.infer import Infer
from onnxkiln.serving.http.layout import find_exports, find_files, names_a_file, names_a_hub_folder
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.openai.routes import OPERATIONS, openai_routes
from onnxkiln.serving.http.openai.served import ServedTask
from onnxkiln.serving.http.repository import Repository
from onnxkiln.serving.http.served import ServedSession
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
            *api.openai,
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
        self._budgets = Budgets(settings)
        self._sessions = Repository(settings, self._metrics, find_files, ServedSession)
        self._tasks = Repository(settings, self._metrics, find_exports, ServedTask)
        self._repositories: list[Repository[Any]] = [self._sessions, self._tasks]
        self.infer = Infer(settings, self._sessions, self._metrics, self._budgets)
        self.openai = openai_routes(settings, self._tasks, self._metrics, self._budgets)

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        preload, source = self._settings.preload, self._settings.source
        await self._sessions.start(preload=preload)
        # Files may be meant for tensors alone, and a folder on the hub is meant for nothing else.
        await self._tasks.start(
            preload=names_a_hub_folder(source) or (preload and not names_a_file(source)),
            may_fail=bool(self._sessions.models),
        )
        yield
        await self.infer.decoder.close()
        await asyncio.gather(*(each.stop() for each in self._repositories))
        self._metrics.close(os.getpid())

    async def live(self, _: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, _: Request) -> Response:
        ready = all(each.ready for each in self._repositories)
        return json_response({"live": True, "ready": ready}, _health(ready))

    async def server_metadata(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_repository"]
        return json_response({"name": "onnxkiln", "version": __version__, "extensions": extensions})

    async def model_ready(self, request: Request) -> Response:
        """A model is ready if it is open, or if only idleness closed it."""
        await self._catch_up()
        path = request.path_params
        version = await (await self._holders(path["name"]))[0].find(
            path["name"], path.get("version")
        )
        if not (version.has_loaded or version.loading or version.withdrawn):
            version.refresh()
            if version.loading:
                await asyncio.wait([version.loading], timeout=_FIRST_LOAD_SECONDS)
        usable = version.served is not None or (version.has_loaded and not version.failure)
        ready = usable and not version.withdrawn
        return json_response({"name": version.name, "ready": ready}, _health(ready))

    async def model_metadata(self, request: Request) -> Response:
        path = request.path_params
        version = await self._sessions.find(path["name"], path.get("version"))
        numbers = sorted(self._sessions.models[version.name], key=int)
        with await version.open() as served:
            return json_response(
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
        await self._scan()
        await self._catch_up()
        listed = {
            (each.name, int(each.number)): each
            for repository in reversed(self._repositories)
            for each in repository.versions()
        }
        versions = (listed[key] for key in sorted(listed))
        return json_response([_state(each) for each in versions if each.served or not only_ready])

    async def load(self, request: Request) -> Response:
        parameters = messages.optional(await self._options(request), "parameters", dict) or {}
        if any(key == "config" or key.startswith("file:") for key in parameters):
            raise HTTPError("this server loads only the files in its folder, as they are")
        name = request.path_params["name"]
        await (await self._holders(name))[0].load(name)
        return json_response({})

    async def unload(self, request: Request) -> Response:
        await self._options(request)
        for repository in await self._holders(name := request.path_params["name"]):
            await repository.unload(name)
        return json_response({})

    async def metrics(self, _: Request) -> Response:
        for repository in self._repositories:
            repository.measure_queues()
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def _scan(self) -> None:
        for repository in self._repositories:
            await repository.scan()

    async def _holders(self, name: str) -> list[Repository[Any]]:
        """The repositories that have this model. A file with configs beside it is in both."""
        if name not in self._sessions.models:
            await self._scan()
        return [each for each in self._repositories if name in each.models] or [self._sessions]

    async def _options(self, request: Request) -> dict[str, Any]:
        limit = min(self._settings.max_body, messages.QUICK_BYTES)
        with Lease(self._budgets.bodies) as lease:
            data = await read_body(request, lease, limit, self._settings.client_timeout)
            return messages.read_object(data) if data.strip() else {}

    async def _catch_up(self) -> None:
        """Apply the commands that other workers received, so that all report the same state."""
        for repository in self._repositories:
            repository.apply_commands()
        await asyncio.sleep(0)


def _state(version: Version[Any]) -> dict[str, str]:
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
                refusal = HTTPError(
                    "send the server's token as `Authorization: Bearer TOKEN`",
                    HTTPStatus.UNAUTHORIZED,
                    code="invalid_api_key",
                )
                answer = _error(refusal, scope["path"], {"www-authenticate": "Bearer"})
        await answer(scope, receive, send)

    return guard


async def _on_error(request: Request, error: Exception) -> Response:
    try:
        unquote_to_bytes(request.scope["raw_path"]).decode()
    except UnicodeDecodeError:
        error = HTTPError("the path is not UTF-8")
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path:.200}"
        # The `openai` client gets here with a base URL that lacks /v1, or by its Responses API.
        if error.status_code == HTTPStatus.NOT_FOUND and not path.startswith("/v2"):
            message += f". Of OpenAI's API, this server has {', '.join(OPERATIONS)}"
        return _error(HTTPError(message, error.status_code), path, error.headers)
    told = as_http_error(error)  # Starlette passes an unforeseen one on to the log.
    busy = told.status == HTTPStatus.SERVICE_UNAVAILABLE
    return _error(told, path, {"retry-after": "1"} if busy else None)


def _error(error: HTTPError, path: str, headers: Mapping[str, str] | None) -> Response:
    return json_response(error_body(error, path), error.status, headers)


def _health(healthy: bool) -> HTTPStatus:
    return HTTPStatus.OK if healthy else HTTPStatus.BAD_REQUEST  # The protocol's "false" is a 4xx.
