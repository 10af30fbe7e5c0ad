"""Looks for the cause of a difference over the tolerance, other than a wrong candidate.

An explanation replaces the reference's answer with an equally valid one, with which the candidate
is then compared.
A sensitive model has no such answer: there the difference proves nothing either way.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import Cancelled, InputError, KilnError, ModelError
from onnxkiln.base.specs import Array
from onnxkiln.check.compare import Difference, Rule, differences
from onnxkiln.check.float64 import Float64Reference
from onnxkiln.check.local_errors import LocalErrors
from onnxkiln.check.reference import Reference, Sample
from onnxkiln.check.saturation import with_unsigned_weights
from onnxkiln.check.ties import (
    PinnedReference,
    outputs_after_choices,
    outputs_in_any_order,
    with_choices_exposed,
)
from onnxkiln.check.tolerance import Limits, quantizes_activations
from onnxkiln.graph.nodes import attribute

Run = Callable[[Mapping[str, Array]], Mapping[str, Any]]
Edit = Callable[[ir.Model], ir.Model]
# Builds a candidate once more, from its model as the edit leaves it.
Rebuild = Callable[[Edit], Run]

# The bit to flip, and how many times the effect of that flip a correct engine may differ by.
# An engine rounds at every step, while the perturbation changes each weight only once.
FLOAT_ROUNDING = 0, 10
# In a quantized graph, flipping the last bit changes nothing unless a value crosses to another
# level. Then the error grows to the size of the quantization error. Bit 7 makes some value cross.
QUANTIZED_ROUNDING = 7, 3

# Smaller constants are settings, such as the scales of a Resize, which must stay exact.
LEAST_WEIGHT_SIZE = 16

# The suffix of an input that feeds the reference's value in at a cut. It is never perturbed.
GIVEN = " (given)"


@dataclass(frozen=True)
class Finding:
    """How one output differs on one sample."""

    difference: Difference
    explanation: str | None = None  # Why it was compared with another answer than the reference's.
    reference_error: float = 0.0  # How far the reference itself is from the float64 answer.
    saw_choices: bool = False  # Whether near ties were ruled out as the cause of what is left.
    held_to: Any = field(default=None, compare=False)  # The other answer, with an explanation.

    @property
    def error(self) -> float:
        return self.difference.error


Findings = dict[str, Finding]


class Explainer:
    """Computes the alternative answers of one source model, each when it is first needed."""

    def __init__(self, model: ir.Model, rules: Mapping[str, Rule]) -> None:
        self._model, self._rules = model, rules
        is_quantized = quantizes_activations(model)
        self._bit, self.margin = QUANTIZED_ROUNDING if is_quantized else FLOAT_ROUNDING
        self._rebuilt: dict[Rebuild, Run | None] = {}
        self._sensitivities: dict[tuple[int, bool], Findings] = {}
        self._pinned: PinnedReference | None = None
        self._local_errors = LocalErrors(model, rules)

    def compare(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> Findings:
        return {n: Finding(each) for n, each in differences(actual, expected, self._rules).items()}

    def find_local_errors(
        self,
        sample: Sample,
        actual: Mapping[str, Any],
        found: Findings,
        limits: Limits,
        rebuild: Rebuild | None,
    ) -> Findings:
        """Look for wrong columns, labels and biases in outputs that are within the tolerance."""

        def flaws(findings: Findings) -> dict[str, str]:
            expected = {
                name: sample.outputs[name] if each.held_to is None else each.held_to
                for name, each in findings.items()
            }
            return self._local_errors.flaws(sample, actual, expected, limits)

        within = {name: each for name, each in found.items() if 0 < each.error <= limits.tolerance}
        left = {n: Finding(Difference(math.inf, why)) for n, why in flaws(within).items()}
        explanations = [self.in_float64]
        if rebuild is not None and any(map(self.follows_choices, left)):
            explanations.append(functools.partial(self.at_same_choices, rebuild=rebuild))
        for explain in explanations:
            if left:
                others = explain(sample, actual, left)
                others = {n: each for n, each in others.items() if each.error <= limits.tolerance}
                cleared = others.keys() - flaws(others).keys()
                found = found | {name: others[name] for name in cleared}
                left = {name: each for name, each in left.items() if name not in cleared}
        return found | left

    def in_float64(self, sample: Sample, actual: Mapping[str, Any], found: Findings) -> Findings:
        """Compare with the float64 answer, where the candidate is nearer to it than ORT is."""
        try:
            exact = self._float64.run(sample.inputs)
        except (ModelError, InputError):
            return found
        ours, theirs = (self.compare(side, exact) for side in (actual, sample.outputs))
        explained = {}
        for name, finding in found.items():
            why = f'output "{name}" was compared with a float64 evaluation, {_off(theirs[name])}'
            error = theirs[name].error
            other = Finding(ours[name].difference, why, error if math.isfinite(error) else 0.0)
            if name in self._in_any_order:  # ORT's order differs, but that is no rounding error.
                other = Finding(other.difference, f'output "{name}" may follow TopK in any order')
            other = replace(other, held_to=exact[name])
            explained[name] = other if other.error < min(finding.error, error) else finding
        return explained

    def follows_choices(self, output: str) -> bool:
        return output in self._after_choices

    def at_same_choices(
        self, sample: Sample, actual: Mapping[str, Any], found: Findings, rebuild: Rebuild
    ) -> Findings:
        """Compare with a reference that follows the candidate's choices at near ties."""
        try:
            exposed = self._exposed(rebuild, sample)
            self._pinned = self._pinned or PinnedReference(self._unsaturated, exposed)
            expected, errors = self._pinned.run(sample.inputs, exposed)
        except Cancelled:
            raise
        except (KilnError, KeyError):  # The rebuild failed, or it has other choice nodes.
            return found
        ours, rebuilt = (self.compare(side, expected) for side in (actual, exposed))
        explained = dict(found)
        for name in found.keys() & errors.keys():
            before, error = found[name].difference, errors[name]
            after = ours[name].difference if ours[name].error >= error else Difference(error)
            # If the rebuild rounds unlike the first build, its choices say nothing about that one.
            is_settled = after.error <= 2 * max(rebuilt[name].error, error)
            how = before.reason or f"is off by {before.error:.2g}"
            why = f'output "{name}" {how} only because near ties fall the other way'
            if after.error < before.error:
                explained[name] = Finding(after, why, 0.0, is_settled, expected[name])
            elif is_settled:
                explained[name] = Finding(before, saw_choices=True)
        return explained

    def sensitivity(self, sample: Sample, at_same_choices: bool) -> Findings:
        """How far the source's answers move when its weights and inputs change by a rounding."""
        key = id(sample), at_same_choices
        if key not in self._sensitivities:
            try:
                moved = self._perturbed_run(sample.inputs)
            except InputError:
                moved = {}
            found = self.compare(moved, sample.outputs)
            if at_same_choices:
                found = self.at_same_choices(sample, moved, found, self._rebuild_perturbed)
            self._sensitivities[key] = found
        return self._sensitivities[key]

    def release(self) -> None:
        """Free the perturbed copy of the weights. The sensitivities that were measured stay."""
        vars(self).pop("_perturbed_run", None)
        self._rebuilt.pop(self._rebuild_perturbed, None)

    def _exposed(self, rebuild: Rebuild, sample: Sample) -> Mapping[str, Any]:
        if rebuild not in self._rebuilt:
            self._rebuilt[rebuild] = None  # A build that fails is not tried again.
            self._rebuilt[rebuild] = rebuild(with_choices_exposed)
        run = self._rebuilt[rebuild]
        return run(sample.inputs) if run else {}

    def _rebuild_perturbed(self, edit: Edit) -> Run:
        reference = Reference(_with_perturbed_weights(edit(self._model), self._bit))
        return lambda inputs: reference.run(
            {n: x if n.endswith(GIVEN) else _perturbed(x, self._bit) for n, x in inputs.items()}
        )

    @functools.cached_property
    def _perturbed_run(self) -> Run:
        return self._rebuild_perturbed(lambda model: model)

    @functools.cached_property
    def _float64(self) -> Float64Reference:
        return Float64Reference(self._unsaturated)

    @functools.cached_property
    def _unsaturated(self) -> ir.Model:
        return with_unsigned_weights(self._model)

    @functools.cached_property
    def _after_choices(self) -> set[str]:
        return outputs_after_choices(self._model)

    @functools.cached_property
    def _in_any_order(self) -> set[str]:
        return outputs_in_any_order(self._model)


