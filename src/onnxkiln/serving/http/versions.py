"""The life of one version of one model: loaded on demand, replaced while it serves, unloaded.

Everything here runs on the event loop, and so needs no lock. Slow work goes to threads.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import return_freed_memory
from onnxkiln.runtime.batching.batcher import Batcher
from onnxkiln.runtime.batching.submission import Answer, Submission
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.layout import ModelFile, with_external_data
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.settings import ServerSettings

T = TypeVar("T")

log = logging.getLogger("onnxkiln.serve")

_QUICK_ELEMENTS = 1 << 14  # Checking and splitting more than this would hold up the event loop.
_RETRY_SECONDS = 30  # A file that failed is tried again after this long, or once it changes.


class Background:
    """Work that goes on beside the requests."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        # Many threads, as each only waits for a child process and none should wait for another.
        self._threads = ThreadPoolExecutor(256, "onnxkiln-load")
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(function))

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._threads.shutdown()


class ServerBatcher(Batcher):
    def __init__(self, session: Session, settings: ServerSettings) -> None:
        limits = settings.max_batch, settings.max_wait, settings.max_queue
        super().__init__(session, *limits, settings.independent_rows)
        self._max_memory = settings.max_memory
        self._workers.turns.expire = True

    async def infer(self, inputs: Mapping[str, Array], timeout: float | None) -> Answer:
        """Run the inputs without copying them. Cancelling this stops the run, even halfway."""
        submission = Submission(timeout, self._max_memory, interruptible=True)
        put = partial(self._put, submission, inputs, None, refuse=True, copy=False)
        try:
            if sum(array.size for array in inputs.values()) > _QUICK_ELEMENTS:
                await asyncio.to_thread(put)
            else:
                put()
            answer = await asyncio.wrap_future(submission.future)
        except asyncio.CancelledError:
            submission.fail(Cancelled("the request was cancelled"))
            raise
        # Take the arrays out, since the Future lives on until its whole batch is done.
        return {name: answer.pop(name) for name in list(answer)}

    def observe(self, on_batch: Callable[[int], object]) -> None:
        self._workers.on_batch = on_batch


class ServedModel:
    """An open model. Requests hold it with `with`, and it is closed only once they have left."""

    def __init__(self, file: ModelFile, settings: ServerSettings, cancel: threading.Event) -> None:
        self.file = file
        with ExitStack() as stack:
            self.session = stack.enter_context(
                load(file.source, cancel=cancel, **settings.load_options)
            )
            self.batcher = stack.enter_context(ServerBatcher(self.session, settings))
            self._opened = stack.pop_all()
        self.signature = Signature(self.session.inputs, self.session.outputs)
        self.map_keys = executor_of(self.session).interface.map_keys
        self.users = 0
        self.last_used = time.monotonic()

    def __enter__(self) -> "ServedModel":
        self.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        self.last_used = time.monotonic()

    def close(self) -> None:
        self._opened.close()
        return_freed_memory()


class Version:
    def __init__(
        self,
        name: str,
        number: str,
        file: ModelFile,
        settings: ServerSettings,
        metrics: Metrics,
        background: Background,
    ) -> None:
        self.name = name
        self.number = number
        self.file = file
        self.data_paths: tuple[str, ...] = ()  # Its external data, as of the last load.
        self.last_seen = time.monotonic()
        self.served: ServedModel | None = None
        self.loading: asyncio.Task[None] | None = None
        self.has_loaded = False
        self.withdrawn = False  # Unloaded by a command, and not used since.
        self._failure: tuple[ModelFile, float, str] | None = None
        self._waiting = 0
        self._settings = settings
        self._metrics = metrics
        self._background = background

    def __str__(self) -> str:
        return f'model "{self.name}" version {self.number}'

    @property
    def failure(self) -> str | None:
        """Why the file, as it now is, did not load."""
        return self._failure[2] if self._failure and self._failure[0] == self.file else None

    @property
    def queue_depth(self) -> int:
        return self._waiting + (self.served.batcher.stats().queued if self.served else 0)

    async def open(self) -> ServedModel:
        """The open model, after loading it if need be. Enter it before the next `await`."""
        while self.served is None:
            if self._waiting >= self._settings.max_queue:
                raise HTTPError(
                    f"{self} is loading, and its queue is full. Try again later",
                    HTTPStatus.SERVICE_UNAVAILABLE,
                )
            self.withdrawn = False
            self.refresh()
            if self.loading is None:
                raise HTTPError(self.failure or "the server is stopping")
            self._waiting += 1
            try:
                await asyncio.shield(self.loading)
            finally:
                self._waiting -= 1
        return self.served

    def refresh(self) -> None:
        """Start to load the file, unless it is open, being loaded, or has just failed."""
        if self.loading or (self.served and self.served.file == self.file):
            return
        if self.failure and self._failure and time.monotonic() < self._failure[1] + _RETRY_SECONDS:
            return
        if not self._background.stopping.is_set():
            self.loading = self._background.start(self._load(self.file))

    async def reload(self) -> None:
        """Load the file whatever has happened before."""
        while self.loading:
            await asyncio.shield(self.loading)
        self.withdrawn = False
        self.loading = self._background.start(self._load(self.file))
        await asyncio.shield(self.loading)

    async def unload(self) -> None:
        while self.loading:
            await asyncio.shield(self.loading)
        served, self.served = self.served, None
        if served:
            await self._retire(served)
            log.info("unloaded %s", self)

    async def _load(self, file: ModelFile) -> None:
        background = self._background
        try:
            listed, file = file, await background.in_thread(partial(with_external_data, file))
            self.data_paths = tuple(data.source for data in file.external_data)
            if self.file == listed:
                self.file = file
            served = await background.in_thread(
                lambda: ServedModel(file, self._settings, background.stopping)
            )
        except Exception as error:
            self._failure = (file, time.monotonic(), f"{self} cannot be loaded: {error}")
            log.error("%s", self._failure[2], exc_info=not isinstance(error, KilnError | OSError))
            return
        finally:
            self.loading = None
        served.batcher.observe(self._metrics.batch_size.labels(self.name).observe)
        replaced, self.served = self.served, served
        self._failure, self.has_loaded = None, True
        log.info("loaded %s on %s", self, served.session.target)
        if replaced:
            background.start(self._retire(replaced))

    async def _retire(self, served: ServedModel) -> None:
        while served.users:
            await asyncio.sleep(0.02)
        await self._background.in_thread(served.close)
