"""Decides whether a model with steps that call ONNX Runtime is worth keeping on `native`."""

import statistics
from collections.abc import Sequence

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.report import Rewrite, StepTime
from onnxkiln.base.runner import Request, Runner
from onnxkiln.engine.host import ORT_STEP

_TIMED_RUNS = 5


def require_minor_share(
    delegated: Sequence[Rewrite], runner: Runner, requests: Sequence[Request]
) -> None:
    """Raise UnsupportedError unless those steps take under half of the largest request's run."""
    causes = "; ".join(f'{step.reason} (node "{step.nodes[0]}")' for step in delegated)
    if not requests:
        raise UnsupportedError(
            f"the native engine cannot run: {causes}. There are no inputs on which to time a call "
            "to ONNX Runtime in its place."
        )
    largest = max(requests, key=lambda request: request.elements)
    profiles = [runner.profile(largest, usable_cores()) for _ in range(_TIMED_RUNS)]
    if statistics.median(map(_delegated_share, profiles)) > 0.5:
        raise UnsupportedError(
            f"the native engine cannot run what takes most of the time: {causes}"
        )


def _delegated_share(steps: Sequence[StepTime]) -> float:
    delegated = sum(step.seconds for step in steps if step.kernel == f"host_{ORT_STEP}")
    return delegated and delegated / sum(step.seconds for step in steps)
