"""One submitted request, from its arrival until its Future is done.

A request can be ended from several sides at once: its answer, its deadline, its caller or a close.
The first one wins, and nothing writes to the caller's buffers after the Future is done.
"""

import math
import threading
import time
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxkiln.base.errors import Cancelled, InputError
from onnxkiln.base.runner import copy_into
from onnxkiln.base.specs import Array
from onnxkiln.scheduling.scheduler import Pieces

Answer = dict[str, Array]


def is_maps(output: object) -> bool:
    """Whether an output is a list with a map for each row, as classifiers give."""
    return isinstance(output, list) and all(isinstance(each, dict) for each in output[:1])


class Submission(Pieces["Chunk"]):
    """Its pieces are the chunks that have not yet been put in a batch."""

    def __init__(
        self, timeout: float | None, memory_limit: int | None, *, interruptible: bool
    ) -> None:
        super().__init__()
        self.future: Future[Answer] = Future()
        self.out: Mapping[str, Array] = {}
        self.memory_limit = memory_limit
        self.interruptible = interruptible  # Whether it can end while it runs.
        self.chunk_count = 1
        self.arrival = time.monotonic()
        self.deadline = math.inf if timeout is None else self.arrival + timeout
        self.ended = False
        self._started = False
        self._answers: dict[int, Answer] = {}
        self._answer_bytes = 0
        self._lock = threading.Lock()

    def start(self) -> bool:
        """Mark the Future as running. Returns False if the request has already ended."""
        with self._lock:
            if not self._started:
                self._started = True
                self.ended = not self.future.set_running_or_notify_cancel()
            return not self.ended

    def fail(self, error: BaseException) -> None:
        if self._end():
            self.future.set_exception(error)

    def expire(self) -> None:
        timeout = self.deadline - self.arrival
        self.fail(Cancelled(f"the request took longer than its timeout of {timeout:.6g} s"))

    def answer(self, index: int, answer: Answer) -> None:
        """Take the answer to one chunk. The last one to come ends the submission."""
        if self.chunk_count > 1 and not self._is_last(index, answer):
            return
        if not self._end():
            return
        try:
            whole = self._joined() if self.chunk_count > 1 else answer
            copy_into(self.out, whole)
        except Exception as error:
            self.future.set_exception(error)
        else:
            self.future.set_result({**whole, **self.out})

    def abandon(self) -> None:
        """End a submission in a forked child, where no thread will ever run it."""
        # This drops the parent's callbacks, and a lock that one of its threads may have held.
        Future.__init__(self.future)
        self.future.set_exception(Cancelled("the request belongs to the process before the fork"))

    def _end(self) -> bool:
        self.start()
        with self._lock:
            first, self.ended = not self.ended, True
        return first

    def _is_last(self, index: int, answer: Answer) -> bool:
        with self._lock:
            self._answers[index] = answer
            self._answer_bytes += sum(getattr(array, "nbytes", 0) for array in answer.values())
            last = len(self._answers) == self.chunk_count
        if self.memory_limit is not None and self._answer_bytes > self.memory_limit:
            self.fail(InputError(f"the answer is over the memory limit of {self.memory_limit} B"))
        return last

    def _joined(self) -> Answer:
        answers = [self._answers.pop(index) for index in range(self.chunk_count)]
        joined: dict[str, Any] = {}
        for name, first in answers[0].items():
            if is_maps(first):
                joined[name] = [row for answer in answers for row in answer[name]]
                continue
            if len({answer[name].shape[1:] for answer in answers}) > 1:
                raise InputError(
                    f'the shape of output "{name}" differs from row to row, so the request '
                    "cannot be split. Pass independent_rows=False"
                )
            joined[name] = np.concatenate([answer[name] for answer in answers])
        return joined


@dataclass(slots=True)
class Chunk:
    """The unit that batches are made of: a whole request, or some of its rows."""

    owner: Submission
    inputs: Mapping[str, Array]
    rows: int = 0
    stack_key: Hashable = None  # Chunks with equal keys can be stacked, unless it is None.
    index: int = 0
    fills_batch: bool = False
    failed_once: bool = False  # It runs again, alone and with all of its memory limit.
