"""Holds jobs until a batch is due, and ends those whose deadline passes.

Futures are never ended under the lock, because their callbacks may submit or close.
"""

import math
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence

from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.runtime.batching.jobs import Job, Piece

_LONGEST_SLEEP = 3600.0


class QueueFull(KilnError, queue.Full):
    """The Batcher's queue has no room, and the caller chose not to wait."""


class JobQueue:
    def __init__(self, max_batch: int, max_wait: float, max_queue: int) -> None:
        self._max_batch = max_batch
        self._max_wait = max_wait
        self._max_queue = max_queue
        self.closed = False
        self.unfinished: set[Job] = set()
        self._waiting: dict[Job, deque[Piece]] = {}  # In order, with the pieces not yet taken.
        self._outside: dict[Job, deque[Piece]] = {}  # In order, for whom there is no room yet.
        self._weight = 0  # Of the waiting pieces. A batch is full at `max_batch`.
        self._busy = 0  # Batches that were taken and have not finished running.
        self._next_deadline = math.inf
        self.timer: threading.Thread | None = None
        lock = threading.RLock()  # Collecting a Batcher closes it, in whichever thread.
        self._work = threading.Condition(lock)
        self._room = threading.Condition(lock)
        self._alarm = threading.Condition(lock)

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, job: Job, pieces: Sequence[Piece], *, refuse: bool) -> None:
        """Queue a job. If there is no room, refuse it or let it line up outside."""
        # A Future keeps its callbacks. In a cycle with its job, it would keep a dropped answer too.
        reference = weakref.ref(job)
        job.future.add_done_callback(lambda _: self._forget(reference()))
        with self._work:
            if self.closed:
                raise Cancelled("the Batcher is closed")
            if len(self._waiting) < self._max_queue:
                self._admit(job, deque(pieces))
            elif refuse:
                raise QueueFull(f"the queue is full: {self._max_queue} requests are waiting")
            else:
                self._outside[job] = deque(pieces)
            self.unfinished.add(job)
            if job.deadline < self._next_deadline:
                self._set_alarm(job.deadline)

    def wait_for_room(self, job: Job) -> None:
        with self._room:
            while job in self._outside:
                self._room.wait()

    def take(self) -> list[Piece]:
        """Wait for a batch, and call `ran` after running it. It is empty once all is done."""
        with self._work:
            while (delay := self._delay()) > 0:
                if self.closed:
                    return []
                self._work.wait(min(delay, _LONGEST_SLEEP))
            self._busy += 1
            batch = self._fill()
            if self._delay() <= 0:
                self._work.notify()
            return batch

    def ran(self) -> None:
        with self._work:
            self._busy -= 1
            if self._waiting:
                self._work.notify()

    def close(self, *, drain: bool) -> None:
        with self._work:
            self.closed = True
            dropped = [] if drain else [*self._waiting, *self._outside]
            if not drain:
                self._waiting, self._outside, self._weight = {}, {}, 0
            for condition in (self._work, self._room, self._alarm):
                condition.notify_all()
        for job in dropped:
            job.fail(Cancelled("the Batcher was closed before the request ran"))

    def _delay(self) -> float:
        """How long until a batch is due."""
        if not self._waiting:
            return math.inf
        if self.closed or self._weight >= self._max_batch:
            return 0
        if self._busy:  # It could not start yet anyway, so it may as well grow.
            return math.inf
        return next(iter(self._waiting)).arrival + self._max_wait - time.monotonic()

    def _fill(self) -> list[Piece]:
        batch: list[Piece] = []
        weight = 0
        while self._waiting and weight < self._max_batch:
            job = next(iter(self._waiting))
            pieces = self._waiting.pop(job)
            batch.append(pieces.popleft())
            weight += self._weight_of(batch[-1])
            if pieces:  # To the back of the line, so that a large request holds nobody up.
                self._waiting[job] = pieces
        self._weight -= weight
        self._let_in()
        return batch

    def _weight_of(self, piece: Piece) -> int:
        return self._max_batch if piece.cut.large else 1

    def _admit(self, job: Job, pieces: deque[Piece]) -> None:
        self._waiting[job] = pieces
        self._weight += sum(map(self._weight_of, pieces))
        if self._weight >= self._max_batch or (len(self._waiting) == 1 and not self._busy):
            self._work.notify()

    def _let_in(self) -> None:
        while self._outside and len(self._waiting) < self._max_queue:
            job = next(iter(self._outside))
            self._admit(job, self._outside.pop(job))
            self._room.notify_all()

    def _forget(self, job: Job | None) -> None:
        assert job is not None, "it is among the unfinished"
        job.start()  # Wakes those who wait for a cancelled Future.
        with self._work:
            self.unfinished.discard(job)
            if job in self._waiting:
                self._weight -= sum(map(self._weight_of, self._waiting.pop(job)))
                self._let_in()
            elif self._outside.pop(job, None):
                self._room.notify_all()
            if self.closed and not self.unfinished:
                self._alarm.notify()

    def _set_alarm(self, deadline: float) -> None:
        self._next_deadline = deadline
        if self.timer is None:
            self.timer = threading.Thread(
                target=self._keep_deadlines, name="onnxkiln-deadlines", daemon=True
            )
            self.timer.start()
        self._alarm.notify()

    def _keep_deadlines(self) -> None:
        while (late := self._await_late()) is not None:
            while late:
                late.pop().expire()

    def _await_late(self) -> list[Job] | None:
        with self._alarm:
            while (now := time.monotonic()) < self._next_deadline:
                if self.closed and not self.unfinished:
                    return None
                self._alarm.wait(min(self._next_deadline - now, _LONGEST_SLEEP))
            later = (job.deadline for job in self.unfinished if job.deadline > now)
            self._next_deadline = min(later, default=math.inf)
            return [job for job in self.unfinished if job.deadline <= now]
