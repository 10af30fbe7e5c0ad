"""An open model that takes text or audio, and the turns that its requests take."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.layout import ModelFile
from onnxkiln.serving.http.served import Served
from onnxkiln.serving.http.settings import ServerSettings
from onnxkiln.tasks.embedding.embedder import Embedder, PoolingUnknown
from onnxkiln.tasks.embedding.reranker import Reranker
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.generator import Generator
from onnxkiln.tasks.purpose import Purpose
from onnxkiln.tasks.speech.transcriber import Transcriber

T = TypeVar("T")
Task = Generator | Embedder | Reranker | Transcriber

_ROUTES = {
    Generator: "/v1/chat/completions and /v1/completions",
    Embedder: "/v1/embeddings",
    Reranker: "/v1/rerank",
    Transcriber: "/v1/audio/transcriptions",
}
_MOST_TRANSCRIPTIONS = 4  # At once. Each holds the encoder's keys and values for a window.


class ServedTask(Served):
    """Up to --max-batch requests run at once, each on a thread. The task batches their work."""

    def __init__(self, file: ModelFile, settings: ServerSettings, cancel: threading.Event) -> None:
        with ExitStack() as stack:
            self._task = _open(file.source, settings, cancel)
            stack.callback(self._task.close)
            at_once = settings.max_batch
            if isinstance(self._task, Transcriber):
                at_once = min(at_once, _MOST_TRANSCRIPTIONS)
            self.threads = stack.enter_context(ThreadPoolExecutor(at_once, "onnxkiln-request"))
            super().__init__(file, self._task.target, stack.pop_all())
        self._turns = asyncio.Semaphore(at_once)
        self._waiting, self._most_waiting = 0, settings.max_queue

    @property
    def queue_depth(self) -> int:
        return self._waiting

    def task_as(self, kind: type[T], name: str) -> T:
        if not isinstance(self._task, kind):
            routes = _ROUTES[type(self._task)]
            raise HTTPError(f'model "{name}" is for {routes}', field="model")
        return self._task

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._waiting >= self._most_waiting:
            raise HTTPError(
                f"the queue is full: {self._waiting} requests are waiting",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )
        self._waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._turns.release()


def _warmed(generator: Generator) -> Generator:
    """Read the tokenizer, the template and the grammar's vocabulary now.

    Otherwise each of the first requests would, and all that time no other request gets the GIL.
    """
    with suppress(KilnError):  # A request that needs what is missing gets the error.
        generator.token_bytes(0)
        generator.generate([{"role": "user", "content": "Hello"}], 0).close()
    return generator


def _open(source: str, settings: ServerSettings, cancel: threading.Event) -> Task:
    options = {**settings.load_options, "cancel": cancel}
    folder = ModelFolder.of(source, options)
    match Purpose.EMBED if settings.pooling and folder.purpose is None else folder.purpose:
        case Purpose.GENERATE:
            memory = settings.max_memory
            return _warmed(Generator(folder, max_memory=memory, prefix_cache=memory, **options))
        case Purpose.EMBED:
            if settings.pooling and Path(source) != Path(settings.source):
                with suppress(PoolingUnknown):  # Of several models, each keeps its own pooling.
                    return Embedder(folder, **options)
            return Embedder(folder, settings.pooling, **options)
        case Purpose.RERANK:
            return Reranker(folder, **options)
        case Purpose.TRANSCRIBE:
            return Transcriber(folder, **options)
    raise ModelError(
        "its configs show no model that generates, embeds, reranks or transcribes. "
        "To send it tensors under /v2, serve its .onnx file"
    )
