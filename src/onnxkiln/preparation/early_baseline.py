"""Computes the reference's answers for a large quantized model before that is compiled.

The reference holds a packed copy of all the weights, which is the peak of the process's memory. The
compiler and LLVM would add about 150 MB to it, if they were loaded by then.
"""

from pathlib import Path

from onnxkiln.base.errors import ModelError
from onnxkiln.base.external_data import data_file
from onnxkiln.base.formats import Precision
from onnxkiln.base.progress import counting
from onnxkiln.base.system import return_freed_memory
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.reference import LARGE_MODEL_BYTES, is_large_and_quantized
from onnxkiln.graph.io.locations import external_locations_in
from onnxkiln.graph.io.read import read_model
from onnxkiln.targets.job import Job

_USUAL_RUNS = 9


def early_baseline(job: Job) -> Baseline | None:
    """None for any other model, and where the baseline depends on the build."""
    if job.options.samples or job.options.precision is not Precision.F32:
        return None
    if _stored_bytes(job.source) < LARGE_MODEL_BYTES:
        return None
    model = read_model(job.source)
    if not is_large_and_quantized(model):
        return None
    after_run = counting(job.progress, _USUAL_RUNS)
    baseline = Baseline(model, shapes=job.options.shapes, after_run=after_run)
    return_freed_memory()
    return baseline


def _stored_bytes(source: Path) -> int:
    """The size of a model with its external data, or 0 if the build will find that unreadable."""
    try:
        data = (data_file(source, name) for name in external_locations_in(source))
        return sum(path.stat().st_size for path in (source, *data))
    except (OSError, ModelError):
        return 0
