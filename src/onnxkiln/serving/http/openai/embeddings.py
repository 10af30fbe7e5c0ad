"""/v1/embeddings, and /v1/rerank in the form that Cohere, Jina and vLLM share."""

import base64
import uuid

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.openai.bodies import from_json
from onnxkiln.serving.http.openai.endpoint import Call, Operation
from onnxkiln.serving.http.openai.replies import Reply, json_reply
from onnxkiln.serving.http.openai.requests import EmbeddingRequest, RerankRequest
from onnxkiln.tasks.embedding.embedder import Embedder
from onnxkiln.tasks.embedding.reranker import Reranker

_BYTES_FOR_A_VALUE = 16  # The float, and its digits.


def _embed(request: EmbeddingRequest, call: Call[Embedder]) -> Reply:
    def spelled(vector: Array) -> Array | str:
        as_text = request.encoding_format == "base64"
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_text else vector

    counts: list[int] = []
    vectors = call.task.embed(
        request.texts,
        request.prompt_name,
        request.dimensions,
        cancel=call.cancel,
        on_tokens=counts.append,
    )
    data = [
        {"object": "embedding", "index": index, "embedding": spelled(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
    return json_reply({"object": "list", "model": request.model, "data": data, "usage": usage})


def _answer_bytes(request: EmbeddingRequest, embedder: Embedder) -> int:
    return len(request.texts) * embedder.dimensions * _BYTES_FOR_A_VALUE


def _rerank(request: RerankRequest, call: Call[Reranker]) -> Reply:
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    counts: list[int] = []
    scores = call.task.score(request.query, texts, cancel=call.cancel, on_tokens=counts.append)
    if scores.ndim > 1:
        raise HTTPError(
            f'model "{request.model}" gives {scores.shape[1]} scores for a document, not one',
            field="model",
        )
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if request.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: request.top_n].tolist()
    ]
    usage = {"total_tokens": sum(counts)}
    identifier = f"rerank-{uuid.uuid4().hex}"
    return json_reply(
        {"id": identifier, "model": request.model, "results": results, "usage": usage}
    )


EMBED = Operation(Embedder, from_json(EmbeddingRequest), _embed, answer_bytes=_answer_bytes)
RERANK = Operation(Reranker, from_json(RerankRequest), _rerank)
