"""An embedding service whose workers share one copy of the weights.

    pip install gunicorn ".[embed]"
    gunicorn --chdir examples --preload --workers 2 --threads 8 gunicorn_service:application
    curl --data-binary 'A cat sleeps most of the day.' http://127.0.0.1:8000/

The Embedder is made before gunicorn forks, and works in every worker. Texts that a worker's
threads embed at about the same time run as one batch.
"""

import json
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np

import onnxkiln

MAX_BODY = 1 << 16

# Workers times threads should not exceed the cores.
embedder = onnxkiln.Embedder("Xenova/all-MiniLM-L6-v2", pooling="mean", threads=1)


def respond(body: bytes) -> tuple[str, object]:
    if not 0 < len(body) <= MAX_BODY:
        return "400 Bad Request", {"error": f"post a text of 1 to {MAX_BODY} bytes"}
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return "400 Bad Request", {"error": "the text is not UTF-8"}
    vector = embedder.embed(text)
    return "200 OK", {"embedding": (vector / np.linalg.norm(vector)).tolist()}


def application(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    status, answer = respond(environ["wsgi.input"].read(MAX_BODY + 1))
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
