"""Builds a model for a target, opens the result, and compares its answers with the source's."""

import dataclasses
import functools
import gc
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.formats import FormatPlan
from onnxkiln.base.merged import stack_inputs
from onnxkiln.base.padding import Padding
from onnxkiln.base.progress import counting
from onnxkiln.base.report import Check
from onnxkiln.base.runner import Request, Runner, start_watch
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import reading_files_once, release_mapped_pages, return_freed_memory
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.explain import Edit, Run
from onnxkiln.check.stopwatch import time_limit
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.io.write import write_model
from onnxkiln.preparation.delegation import require_minor_share
from onnxkiln.preparation.padding import check_padded, settle_padding
from onnxkiln.preparation.streaming import is_cut_invariant, run_in_place
from onnxkiln.scheduling.padding import RowSplitter
from onnxkiln.store.files import FolderFiles
from onnxkiln.targets.job import Built, Job
from onnxkiln.targets.target import Target

# A run on inputs that the reference rejects may never end.
_TRIAL_SECONDS = 5.0
# About how often the reference and a decoder run in one check. Other models take fewer runs.
_USUAL_RUNS = 20


class Attempt(NamedTuple):
    job: Job
    built: Built
    check: Check
    folder: Path

    @property
    def has_failed(self) -> bool:
        return self.check.status == "failed"


class Checker:
    """Compares any number of builds with the source's answers, which it computes only once."""

    def __init__(
        self, target: Target, job: Job, first: Built, scratch: Path, early: Baseline | None
    ) -> None:
        """`job.progress` follows the runs of the first check, and no later ones."""
        self._target, self._scratch = target, scratch
        self._job = dataclasses.replace(job, progress=lambda _: None)
        self._after_run = counting(job.progress, _USUAL_RUNS)
        self.baseline = early or Baseline(
            read_model(job.source),
            samples=_checked_samples(job, first),
            shapes=job.options.shapes,
            precision=first.precision,
            after_run=self._after_run,
        )
        self.derandomized: Path | None = None
        if (model := self.baseline.derandomized()) is not None:
            self.derandomized = scratch / "derandomized.onnx"
            write_model(model, self.derandomized)
        free_memory()

    def check(self, built: Built, folder: Path) -> Check:
        verdict = self._check(built, folder)
        self._after_run = lambda: None
        return verdict

    def _check(self, built: Built, folder: Path) -> Check:
        job = dataclasses.replace(self._job, plan=built.plan)
        if self.derandomized is not None:
            with self._opened(built, folder):
                pass  # Its answers are random, but it must at least open.
            job = dataclasses.replace(job, source=self.derandomized)
            built, folder = self._build_aside(job)

        def rebuild(edit: Edit) -> Run:
            source = Path(tempfile.mkdtemp(dir=self._scratch), "edited.onnx")
            write_model(edit(read_model(job.source)), source)
            free_memory()
            edited = self._build_aside(dataclasses.replace(job, source=source))
            return stack.enter_context(self._opened(*edited))

        tolerance = built.tolerance if job.options.tolerance is None else job.options.tolerance

        def judge(run: Run) -> Check:
            return self.baseline.judge(
                run, precision=built.precision, tolerance=tolerance, rebuild=rebuild
            )

        with ExitStack() as stack:
            check = judge(stack.enter_context(self._opened(built, folder)))
            if check.status != "passed" or built.interface.in_place is None:
                return check
            release_mapped_pages()  # The second runner maps the same weights again.
            streamed = judge(stack.enter_context(self._opened(built, folder, in_place=True)))
        if streamed.status != "passed":
            return dataclasses.replace(streamed, reason=f"in a stream, {streamed.reason}")
        return max(check, streamed, key=lambda each: each.error or 0)

    def with_prefill_settled(self, built: Built, folder: Path) -> Built:
        if (decoder := built.interface.decoder) is None:
            return built
        decoder = decoder._replace(takes_chunks=self.baseline.takes_chunks)
        if decoder.takes_chunks and self._target.CAPABILITIES.machine_code:
            with self._opened(built, folder, in_place=built.interface.in_place is not None) as run:
                is_invariant = is_cut_invariant(run, built.interface, decoder)
            decoder = decoder._replace(is_cut_invariant=is_invariant)
        return dataclasses.replace(built, interface=built.interface._replace(decoder=decoder))

    def with_padding_settled(self, built: Built, folder: Path) -> Built:
        def check(padding: Padding) -> Check:
            with self._opened(built, folder, padding) as run:
                return check_padded(run, padding, self.baseline.samples[0], built, self._job)

        return settle_padding(
            built, self._job, self._target, check if self.baseline.answers else None
        )

    def ort_can_run(self, built: Built, folder: Path) -> bool:
        """ONNX Runtime cannot if it fails to load the model, or rejects inputs that we take."""
        if self.baseline.answers or not self.baseline.is_loadable:
            return self.baseline.is_loadable
        try:
            inputs = _signature(built).check_inputs(self.baseline.guess())
            cancel = threading.Event()
            watch = start_watch("a trial run", None, cancel, None)
            with self._runner(built, folder) as runner, time_limit(_TRIAL_SECONDS, cancel.set):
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

    def attempt(self, plan: FormatPlan | None) -> Attempt:
        job = dataclasses.replace(self._job, plan=plan)
        built, folder = self._build_aside(job)
        return Attempt(job, built, self.check(built, folder), folder)

    def attempt_exact_int8(self) -> Attempt:
        """The setting holds for all later attempts too."""
        self._job = dataclasses.replace(self._job, exact_int8=True)
        return self.attempt(None)

    def with_default_tolerance(self, failed: Attempt) -> Attempt:
        """The user's tolerance was for real samples, and generated inputs may give more error.

        Check again with the default tolerance. If that passes, later checks use it too.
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
        return build_into(self._target, job, folder), folder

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
                run = functools.partial(run_in_place, opened, built.interface, threads=threads)

            def answer(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
                outputs = run(Request(signature.check_inputs(inputs)))
                self._after_run()
                return outputs

            yield answer


def build_into(target: Target, job: Job, folder: Path) -> Built:
    with reading_files_once():
        built = target.prepare(job, folder)
    free_memory()
    return built


def free_memory() -> None:
    # A graph holds the weights, and is full of cycles. One collection is not enough, because the
    # keys of the compiler's weak tables are freed only in the round after their values.
    while gc.collect():
        pass
    return_freed_memory()
    release_mapped_pages()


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
