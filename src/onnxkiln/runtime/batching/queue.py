"""Holds requests until a batch is due, and fails those whose deadline passes.

Futures are never ended under the lock, because their callbacks may submit or close.
"""

import math
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.runtime.batching.submission import Chunk, Submission

_LONGEST_SLEEP = 3600.0


class QueueFull(KilnError, queue.Full):
    """The Batcher's queue has no room, and the caller chose not to wait."""


class SubmissionQueue:
    def __init__(self, max_batch: int, max_wait: float, max_queue: int) -> None:
        self._max_batch = max_batch
        self._max_wait = max_wait
        self._max_queue = max_queue
        self.closed = False
        self.unfinished: set[Submission] = set()
        self._waiting: dict[Submission, deque[Chunk]] = {}  # In order, with chunks left.
        self._overflow: dict[Submission, deque[Chunk]] = {}  # In order, waiting for room.
        self._put_back: deque[list[Chunk]] = deque()  # Batches that go before all others.
        self._weight = 0  # Of the waiting chunks. A batch is full at `max_batch`.
        # For each thread that has taken a batch, until when the next batch may wait for it.
        self._busy: dict[int, float] = {}
        self._next_deadline = math.inf
        self.timer: threading.Thread | None = None
        lock = threading.RLock()  # Collecting a Batcher closes it, in whichever thread.
        self._work = threading.Condition(lock)
        self._room = threading.Condition(lock)
        self._alarm = threading.Condition(lock)

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, submission: Submission, chunks: Sequence[Chunk], *, refuse: bool) -> None:
        """Queue a submission. If the queue is full, refuse it or add it to the overflow."""
        with self._work:
            if self.closed:
                raise Cancelled("the Batcher is closed")
            if len(self._waiting) < self._max_queue:
                self._admit(submission, deque(chunks))
            elif refuse:
                raise QueueFull(f"the queue is full: {self._max_queue} requests are waiting")
            else:
                self._overflow[submission] = deque(chunks)
            self.unfinished.add(submission)
            if submission.deadline < self._next_deadline:
                self._set_alarm(submission.deadline)
        # A strong reference would form a cycle with the Future, and keep a dropped answer alive.
        reference = weakref.ref(submission)
        submission.future.add_done_callback(lambda _: self._forget(reference()))

    def wait_for_room(self, submission: Submission) -> None:
        with self._room:
            while submission in self._overflow:
                self._room.wait()

    def take(self, turn_length: Callable[[int], float]) -> list[Chunk]:
        """Wait for a batch, and call `ran` after running it. It is empty once all is done."""
        with self._work:
            while (delay := self._delay()) > 0:
                if self.closed:
                    return []
                self._work.wait(min(delay, _LONGEST_SLEEP))
            batch = self._put_back.popleft() if self._put_back else self._fill()
            self._busy[threading.get_ident()] = time.monotonic() + turn_length(len(batch))
            if self._delay() < math.inf:
                self._work.notify()
            return batch

    def put_back(self, batches: Iterable[list[Chunk]]) -> None:
        """Have chunks that were taken run next, in these batches."""
        with self._work:
            self._put_back.extend(batches)
            self._work.notify()

    def ran(self) -> None:
        with self._work:
            del self._busy[threading.get_ident()]
            if self._waiting:
                self._work.notify()

    def close(self, *, drain: bool) -> None:
        with self._work:
            self.closed = True
            dropped = [] if drain else [*self._waiting, *self._overflow]
            if not drain:
                self._waiting, self._overflow, self._weight = {}, {}, 0
            for condition in (self._work, self._room, self._alarm):
                condition.notify_all()
        for submission in dropped:
            submission.fail(Cancelled("the Batcher was closed before the request ran"))

    def _delay(self) -> float:
        """How long until a batch is due."""
        if self._put_back:
            return 0
        if not self._waiting:
            return math.inf
        if self.closed or self._weight >= self._max_batch:
            return 0
        # While the session is in use, the batch goes on growing.
        due = max([next(iter(self._waiting)).arrival + self._max_wait, *self._busy.values()])
        return due - time.monotonic()

    def _fill(self) -> list[Chunk]:
        batch: list[Chunk] = []
        weight = 0
        while self._waiting and weight < self._max_batch:
            submission = next(iter(self._waiting))
            chunks = self._waiting.pop(submission)
            batch.append(chunks.popleft())
            weight += self._weight_of(batch[-1])
            if chunks:  # Round robin, so that a large request does not block the others.
                self._waiting[submission] = chunks
        self._weight -= weight
        self._admit_overflow()
        return batch

    def _weight_of(self, chunk: Chunk) -> int:
        return self._max_batch if chunk.fills_batch else 1

    def _admit(self, submission: Submission, chunks: deque[Chunk]) -> None:
        self._waiting[submission] = chunks
        self._weight += sum(map(self._weight_of, chunks))
        if self._weight >= self._max_batch or (
            len(self._waiting) == 1 and self._delay() < math.inf
        ):
            self._work.notify()

    def _admit_overflow(self) -> None:
        while self._overflow and len(self._waiting) < self._max_queue:
            submission = next(iter(self._overflow))
            self._admit(submission, self._overflow.pop(submission))
            self._room.notify_all()

    def _forget(self, submission: Submission | None) -> None:
        assert submission is not None, "it is among the unfinished"
        submission.start()  # Wakes those who wait for a cancelled Future.
        with self._work:
            self.unfinished.discard(submission)
            if submission in self._waiting:
                self._weight -= sum(map(self._weight_of, self._waiting.pop(submission)))
                self._admit_overflow()
            elif self._overflow.pop(submission, None):
                self._room.notify_all()
            if self.closed and not self.unfinished:
                self._alarm.notify()

    def _set_alarm(self, deadline: float) -> None:
        self._next_deadline = deadline
        if self.timer is None:
            self.timer = threading.Thread(
                target=self._expire_late, name="onnxkiln-deadlines", daemon=True
            )
            self.timer.start()
        self._alarm.notify()

    def _expire_late(self) -> None:
        while (late := self._await_late()) is not None:
            while late:
                late.pop().expire()

    def _await_late(self) -> list[Submission] | None:
        with self._alarm:
            while (now := time.monotonic()) < self._next_deadline:
                if self.closed and not self.unfinished:
                    return None
                self._alarm.wait(min(self._next_deadline - now, _LONGEST_SLEEP))
            later = (each.deadline for each in self.unfinished if each.deadline > now)
            self._next_deadline = min(later, default=math.inf)
            return [each for each in self.unfinished if each.deadline <= now]
