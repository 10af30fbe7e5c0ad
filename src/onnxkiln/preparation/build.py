"""What the child does: build for one target, check the result, and write up the manifest."""

import dataclasses
import functools
import gc
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.cpu import host_cpu, native_obstacle, resolve_cpu, stand_in_for, usable_cores
from onnxkiln.base.errors import CheckError, InputError, KilnError, ModelError
from onnxkiln.base.formats import Format, FormatPlan, Formats, Precision
from onnxkiln.base.merged import stack_inputs
from onnxkiln.base.options import Options
from onnxkiln.base.padding import SKIP_PADDING, Padding
from onnxkiln.base.report import Check, Report
from onnxkiln.base.runner import Request, Runner, start_watch
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import return_freed_memory
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.explain import Edit, Run
from onnxkiln.engine.state import run_in_place
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.io.write import write_model
from onnxkiln.preparation.delegation import require_minor_share
from onnxkiln.preparation.padding import check_padded, settle_padding
from onnxkiln.preparation.sensitivity import fewest_to_keep, rank_layers
from onnxkiln.preparation.supervisor import Unchecked, Unreadable
from onnxkiln.scheduling.padding import RowSplitter
from onnxkiln.store.files import FolderFiles
from onnxkiln.targets.job import Built, Job
from onnxkiln.targets.manifest import Manifest
from onnxkiln.targets.target import Target, target_named

# A run on inputs that the reference rejects may never end.
_TRIAL_SECONDS = 5.0


class _Attempt(NamedTuple):
    job: Job
    built: Built
    check: Check
    folder: Path


def prepare_and_check(name: str, job: Job, folder: Path) -> Manifest:
    """Fill `folder`, or raise CheckError if what the target makes gives other answers.

    Under `auto`, machine code that was compared on nothing raises Unchecked.
    """
    target, cpu = target_named(name), resolve_cpu(job.options.cpu)
    is_foreign = target.CAPABILITIES.machine_code and not cpu.runs_on(host_cpu())
    built_at = 0.25 if _may_search(job) or is_foreign else 0.75
    job.progress(0.05)
    try:
        built = _build(target, _between(job, 0.05, built_at), folder)
    except ModelError:
        _require_readable(job.source)
        raise
    job.progress(built_at)
    settle = _settled_by_stand_in if is_foreign else _settled
    attempt = settle(target, _between(job, built_at, 0.95), built, folder)
    if attempt.check.status == "failed":
        hint = ""
        if attempt.built.narrowed:
            hint = ". With samples and a tolerance, the most sensitive layers stay in float32."
        raise CheckError(f"the check failed on the {name} target: {attempt.check.reason}{hint}")
    manifest = _manifest(name, attempt.built, attempt.check)
    return manifest._replace(formats=_decided_from_samples(job.options, attempt))


def _decided_from_samples(options: Options, attempt: _Attempt) -> Formats | None:
    if not options.samples:
        return options.formats
    formats = attempt.built.source_formats
    if options.tolerance is None or attempt.check.status == "passed":
        return formats
    # Nothing has shown that the narrowed layers hold the tolerance.
    return {name: own for name, own in formats.items() if own is Format.F32}


def _may_search(job: Job) -> bool:
    options = job.options
    is_narrow = options.precision is not Precision.F32
    return is_narrow and options.tolerance is not None and bool(options.samples)


def _repeats_earlier_choices(job: Job, built: Built) -> bool:
    """Whether each narrowed layer has the format in which it met the tolerance on the samples."""
    chosen = job.options.formats
    if chosen is None or job.options.tolerance is None:
        return False
    return all(own in (Format.F32, chosen.get(name)) for name, own in built.source_formats.items())


def _settled(target: Target, job: Job, built: Built, folder: Path) -> _Attempt:
    """Check what is in `folder`, and leave there a more exact build if the check calls for one."""
    checked_at = 0.15 if _may_search(job) else 1.0
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        checker = _Checker(target, job, built, Path(scratch))
        attempt = _Attempt(job, built, checker.check(built, folder), folder)
        job.progress(checked_at)
        if attempt.check.status == "failed" and _repeats_earlier_choices(job, built):
            attempt = checker.with_default_tolerance(attempt)
        if attempt.check.status == "failed" and built.may_saturate:
            attempt = checker.attempt_exact_int8()
        if attempt.check.status == "failed" and built.narrowed:
            attempt = _with_int8_in_blocks(checker, attempt)
        if attempt.check.status == "failed" and _may_search(job) and built.narrowed:
            attempt = _search(checker, _between(job, checked_at, 1.0), attempt)
        if attempt.check.status == "failed" and job.options.formats is not None and built.narrowed:
            attempt = _without_samples_in_float32(checker, attempt)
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
        built = checker.with_padding_settled(checker.with_prefill_settled(built), folder)
        return attempt._replace(built=built, folder=folder)


