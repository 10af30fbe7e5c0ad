"""The check that ends every preparation: does the result still give the source's answers?

A check passes only if it compared something. Where it cannot, it says "not checked", and why.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import Cancelled, InputError, ModelError, UnsupportedError
from onnxkiln.base.merged import stack_inputs
from onnxkiln.base.report import Check
from onnxkiln.base.specs import Array
from onnxkiln.check.compare import Difference, differences, is_informative
from onnxkiln.check.derandomize import derandomized, random_nodes
from onnxkiln.check.inputs import InputSearch, Sample, Tensors
from onnxkiln.check.reference import Reference
from onnxkiln.check.rounding import perturbed, with_perturbed_weights
from onnxkiln.check.sizes import Pins
from onnxkiln.check.tolerance import default_tolerance, output_rules, quantizes_activations

Run = Callable[[Mapping[str, Array]], Mapping[str, Array]]

# The bit to flip, and how many times the effect of that flip a correct engine may differ by.
# An engine rounds at every step, while the perturbation changes each weight only once.
FLOAT_ROUNDING = 0, 10
# A quantized graph hides the last bit, until one value lands on another level. From there the error
# grows to the size of the quantization's own and no further. A higher bit makes sure it starts.
QUANTIZED_ROUNDING = 7, 3


class Baseline:
    """The source model's answers, on the user's samples or else on generated inputs.

    The model may be changed afterwards. Raises InputError if it rejects a sample of the user's.
    """

    def __init__(
        self,
        source: ir.Model,
        *,
        samples: Sequence[Mapping[str, Array]] = (),
        shapes: Pins | None = None,
    ) -> None:
        self._is_random = bool(random_nodes(source))
        self._model = derandomized(source)
        self._rules = output_rules(self._model)
        is_quantized = quantizes_activations(source)
        self._bit, self._margin = QUANTIZED_ROUNDING if is_quantized else FLOAT_ROUNDING
        self.answers: list[Sample] = []
        self.obstacle: str | None = None  # Why there is nothing to compare with.
        try:
            reference = Reference(self._model)
            if samples:
                stacked = [stack_inputs(source.metadata_props, sample) for sample in samples]
                self.answers = [_answer(reference, *sample) for sample in enumerate(stacked, 1)]
            else:
                self._generate(reference, InputSearch(self._model, shapes or {}))
        except (ModelError, UnsupportedError) as error:
            self.obstacle = str(error)

    @property
    def samples(self) -> list[Tensors]:
        return [answer.inputs for answer in self.answers]

    def derandomized(self) -> ir.Model | None:
        """For a model with random operators, the model to prepare and judge in its place."""
        return self._model.clone() if self._is_random else None

    def answer_with(self, run: Run) -> None:
        """Hold others to the answers of `run` instead of the reference's."""
        self.answers = [Sample(inputs, dict(run(inputs))) for inputs in self.samples]

    def judge(self, run: Run, *, precision: str = "f32", tolerance: float | None = None) -> Check:
        return self.examine(run, precision=precision, tolerance=tolerance)[0]

    def examine(
        self, run: Run, *, precision: str = "f32", tolerance: float | None = None
    ) -> tuple[Check, list[dict[str, Difference]]]:
        """The verdict, and how each output differed on each sample."""
        allowed = default_tolerance(self._model, precision) if tolerance is None else tolerance
        if not self.answers:
            return Check("not checked", tolerance=allowed, reason=self.obstacle), []
        found = []
        for answer in self.answers:
            try:
                found.append(differences(run(answer.inputs), answer.outputs, self._rules))
            except Cancelled:
                raise
            except Exception as error:  # The source ran on these inputs, so any error is a failure.
                reason = f"it fails {_on(answer)}, which the source accepts: {error}"
                return Check("failed", tolerance=allowed, reason=reason), found
        return self._verdict(found, allowed, is_default=tolerance is None), found

    def _generate(self, reference: Reference, search: InputSearch) -> None:
        try:
            self.answers = search.samples(reference, count=2)
        except InputError as error:
            self.obstacle = str(error)

    def _verdict(
        self, found: list[dict[str, Difference]], allowed: float, *, is_default: bool
    ) -> Check:
        results = [
            (difference, index, name)
            for index, outputs in enumerate(found)
            for name, difference in outputs.items()
        ]
        if not results:
            return Check("not checked", tolerance=allowed, reason="no output is a tensor")
        results.sort(key=lambda result: result[0].error, reverse=True)
        excess = [result for result in results if not result[0].error <= allowed]
        for difference, index, name in excess:
            if not (is_default and self._is_rounding(difference, index, name)):
                how = difference.reason or f"is off by {difference.error:.2g}, over {allowed:g},"
                reason = f'output "{name}" {how} {_on(self.answers[index])}'
                return Check("failed", _finite(difference.error), allowed, reason)
        if excess:
            difference, index, name = excess[0]
            reason = (
                f'output "{name}" is off by {difference.error:.2g}, but the source itself moves by'
                f" {self._sensitivity[index][name].error:.2g} when its numbers change in their"
                " last bits. Give a tolerance, or other samples"
            )
            return Check("not checked", _finite(difference.error), allowed, reason)
        if not any(is_informative(self.answers[index].outputs[name]) for _, index, name in results):
            reason = "every output of the source is empty, NaN or infinite on the inputs tried"
            return Check("not checked", tolerance=allowed, reason=reason)
        return Check("passed", results[0][0].error, allowed)

    def _is_rounding(self, difference: Difference, index: int, name: str) -> bool:
        """Whether the source is so sensitive on this sample that the difference proves nothing."""
        if difference.reason is not None:
            return False
        own = self._sensitivity[index][name]
        return own.reason is None and difference.error <= self._margin * own.error

    @cached_property
    def _sensitivity(self) -> list[dict[str, Difference]]:
        """How far the source's answers move when its weights and inputs change by a rounding."""
        reference = Reference(with_perturbed_weights(self._model, self._bit))
        moved = []
        for answer in self.answers:
            try:
                outputs = reference.run(
                    {k: perturbed(v, self._bit) for k, v in answer.inputs.items()}
                )
            except InputError:
                outputs = {}
            moved.append(differences(outputs, answer.outputs, self._rules))
        return moved


def _answer(reference: Reference, number: int, sample: Mapping[str, Array]) -> Sample:
    inputs = {name: np.asarray(value) for name, value in sample.items()}
    try:
        return Sample(inputs, reference.run(inputs))
    except InputError as error:
        raise InputError(f"sample {number} does not suit the model: {error}") from error


def _finite(error: float) -> float | None:
    # Reports are stored and printed as JSON, which has no infinity. The reason tells the rest.
    return error if np.isfinite(error) else None


def _on(answer: Sample) -> str:
    shapes = [f"{name} {array.shape}" for name, array in answer.inputs.items()]
    return f"on the inputs {', '.join(shapes[:3])}{' and more' if shapes[3:] else ''}"
