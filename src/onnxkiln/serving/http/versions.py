"""The life of one version of one model: loaded on demand, replaced while it serves, unloaded.

Everything here runs on the event loop, and so needs no lock. Slow work goes to threads.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from onnxkiln.base.errors import KilnError
from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.layout import ModelFile, with_external_data
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.served import Served
from onnxkiln.serving.http.settings import ServerSettings

T = TypeVar("T")
S = TypeVar("S", bound=Served)

Open = Callable[[ModelFile, ServerSettings, threading.Event], S]

log = logging.getLogger("onnxkiln.serve")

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


class Version(Generic[S]):
    def __init__(
        self,
        name: str,
        number: str,
        file: ModelFile,
        open_: Open[S],
        settings: ServerSettings,
        metrics: Metrics,
        background: Background,
    ) -> None:
        self.name = name
        self.number = number
        self.file = file
        self.data_paths: tuple[str, ...] = ()  # Its external data, as of the last load.
        self.last_seen = time.monotonic()
        self.served: S | None = None
        self.loading: asyncio.Task[None] | None = None
        self.has_loaded = False
        self.withdrawn = False  # Unloaded by a command, and not used since.
        self._failure: tuple[ModelFile, float, str] | None = None
        self._waiting = self._reported_depth = 0
        self._open = open_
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
        return self._waiting + (self.served.queue_depth if self.served else 0)

    def report_queue(self, depth: int) -> None:
        """Move the gauge by the difference, since a model's tensors and its task both add to it."""
        self._metrics.queue_depth.labels(self.name, self.number).inc(depth - self._reported_depth)
        self._reported_depth = depth

    async def open(self) -> S:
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
                lambda: self._open(file, self._settings, background.stopping)
            )
        except Exception as error:
            self._failure = (file, time.monotonic(), f"{self} cannot be loaded: {error}")
            log.error("%s", self._failure[2], exc_info=not isinstance(error, KilnError | OSError))
            return
        finally:
            self.loading = None
        served.observe(self._metrics.batch_size.labels(self.name).observe)
        replaced, self.served = self.served, served
        self._failure, self.has_loaded = None, True
        log.info("loaded %s on %s", self, served.target)
        if replaced:
            background.start(self._retire(replaced))

    async def _retire(self, served: S) -> None:
        while served.users:
            await asyncio.sleep(0.02)
        await self._background.in_thread(served.close)