def _settled_by_stand_in(target: Target, job: Job, built: Built, folder: Path) -> _Attempt:
    """For code that this machine cannot run: a build that it can run is checked, and decides."""
    cpu = resolve_cpu(job.options.cpu)
    cannot, stand_in = f"this machine cannot run code for {cpu.full_name}", stand_in_for(cpu)
    if native_obstacle(stand_in):
        check = Check("not checked", reason=cannot)
        return _Attempt(job, settle_padding(built, job, target, None), check, folder)
    ours = dataclasses.replace(job, plan=built.plan, stand_in=stand_in)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        aside = Path(scratch, "built")
        aside.mkdir()
        first = _build(target, _between(ours, 0.0, 0.4), aside)
        checked = _settled(target, _between(ours, 0.4, 1.0), first, aside)
    decided, check = checked.built, checked.check
    if check.status != "failed" and decided.plan != built.plan:
        shutil.rmtree(folder)
        folder.mkdir()
        theirs = dataclasses.replace(job, plan=decided.plan, progress=lambda _: None)
        built = _build(target, theirs, folder)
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
    return _Attempt(job, built, dataclasses.replace(check, reason=reason), folder)


class _Checker:
    """Holds what a target builds to the source's answers, which are worked out once."""

    def __init__(self, target: Target, job: Job, first: Built, scratch: Path) -> None:
        self._target, self._scratch = target, scratch
        self._job = dataclasses.replace(job, progress=lambda _: None)
        self.baseline = Baseline(
            read_model(job.source),
            samples=_checked_samples(job, first),
            shapes=job.options.shapes,
            precision=first.precision,
        )
        self.derandomized: Path | None = None
        if (model := self.baseline.derandomized()) is not None:
            self.derandomized = scratch / "derandomized.onnx"
            write_model(model, self.derandomized)
        _free()

    def check(self, built: Built, folder: Path) -> Check:
        job = dataclasses.replace(self._job, plan=built.plan)
        if self.derandomized is not None:
            with self._opened(built, folder):
                pass  # Its answers are random, but it must at least open.
            job = dataclasses.replace(job, source=self.derandomized)
            built, folder = self._build_aside(job)

        def rebuild(edit: Edit) -> Run:
            source = Path(tempfile.mkdtemp(dir=self._scratch), "edited.onnx")
            write_model(edit(read_model(job.source)), source)
            _free()
            edited = self._build_aside(dataclasses.replace(job, source=source))
            return stack.enter_context(self._opened(*edited))

        def judge(run: Run) -> Check:
            return self.baseline.judge(
                run, precision=built.precision, tolerance=job.options.tolerance, rebuild=rebuild
            )

        with ExitStack() as stack:
            check = judge(stack.enter_context(self._opened(built, folder)))
            if check.status != "passed" or built.interface.in_place is None:
                return check
            streamed = judge(stack.enter_context(self._opened(built, folder, in_place=True)))
        if streamed.status != "passed":
            return dataclasses.replace(streamed, reason=f"in a stream, {streamed.reason}")
        return max(check, streamed, key=lambda each: each.error or 0)

    def with_prefill_settled(self, built: Built) -> Built:
        if (decoder := built.interface.decoder) is None:
            return built
        decoder = decoder._replace(takes_chunks=self.baseline.takes_chunks)
        return dataclasses.replace(built, interface=built.interface._replace(decoder=decoder))

    def with_padding_settled(self, built: Built, folder: Path) -> Built:
        def check(padding: Padding) -> Check:
            with self._opened(built, folder, padding) as run:
                return check_padded(run, padding, self.baseline.samples[0], built, self._job)

        return settle_padding(
            built, self._job, self._target, check if self.baseline.answers else None
        )

    def ort_can_run(self, built: Built, folder: Path) -> bool:
        """It cannot if it fails to load the model, or rejects all inputs while we answer one."""
        if self.baseline.answers or not self.baseline.is_loadable:
            return self.baseline.is_loadable
        try:
            inputs = _signature(built).check_inputs(self.baseline.guess())
            watch = start_watch("a trial run", _TRIAL_SECONDS, None, None)
            with self._runner(built, folder) as runner:
                runner.run(Request(inputs, watch=watch), usable_cores())
        except KilnError:
            return True
        return False

    def require_mostly_native(self, built: Built, folder: Path) -> None:
        requests = [
            Request(_signature(built).check_inputs(sample.inputs))
            for sample in self.baseline.answers
        ]
        with self._runner(built, folder) as runner:
            require_minor_share(built.delegated, runner, requests)

    def attempt(self, plan: FormatPlan | None) -> _Attempt:
        job = dataclasses.replace(self._job, plan=plan)
        built, folder = self._build_aside(job)
        return _Attempt(job, built, self.check(built, folder), folder)

    def attempt_exact_int8(self) -> _Attempt:
        """The setting holds for all later attempts too."""
        self._job = dataclasses.replace(self._job, exact_int8=True)
        return self.attempt(None)

    def with_default_tolerance(self, failed: _Attempt) -> _Attempt:
        """The user's tolerance was for real samples, and generated inputs may give more error.

        If the build passes, the default holds for all later checks too.
        """
        strict = self._job
        options = dataclasses.replace(strict.options, tolerance=None)
        self._job = dataclasses.replace(strict, options=options)
        check = self.check(failed.built, failed.folder)
        if check.status != "passed":
            self._job = strict
            return failed
        note = (
            f"the tolerance of {strict.options.tolerance:g} was set for samples, which a .kiln "
            "file does not hold, so generated inputs were held to the default one"
        )
        reason = "; ".join(filter(None, [check.reason, note]))
        return failed._replace(check=dataclasses.replace(check, reason=reason))

    def _build_aside(self, job: Job) -> tuple[Built, Path]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch), "built")
        folder.mkdir()
        return _build(self._target, job, folder), folder

    def _runner(self, built: Built, folder: Path) -> closing[Runner]:
        files, options = FolderFiles(folder), self._job.options
        return closing(self._target.open_runner(files, built.details, options, usable_cores()))

    @contextmanager
    def _opened(
        self, built: Built, folder: Path, padding: Padding | None = None, *, in_place: bool = False
    ) -> Iterator[Run]:
        signature, threads = _signature(built), usable_cores()
        with self._runner(built, folder) as opened:
            runner = opened if padding is None else RowSplitter(opened, padding, zeroes=True)
            run = functools.partial(runner.run, threads=threads)
            if in_place:
                interface = built.interface
                run = functools.partial(
                    run_in_place, run, signature, interface.state.appends, interface.in_place
                )
            yield lambda inputs: run(Request(signature.check_inputs(inputs)))


