"""Gathers requests from many callers into batches, and gives each caller its own answer."""

import atexit
import copy
import logging
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from numbers import Real
from typing import Any, Self

import numpy as np

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.options import checked_count
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import after_fork
from onnxkiln.runtime.batching.jobs import Answer, Cut, Job, Piece
from onnxkiln.runtime.batching.lanes import Lanes, Statistics
from onnxkiln.runtime.batching.queue import JobQueue, QueueFull
from onnxkiln.runtime.batching.rows import Rows
from onnxkiln.runtime.session import Session

__all__ = ["Batcher", "QueueFull", "Statistics"]

_batchers: "weakref.WeakSet[Batcher]" = weakref.WeakSet()


class Batcher:
    """Runs requests on a session in batches. Safe from many threads and after a fork.

    A batch leaves when it has `max_batch` requests, or when its oldest has waited `max_wait`
    seconds. At most `max_queue` requests wait. `independent_rows` says whether each row of the
    outputs depends only on the same row of the inputs; None asks the graph.
    """

    def __init__(
        self,
        session: Session,
        max_batch: int = 32,
        max_wait: float = 0.005,
        max_queue: int = 1024,
        independent_rows: bool | None = None,
    ) -> None:
        if not isinstance(session, Session):
            raise InputError(f"a Batcher takes a session from onnxkiln.load, not {session!r:.80}")
        _check_seconds("max_wait", max_wait)
        self._limits = (
            checked_count("max_batch", max_batch),
            max_wait,
            checked_count("max_queue", max_queue),
        )
        self._session = session
        lockstep = session.target == "native"

        dependence = session._rows_dependent
        if independent_rows is not None:
            dependence = None if independent_rows else "independent_rows is False"
        self._reason = None if lockstep else dependence
        if self._reason and independent_rows is None:
            logging.getLogger("onnxkiln").warning(
                f"requests will run one by one, because {self._reason}. "
                "If rows are independent after all, pass independent_rows=True"
            )
        self._rows = None if dependence else Rows(session.inputs, max_batch, lockstep=lockstep)
        specs = [self._rows.loosened(spec) if self._rows else spec for spec in session.inputs]
        self._signature = Signature(specs, session.outputs)
        self._open()
        _batchers.add(self)

    @property
    def reason(self) -> str | None:
        """Why requests run one by one, or None if they run together."""
        return self._reason

    def submit(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        block: bool = True,
    ) -> Future[Answer]:
        """Queue one request, and return the Future of its outputs. The inputs are copied.

        `out` names arrays to write outputs into. The Future fails with Cancelled once `timeout`
        seconds have passed. If the queue is full, this waits for room or, without `block`, raises
        a KilnError that is also a `queue.Full`.
        """
        job = self._put(inputs, out, timeout, refuse=not block)
        if block and not self._lanes.is_caller():
            self._lanes.queue.wait_for_room(job)
        return job.future

    async def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        block: bool = True,
    ) -> Answer:
        """Await the outputs of one request. Waiting for room does not block the event loop."""
        import asyncio

        return await asyncio.wrap_future(self._put(inputs, out, timeout, refuse=not block).future)

    def stats(self) -> Statistics:
        """Batch sizes, waiting time and running time so far, and the length of the queue."""
        return self._lanes.statistics()

    def close(self, drain: bool = True) -> None:
        """Take no more requests, and wait until every Future is done. The session stays open.

        Without `drain`, requests that are still queued fail with Cancelled.
        """
        self._lanes.queue.close(drain=drain)
        self._lanes.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(drain=error_type is None)

    def _submit_own(
        self, inputs: Mapping[str, Array], timeout: float | None, memory_limit: int
    ) -> Future[Answer]:
        """Submit arrays that nobody will change, without waiting for room."""
        return self._put(inputs, None, timeout, refuse=True, own=True, limit=memory_limit).future

    def _observe(self, on_batch: Callable[[int], object]) -> None:
        """Report the size of each batch, from the thread that ran it."""
        self._lanes.on_batch = on_batch

    def _put(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Array] | None,
        timeout: float | None,
        *,
        refuse: bool,
        own: bool = False,
        limit: int | None = None,
    ) -> Job:
        if timeout is not None:
            _check_seconds("timeout", timeout)
        try:
            # A memory limit is about the whole request, which splitting would get around.
            cuts = self._cut(inputs, own=own, split=limit is None)
            if out is not None:
                out = self._signature.check_buffers(out, inputs, None)
        except KilnError as error:
            job = Job(None, None, None, 1)
            job.fail(error)
            return job
        job = Job(out, timeout, limit, len(cuts))
        pieces = [Piece(job, index, cut) for index, cut in enumerate(cuts)]
        self._lanes.start()
        self._lanes.queue.put(job, pieces, refuse=refuse)
        return job

    def _cut(self, inputs: Mapping[str, Any], *, own: bool, split: bool) -> list[Cut]:
        if isinstance(inputs, Mapping) and not inputs.keys() <= self._signature.inputs.keys():
            self._session._request(inputs)  # Only the session knows the names of merged inputs.
            return [Cut(_copied(inputs))]
        arrays = self._signature.check_inputs(inputs)
        if not own:
            arrays = _copied(arrays)
        return self._rows.cut(arrays, split=split) if self._rows else [Cut(arrays)]

    def _open(self) -> None:
        queue = JobQueue(*self._limits)
        self._lanes = Lanes(self._session, self._rows, queue)
        self._finalizer = weakref.finalize(self, queue.close, drain=True)
        self._finalizer.atexit = False

    def _start_again(self) -> None:
        """In a forked child, the threads are gone and their locks may be held for ever."""
        inherited = self._lanes.queue
        self._finalizer.detach()
        self._open()
        self._lanes.queue.closed = inherited.closed
        for job in inherited.unfinished:
            job.abandon()


def _copied(inputs: Mapping[str, Any]) -> dict[str, Array]:
    return {
        name: value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)
        for name, value in inputs.items()
    }


def _check_seconds(name: str, value: object) -> None:
    if not (isinstance(value, Real) and float(value) >= 0):
        raise InputError(f"{name} must be a number of seconds, 0 or more, not {value!r}")


def _start_all_again() -> None:
    for batcher in list(_batchers):
        batcher._start_again()


@atexit.register
def _close_all() -> None:
    """A thread that is inside the engine when the interpreter ends would crash it."""
    for batcher in list(_batchers):
        batcher.close()


after_fork(_start_all_again)
