"""What a session needs from an opened model, whichever target runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from onnxkiln.base.errors import KilnError
from onnxkiln.base.report import StepTime
from onnxkiln.base.specs import Array

# Called now and then during a run, with the share that is done. It raises to stop the run.
Watch = Callable[[float], None]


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
