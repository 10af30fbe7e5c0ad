"""An embedding service whose workers share one copy of the weights.

    pip install gunicorn 'tokenizers>=1'
    gunicorn --chdir examples --preload --workers 2 --threads 8 gunicorn_service:application
    curl --data-binary 'A cat sleeps most of the day.' http://127.0.0.1:8000/

The session and the Batcher are made before gunicorn forks, and work in every worker. Requests
that a worker's threads submit at about the same time run as one batch.
"""

import json
from wsgiref.types import StartResponse, WSGIEnvironment

from sentence_embeddings import MODEL, embed, load_tokenizer

import onnxkiln

MAX_BODY = 1 << 16

tokenizer = load_tokenizer()
session = onnxkiln.load(MODEL, threads=1)  # Workers times threads should not exceed the cores.
batcher = onnxkiln.Batcher(session, max_wait=0)


def respond(body: bytes) -> tuple[str, object]:
    if not 0 < len(body) <= MAX_BODY:
        return "400 Bad Request", {"error": f"post a text of 1 to {MAX_BODY} bytes"}
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return "400 Bad Request", {"error": "the text is not UTF-8"}
    (vector,) = embed(batcher, tokenizer, [text])
    return "200 OK", {"embedding": vector.tolist()}


def application(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    status, answer = respond(environ["wsgi.input"].read(MAX_BODY + 1))
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
