"""The routes under /v1 against the same calls in one process, with 32 clients on 127.0.0.1.

The clients share the server's cores, so they keep their connections and parse no answer.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxkiln
from benchmarks import contest
from benchmarks.decoders import export_folder
from benchmarks.figures import Figure
from benchmarks.serving import exchange, post
from benchmarks.tasks import minilm_folder, sentences
from tests.support.servers import Server, serving

CLIENTS, NEW_TOKENS = 32, 24
TITLES = {
    "embeddings": "Embeddings of one sentence",
    "batches": "Embeddings of 16 sentences",
    "chat": "Chats",
    "stream": "Streamed chats",
}


def measure(key: str, quick: bool) -> list[Figure]:
    if key in ("chat", "stream"):
        name, folder, kind = "smollm2-q4", export_folder("smollm2-q4"), onnxkiln.Generator
    else:
        name, folder, kind = "minilm-sentence-transformers", minilm_folder(), onnxkiln.Embedder
    count, size = {"embeddings": (384, 1), "batches": (CLIENTS, 16)}.get(key, (CLIENTS, 1))
    rounds, options = 2 if quick else 6, contest.options_for(name)
    texts = iter(sentences(rounds * count * size))  # No round finds its prompts in a cache.
    direct, served, waits = [], [], []
    with kind(folder, **options) as task, _serving(folder, options) as server:
        for _ in range(rounds):
            groups = [[next(texts) for _ in range(size)] for _ in range(count)]
            calls, messages = zip(*(_work(key, task, group) for group in groups), strict=True)
            direct.append(_in_process(calls))
            time.sleep(0.1)
            seconds, wait = asyncio.run(_over_http(server, messages))
            served.append(seconds)
            waits.append(wait)
    row, direct, served = TITLES[key], direct[1:], served[1:]  # The first round warms both up.
    return [
        Figure.of(row, "library", (count / each for each in direct), "/s"),
        Figure.of(row, "server", (count / each for each in served), "/s"),
        contest.ratio(row, "share of the library", direct, served, "at least 0.85"),
        Figure(row, "slowest health check", 1e3 * max(waits), "ms", goal="under 1000"),
    ]


def _work(key: str, task: Any, texts: list[str]) -> tuple[Callable[[], object], bytes]:
    """One request, as a call and as a message."""
    if isinstance(task, onnxkiln.Embedder):
        body = {"model": "m", "input": texts, "encoding_format": "base64"}
        return lambda: task.embed(texts), post("/v1/embeddings", json.dumps(body).encode())
    chat = [{"role": "user", "content": f"Explain this at length: {texts[0]}"}]
    body = {"model": "m", "messages": chat, "max_tokens": NEW_TOKENS, "temperature": 0}
    message = post("/v1/chat/completions", json.dumps(body | {"stream": key == "stream"}).encode())
    return lambda: list(task.generate(chat, NEW_TOKENS)), message


@contextmanager
def _serving(folder: Path, options: dict[str, Any]) -> Iterator[Server]:
    flags = (
        each for key, value in options.items() for each in (f"--{key}".replace("_", "-"), value)
    )
    with serving(folder, "--name", "m", *flags) as server:
        assert server.ask("/v2/repository/models/m/load", {})[0] == 200
        yield server


def _in_process(calls: Sequence[Callable[[], object]]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda call: call(), calls))
    return time.perf_counter() - start


async def _over_http(server: Server, messages: Sequence[bytes]) -> tuple[float, float]:
    """The seconds for all the messages, and for the slowest health check meanwhile."""
    load, slowest = asyncio.create_task(exchange(server.port, messages, CLIENTS)), 0.0
    while not load.done():
        health = await exchange(
            server.port, [b"GET /v2/health/live HTTP/1.1\r\nHost: a\r\n\r\n"], 1
        )
        slowest = max(slowest, health.seconds)
        await asyncio.wait([load], timeout=0.2)
    assert load.result().statuses == {200: len(messages)}
    return load.result().seconds, slowest
