"""Where a run spends its time, by kernel and by operator type."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxkiln.base.report import StepTime
from onnxkiln.base.writing import draft, link_target


@dataclass(frozen=True)
class Timing:
    """What one kernel, or all the kernels of one operator type, take in one run."""

    name: str
    operator: str
    nodes: tuple[str, ...]  # The nodes of the source model that it computes.
    calls: int
    seconds: float  # The median over the runs.
    share: float  # Of the time in all kernels.
    gflops: float | None  # Achieved GFLOP/s, where the operations are counted.


@dataclass(frozen=True)
class Profile:
    """`kernels` and `operators` are sorted, the slowest first. `seconds` is their sum."""

    target: str
    seconds: float
    kernels: tuple[Timing, ...]
    operators: tuple[Timing, ...]
    steps: tuple[tuple[StepTime, ...], ...] = field(repr=False)  # Every call, run by run.
    _sources: Sequence[Path] = field(default=(), repr=False, compare=False)  # The model's files.

    def write_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the runs one after another, for Perfetto or chrome://tracing."""
        events = []
        start = 0.0
        for number, steps in enumerate(self.steps, 1):
            length = max((step.start + step.seconds for step in steps), default=0.0)
            events.append(_event(f"run {number}", "run", start, length))
            for step in steps:
                event = _event(step.kernel, step.operator, start + step.start, step.seconds)
                events.append(event | {"args": {"nodes": step.nodes, "flops": step.flops}})
            start += length
        with draft(link_target(Path(path)), self._sources) as file:
            file.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def summarize(target: str, runs: Sequence[Sequence[StepTime]], sources: Sequence[Path]) -> Profile:
    """Join the calls of each kernel. Code that serves several nodes counts apart for each."""
    calls: dict[tuple[str, str, tuple[str, ...]], list[list[StepTime]]] = defaultdict(
        lambda: [[] for _ in runs]
    )
    for number, steps in enumerate(runs):
        for step in steps:
            calls[step.kernel, step.operator, step.nodes][number].append(step)
    medians = {
        kernel: statistics.median(sum(step.seconds for step in steps) for steps in by_run)
        for kernel, by_run in calls.items()
    }
    total = sum(medians.values())

    def timing(name: str, kernels: Sequence[tuple[str, str, tuple[str, ...]]]) -> Timing:
        steps = [step for kernel in kernels for run in calls[kernel] for step in run]
        seconds = sum(medians[kernel] for kernel in kernels)
        flops = sum(step.flops for step in steps) / len(runs)
        return Timing(
            name,
            operator=steps[0].operator,
            nodes=tuple(dict.fromkeys(node for _, _, nodes in kernels for node in nodes)),
            calls=round(len(steps) / len(runs)),
            seconds=seconds,
            share=seconds / total if total else 0.0,
            gflops=flops / seconds / 1e9 if flops and seconds else None,
        )

    by_operator = defaultdict(list)
    for kernel in calls:
        by_operator[kernel[1]].append(kernel)
    return Profile(
        target,
        total,
        kernels=_slowest_first([timing(kernel[0], [kernel]) for kernel in calls]),
        operators=_slowest_first([timing(*group) for group in by_operator.items()]),
        steps=tuple(map(tuple, runs)),
        _sources=sources,
    )


def _slowest_first(timings: list[Timing]) -> tuple[Timing, ...]:
    return tuple(sorted(timings, key=lambda timing: -timing.seconds))


def _event(name: str, category: str, start: float, seconds: float) -> dict[str, Any]:
    times = {"ts": start * 1e6, "dur": seconds * 1e6}
    return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": 1, **times}
