"""The threads that run batches.

Two workers, each with a staging buffer, alternate on the session (double buffering). While one
runs its batch, the other delivers the answers of the last one and stages the next.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.base.runner import Request, Watch
from onnxkiln.runtime.batching.queue import SubmissionQueue
from onnxkiln.runtime.batching.rows import RowStacker, Staging
from onnxkiln.runtime.batching.submission import Answer, Chunk
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.targets.target import target_named

_WORKERS = 2
# Requests that have a memory limit share this much in a batch. One that needs more than its share
# fails before it has allocated that, and then runs alone.
_BATCH_BYTES = 128 << 20

Outcome = Answer | BaseException


@dataclass(frozen=True)
class Statistics:
    """What a Batcher has run so far. Each chunk of a split request counts as a request."""

    requests: int
    batches: int
    batch_sizes: Mapping[int, int]  # How many batches had each number of requests.
    waiting_seconds: float  # From submitting to running, summed over requests.
    running_seconds: float  # Summed over batches.
    queued: int  # Requests that are waiting now.


@dataclass(slots=True)
class _Stack:
    """Chunks that share one request to the session."""

    chunks: list[Chunk]
    request: Request
    retry: bool  # Whether a failure may be due to the other requests of the batch.


class Workers:
    def __init__(self, session: Session, rows: RowStacker | None, queue: SubmissionQueue) -> None:
        self.queue = queue
        self.on_batch: Callable[[int], object] | None = None
        self._session = session
        self._lockstep = target_named(session.target).CAPABILITIES.lockstep
        self._rows = rows
        self._threads: list[threading.Thread] = []
        self._session_lock = threading.Lock()
        self._lock = threading.Lock()  # For the threads and the statistics.
        self._sizes: Counter[int] = Counter()
        self._waited = self._ran = 0.0

    def start(self) -> None:
        if self._threads:
            return
        with self._lock:
            while len(self._threads) < _WORKERS:
                thread = threading.Thread(target=self._work, name="onnxkiln-batcher", daemon=True)
                thread.start()
                self._threads.append(thread)

    def in_callback(self) -> bool:
        """Whether this is a Future's callback, which must not wait for the workers."""
        return threading.current_thread() in (*self._threads, self.queue.timer)

    def join(self) -> None:
        with self._lock:
            threads = [] if self.in_callback() else [*self._threads, self.queue.timer]
        for thread in filter(None, threads):
            thread.join()

    def statistics(self) -> Statistics:
        with self._lock:
            sizes = dict(sorted(self._sizes.items()))
            waited, ran = self._waited, self._ran
        requests = sum(size * count for size, count in sizes.items())
        return Statistics(requests, sum(sizes.values()), sizes, waited, ran, len(self.queue))

    def _work(self) -> None:
        staging = Staging()
        while batch := self.queue.take():
            try:
                self._answer(batch, staging)
            except BaseException as error:  # No Future may hang, whatever went wrong.
                for chunk in batch:
                    chunk.owner.fail(error)
            del batch

    def _answer(self, batch: list[Chunk], staging: Staging) -> None:
        outcomes: list[tuple[_Stack, Outcome]] = []
        try:
            staging.reset()
            groups = self._rows.group(batch) if self._rows else [[chunk] for chunk in batch]
            stacks = self._stage(groups, staging)
            # Without lockstep, run the stacks one by one, and deliver each as soon as it is done.
            for together in [stacks] if self._lockstep else [[stack] for stack in stacks]:
                self._deliver(outcomes)
                outcomes = self._run(together)
        finally:
            self.queue.ran()
        self._deliver(outcomes)

    def _stage(self, groups: Sequence[list[Chunk]], staging: Staging) -> list[_Stack]:
        stacks = []
        for group in groups:
            owner = group[0].owner
            inputs = self._rows.stack(group, staging) if self._rows else group[0].inputs
            # A request that ends while it runs must not have its buffers written.
            out = owner.out if not owner.interruptible and self._is_whole(group) else None
            limit, together = owner.memory_limit, len(groups) if self._lockstep else 1
            if limit and together * len(group) > 1:
                limit = min(limit, _BATCH_BYTES // together)
            retry = len(group) > 1 or limit != owner.memory_limit
            try:
                request = executor_of(self._session).request(
                    inputs, None, out or None, _watch(group), limit
                )
            except KilnError as error:
                self._isolate_failure(group, error, retry=retry)
            else:
                stacks.append(_Stack(group, request, retry))
        return stacks

    def _run(self, stacks: Sequence[_Stack]) -> list[tuple[_Stack, Outcome]]:
        with self._session_lock:
            start = time.monotonic()
            live: list[Chunk] = []
            wanted = []
            for stack in stacks:
                in_time = [chunk for chunk in stack.chunks if chunk.owner.deadline > start]
                if started := [chunk for chunk in in_time if chunk.owner.start()]:
                    live += started
                    wanted.append(stack)
            if not live:
                return []
            outcomes: Sequence[Outcome]
            try:
                outcomes = executor_of(self._session).run_many([stack.request for stack in wanted])
            except Exception as error:
                outcomes = [error] * len(wanted)
            seconds = time.monotonic() - start
        with self._lock:
            self._sizes[len(live)] += 1
            self._waited += sum(start - chunk.owner.arrival for chunk in live)
            self._ran += seconds
        if self.on_batch:
            self.on_batch(len(live))
        return list(zip(wanted, outcomes, strict=True))

    def _deliver(self, outcomes: list[tuple[_Stack, Outcome]]) -> None:
        """Empty the list, answers first: they need not wait for failures to be run again."""
        failures = [
            (stack, error)
            for stack, outcome in outcomes
            if (error := self._hand_out(stack, outcome))
        ]
        outcomes.clear()
        for stack, error in failures:
            self._isolate_failure(stack.chunks, error, retry=stack.retry)

    def _hand_out(self, stack: _Stack, outcome: Outcome) -> BaseException | None:
        """Give each chunk its answer, or return why there is none."""
        if isinstance(outcome, BaseException):
            # A traceback would keep the answers of the whole batch alive during the retries.
            return outcome.with_traceback(None) if stack.retry else outcome
        answers = [outcome]
        if self._rows and not self._is_whole(stack.chunks):
            try:
                answers = self._rows.unstack(stack.chunks, outcome)
            except KilnError as error:
                return error
        for chunk, answer in zip(stack.chunks, answers, strict=True):
            chunk.owner.answer(chunk.index, answer)
        return None

    def _isolate_failure(
        self, group: Sequence[Chunk], error: BaseException, *, retry: bool
    ) -> None:
        """Run the chunks again one by one, so that only bad ones fail."""
        for chunk in group:
            if retry:
                self._deliver(self._run(self._stage([[chunk]], Staging())))
            elif time.monotonic() < chunk.owner.deadline:  # The timer reports timeouts.
                chunk.owner.fail(error)

    def _is_whole(self, group: Sequence[Chunk]) -> bool:
        return self._rows is None or self._rows.is_whole(group)


def _watch(group: Sequence[Chunk]) -> Watch | None:
    """Stop a run once all of its requests have timed out or been cancelled."""
    owners = [chunk.owner for chunk in group]
    if not all(owner.interruptible for owner in owners):
        return None

    def watch(_: float) -> None:
        if all(owner.ended or owner.deadline <= time.monotonic() for owner in owners):
            raise Cancelled("the request has ended")

    return watch
