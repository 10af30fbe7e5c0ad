"""When a build fails its check, looks for more exact formats that pass it."""

import dataclasses

from onnxkiln.base.formats import Format, Precision
from onnxkiln.preparation.checker import Attempt, Checker, free_memory
from onnxkiln.preparation.sensitivity import fewest_to_keep, rank_layers
from onnxkiln.targets.job import Built, Job


def may_search(job: Job) -> bool:
    options = job.options
    is_narrow = options.precision is not Precision.F32
    return is_narrow and options.tolerance is not None and bool(options.samples)


def more_exact_until_passing(checker: Checker, job: Job, attempt: Attempt) -> Attempt:
    """Try each remedy that applies, the cheapest at run time first. The result may still fail."""
    if attempt.has_failed and _repeats_earlier_choices(job, attempt.built):
        attempt = checker.with_default_tolerance(attempt)
    if attempt.has_failed and attempt.built.may_saturate:
        attempt = checker.attempt_exact_int8()
    if not attempt.built.narrowed:
        return attempt
    if attempt.has_failed:
        attempt = _with_int8_in_blocks(checker, attempt)
    if attempt.has_failed and may_search(job):
        attempt = _with_sensitive_layers_in_float32(checker, job, attempt)
    if attempt.has_failed and job.options.formats is not None:
        attempt = _without_samples_in_float32(checker, attempt)
    return attempt


def _repeats_earlier_choices(job: Job, built: Built) -> bool:
    """Whether each narrowed layer has the format in which it met the tolerance on the samples."""
    chosen = job.options.formats
    if chosen is None or job.options.tolerance is None:
        return False
    return all(own in (Format.F32, chosen.get(name)) for name, own in built.source_formats.items())


def _with_int8_in_blocks(checker: Checker, failed: Attempt) -> Attempt:
    plan = failed.built.plan.replacing(Format.INT8, Format.INT8_BLOCKS)
    return failed if plan == failed.built.plan else checker.attempt(plan)


def _with_sensitive_layers_in_float32(checker: Checker, job: Job, failed: Attempt) -> Attempt:
    """Keep the most sensitive layers in float32, and as few of them as a few builds can find."""
    errors = rank_layers(
        checker.derandomized or job.source,
        job.between(0.0, 0.3),
        {name: failed.built.formats[name] for name in failed.built.narrowed},
        checker.baseline.answers,
    )
    free_memory()
    plan, layers, attempts = failed.built.plan, list(errors), dict[int, Attempt]()

    def passes(count: int) -> bool:
        attempts[count] = checker.attempt(plan.with_layers(layers[:count], Format.F32))
        job.progress(1 - 0.7 ** (len(attempts) + 1))
        return not attempts[count].has_failed

    count = fewest_to_keep(list(errors.values()), failed.check, passes)
    best = attempts.get(count) or checker.attempt(plan.with_layers(layers, Format.F32))
    if best.built.narrowed:
        return best
    return _staying_in_float32(best, "no layer can drop within the tolerance")


def _without_samples_in_float32(checker: Checker, failed: Attempt) -> Attempt:
    """A .kiln file must open even if its formats fail on generated inputs, so use float32."""
    attempt = checker.attempt(failed.built.plan.with_layers(failed.built.narrowed, Format.F32))
    if attempt.has_failed and _repeats_earlier_choices(attempt.job, attempt.built):
        attempt = checker.with_default_tolerance(attempt)
    why = f"on generated inputs, {failed.check.reason}. Give samples of real ones"
    return _staying_in_float32(attempt, why)


def _staying_in_float32(attempt: Attempt, why: str) -> Attempt:
    warning = f"staying in float32 instead of {attempt.job.options.precision}: {why}"
    return attempt._replace(built=dataclasses.replace(attempt.built, warnings=(warning,)))
