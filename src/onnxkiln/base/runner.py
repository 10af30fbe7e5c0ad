"""What a session needs from an opened model on any target, and how a run is watched."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Protocol

import numpy as np

from onnxkiln.base.errors import Cancelled, InputError, KilnError
from onnxkiln.base.report import StepTime
from onnxkiln.base.specs import Array

# Called now and then during a run, with the share that is done. It raises to stop the run.
Watch = Callable[[float], None]


class HeldState(Protocol):
    """A stream's state that lies in the native engine, ready for one step."""

    def request_words(self, inputs: Sequence[int]) -> list[int]:
        """The runtime's words for the inputs, with the state filled in, and for the outputs."""

    def buffers(self) -> dict[str, Array]:
        """The state as the step sees it, by the names of its inputs."""

    def commit(self, frame: int) -> None:
        """Take the next state from the frame of a step that has succeeded."""


@dataclass(slots=True)
class Request:
    """One run, already checked against the model's signature.

    Inputs and `out` buffers are C-contiguous, aligned and of the right dtype; inputs have the
    right rank and agree on their sizes, and no buffer overlaps an input or another buffer. Only
    the runner can know whether a buffer has the right shape.
    """

    inputs: Mapping[str, Array]
    outputs: Sequence[str] | None = None
    out: Mapping[str, Array] | None = None
    watch: Watch | None = None
    memory_limit: int | None = None  # In bytes. A run that needs more raises InputError.
    state: HeldState | None = None  # The rest of the inputs and outputs, for a step of a stream.
    in_place: bool = False  # For the entry point that `Interface.in_place` describes, if any.

    @property
    def elements(self) -> int:
        """A measure of its size."""
        return sum(getattr(x, "size", 0) for x in self.inputs.values())


class Runner(Protocol):
    """An opened model. Every method is safe from many threads, and after a fork."""

    def run(self, request: Request, threads: int) -> dict[str, Array]:
        """Return the outputs in the model's order, or in the order asked for."""

    def run_many(
        self, requests: Sequence[Request], threads: int
    ) -> list[dict[str, Array] | KilnError]:
        """Answer each request as `run` would. One that fails does so alone."""

    def profile(self, request: Request, threads: int) -> list[StepTime]:
        """Run once, and time every kernel."""

    def close(self) -> None:
        """Give back the memory. No run may be in progress."""


def copy_into(buffers: Mapping[str, Array], answer: Mapping[str, Array]) -> None:
    """Fill the caller's `out` buffers from an answer, or none of them if one does not fit."""
    for name, buffer in buffers.items():
        if buffer.shape != np.shape(answer[name]):
            raise InputError(
                f'the buffer for output "{name}" has shape {buffer.shape}, '
                f"but the output has shape {np.shape(answer[name])}"
            )
    for name, buffer in buffers.items():
        if answer[name] is not buffer:
            buffer[...] = answer[name]


class Event(Protocol):
    def is_set(self) -> bool: ...


def start_watch(
    work: str,
    timeout: float | None,
    cancel: Event | None,
    progress: Callable[[float], object] | None,
) -> Watch:
    """Join a timeout, a cancel and a progress in one callback. It reports rising shares below 1."""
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

    watch(reported)  # Raises if already cancelled, and reports no progress.
    return watch
