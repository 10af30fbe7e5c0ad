"""Computes the reference's answers while a large quantized model is still being compiled.

Compiling keeps one core busy, and for such a model the reference takes about as long. It gives up
the GIL while it works.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import ModelError
from onnxkiln.base.external_data import data_file
from onnxkiln.base.formats import Precision
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.reference import LARGE_MODEL_BYTES, is_large_and_quantized
from onnxkiln.graph.io.locations import external_locations_in
from onnxkiln.graph.io.read import read_model
from onnxkiln.targets.job import Job


class HeadStart:
    def __init__(self, job: Job) -> None:
        self._job, self._baseline = job, Future[Baseline | None]()
        self._after_run: Callable[[], None] = lambda: None
        # Samples and a lower precision change the baseline in ways that depend on the build.
        is_known = not job.options.samples and job.options.precision is Precision.F32
        if is_known and usable_cores() > 1 and _stored_bytes(job.source) >= LARGE_MODEL_BYTES:
            threading.Thread(target=self._compute, name="onnxkiln-reference", daemon=True).start()
        else:
            self._baseline.set_result(None)

    def baseline(self, after_run: Callable[[], None]) -> Baseline | None:
        """Wait for it, and meanwhile report each run of the reference. None if none was begun."""
        self._after_run = after_run
        return self._baseline.result()

    def _compute(self) -> None:
        try:
            model, found = read_model(self._job.source), None
            if is_large_and_quantized(model):
                shapes = self._job.options.shapes
                found = Baseline(model, shapes=shapes, after_run=lambda: self._after_run())
            self._baseline.set_result(found)
        except BaseException as error:
            self._baseline.set_exception(error)


def _stored_bytes(source: Path) -> int:
    """The size of a model with its external data, or 0 if the build will find that unreadable."""
    try:
        data = (data_file(source, name) for name in external_locations_in(source))
        return sum(path.stat().st_size for path in (source, *data))
    except (OSError, ModelError):
        return 0
