"""Lets the callers who wait for answers run the batches, so that no thread of ours is needed.

A caller that finds no answer yet takes the turn, and runs the next batch for everyone. A lone
caller thus never waits for another thread to wake.

The caller that has the turn may vanish at any line, by Ctrl-C or because another thread forks. So
the turn is not a lock. It is an entry in a dict, by process, which only its holder removes.
"""

import contextlib
import os
import queue
from collections.abc import Callable, Iterable


class Caller:
    def __init__(self) -> None:
        self.process = os.getpid()  # Where it last asked for an answer.
        self.wakeups = queue.SimpleQueue[None]()

    def sleep(self, seconds: float | None) -> None:
        """Wait until a turn ends."""
        with contextlib.suppress(queue.Empty):
            self.wakeups.get(timeout=seconds)

    def wake(self) -> None:
        if self.wakeups.empty():
            self.wakeups.put(None)


class SharedTurn:
    """`callers` lists those who may be asleep."""

    def __init__(self, callers: Callable[[], Iterable[Caller]]) -> None:
        self._callers = callers
        self._holders: dict[int, Caller] = {}

    def run(self, caller: Caller, work: Callable[[], None]) -> bool:
        """Do `work` in a turn of this caller's. Returns False at once if another has the turn.

        After Ctrl-C the caller must call this once more, since it may still have the turn.
        """
        if self._holders.setdefault(os.getpid(), caller) is not caller:
            return False
        try:
            work()
        finally:
            del self._holders[os.getpid()]
            for other in self._callers():
                other.wake()
        return True
