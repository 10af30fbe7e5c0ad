"""Adds time and threads to the scheduler: when a batch is due, and when a request is too late.

Futures are never ended under the lock, because their callbacks may submit or close.
"""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from onnxkiln.base.errors import Cancelled
from onnxkiln.runtime.batching.submission import Chunk, Submission
from onnxkiln.scheduling.scheduler import Budget, Scheduler

_LONGEST_SLEEP = 3600.0


class SubmissionQueue:
    """The scheduler admits `max_queue` requests. Callers of any others wait for room."""

    def __init__(self, max_batch: int, max_wait: float, max_queue: int) -> None:
        self._scheduler = Scheduler[Submission, Chunk](Budget(max_batch, jobs=max_queue))
        self._max_wait = max_wait
        self.closed = False
        self.unfinished: set[Submission] = set()
        self._put_back: deque[list[Chunk]] = deque()  # Batches that go before all others.
        # For each thread that has taken a batch, until when the next batch may wait for it.
        self._busy: dict[int, float] = {}
        self._next_deadline = math.inf
        self.timer: threading.Thread | None = None
        lock = threading.RLock()  # Collecting a Batcher closes it, in whichever thread.
        self._work = threading.Condition(lock)
        self._room = threading.Condition(lock)
        self._alarm = threading.Condition(lock)

    def __len__(self) -> int:
        return len(self._scheduler.admitted)

    def put(self, submission: Submission, chunks: Sequence[Chunk], *, refuse: bool) -> None:
        """Queue a submission. If the queue is full, refuse it or let it wait for room."""
        with self._work:
            if self.closed:
                raise Cancelled("the Batcher is closed")
            self._scheduler.put(submission, may_wait=not refuse)
            submission.pieces.extend(chunks)
            if chunks[0].fills_batch:
                submission.weight = self._scheduler.budget.batch
            self._admit()
            self.unfinished.add(submission)
            if submission.deadline < self._next_deadline:
                self._set_alarm(submission.deadline)
        # A strong reference would form a cycle with the Future, and keep a dropped answer alive.
        reference = weakref.ref(submission)
        submission.future.add_done_callback(lambda _: self._forget(reference()))

    def wait_for_room(self, submission: Submission) -> None:
        with self._room:
            while submission in self._scheduler.waiting:
                self._room.wait()

    def take(self, turn_length: Callable[[int], float]) -> list[Chunk]:
        """Wait for a batch, and call `ran` after running it. It is empty once all is done."""
        with self._work:
            while (delay := self._delay()) > 0:
                if self.closed:
                    return []
                self._work.wait(min(delay, _LONGEST_SLEEP))
            batch = self._put_back.popleft() if self._put_back else self._scheduler.next_batch()
            self._admit()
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
            if self._scheduler.admitted:
                self._work.notify()

    def close(self, *, drain: bool) -> None:
        with self._work:
            self.closed = True
            dropped = [] if drain else self._scheduler.jobs
            for submission in dropped:
                self._scheduler.remove(submission)
            for condition in (self._work, self._room, self._alarm):
                condition.notify_all()
        for submission in dropped:
            submission.fail(Cancelled("the Batcher was closed before the request ran"))

    def _delay(self) -> float:
        """How long until a batch is due."""
        if self._put_back:
            return 0
        if not self._scheduler.admitted:
            return math.inf
        if self.closed or self._scheduler.has_full_batch():
            return 0
        # While the session is in use, the batch goes on growing.
        oldest = next(iter(self._scheduler.admitted))
        return max([oldest.arrival + self._max_wait, *self._busy.values()]) - time.monotonic()

    def _admit(self) -> None:
        """Wake the callers whose requests now have room, and a worker if its wait has changed."""
        was_empty = not self._scheduler.admitted
        if self._scheduler.admit():
            self._room.notify_all()
            if self._scheduler.has_full_batch() or (was_empty and self._delay() < math.inf):
                self._work.notify()

    def _forget(self, submission: Submission | None) -> None:
        assert submission is not None, "it is among the unfinished"
        submission.start()  # Wakes those who wait for a cancelled Future.
        with self._work:
            self.unfinished.discard(submission)
            if submission.pieces:  # It ended before all of it had run.
                submission.pieces.clear()
                self._scheduler.remove(submission)
                self._room.notify_all()
                self._admit()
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
