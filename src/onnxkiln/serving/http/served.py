"""An open model, as the requests that use it see it."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Self

from onnxkiln.base.errors import Cancelled
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import return_freed_memory
from onnxkiln.runtime.batching.batcher import Batcher
from onnxkiln.runtime.batching.submission import Answer, Submission
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.serving.http.layout import ModelFile
from onnxkiln.serving.http.settings import ServerSettings

_QUICK_ELEMENTS = 1 << 14  # Checking and splitting more than this would hold up the event loop.


class Served:
    """Requests hold it with `with`, and it is closed only once they have left."""

    def __init__(self, file: ModelFile, target: str, opened: ExitStack) -> None:
        self.file = file
        self.target = target
        self.users = 0
        self.last_used = time.monotonic()
        self._opened = opened

    def __enter__(self) -> Self:
        self.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        self.last_used = time.monotonic()

    @property
    def queue_depth(self) -> int:
        raise NotImplementedError

    def observe(self, on_batch: Callable[[int], object]) -> None:
        """Have the size of each batch reported, if the server makes the batches."""

    def close(self) -> None:
        self._opened.close()
        return_freed_memory()


class ServedSession(Served):
    """A model that takes tensors."""

    def __init__(self, file: ModelFile, settings: ServerSettings, cancel: threading.Event) -> None:
        with ExitStack() as stack:
            self.session = stack.enter_context(
                load(file.source, cancel=cancel, **settings.load_options)
            )
            self.batcher = stack.enter_context(ServerBatcher(self.session, settings))
            super().__init__(file, self.session.target, stack.pop_all())
        self.signature = Signature(self.session.inputs, self.session.outputs)
        self.map_keys = executor_of(self.session).interface.map_keys

    @property
    def queue_depth(self) -> int:
        return self.batcher.stats().queued

    def observe(self, on_batch: Callable[[int], object]) -> None:
        self.batcher.observe(on_batch)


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
