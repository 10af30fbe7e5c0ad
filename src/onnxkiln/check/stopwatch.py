"""The clock for the check's time limits.

A verdict is cached, so it must not depend on how busy the machine was. A limit is therefore reached
only when that much time has passed, and this process has also had that much CPU time.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._wall, self._cpu = time.monotonic(), time.process_time()

    @property
    def seconds(self) -> float:
        return min(time.monotonic() - self._wall, time.process_time() - self._cpu)


@contextmanager
def time_limit(seconds: float | None, expire: Callable[[], None]) -> Iterator[None]:
    """Call `expire` from another thread if the block takes longer than this."""
    stopwatch, done = Stopwatch(), threading.Event()

    def wait(limit: float) -> None:
        while (left := limit - stopwatch.seconds) > 0:
            if done.wait(left):
                return
        expire()

    if seconds is not None:
        threading.Thread(target=wait, args=(seconds,), name="onnxkiln-limit", daemon=True).start()
    try:
        yield
    finally:
        done.set()
