"""Gathers requests from many callers into batches, and gives each caller its own answer."""

import atexit
import logging
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from copy import deepcopy
from numbers import Real
from typing import Any, Self

import numpy as np

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.options import checked_count
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import after_fork
from onnxkiln.runtime.batching.queue import SubmissionQueue
from onnxkiln.runtime.batching.rows import RowStacker, row_dependence
from onnxkiln.runtime.batching.submission import Answer, Chunk, Submission
from onnxkiln.runtime.batching.workers import Statistics, Workers
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.targets.target import target_named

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
        lockstep = target_named(session.target).CAPABILITIES.lockstep
        dependence = row_dependence(session, independent_rows)
        self._reason = None if lockstep else dependence
        if self._reason and independent_rows is None:
            logging.getLogger("onnxkiln").warning(
                f"requests will run one by one, because {self._reason}. "
                "If rows are independent after all, pass independent_rows=True"
            )
        self._rows = (
            None if dependence else RowStacker(session.inputs, max_batch, lockstep=lockstep)
        )
        specs = [*map(self._rows.with_free_batch, session.inputs)] if self._rows else session.inputs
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
        submission = self._put(_submission(timeout), inputs, out, refuse=not block)
        if block and not self._workers.in_callback():
            self._workers.queue.wait_for_room(submission)
        return submission.future

    async def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        block: bool = True,
    ) -> Answer:
        """Await the outputs of one request. Waiting for room does not block the event loop."""
        import asyncio

        submission = self._put(_submission(timeout), inputs, out, refuse=not block)
        return await asyncio.wrap_future(submission.future)

    def stats(self) -> Statistics:
        """Batch sizes, waiting time and running time so far, and the length of the queue."""
        return self._workers.statistics()

    def close(self, drain: bool = True) -> None:
        """Take no more requests, and wait until every Future is done. The session stays open.

        Without `drain`, requests that are still queued fail with Cancelled.
        """
        self._workers.queue.close(drain=drain)
        self._workers.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(drain=error_type is None)

    def _put(
        self,
        submission: Submission,
        inputs: Mapping[str, Any],
        out: Mapping[str, Array] | None,
        *,
        refuse: bool,
        copy: bool = True,
    ) -> Submission:
        try:
            chunks = self._split(submission, inputs, copy=copy)
            if out is not None:
                submission.out = self._signature.check_buffers(out, inputs, None)
        except KilnError as error:
            submission.fail(error)
            return submission
        submission.chunk_count = len(chunks)
        self._workers.start()
        self._workers.queue.put(submission, chunks, refuse=refuse)
        return submission

    def _split(self, owner: Submission, inputs: Mapping[str, Any], *, copy: bool) -> list[Chunk]:
        if isinstance(inputs, Mapping) and not inputs.keys() <= self._signature.inputs.keys():
            # Only the session knows the names of merged inputs, so it checks them.
            executor_of(self._session).request(inputs)
            return [Chunk(owner, _copied(inputs))]
        arrays = self._signature.check_inputs(inputs)
        if copy:
            arrays = _copied(arrays)
        return self._rows.split(owner, arrays) if self._rows else [Chunk(owner, arrays)]

    def _open(self) -> None:
        queue = SubmissionQueue(*self._limits)
        self._workers = Workers(self._session, self._rows, queue)
        self._finalizer = weakref.finalize(self, queue.close, drain=True)
        self._finalizer.atexit = False

    def _reopen_after_fork(self) -> None:
        """In a forked child, the threads are gone and their locks may be held for ever."""
        inherited = self._workers.queue
        self._finalizer.detach()
        self._open()
        self._workers.queue.closed = inherited.closed
        for submission in inherited.unfinished:
            submission.abandon()


def _submission(timeout: float | None) -> Submission:
    if timeout is not None:
        _check_seconds("timeout", timeout)
    return Submission(timeout, None, interruptible=timeout is not None)


def _copied(inputs: Mapping[str, Any]) -> dict[str, Array]:
    return {
        name: value.copy() if isinstance(value, np.ndarray) else deepcopy(value)
        for name, value in inputs.items()
    }


def _check_seconds(name: str, value: object) -> None:
    if not (isinstance(value, Real) and float(value) >= 0):
        raise InputError(f"{name} must be a number of seconds, 0 or more, not {value!r}")


def _reopen_all() -> None:
    for batcher in list(_batchers):
        batcher._reopen_after_fork()


@atexit.register
def _close_all() -> None:
    """A thread that is inside the engine when the interpreter ends would crash it."""
    for batcher in list(_batchers):
        batcher.close()


after_fork(_reopen_all)