def _with_int8_in_blocks(checker: _Checker, failed: _Attempt) -> _Attempt:
    plan = failed.built.plan.replacing(Format.INT8, Format.INT8_BLOCKS)
    return failed if plan == failed.built.plan else checker.attempt(plan)


def _search(checker: _Checker, job: Job, failed: _Attempt) -> _Attempt:
    """Keep the most sensitive layers in float32, and as few of them as a few builds can find."""
    errors = rank_layers(
        checker.derandomized or job.source,
        _between(job, 0.0, 0.3),
        {name: failed.built.formats[name] for name in failed.built.narrowed},
        checker.baseline.answers,
    )
    _free()
    plan, layers, attempts = failed.built.plan, list(errors), dict[int, _Attempt]()

    def passes(count: int) -> bool:
        attempts[count] = checker.attempt(plan.with_layers(layers[:count], Format.F32))
        job.progress(1 - 0.7 ** (len(attempts) + 1))
        return attempts[count].check.status != "failed"

    count = fewest_to_keep(list(errors.values()), failed.check, passes)
    best = attempts.get(count) or checker.attempt(plan.with_layers(layers, Format.F32))
    if best.built.narrowed:
        return best
    return _staying_in_float32(best, "no layer can drop within the tolerance")


def _without_samples_in_float32(checker: _Checker, failed: _Attempt) -> _Attempt:
    """A .kiln file must open, though generated inputs cannot vouch for what its samples chose."""
    attempt = checker.attempt(failed.built.plan.with_layers(failed.built.narrowed, Format.F32))
    if attempt.check.status == "failed" and _repeats_earlier_choices(attempt.job, attempt.built):
        attempt = checker.with_default_tolerance(attempt)
    why = f"on generated inputs, {failed.check.reason}. Give samples of real ones"
    return _staying_in_float32(attempt, why)


def _staying_in_float32(attempt: _Attempt, why: str) -> _Attempt:
    warning = f"staying in float32 instead of {attempt.job.options.precision}: {why}"
    return attempt._replace(built=dataclasses.replace(attempt.built, warnings=(warning,)))


def _build(target: Target, job: Job, folder: Path) -> Built:
    built = target.prepare(job, folder)
    _free()
    return built


def _free() -> None:
    # A graph is full of cycles, and holds the weights. The keys of the compiler's weak tables keep
    # some of them alive until the round after their values have gone.
    while gc.collect():
        pass
    return_freed_memory()


def _require_readable(source: Path) -> None:
    try:
        read_model(source)
    except ModelError as error:
        raise Unreadable(str(error)) from error


def _signature(built: Built) -> Signature:
    return Signature(built.interface.inputs, built.interface.outputs)


def _checked_samples(job: Job, built: Built) -> list[dict[str, Array]]:
    signature, samples = _signature(built), []
    for number, sample in enumerate(job.options.samples, 1):
        try:
            samples.append(signature.check_inputs(stack_inputs(built.interface.metadata, sample)))
        except InputError as error:
            raise InputError(f"sample {number} does not suit the model: {error}") from error
    return samples


def _between(job: Job, start: float, end: float) -> Job:
    """Give a job whose whole progress is one stretch of this job's."""
    progress: Callable[[float], None] = job.progress
    return dataclasses.replace(job, progress=lambda share: progress(start + (end - start) * share))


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
