"""Times several contenders so that a machine's changing speed treats them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

# ONNX Runtime's and OpenVINO's threads spin after a run, and would slow whoever came next.
PAUSE_SECONDS = 0.1

TURN_SECONDS = 0.2


def alternate(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    progress: Callable[[float], None] | None = None,
) -> dict[str, list[float]]:
    """The median seconds of each contender's calls in each round. They take turns to go first."""
    names = list(calls)
    for call in calls.values():
        call()  # A first call allocates, and reads the weights in.
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(PAUSE_SECONDS)
            times[name].append(_turn(calls[name]))
        if progress is not None:
            progress((number + 1) / rounds)
    return times


def _turn(call: Callable[[], object]) -> float:
    times = []
    end = (now := time.perf_counter()) + TURN_SECONDS
    while now < end:
        call()
        before, now = now, time.perf_counter()
        times.append(now - before)
    # The first call wakes the threads and refills the caches. It counts only if it is all there is.
    return statistics.median(times[1:] or times)
