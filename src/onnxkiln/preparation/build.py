"""What the child does: build for one target, check the result, and write up the manifest."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

from onnxkiln.base.cpu import host_cpu, native_obstacle, resolve_cpu, stand_in_for
from onnxkiln.base.errors import CheckError, ModelError
from onnxkiln.base.formats import Format, Formats
from onnxkiln.base.options import Options
from onnxkiln.base.padding import SKIP_PADDING
from onnxkiln.base.report import Check, Report
from onnxkiln.base.system import sync_in_background
from onnxkiln.check.baseline import Baseline
from onnxkiln.graph.io.read import read_model
from onnxkiln.preparation.checker import Attempt, Checker, build_into
from onnxkiln.preparation.early_baseline import early_baseline
from onnxkiln.preparation.padding import settle_padding
from onnxkiln.preparation.search import may_search, more_exact_until_passing
from onnxkiln.preparation.supervisor import Unchecked, Unreadable
from onnxkiln.targets.job import Built, Job
from onnxkiln.targets.manifest import Manifest
from onnxkiln.targets.target import Target, target_named


def prepare_and_check(name: str, job: Job, folder: Path) -> Manifest:
    """Fill `folder`, or raise CheckError if what the target makes gives other answers.

    Under `auto`, machine code that was compared on nothing raises Unchecked.
    """
    target, cpu = target_named(name), resolve_cpu(job.options.cpu)
    is_native = target.CAPABILITIES.machine_code
    is_foreign = is_native and not cpu.runs_on(host_cpu())
    built_at = 0.25 if may_search(job) or is_foreign else 0.65
    job.progress(0.05)
    try:
        early = early_baseline(job.between(0.05, built_at / 2)) if is_native else None
        built = build_into(target, job.between(built_at / 2 if early else 0.05, built_at), folder)
    except ModelError:
        _require_readable(job.source)
        raise
    job.progress(built_at)
    sync_in_background([*folder.iterdir()])  # Publishing will wait for the disk.
    settle = _settled_by_stand_in if is_foreign else _settled
    attempt = settle(target, job.between(built_at, 0.95), built, folder, early)
    if attempt.has_failed:
        hint = ""
        if attempt.built.narrowed:
            hint = ". With samples and a tolerance, the most sensitive layers stay in float32."
        raise CheckError(f"the check failed on the {name} target: {attempt.check.reason}{hint}")
    manifest = _manifest(name, attempt.built, attempt.check)
    return manifest._replace(formats=_decided_from_samples(job.options, attempt))


def _decided_from_samples(options: Options, attempt: Attempt) -> Formats | None:
    if not options.samples:
        return options.formats
    formats = attempt.built.source_formats
    if options.tolerance is None or attempt.check.status == "passed":
        return formats
    # Nothing has shown that the narrowed layers hold the tolerance.
    return {name: own for name, own in formats.items() if own is Format.F32}


def _settled(
    target: Target, job: Job, built: Built, folder: Path, early: Baseline | None
) -> Attempt:
    """Check what is in `folder`, and leave there a more exact build if the check calls for one."""
    checked_at = 0.15 if may_search(job) else 1.0
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        checker = Checker(target, job.between(0.0, checked_at), built, Path(scratch), early)
        attempt = Attempt(job, built, checker.check(built, folder), folder)
        job.progress(checked_at)
        attempt = more_exact_until_passing(checker, job.between(checked_at, 1.0), attempt)
        if attempt.folder != folder:
            shutil.rmtree(folder)
            attempt.folder.rename(folder)
        built, check = attempt.built, attempt.check
        if check.status == "failed":
            return attempt._replace(folder=folder)
        is_optional = target.CAPABILITIES.machine_code and job.options.target == "auto"
        if check.status == "not checked" and is_optional and checker.ort_can_run(built, folder):
            raise Unchecked(
                f"{check.reason}. So it runs on ONNX Runtime, and not as unchecked native code. "
                'To run it natively, give samples of real inputs, or name target="native"'
            )
        if built.delegated:
            checker.require_mostly_native(built, folder)
        built = checker.with_padding_settled(checker.with_prefill_settled(built, folder), folder)
        return attempt._replace(built=built, folder=folder)


def _settled_by_stand_in(
    target: Target, job: Job, built: Built, folder: Path, early: Baseline | None
) -> Attempt:
    """For code that this machine cannot run, check a build that it can, and use its formats."""
    cpu = resolve_cpu(job.options.cpu)
    cannot, stand_in = f"this machine cannot run code for {cpu.full_name}", stand_in_for(cpu)
    unchecked = settle_padding(built, job, target, None)
    if native_obstacle(stand_in) or (cpu.is_wasm and _is_covered_by_export(unchecked)):
        return Attempt(job, unchecked, Check("not checked", reason=cannot), folder)
    ours = dataclasses.replace(job, plan=built.plan, stand_in=stand_in)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        aside = Path(scratch, "built")
        aside.mkdir()
        first = build_into(target, ours.between(0.0, 0.4), aside)
        checked = _settled(target, ours.between(0.4, 1.0), first, aside, early)
    decided, check = checked.built, checked.check
    if check.status != "failed" and decided.plan != built.plan:
        shutil.rmtree(folder)
        folder.mkdir()
        theirs = dataclasses.replace(job, plan=decided.plan, progress=lambda _: None)
        built = build_into(target, theirs, folder)
    built = dataclasses.replace(
        built,
        interface=built.interface._replace(
            padding=decided.interface.padding, decoder=decided.interface.decoder
        ),
        rewrites=[*built.rewrites, *(x for x in decided.rewrites if x.name == SKIP_PADDING)],
        warnings=tuple(dict.fromkeys(built.warnings + decided.warnings)),
    )
    compared = f"{cannot}, so a build of the same model for {stand_in.name} was compared instead"
    reason = "; ".join(filter(None, [check.reason, compared]))
    return Attempt(job, built, dataclasses.replace(check, reason=reason), folder)


def _is_covered_by_export(built: Built) -> bool:
    """Whether a stand-in would add nothing to the check in which `export` runs WebAssembly itself.

    That check chooses no formats, and runs neither a stream nor the rows of a padded batch.
    """
    return not (built.narrowed or built.interface.in_place or built.interface.padding)


def _require_readable(source: Path) -> None:
    try:
        read_model(source)
    except ModelError as error:
        raise Unreadable(str(error)) from error


def _manifest(name: str, built: Built, check: Check) -> Manifest:
    report = Report(
        target=name,
        precision=built.precision,
        check=check,
        rewrites=tuple(rewrite for rewrite in built.rewrites if rewrite.reason is None),
        declined=tuple(rewrite for rewrite in built.rewrites if rewrite.reason is not None),
        kept_in_float32=built.plan.kept_in_float32,
        warnings=built.warnings,
        delegated=built.delegated,
        formats=built.formats,
    )
    return Manifest(built.interface, report, facts={}, details=built.details)
