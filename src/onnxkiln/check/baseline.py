"""The check that ends every preparation: does the result still give the source's answers?

A check passes only what it compared, and names the rest as unseen. Where it compared nothing, it
says "not checked". A source that is too sensitive for a difference to prove anything is compared in
parts.
"""

import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import Cancelled, InputError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.formats import Precision
from onnxkiln.base.merged import stack_inputs
from onnxkiln.base.report import Check
from onnxkiln.base.specs import Array
from onnxkiln.base.system import return_freed_memory
from onnxkiln.check.branches import Branches, untaken
from onnxkiln.check.compare import Difference
from onnxkiln.check.decoding import find_decoding
from onnxkiln.check.derandomize import derandomized, random_nodes
from onnxkiln.check.explain import Explainer, Finding, Findings, Rebuild, Run
from onnxkiln.check.inputs.coverage import compares_nothing, further_samples, uninformative_outputs
from onnxkiln.check.inputs.search import InputSearch
from onnxkiln.check.inputs.sizes import Pins
from onnxkiln.check.inputs.variety import varied_samples
from onnxkiln.check.parts import (
    NOISES,
    fault_at_cuts,
    find_cuts,
    inputs_of_parts,
    part_output,
    with_cuts,
)
from onnxkiln.check.reference import Sample, Tensors
from onnxkiln.check.tolerance import (
    BY_PRECISION,
    default_tolerance,
    limits_for,
    lowest_precision,
    output_rules,
)
from onnxkiln.check.windows import UnusedRows
from onnxkiln.graph.signature import pin_shapes

# An engine that is closer to the float64 answer than the reference passes, up to this many times
# the tolerance. Beyond that, both answers are too inexact to pass.
MOST_INHERITED_ERROR = 10

_SAMPLES_FOR_CUTS = 2  # Cuts are chosen on the worst samples, and then compared on all.

ONLY_GENERATED = "{} was checked only on generated inputs. Give samples of real ones"


class _Result(NamedTuple):
    finding: Finding
    sample: Sample
    output: str

    def describe(self) -> str:
        how = self.finding.difference.reason or f"is off by {self.finding.error:.2g}"
        detail = self.finding.difference.detail
        return f'output "{self.output}" {how}' + (f" ({detail})" if detail else "")


