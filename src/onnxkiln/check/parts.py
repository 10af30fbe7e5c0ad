"""Cuts a model that amplifies rounding into parts that do not.

At a *cut* the model outputs a tensor, and its readers take the reference's value from a new input
instead. So one build runs every part from the reference's own values, and each part's result is
compared. The cuts are found by measurement: the reference runs node by node, once as it is and once
with noise of the size of a rounding, and the model is cut before each node where the two diverge.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.specs import Array
from onnxkiln.check.compare import is_float, tensors_in
from onnxkiln.check.derandomize import NUMBERING_OPSET, repeated
from onnxkiln.check.explain import GIVEN, LEAST_WEIGHT_SIZE
from onnxkiln.check.float64 import Float64Reference
from onnxkiln.check.inputs.coverage import fed_by_inputs
from onnxkiln.check.reference import Reference, Sample, Tensors
from onnxkiln.check.segment import Segment
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.nodes import values_read
from onnxkiln.graph.operators import Kind, operator
from onnxkiln.graph.rewriting.editor import Editor

# The relative noise in each result. The second is tried if a part is still sensitive at the first.
NOISES = (2.0**-21, 2.0**-16)

# A part ends before the noise has grown to this share of the tolerance.
_SHARE_OF_TOLERANCE = 0.2

# What follows a cut amplifies its error, so a cut tensor may differ only by this many times what
# the noise does to it.
_MARGIN = 40

_EXACT = Kind.MOVEMENT | Kind.EXTREMUM | Kind.COMPARISON | Kind.MEASUREMENT | Kind.SELECTION

_Values = dict[ir.Value, Any]


def find_cuts(
    model: ir.Model, samples: Sequence[Tensors], noise: float, tolerance: float
) -> dict[str, float]:
    """The tensors to cut, each with the error that rounding can account for in it.

    Raises ModelError or InputError if the reference cannot run the nodes one by one.
    """
    graph, fed = model.graph, fed_by_inputs(model)
    runs = [_NoisyRun(graph, inputs, fed, noise) for inputs in samples]
    limit, cuts = tolerance * _SHARE_OF_TOLERANCE, dict[str, float]()
    readers = Counter(value for node in graph for value in set(values_read(node)))

    def cut(values: Sequence[ir.Value]) -> None:
        for value in dict.fromkeys(values):
            if any(run.can_cut(value) for run in runs):
                drift = max(run.drift(value) for run in runs)
                cuts[str(value.name)] = _MARGIN * max(drift, noise)
                for run in runs:
                    run.noisy[value] = run.clean[value]

    def drifts(segment: Segment) -> bool:
        for run in runs:
            run.step_with_noise(segment)
        return any(run.drift(value) > limit for run in runs for value in segment.outputs)

    for node in graph:
        read = values_read(node)
        segment = Segment(model, [node], runs[0].clean, [x for x in node.outputs if x.name])
        for run in runs:
            run.clean |= segment.run(run.clean)
        if drifts(segment):
            cut(segment.inputs)
            if drifts(segment):  # The node itself amplifies, which the check will then find.
                cut(segment.outputs)
                for run in runs:
                    run.noisy |= {value: run.clean[value] for value in segment.outputs}
        readers.subtract(set(read))
        for value in (*read, *node.outputs):
            for run in runs if readers[value] <= 0 else ():
                run.forget(value)
    return cuts


class _NoisyRun:
    """The live values of one sample, as the reference has them and as another engine might."""

    def __init__(self, graph: ir.Graph, inputs: Tensors, fed: set[ir.Value], noise: float) -> None:
        given = {x: inputs.get(str(x.name), x.const_value) for x in graph.inputs}
        self.clean: _Values = {
            value: x.numpy() if isinstance(x, ir.TensorProtocol) else x
            for value, x in given.items()
        }
        self.noisy = dict(self.clean)
        self._fed, self._noise, self._rng = fed, noise, np.random.default_rng(0)

    def step_with_noise(self, segment: Segment) -> None:
        op = operator(segment.nodes[0])
        is_exact = bool(op.kind & _EXACT or op.chooses_from or not op.node.inputs)
        inputs = {value: self.noisy[value] for value in segment.inputs}
        if not (is_exact or op.elementwise):  # A sum's error is a share of its terms.
            inputs = self._disturbed(inputs)
        if all(x is self.clean[value] for value, x in inputs.items()):
            results = {value: self.clean[value] for value in segment.outputs}
        else:
            results = segment.run(inputs)
        self.noisy |= results if is_exact else self._disturbed(results)

    def drift(self, value: ir.Value) -> float:
        return deviation(self.noisy[value], self.clean[value])

    def can_cut(self, value: ir.Value) -> bool:
        return _is_float32(self.clean[value]) and self.drift(value) > 0

    def forget(self, value: ir.Value) -> None:
        self.clean.pop(value, None)
        self.noisy.pop(value, None)

    def _disturbed(self, values: _Values) -> _Values:
        """Add noise, but not to whole numbers or small constants, which are settings."""
        disturbed = dict(values)
        for value, x in values.items():
            if _is_float32(x) and (value in self._fed or x.size >= LEAST_WEIGHT_SIZE):
                shares = (self._rng.random(x.shape, np.float32) - 0.5) * (2 * self._noise)
                with np.errstate(all="ignore"):
                    disturbed[value] = np.where(np.rint(x) == x, x, x + x * shares)
        return disturbed


def deviation(actual: Any, expected: Any) -> float:
    """The largest difference as a share of the largest value. Non-floats must be equal."""
    if actual is expected:
        return 0.0
    ours, theirs = list(tensors_in(actual)), list(tensors_in(expected))
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return math.inf
    return max(map(_tensor_deviation, ours, theirs), default=0.0)


def _tensor_deviation(actual: Array, expected: Array) -> float:
    if not is_float(expected):
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if (np.isfinite(actual) != finite).any():
        return math.inf
    with np.errstate(all="ignore"):
        gap = float(np.abs(actual - expected).max(initial=0, where=finite))
    return gap / (float(np.abs(expected).max(initial=0, where=finite)) or 1.0)


def _is_float32(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.float32


def part_output(cut: str) -> str:
    return f"{cut} (at a cut)"


def with_cuts(model: ir.Model, cuts: Collection[str]) -> ir.Model:
    """A copy that is cut at these tensors. Raises ModelError if it has no tensor of such a name."""
    model = model.clone()
    graph, editor = model.graph, Editor(model)
    made = {value.name: (node, value) for node in graph for value in node.outputs}
    for name in cuts:
        if name not in made:
            raise ModelError(f'it has no tensor "{name}"')
        (maker, value), build = made[name], Builder(model.opset_imports[""])
        readers = list(value.uses())
        given = ir.val(name + GIVEN, ir.DataType.FLOAT, ir.Shape([None]))
        graph.inputs.append(given)
        if build.opset >= NUMBERING_OPSET:  # Then any number of elements suits the new input.
            given = repeated(build, given, value)
        # The shape is still the model's own, so a compiler knows as much about it as before.
        shaped = build.op("Reshape", given, build.op("Shape", value))
        own = build.op("Identity", value)
        own.name, own.dtype = part_output(name), ir.DataType.FLOAT
        editor.insert(maker, build.nodes, build.constants)
        graph.insert_before(build.nodes[0], maker)
        graph.outputs.append(own)
        for reader, index in readers:
            reader.replace_input_with(index, shaped)
    return model


def inputs_of_parts(
    model: ir.Model, cuts: Collection[str], samples: Sequence[Tensors]
) -> list[Tensors]:
    """Each sample, with the reference's values at the cuts."""
    reference, extended = Reference(model, expose=cuts), []
    for inputs in samples:
        found = reference.run(inputs)
        flat = {name: found[name].reshape(-1) for name in cuts}
        # Mod refuses to divide by the size of an empty input, although it has nothing to divide.
        padded = {n + GIVEN: x if x.size else np.zeros(1, x.dtype) for n, x in flat.items()}
        extended.append(inputs | padded)
    return extended


def fault_at_cuts(
    parts: ir.Model, cuts: Mapping[str, float], answer: Sample, actual: Mapping[str, Any]
) -> str | None:
    """Describe a cut tensor that is farther from the reference's than rounding can take it."""
    limits = {part_output(name): limit for name, limit in cuts.items()}
    errors = {name: deviation(actual[name], answer.outputs[name]) for name in limits}
    if any(errors[name] > limit for name, limit in limits.items()):
        with suppress(ModelError, InputError):  # The reference may be the less exact.
            exact = Float64Reference(parts).run(answer.inputs)
            errors = {n: min(error, deviation(actual[n], exact[n])) for n, error in errors.items()}
    for name, limit in limits.items():
        if errors[name] > limit:
            return (
                f'output "{name}" is off by {errors[name]:.2g}, and rounding explains {limit:.2g}'
            )
    return None
