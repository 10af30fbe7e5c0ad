"""Decides whether a prepared model skips padding, and checks that on a padded batch."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.padding import SKIP_PADDING, Padding, zero_hidden
from onnxkiln.base.report import Check, Rewrite
from onnxkiln.base.specs import Array
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.explain import Run
from onnxkiln.graph.io.read import read_model
from onnxkiln.targets.job import Built, Job
from onnxkiln.targets.target import Target

_CHECKED_LENGTH = 12


def settle_padding(
    built: Built, job: Job, target: Target, check: Callable[[Padding], Check] | None
) -> Built:
    """Leave `interface.padding` in place only if runs are to use it, and report which it is."""
    found, is_asked = built.interface.padding, job.options.padding == "skip"
    # By default it needs lockstep: rows that run one by one read the weights once each.
    if SKIP_PADDING in job.options.skip or not (is_asked or target.CAPABILITIES.lockstep):
        found = None
    if isinstance(found, Padding):
        if not is_asked and len(found.padding_dependent_outputs) == len(found.position_axes):
            found = (
                f'output "{found.padding_dependent_outputs[0]}" has values at the padding. '
                'With padding="skip" they are 0, and are not computed'
            )
        elif check is not None and (verdict := check(found)).status == "failed":
            found = f"the check failed on a padded batch: {verdict.reason}"
    padding = found if isinstance(found, Padding) else None
    rewrites, warnings = list(built.rewrites), built.warnings
    if found is not None:
        rewrites.append(Rewrite(SKIP_PADDING, (), None if padding else str(found)))
    if is_asked and isinstance(found, str):
        warnings += (f"padding is computed all the same, because {found}",)
    interface = built.interface._replace(padding=padding)
    return dataclasses.replace(built, interface=interface, rewrites=rewrites, warnings=warnings)


def check_padded(
    run: Run, padding: Padding, sample: Mapping[str, Array], built: Built, job: Job
) -> Check:
    """Hold `run`, which skips padding, to the source's answer on rows made from `sample`."""
    mask = next(spec for spec in built.interface.inputs if spec.name == padding.mask)
    inputs = _padded(sample, padding, rows=1 if mask.shape and mask.shape[0] == 1 else 3)
    try:
        baseline = Baseline(read_model(job.source), samples=[inputs], shapes=job.options.shapes)
    except InputError as error:
        return Check("failed", reason=str(error))
    for answer in baseline.answers:
        zero_hidden(answer.outputs, inputs[padding.mask], padding)
    return baseline.judge(run, precision=built.precision, tolerance=job.options.tolerance)


def _padded(sample: Mapping[str, Array], padding: Padding, rows: int) -> dict[str, Array]:
    """A row that is half padding, one of a single position, and a full one."""
    length = min(max(sample[padding.mask].shape[1], _CHECKED_LENGTH), padding.longest)
    inputs = dict(sample)
    for axis, names, size in ((0, padding.with_rows, rows), (1, padding.with_positions, length)):
        for name in names:
            inputs[name] = inputs[name].take(range(size), axis, mode="wrap")
    kept = np.array([[max(length // 2, 1)], [1], [length]])[:rows]
    inputs[padding.mask] = (np.arange(length) < kept).astype(sample[padding.mask].dtype)
    return inputs
