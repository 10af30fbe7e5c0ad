"""The threads that run batches.

There are two lanes, each with one staging buffer, and they take turns on the session. While one
runs its batch, the other hands out the answers of the last one and stages the next.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.base.runner import Request, Watch
from onnxkiln.runtime.batching.jobs import Answer, Piece
from onnxkiln.runtime.batching.queue import JobQueue
from onnxkiln.runtime.batching.rows import Rows, Staging
from onnxkiln.runtime.session import Session

_LANES = 2

Outcome = Answer | BaseException


@dataclass(frozen=True)
class Statistics:
    """What a Batcher has run so far. Each piece of a split request counts as a request."""

    requests: int
    batches: int
    batch_sizes: Mapping[int, int]  # How many batches had each number of requests.
    waiting_seconds: float  # From submitting to running, summed over requests.
    running_seconds: float  # Summed over batches.
    queued: int  # Requests that are waiting now.


@dataclass(slots=True)
class _Stack:
    """Pieces that share one request to the session."""

    pieces: list[Piece]
    request: Request


class Lanes:
    def __init__(self, session: Session, rows: Rows | None, queue: JobQueue) -> None:
        self.queue = queue
        self.on_batch: Callable[[int], object] | None = None
        self._session = session
        self._lockstep = session.target == "native"
        self._rows = rows
        self._threads: list[threading.Thread] = []
        self._turn = threading.Lock()
        self._lock = threading.Lock()  # For the threads and the statistics.
        self._sizes: Counter[int] = Counter()
        self._waited = self._ran = 0.0

    def start(self) -> None:
        if self._threads:
            return
        with self._lock:
            while len(self._threads) < _LANES:
                thread = threading.Thread(target=self._work, name="onnxkiln-batcher", daemon=True)
                thread.start()
                self._threads.append(thread)

    def is_caller(self) -> bool:
        """Whether this is a Future's callback, which must not wait for the lanes."""
        return threading.current_thread() in (*self._threads, self.queue.timer)

    def join(self) -> None:
        with self._lock:
            threads = [] if self.is_caller() else [*self._threads, self.queue.timer]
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
                for piece in batch:
                    piece.job.fail(error)
            del batch

    def _answer(self, batch: list[Piece], staging: Staging) -> None:
        outcomes: list[tuple[_Stack, Outcome]] = []
        try:
            staging.reset()
            groups = self._rows.group(batch) if self._rows else [[piece] for piece in batch]
            stacks = self._stage(groups, staging)
            # In lockstep all finish together. Otherwise none need wait for those after it.
            for together in [stacks] if self._lockstep else [[stack] for stack in stacks]:
                self._deliver(outcomes)
                outcomes = self._run(together)
        finally:
            self.queue.ran()
        self._deliver(outcomes)

    def _stage(self, groups: Sequence[list[Piece]], staging: Staging) -> list[_Stack]:
        stacks = []
        for group in groups:
            job = group[0].job
            inputs = self._rows.stack(group, staging) if self._rows else group[0].cut.inputs
            # A deadline may end the job while it runs, and then its buffers must be left alone.
            direct = job.out and job.deadline == math.inf and self._is_whole(group)
            try:
                request = self._session._request(
                    inputs, None, job.out if direct else None, _watch(group), job.memory_limit
                )
            except KilnError as error:
                self._blame(group, error)
            else:
                stacks.append(_Stack(group, request))
        return stacks

    def _run(self, stacks: Sequence[_Stack]) -> list[tuple[_Stack, Outcome]]:
        with self._turn:
            start = time.monotonic()
            live: list[Piece] = []
            wanted = []
            for stack in stacks:
                in_time = [piece for piece in stack.pieces if piece.job.deadline > start]
                if started := [piece for piece in in_time if piece.job.start()]:
                    live += started
                    wanted.append(stack)
            if not live:
                return []
            outcomes: Sequence[Outcome]
            try:
                outcomes = self._session._run_many([stack.request for stack in wanted])
            except Exception as error:
                outcomes = [error] * len(wanted)
            seconds = time.monotonic() - start
        with self._lock:
            self._sizes[len(live)] += 1
            self._waited += sum(start - piece.job.arrival for piece in live)
            self._ran += seconds
        if self.on_batch:
            self.on_batch(len(live))
        return list(zip(wanted, outcomes, strict=True))

    def _deliver(self, outcomes: Sequence[tuple[_Stack, Outcome]]) -> None:
        for stack, outcome in outcomes:
            if isinstance(outcome, BaseException):
                self._blame(stack.pieces, outcome)
                continue
            answers = [outcome]
            if self._rows and not self._is_whole(stack.pieces):
                try:
                    answers = self._rows.unstack(stack.pieces, outcome)
                except KilnError as error:
                    self._blame(stack.pieces, error)
                    continue
            for piece, answer in zip(stack.pieces, answers, strict=True):
                piece.job.answer(piece.index, answer)

    def _blame(self, group: Sequence[Piece], error: BaseException) -> None:
        """Fail a lone piece. In a stack, find whose fault it was by running each alone."""
        if len(group) == 1:
            if time.monotonic() < group[0].job.deadline:  # Or else the timer gives the cause.
                group[0].job.fail(error)
            return
        for piece in group:
            self._deliver(self._run(self._stage([[piece]], Staging())))

    def _is_whole(self, group: Sequence[Piece]) -> bool:
        return self._rows is None or self._rows.is_whole(group)


def _watch(group: Sequence[Piece]) -> Watch | None:
    """Stop a run that nobody waits for any more."""
    deadline = max(piece.job.deadline for piece in group)
    if deadline == math.inf:
        return None

    def watch(_: float) -> None:
        if time.monotonic() >= deadline:
            raise Cancelled("the request took longer than its timeout")

    return watch