class Baseline:
    """The source model's answers, on the user's samples or else on generated inputs.

    `precision` is the lowest that will be judged. The model may be changed afterwards. Raises
    InputError if it rejects a sample of the user's.
    """

    def __init__(
        self,
        source: ir.Model,
        *,
        samples: Sequence[Mapping[str, Array]] = (),
        shapes: Pins | None = None,
        precision: Precision = Precision.F32,
        after_run: Callable[[], None] = lambda: None,
    ) -> None:
        self._is_random = bool(random_nodes(source))
        self._model = derandomized(source)
        self._explainer = Explainer(self._model, output_rules(self._model))
        self._logits_explainer: Explainer | None = None
        self._unused_rows = UnusedRows(self._model)
        self._shapes = shapes or {}
        self._search: InputSearch | None = None  # None if the samples are the user's.
        self._untaken: list[str] = []
        self._is_explainable = True
        self._is_cut = False
        self.answers: list[Sample] = []
        self.obstacle: str | None = None  # Why there is nothing to compare with.
        self.is_loadable = False  # Whether the reference can open the model.
        self.takes_chunks = False  # See `DecoderSpec`.
        try:
            reference = Branches(self._model, after_run)
            self.is_loadable = True
            if samples:
                stacked = [stack_inputs(source.metadata_props, sample) for sample in samples]
                self.answers = [_answer(reference, *sample) for sample in enumerate(stacked, 1)]
            else:
                self._generate(reference)
        except (ModelError, UnsupportedError) as error:
            self.obstacle = str(error)
        if self.answers:
            self._add_decoding(reference, lowest_precision(self._model, precision))
            self.answers += self._cover(self._model, self.answers, reference.answer)

    @property
    def samples(self) -> list[Tensors]:
        return [answer.inputs for answer in self.answers]

    def guess(self) -> Tensors:
        """Inputs that the graph suggests, whether or not the reference takes them."""
        return InputSearch(self._model, self._shapes).guess(0)

    def derandomized(self) -> ir.Model | None:
        """For a model with random operators, the model to prepare and judge in its place."""
        return self._model.clone() if self._is_random else None

    def cover_branches_of(self, other: ir.Model, adapt: Callable[[Tensors], Tensors]) -> None:
        """Add samples that run the branches of a second model. `adapt` converts their inputs."""

        def answer(inputs: Tensors, timeout: float | None = None) -> Sample:
            return replace(theirs.answer(adapt(inputs), timeout), inputs=inputs)

        try:
            theirs = Branches(other)
            added = self._cover(other, [*map(answer, self.samples)], answer)
            if added:
                ours = Branches(self._model)
                self.answers += [ours.answer(sample.inputs) for sample in added]
        except (ModelError, InputError):
            pass  # The comparison itself reports a model that does not take our inputs.

    def vary(self) -> None:
        """Add generated samples of other magnitudes and lengths. The user's are never varied."""
        if self._search is not None and self.answers:
            answer = Branches(self._model).answer
            self.answers += list(varied_samples(self.answers, self._search, answer))

    def answer_with(self, run: Run) -> None:
        """Use the answers of `run` as the expected ones, in place of the reference's."""
        allowed, answers = default_tolerance(self._model), []
        for answer in self.answers:
            outputs = self._unused_rows.zeroed(answer.inputs, run(answer.inputs))
            answers.append(replace(answer, outputs=outputs))
            # Explanations compare with the source again, which would hide an error of `run`.
            found = self._explainer.compare(answers[-1].outputs, answer.outputs)
            self._is_explainable &= not _over(found, allowed)
        self.answers = answers

    def judge(
        self,
        run: Run,
        *,
        precision: Precision = Precision.F32,
        tolerance: float | None = None,
        rebuild: Rebuild | None = None,
    ) -> Check:
        return self.examine(run, precision=precision, tolerance=tolerance, rebuild=rebuild)[0]

    def examine(
        self,
        run: Run,
        *,
        precision: Precision = Precision.F32,
        tolerance: float | None = None,
        rebuild: Rebuild | None = None,
        same_engine: bool = False,
    ) -> tuple[Check, list[dict[str, Difference]]]:
        """The verdict, and how each output differed on each sample.

        Without `rebuild`, near ties are not followed and the model is not compared in parts.
        `same_engine` says that `run` is on the reference too, which leaves less room for rounding.
        """
        allowed = default_tolerance(self._model, precision) if tolerance is None else tolerance
        if not self.answers:
            return Check("not checked", tolerance=allowed, reason=self.obstacle), []
        # At a lower precision or with a named tolerance, a sensitive source excuses no error.
        is_strict = precision != Precision.F32 or tolerance is not None
        explainer = self._explainer
        if tolerance is None and allowed > BY_PRECISION[Precision.F32]:
            explainer = self._logits_explainer or explainer
        limits = limits_for(self._model, precision, tolerance, same_engine=same_engine)
        found: list[Findings] = []
        has_failed = False
        for answer in self.answers:
            try:
                actual = self._unused_rows.zeroed(answer.inputs, run(answer.inputs))
            except Cancelled:
                raise
            except Exception as error:  # The source ran on these inputs, so any error is a failure.
                reason = f"it fails {_on(answer)}, which the source accepts: {error}"
                return Check("failed", tolerance=allowed, reason=reason), _differences(found)
            found.append(explainer.compare(actual, answer.outputs))
            if self._is_explainable and not has_failed:
                found[-1] = _explained(explainer, answer, actual, found[-1], allowed, rebuild)
                has_failed = is_strict and bool(_over(found[-1], allowed))
            if not has_failed:
                found[-1] = explainer.find_local_errors(answer, actual, found[-1], limits, rebuild)
                has_failed = any(each.difference.reason for each in found[-1].values())
        check = self._verdict(explainer, found, allowed, is_strict=is_strict)
        is_sensitive = check.status == "not checked" and check.error is not None
        if is_sensitive and rebuild is not None and self._is_explainable and not self._is_cut:
            explainer.release()  # Another build is coming, with its own peak of memory.
            check = self._in_parts(check, found, allowed, rebuild)
        if check.status == "passed" and precision != Precision.F32 and self._search is not None:
            notes = filter(None, [check.reason, ONLY_GENERATED.format(precision)])
            check = replace(check, reason="; ".join(notes))
        return check, _differences(found)

    def _in_parts(
        self, whole: Check, found: list[Findings], allowed: float, rebuild: Rebuild
    ) -> Check:
        """The verdict on the parts, or `whole` if there are none that can be compared."""
        errors = [max(each.error for each in findings.values()) for findings in found]
        worst = [self.samples[at] for at in np.argsort(errors)[-_SAMPLES_FOR_CUTS:]]
        tried: list[set[str]] = [set()]
        for noise in NOISES:
            try:
                cuts = find_cuts(self._model, worst, noise, allowed)
                check = whole if set(cuts) in tried else self._judge_cut(cuts, rebuild)
            except Cancelled:
                raise
            except KilnError:  # The source or the candidate cannot be taken apart.
                break
            tried.append(set(cuts))
            if check.status != "not checked":
                how = (
                    f"it amplifies rounding, so that as a whole it is off by {whole.error:.2g}, and"
                    f" was compared in parts, cut at {len(cuts)} of its tensors"
                )
                inner = set(map(part_output, cuts))
                return replace(
                    check,
                    reason="; ".join(filter(None, [how, check.reason])),
                    unseen=tuple(name for name in check.unseen if name not in inner),
                )
        return whole

    def _judge_cut(self, cuts: Mapping[str, float], rebuild: Rebuild) -> Check:
        cut = functools.partial(with_cuts, cuts=cuts)
        run, model = rebuild(cut), cut(self._model)
        samples = inputs_of_parts(self._model, cuts, self.samples)
        parts = Baseline(model, samples=samples, shapes=self._shapes)
        parts._is_cut = True
        gc.collect()
        return_freed_memory()
        check = parts.judge(run, rebuild=lambda edit: rebuild(lambda source: edit(cut(source))))
        for answer in parts.answers if check.status == "passed" else ():
            if fault := fault_at_cuts(model, cuts, answer, run(answer.inputs)):
                return replace(check, status="failed", reason=f"{fault} {_on(answer)}")
        return check

    def _generate(self, reference: Branches) -> None:
        self._search = InputSearch(self._model, self._shapes)
        try:
            self.answers = self._search.samples(reference.answer, count=2)
        except InputError as error:
            self.obstacle = str(error)

    def _add_decoding(self, reference: Branches, precision: Precision) -> None:
        """Give a decoder steps that have a real past, and a measure that suits logits."""
        decoding = find_decoding(self._model, self.answers[0], reference.answer)
        if decoding is None:
            return
        chunk = decoding.chunk(default_tolerance(self._model))
        self.takes_chunks = chunk is not None
        if not decoding.rules:
            return
        self._logits_explainer = Explainer(self._model, output_rules(self._model) | decoding.rules)
        if self._search is not None and not any(map(any, self._shapes.values())):
            steps = [*decoding.steps(), *([chunk] if chunk else []), *decoding.crossings()]
            # At a lower precision, the error on a random past says nothing about real use.
            self.answers = (
                steps if steps and precision != Precision.F32 else [*self.answers, *steps]
            )

    def _cover(
        self, model: ir.Model, samples: list[Sample], answer: Callable[[Tensors, float], Sample]
    ) -> list[Sample]:
        """More samples, for branches and outputs that these miss. Records untaken branches."""
        if self._shapes and model is self._model and untaken(model, samples):
            model = model.clone()
            pin_shapes(model, self._shapes)  # Pinned sizes can rule a branch out.
        added = further_samples(model, samples, self._search, answer) if self._search else []
        self._untaken += untaken(model, [*samples, *added])
        return added

    def _verdict(
        self, explainer: Explainer, found: list[Findings], allowed: float, *, is_strict: bool
    ) -> Check:
        results = [
            _Result(finding, sample, name)
            for sample, findings in zip(self.answers, found, strict=True)
            for name, finding in findings.items()
        ]
        results.sort(key=lambda result: result.finding.error, reverse=True)
        unseen = [*uninformative_outputs(self.answers), *self._untaken]
        sensitive: list[tuple[_Result, float]] = []
        for result in results:
            finding = result.finding
            inherited = min(finding.reference_error, MOST_INHERITED_ERROR * allowed)
            if finding.error <= (allowed if is_strict else max(allowed, inherited)):
                continue
            own_error = None if is_strict else _own_error(explainer, result)
            if own_error is None:
                over = "" if finding.difference.reason else f", over {allowed:g},"
                reason = f"{result.describe()}{over} {_on(result.sample)}"
                return Check("failed", _finite(finding.error), allowed, reason, _once(unseen))
            sensitive.append((result, own_error))
        if sensitive:
            worst, own_error = sensitive[0]
            reason = (
                f"{worst.describe()}, but the source itself moves by {own_error:.2g} when its"
                " numbers change in their last bits. Give a tolerance, or other samples"
            )
            unseen = [*(result.output for result, _ in sensitive), *unseen]
            return Check("not checked", worst.finding.error, allowed, reason, _once(unseen))
        if compares_nothing(self._model, self.answers):
            reason = "all that the source computes is empty, NaN or infinite on the inputs tried"
            return Check("not checked", None, allowed, reason, _once(unseen))
        error = results[0].finding.error
        why = next((r.finding.explanation for r in results if r.finding.explanation), None)
        measured = next((r for r in results if r.finding.difference.detail), None)
        if measured is not None:
            detail = f'at worst "{measured.output}" has {measured.finding.difference.detail}'
            why = "; ".join(filter(None, [why, detail]))
        return Check("passed", error, max(allowed, error), why, _once(unseen))


