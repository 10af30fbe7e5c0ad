"""Turns a user's timeout, cancel and progress into the one callback that long work calls."""

import math
import time
from collections.abc import Callable
from numbers import Real
from typing import Protocol

from onnxkiln.base.errors import Cancelled, InputError
from onnxkiln.base.runner import Watch


class Event(Protocol):
    def is_set(self) -> bool: ...


def start_watch(
    work: str,
    timeout: float | None,
    cancel: Event | None,
    progress: Callable[[float], object] | None,
) -> Watch:
    """Make the watch of `work` that starts now. It reports rising shares, all below 1."""
    if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
        raise InputError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
    if cancel is not None and not hasattr(cancel, "is_set"):
        raise InputError(f"cancel must be a threading.Event, not {cancel!r}")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function that takes a fraction, not {progress!r}")
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    reported = -1.0

    def watch(share: float) -> None:
        nonlocal reported
        if progress is not None and reported < share < 1:
            reported = share
            progress(share)
        if cancel is not None and cancel.is_set():
            raise Cancelled(f"{work} was cancelled")
        if time.monotonic() >= deadline:
            raise Cancelled(f"{work} took longer than its timeout of {timeout:g} s")

    watch(reported)  # It may be over before it starts. That is not progress.
    return watch
