"""When a build fails its check, looks for more exact formats that pass it."""

import dataclasses

from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.formats import INT8_FORMATS, Format, Precision
from onnxkiln.base.options import Options
from onnxkiln.preparation.checker import Attempt, Checker, free_memory
from onnxkiln.preparation.sensitivity import QUICK, THOROUGH, fewest_to_keep, rank_layers
from onnxkiln.targets.job import Built, Job

# A search fits its choice to the inputs at hand, and others err more. So if those are generated,
# `auto` searches until it uses only this much of the tolerance.
_SHARE_WITHOUT_SAMPLES = 0.8


def may_search(job: Job) -> bool:
    return job.options.precision is not Precision.F32


def more_exact_until_passing(checker: Checker, job: Job, attempt: Attempt) -> Attempt:
    """Try each remedy that applies. The result fails only if float32 throughout does."""
    if attempt.has_failed and _repeats_earlier_choices(job, attempt.built):
        attempt = checker.with_default_tolerance(attempt)
    if attempt.has_failed and attempt.built.may_saturate:
        attempt = checker.attempt_exact_int8()
    if not attempt.has_failed:
        return attempt
    first, start = attempt, 0.0
    while attempt.built.narrowed and not _is_exact_enough(attempt, job.options):
        end = (1 + start) / 2
        attempt, start = (
            _with_sensitive_layers_moved(checker, job.between(start, end), attempt),
            end,
        )
    if not first.built.narrowed or attempt.built.narrowed:
        return attempt
    if attempt.has_failed and _repeats_earlier_choices(job, attempt.built):
        attempt = checker.with_default_tolerance(attempt)
    return _with_warning(attempt, first, job.options)


def _is_exact_enough(attempt: Attempt, options: Options) -> bool:
    check, had_samples = attempt.check, options.samples or options.formats is not None
    if attempt.has_failed or options.precision is not Precision.AUTO or had_samples:
        return not attempt.has_failed
    return not check.error or check.error <= _SHARE_WITHOUT_SAMPLES * (check.tolerance or 0)


def _repeats_earlier_choices(job: Job, built: Built) -> bool:
    """Whether each narrowed layer has the format in which it met the tolerance on the samples."""
    chosen = job.options.formats
    if chosen is None or job.options.tolerance is None:
        return False
    return all(own in (Format.F32, chosen.get(name)) for name, own in built.source_formats.items())


def _with_sensitive_layers_moved(checker: Checker, job: Job, failed: Attempt) -> Attempt:
    """Of the layers in the coarsest format, move those that err most to a more exact one."""
    plan, narrowed, options = failed.built.plan, failed.built.narrowed, job.options
    in_int8 = [name for name in narrowed if plan.format_of(name) in INT8_FORMATS]
    # A user who names a precision and a tolerance gets only that precision and float32, after a
    # long search. In other cases, preparing should not take much longer than usual.
    is_named = options.precision is not Precision.AUTO and options.tolerance is not None
    effort = THOROUGH if is_named and options.samples else QUICK
    better = _after_int8(options) if in_int8 and not is_named else Format.F32
    errors = rank_layers(
        checker.derandomized or job.source,
        job.between(0.0, 0.3),
        {name: failed.built.formats[name] for name in in_int8 or narrowed},
        checker.baseline.answers,
        effort,
    )
    free_memory()
    layers, attempts = list(errors), dict[int, Attempt]()

    def passes(count: int) -> bool:
        attempts[count] = checker.attempt(plan.with_layers(layers[:count], better))
        job.progress(1 - 0.7 ** (len(attempts) + 1))
        return _is_exact_enough(attempts[count], options)

    count = fewest_to_keep(list(errors.values()), failed.check, passes, effort)
    return attempts.get(count) or checker.attempt(plan.with_layers(layers, better))


def _after_int8(options: Options) -> Format:
    from onnxkiln.compiler.select.formats import format_in_16_bits

    return format_in_16_bits(resolve_cpu(options.cpu))


def _with_warning(in_float32: Attempt, first: Attempt, options: Options) -> Attempt:
    """Say why no layer has the precision that was asked. `auto` asks for none."""
    if options.precision is Precision.AUTO:
        return in_float32
    why = "no layer can drop within the tolerance"
    if not options.samples:
        why = f"on generated inputs, {first.check.reason}. Give samples of real ones"
    warning = f"staying in float32 instead of {options.precision}: {why}"
    return in_float32._replace(built=dataclasses.replace(in_float32.built, warnings=(warning,)))
