"""The paths under /v1, and the list of models."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from onnxkiln.serving.http.budget import Budgets
from onnxkiln.serving.http.connection import json_response
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.openai import completions, embeddings, transcriptions
from onnxkiln.serving.http.openai.endpoint import Endpoint, Operation
from onnxkiln.serving.http.openai.served import ServedTask
from onnxkiln.serving.http.repository import Repository
from onnxkiln.serving.http.settings import ServerSettings
from onnxkiln.serving.http.versions import Version

OPERATIONS: dict[str, Operation[Any, Any]] = {
    "/v1/chat/completions": completions.CHAT,
    "/v1/completions": completions.COMPLETE,
    "/v1/embeddings": embeddings.EMBED,
    "/v1/rerank": embeddings.RERANK,
    "/v1/audio/transcriptions": transcriptions.TRANSCRIBE,
}


def openai_routes(
    settings: ServerSettings, repository: Repository[ServedTask], metrics: Metrics, budgets: Budgets
) -> list[Route]:
    async def models(_: Request) -> Response:
        await repository.scan()
        versions = sorted(repository.versions(), key=lambda each: each.name)
        return json_response({"object": "list", "data": [_describe(each) for each in versions]})

    async def model(request: Request) -> Response:
        return json_response(_describe(await repository.find(request.path_params["name"])))

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        *(
            Route(path, Endpoint(each, settings, repository, metrics, budgets), methods=["POST"])
            for path, each in OPERATIONS.items()
        ),
    ]


def _describe(version: Version[ServedTask]) -> dict[str, object]:
    created = version.file.modified // 10**9
    return {"id": version.name, "object": "model", "created": created, "owned_by": "onnxkiln"}
