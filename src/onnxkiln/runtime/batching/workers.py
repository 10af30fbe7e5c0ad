"""The threads that run batches.

Two workers, each with a staging buffer, alternate on the session (double buffering). While one
runs its batch, the other delivers the answers of the last one and stages the next.

In a server, a run that takes unusually long holds up no other request. Further workers start the
next batches beside it, and if it has batch mates, it is stopped and each of them runs alone.
"""

import math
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
from onnxkiln.runtime.batching.turns import Turns
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.targets.target import target_named

_WORKERS = 2
_MOST_WORKERS = 32
# Requests that have a memory limit share this much in a batch. One that needs more than its share
# fails before it has allocated that, and then runs alone.
_BATCH_BYTES = 128 << 20
_MOST_LARGE_RUNS = 4  # The most runs at once that may take more than that.
_LEAST_SECONDS_TOGETHER = 1.0  # Splitting a batch wastes its work, so it is never done sooner.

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


class _Overdue(Cancelled):
    """A batch has taken so long that one of its requests may be holding up the others."""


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
        self.turns = Turns()
        self._session = session
        self._lockstep = target_named(session.target).CAPABILITIES.lockstep
        self._rows = rows
        self._threads: list[threading.Thread] = []
        self._large_runs = threading.Semaphore(_MOST_LARGE_RUNS)
        self._lock = threading.Lock()  # For the threads and the statistics.
        self._sizes: Counter[int] = Counter()
        self._waited = self._ran = 0.0

    def start(self) -> None:
        if not self._threads:
            self._grow(_WORKERS)

    def in_callback(self) -> bool:
        """Whether this is a Future's callback, which must not wait for the workers."""
        return threading.current_thread() in (*self._threads, self.queue.timer)

    def join(self) -> None:
        if self.in_callback():
            return
        with self._lock:
            threads = self._threads[:]
        while threads:
            threads[0].join()
            with self._lock:  # A worker may have started another meanwhile.
                threads = [thread for thread in self._threads if thread.is_alive()]
        if self.queue.timer:
            self.queue.timer.join()

    def statistics(self) -> Statistics:
        with self._lock:
            sizes = dict(sorted(self._sizes.items()))
            waited, ran = self._waited, self._ran
        requests = sum(size * count for size, count in sizes.items())
        return Statistics(requests, sum(sizes.values()), sizes, waited, ran, len(self.queue))

    def _grow(self, count: int) -> None:
        with self._lock:
            while len(self._threads) < min(count, _MOST_WORKERS):
                thread = threading.Thread(target=self._work, name="onnxkiln-batcher", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _work(self) -> None:
        staging = Staging()
        while batch := self.queue.take(self.turns.length):
            try:
                self._answer(batch, staging)
            except BaseException as error:  # No Future may hang, whatever went wrong.
                for chunk in batch:
                    chunk.owner.fail(error)
            del batch
            with self._lock:
                if len(self._threads) > _WORKERS + self.turns.running and not self.queue.closed:
                    self._threads.remove(threading.current_thread())
                    return

    def _answer(self, batch: list[Chunk], staging: Staging) -> None:
        may_be_large = False
        try:
            staging.reset()
            groups = self._rows.group(batch) if self._rows else [[chunk] for chunk in batch]
            if not self._lockstep and len(groups) > 1:  # The stacks run one by one.
                self.queue.put_back(groups[1:])
                groups = groups[:1]
            may_be_large = len(groups) == len(groups[0]) == 1 and self._reserve_memory(groups[0][0])
            outcomes = self._run(self._stage(groups, staging, may_be_large=may_be_large))
        finally:
            if may_be_large:
                self._large_runs.release()
            self.queue.ran()
        self._deliver(outcomes)

    def _reserve_memory(self, chunk: Chunk) -> bool:
        """Ask to use the whole memory limit. Only a chunk that failed with less waits for that."""
        if self._large_runs.acquire(blocking=False):
            return True
        if chunk.failed_once:
            self._grow(len(self._threads) + 1)
        return chunk.failed_once and self._large_runs.acquire()

    def _stage(
        self, groups: Sequence[list[Chunk]], staging: Staging, *, may_be_large: bool
    ) -> list[_Stack]:
        stacks = []
        for group in groups:
            owner = group[0].owner
            inputs = self._rows.stack(group, staging) if self._rows else group[0].inputs
            # A request that ends while it runs must not have its buffers written.
            out = owner.out if not owner.interruptible and self._is_whole(group) else None
            limit = owner.memory_limit
            if limit and not may_be_large:
                limit = min(limit, _BATCH_BYTES // len(groups))
            retry = len(group) > 1 or limit != owner.memory_limit
            try:
                request = executor_of(self._session).request(inputs, None, out or None, None, limit)
            except KilnError as error:
                self._isolate_failure(group, error, retry=retry)
            else:
                stacks.append(_Stack(group, request, retry))
        return stacks

    def _run(self, stacks: Sequence[_Stack]) -> list[tuple[_Stack, Outcome]]:
        count = sum(len(stack.chunks) for stack in stacks)
        with self.turns.take(count):
            if self.turns.running >= len(self._threads):
                self._grow(self.turns.running + 1)
            start = time.monotonic()
            together = max(self.turns.length(count), _LEAST_SECONDS_TOGETHER)
            split_at = start + together if count > 1 else math.inf
            live: list[Chunk] = []
            wanted = []
            for stack in stacks:
                in_time = [chunk for chunk in stack.chunks if chunk.owner.deadline > start]
                if started := [chunk for chunk in in_time if chunk.owner.start()]:
                    live += started
                    wanted.append(stack)
                    stack.request.watch = _watch(stack.chunks, split_at)
            if not live:
                return []
            outcomes: Sequence[Outcome]
            try:
                outcomes = executor_of(self._session).run_many([stack.request for stack in wanted])
            except Exception as error:
                outcomes = [error] * len(wanted)
            seconds = time.monotonic() - start
        if not any(isinstance(outcome, BaseException) for outcome in outcomes):
            self.turns.record(seconds / len(live))
        with self._lock:
            self._sizes[len(live)] += 1
            self._waited += sum(start - chunk.owner.arrival for chunk in live)
            self._ran += seconds
        if self.on_batch:
            self.on_batch(len(live))
        return list(zip(wanted, outcomes, strict=True))

    def _deliver(self, outcomes: list[tuple[_Stack, Outcome]]) -> None:
        """Hand out the answers. It empties the list, to free them before failures run again."""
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
            if retry or isinstance(error, _Overdue):
                chunk.failed_once = not isinstance(error, _Overdue)
                self.queue.put_back([[chunk]])
            elif time.monotonic() < chunk.owner.deadline:  # The timer reports timeouts.
                chunk.owner.fail(error)

    def _is_whole(self, group: Sequence[Chunk]) -> bool:
        return self._rows is None or self._rows.is_whole(group)


def _watch(group: Sequence[Chunk], split_at: float) -> Watch | None:
    """Stop a run once all of its requests have timed out or been cancelled, or at `split_at`."""
    owners = [chunk.owner for chunk in group]
    if not all(owner.interruptible for owner in owners):
        return None

    def watch(_: float) -> None:
        if all(owner.ended or owner.deadline <= time.monotonic() for owner in owners):
            raise Cancelled("the request has ended")
        if time.monotonic() >= split_at:
            raise _Overdue("the batch took too long")

    return watch
