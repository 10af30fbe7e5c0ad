"""The scheduler: which jobs may run, and which of their work makes up the next batch.

A job waits in the queue, in order of arrival, until the budget admits it. Admitted jobs then take
turns to add a piece of their work to a batch, so that a large one does not hold up the others.

The scheduler has no thread and no lock. Any thread may `put`, but only one at a time may do
anything else. It keeps no running totals, so an interruption at any line leaves it consistent.
"""

import math
import queue
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from onnxkiln.base.errors import KilnError

Piece = TypeVar("Piece")


class QueueFull(KilnError, queue.Full):
    """There is no room for a request now. It may be made again later."""


class Budget(NamedTuple):
    batch: int  # A batch is full at this weight, in the jobs' own unit: requests, rows or tokens.
    jobs: float = math.inf  # The most that are admitted at once.
    memory: float = math.inf  # The most bytes that the admitted jobs hold together.
    waiting: float = math.inf  # The most jobs that wait for admission. Others are refused.


class Job(Generic[Piece]):
    """Work that runs a piece at a time."""

    # Each piece of a sequential job needs the result of the last. Such a job has at most one piece
    # in a batch, and stays until it is removed. Any other job leaves with its last piece.
    is_sequential = False

    @property
    def memory(self) -> int:
        """The bytes that it holds while it is admitted."""
        return 0

    @property
    def backlog(self) -> int:
        """The weight of the work that is ready to run."""
        raise NotImplementedError

    def take(self, room: int) -> tuple[Piece, int]:
        """The next piece and its weight, which should be at most `room` if the job can choose."""
        raise NotImplementedError


class Pieces(Job[Piece]):
    """A job that is cut beforehand into independent pieces of one weight."""

    def __init__(self, pieces: Iterable[Piece] = (), weight: int = 1) -> None:
        self.pieces, self.weight = deque(pieces), weight

    @property
    def backlog(self) -> int:
        return len(self.pieces) * self.weight

    def take(self, room: int) -> tuple[Piece, int]:
        return self.pieces.popleft(), self.weight


SomeJob = TypeVar("SomeJob", bound=Job)  # type: ignore[type-arg]


class Scheduler(Generic[SomeJob, Piece]):
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.waiting = deque[SomeJob]()
        self.admitted = OrderedDict[SomeJob, None]()  # The first is the next to add to a batch.

    @property
    def jobs(self) -> list[SomeJob]:
        """All of them. Any thread may ask, and may get twice a job that is being admitted."""
        waiting = list(self.waiting)  # First, so that such a job is not missed.
        return list(self.admitted) + waiting

    def put(self, job: SomeJob, *, may_wait: bool = True) -> None:
        """Queue a job for admission, or raise QueueFull."""
        self.require_room(job, may_wait=may_wait)
        self.waiting.append(job)

    def require_room(self, *jobs: SomeJob, may_wait: bool = True) -> None:
        """Raise QueueFull if these would have to wait, and may not."""
        if not may_wait or len(self.waiting) >= self.budget.waiting:
            ahead = list(self.waiting)
            if not self.has_room_for(*ahead, *jobs):
                count = len(ahead) if may_wait else len(self.admitted) + len(ahead)
                raise QueueFull(f"the queue is full: {count} requests are waiting")

    def preempt(self, job: SomeJob) -> None:
        """Put an admitted job back at the head of the queue."""
        self.waiting.appendleft(job)
        del self.admitted[job]

    def remove(self, job: SomeJob) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        self.admitted.pop(job, None)

    def has_room_for(self, *jobs: SomeJob) -> bool:
        """Whether the budget has room for these beside the admitted ones."""
        if len(self.admitted) + len(jobs) > self.budget.jobs:
            return False
        if self.budget.memory == math.inf:
            return True
        return sum(job.memory for job in {*list(self.admitted), *jobs}) <= self.budget.memory

    def admit(self) -> int:
        """Admit the jobs at the head of the queue that fit, and return how many they were."""
        count = 0
        while self.waiting and self.has_room_for(self.waiting[0]):
            self.admitted[self.waiting[0]] = None
            self.waiting.popleft()
            count += 1
        return count

    def has_full_batch(self) -> bool:
        """For jobs that are not sequential, each of which has some work ready."""
        full = self.budget.batch
        return len(self.admitted) >= full or sum(job.backlog for job in self.admitted) >= full

    def next_batch(self, room: int | None = None) -> list[Piece]:
        """Take pieces from the admitted jobs, round robin. `room` replaces the budget's weight."""
        room = self.budget.batch if room is None else room
        batch, line = [], deque(self.admitted)
        while line and room > 0:
            job = line.popleft()
            if not (backlog := job.backlog):
                continue
            piece, weight = job.take(room)
            batch.append(piece)
            room -= weight
            if weight < backlog:
                self.admitted.move_to_end(job)
                if not job.is_sequential:
                    line.append(job)
            elif not job.is_sequential:
                del self.admitted[job]
        return batch
