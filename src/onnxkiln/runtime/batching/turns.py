"""Batches take turns on the session, and one that runs unusually long loses its turn."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_SECONDS = 0.2
_TIMES_USUAL = 4
_REMEMBERED_RUNS = 63


class Turns:
    """A lock that expires. A run whose turn has expired goes on, beside the runs after it."""

    def __init__(self) -> None:
        self.expire = False  # While it is False, this is a plain lock.
        self.running = 0
        self._recent: deque[float] = deque(maxlen=_REMEMBERED_RUNS)
        self._usual = 0.0  # The median of the seconds that recent requests took.
        self._holder: object = None
        self._expiry = -math.inf
        self._changed = threading.Condition()

    def length(self, requests: int) -> float:
        """The seconds of a turn. A model that is always slow gets long turns."""
        if not self.expire:
            return math.inf
        return max(_LEAST_SECONDS, _TIMES_USUAL * self._usual * requests)

    def record(self, seconds_per_request: float) -> None:
        with self._changed:
            self._recent.append(seconds_per_request)
            self._usual = sorted(self._recent)[(len(self._recent) - 1) // 2]

    @contextmanager
    def take(self, requests: int) -> Iterator[None]:
        turn = object()
        with self._changed:
            while (left := self._expiry - time.monotonic()) > 0:
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            self._holder, self._expiry = turn, time.monotonic() + self.length(requests)
            self.running += 1
        try:
            yield
        finally:
            with self._changed:
                self.running -= 1
                if self._holder is turn:
                    self._expiry = -math.inf
                    self._changed.notify_all()