def _off(reference: Finding) -> str:
    how = reference.difference.reason or f"is off by {reference.error:.2g}"
    return f"from which ONNX Runtime {how}"


def _with_perturbed_weights(model: ir.Model, bit: int) -> ir.Model:
    model = model.clone()
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and _is_weight(tensor):
                value.const_value = ir.tensor(_perturbed(tensor.numpy(), bit), name=value.name)
        for node in graph:
            tensor = attribute(node, "value")
            if isinstance(tensor, ir.TensorProtocol) and _is_weight(tensor):
                changed = ir.tensor(_perturbed(tensor.numpy(), bit))
                node.attributes["value"] = ir.AttrTensor("value", changed)
    return model


def _perturbed(array: Array, bit: int) -> Array:
    """Flip this bit, where 0 is the last, in half of the float32 values. Other types stay."""
    if not isinstance(array, np.ndarray) or array.dtype != np.float32:
        return array
    # Flipping a low bit cannot overflow. It would spoil zeros, infinities and whole numbers.
    flips = np.random.default_rng(0).integers(0, 2, array.shape, np.uint8)
    flips &= np.rint(array) != array
    return np.asarray(array.view(np.uint32) ^ (flips << bit)).view(np.float32)


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype == ir.DataType.FLOAT and tensor.size >= LEAST_WEIGHT_SIZE