def _explained(
    explainer: Explainer,
    sample: Sample,
    actual: Mapping[str, Any],
    found: Findings,
    allowed: float,
    rebuild: Rebuild | None,
) -> Findings:
    """Compare the outputs that are over the tolerance with other valid answers."""
    if over := _over(found, allowed):
        found = found | explainer.in_float64(sample, actual, over)
    over = {n: each for n, each in _over(found, allowed).items() if explainer.follows_choices(n)}
    if over and rebuild is not None:
        found = found | explainer.at_same_choices(sample, actual, over, rebuild)
    return found


def _own_error(explainer: Explainer, result: _Result) -> float | None:
    """The source's own rounding error, if it is large enough to explain this difference."""
    finding = result.finding
    if finding.difference.reason is not None:
        return None
    if finding.error <= finding.reference_error:
        return finding.reference_error
    own = explainer.sensitivity(result.sample, finding.saw_choices)[result.output]
    is_enough = finding.error <= explainer.margin * own.error
    return own.error if is_enough and own.difference.reason is None else None


def _answer(reference: Branches, number: int, sample: Mapping[str, Array]) -> Sample:
    try:
        return reference.answer(sample)
    except InputError as error:
        raise InputError(f"sample {number} does not suit the model: {error}") from error


def _over(found: Findings, allowed: float) -> Findings:
    return {name: finding for name, finding in found.items() if not finding.error <= allowed}


def _differences(found: list[Findings]) -> list[dict[str, Difference]]:
    return [{name: each.difference for name, each in findings.items()} for findings in found]


def _once(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _finite(error: float) -> float | None:
    # Reports are stored and printed as JSON, which has no infinity. The reason tells the rest.
    return error if np.isfinite(error) else None


def _on(answer: Sample) -> str:
    shapes = [f"{name} {getattr(x, 'shape', '')}".strip() for name, x in answer.inputs.items()]
    return f"on the inputs {', '.join(shapes[:3])}{' and more' if shapes[3:] else ''}"
