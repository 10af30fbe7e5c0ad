"""What preparing did to a model, and what a run spent its time on."""

from dataclasses import dataclass, field
from typing import Literal

from onnxkiln.base.formats import Formats, Precision


@dataclass(frozen=True)
class Rewrite:
    """A rewrite or fusion that was made or, if it has a reason, declined."""

    name: str
    nodes: tuple[str, ...]
    reason: str | None = None


@dataclass(frozen=True)
class Check:
    """How a model compared with its source. Errors are shares of the largest reference value."""

    status: Literal["passed", "failed", "not checked"]
    error: float | None = None
    tolerance: float | None = None
    reason: str | None = None  # Why it did not pass or, if it did, what qualifies that.
    unseen: tuple[str, ...] = ()  # Not compared: outputs by name, and branches as "node/body".


@dataclass(frozen=True)
class Report:
    """The record of one preparation."""

    target: str
    precision: Precision
    check: Check
    rewrites: tuple[Rewrite, ...] = ()
    declined: tuple[Rewrite, ...] = ()
    fallback: str | None = None  # Why the model is not on the target or device of first choice.
    kept_in_float32: tuple[str, ...] = ()  # Nodes that a lower precision left alone.
    warnings: tuple[str, ...] = ()
    delegated: tuple[Rewrite, ...] = ()  # Steps of a native model that call ONNX Runtime, and why.
    # The format of each product, convolution and attention of a native model, by its node.
    formats: Formats = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class StepTime:
    """One execution of one kernel. `start` counts from the start of the run."""

    kernel: str
    operator: str
    nodes: tuple[str, ...]
    start: float
    seconds: float
    flops: int = 0
    parts: int = 1  # How many threads can share it.
