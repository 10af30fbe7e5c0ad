"""Progress through work whose number of steps is only roughly known."""

import itertools
from collections.abc import Callable

Progress = Callable[[float], None]  # It takes a share from 0 to 1.

_SHARE_OF_EXPECTED = 0.9
_SMALLEST_CHANGE = 0.01


def counting(progress: Progress, expected: int) -> Callable[[], None]:
    """A function to call after each step. Beyond the expected number, progress slows below 1."""
    counts, reported = itertools.count(1), 0.0

    def step() -> None:
        nonlocal reported
        done = next(counts) / max(expected, 1)
        share = _SHARE_OF_EXPECTED * done if done < 1 else 1 - (1 - _SHARE_OF_EXPECTED) / done
        if share - reported >= _SMALLEST_CHANGE:
            progress(reported := share)

    return step
