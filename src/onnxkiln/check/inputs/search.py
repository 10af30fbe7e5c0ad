"""Valid and varied inputs for a model that comes with none.

The graph suggests shapes and values, and the reference says whether they work. The same model
always gets the same inputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.merged import decode_mapping
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.check.compare import is_float, is_informative, tensors_in
from onnxkiln.check.inputs.categories import draw_map, known_values, with_known_values
from onnxkiln.check.inputs.sizes import Pins, Shapes, Sizer, Sizes
from onnxkiln.check.inputs.values import Style, draw
from onnxkiln.check.reference import Reference, Sample, Tensors
from onnxkiln.check.stopwatch import Stopwatch
from onnxkiln.graph.analysis.appends import cache_sizes
from onnxkiln.graph.analysis.uses import use_of
from onnxkiln.graph.operators import operator
from onnxkiln.graph.signature import MAP_TYPE, clean_shape, input_specs, pin_shapes

# The limit for the whole search, and for one run, since a model's Loop may never end.
SEARCH_SECONDS = 60.0

# No guess gets an input larger than this, unless the model or the user fixed its shape.
MOST_ELEMENTS = 1 << 24
# Nothing is generated for a shape beyond this, whoever fixed it.
MOST_FIXED_ELEMENTS = 1 << 28

_NOTHING: Mapping[str, Array] = MappingProxyType({})


def generate_inputs(
    model: ir.Model,
    *,
    shapes: Pins | None = None,
    given: Mapping[str, Array] = _NOTHING,
    count: int = 2,
) -> list[Tensors]:
    """Up to `count` sets of inputs, which differ in shape where the model allows.

    `shapes` pins sizes, and `given` holds inputs that need not be generated. If ORT cannot load
    the model, the result is an untested guess.
    """
    search = InputSearch(model, shapes or {}, given)
    try:
        reference = Reference(model)
    except ModelError:
        return [search.guess(turn) for turn in range(count)]

    def answer(inputs: Tensors, timeout: float) -> Sample:
        return Sample(inputs, reference.run(inputs, timeout))

    return [sample.inputs for sample in search.samples(answer, count)]


class InputSearch:
    """Tries shapes and values on the reference until it accepts them."""

    def __init__(self, model: ir.Model, pins: Pins, given: Mapping[str, Array] = _NOTHING) -> None:
        derived = cache_sizes(model)
        if pins or given or derived:
            model = model.clone()
            pin_shapes(model, {**pins, **{name: array.shape for name, array in given.items()}})
            for value in model.graph.inputs:
                if value.shape is not None and (sizes := derived.get(str(value.name))):
                    axes = zip(clean_shape(value.shape), sizes, strict=True)
                    value.shape = ir.Shape([a if isinstance(a, int) else n or a for a, n in axes])
        self._values = {str(value.name): value for value in model.graph.inputs}
        self._specs = [_of_items(spec, self._values[spec.name]) for spec in input_specs(model)]
        self._uses = {spec.name: use_of(self._values[spec.name]) for spec in self._specs}
        self._known = known_values(model)
        self._given, self._groups = given, decode_mapping(model.metadata_props)[0]
        self._sizer = Sizer(model, self._specs, self._uses)
        self._allows_padding = all(operator(node).takes_padding for node in model.graph.all_nodes())
        self._first_error = ""
        self._accepted = Sizes()

    def guess(self, turn: int) -> Tensors:
        return self._draw(self._sizer.shapes(Sizes()), Style.VARIED, turn)

    def with_size(self, size: int) -> Iterator[Tensors]:
        """Inputs like the first sample's, but with each kind of free axis in turn at this size."""
        usual = self._accepted
        tried = [self._sizer.shapes(usual)]
        for sizes in (
            replace(usual, batch=size),
            replace(usual, length=size),
            replace(usual, past=size),
            replace(usual, height=size, width=size),
        ):
            shapes = self._sizer.shapes(sizes)
            if shapes not in tried and _is_small_enough(shapes):
                tried.append(shapes)
                yield self._draw(shapes, Style.VARIED, 0)

    def samples(self, answer: Callable[[Tensors, float], Sample], count: int) -> list[Sample]:
        """At least one sample. Raises InputError if the reference accepts none."""
        stopwatch = Stopwatch()

        def attempt(shapes: Shapes, style: Style, turn: int) -> Sample:
            return answer(self._draw(shapes, style, turn), SEARCH_SECONDS)

        first = self._best(self._sizer.first_guesses(), attempt, 0, stopwatch)
        if first is None:
            raise InputError(
                f"none of the generated inputs suits the model ({self._first_error})."
                " Give it inputs, or their shapes"
            )
        self._accepted, sample = first
        later = (
            self._best(self._sizer.other_than(self._accepted), attempt, turn, stopwatch)
            for turn in range(1, count)
        )
        return [sample, *(found[1] for found in later if found is not None)]

    def _best(
        self,
        guesses: Iterable[Sizes],
        attempt: Callable[[Shapes, Style, int], Sample],
        turn: int,
        stopwatch: Stopwatch,
    ) -> tuple[Sizes, Sample] | None:
        """The first sample that gives finite outputs, or else the one that gives the most."""
        best: tuple[Sizes, Sample] | None = None
        for sizes, shapes, style in self._attempts(guesses):
            if best is not None and sizes != best[0] and not _is_empty(best[1]):
                continue  # The shapes are right, so only other values can help.
            try:
                sample = attempt(shapes, style, turn)
            except InputError as error:
                self._first_error = self._first_error or str(error)
            else:
                if best is None or _coverage(sample) > _coverage(best[1]):
                    best = sizes, sample
                if _coverage(sample) == _FULL_COVERAGE:
                    break
            if stopwatch.seconds > SEARCH_SECONDS:
                break
        return best

    def _attempts(self, guesses: Iterable[Sizes]) -> Iterator[tuple[Sizes, Shapes, Style]]:
        """Try all shapes before other styles of values: a rejection is usually for the shape."""
        distinct: list[tuple[Sizes, Shapes]] = []
        for sizes in guesses:
            shapes = self._sizer.shapes(sizes)
            if not distinct or (_is_small_enough(shapes) and all(shapes != s for _, s in distinct)):
                distinct.append((sizes, shapes))
        return ((sizes, shapes, style) for style in Style for sizes, shapes in distinct)

    def _draw(self, shapes: Shapes, style: Style, turn: int) -> Tensors:
        rng = np.random.default_rng(turn)
        length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
        inputs: dict[str, Any] = {}
        for spec in self._specs:
            use, default = self._uses[spec.name], self._values[spec.name].const_value
            if spec.name in self._given:
                inputs[spec.name] = self._given[spec.name]
            elif MAP_TYPE in self._values[spec.name].meta:
                inputs[spec.name] = draw_map(self._values[spec.name], self._known, rng)
            elif default is None:
                if math.prod(shapes[spec.name]) > MOST_FIXED_ELEMENTS:
                    shape = shapes[spec.name]
                    raise InputError(
                        f'input "{spec.name}" of shape {shape} is too large to make up'
                    )
                own_style = Style.ONES if use.is_mask and not self._allows_padding else style
                drawn = draw(
                    spec.dtype,
                    shapes[spec.name],
                    use,
                    style=own_style,
                    turn=turn,
                    length=length,
                    rng=rng,
                )
                inputs[spec.name] = with_known_values(drawn, spec.name, self._known, rng)
            elif turn % 2 and style is Style.VARIED and spec.dtype.kind == "f":
                # A default that was wrongly taken for a constant shows only when it is replaced.
                scales = rng.uniform(0.8, 1.2, default.shape.numpy())
                inputs[spec.name] = np.asarray(default.numpy() * scales, spec.dtype)
        for name, value in self._values.items():
            if isinstance(value.type, ir.SequenceType) and name not in self._given:
                inputs[name] = [inputs[name], np.flip(inputs[name]).copy()]
        for name, members in self._groups.items():
            for place, member in enumerate(members):
                if member in self._given:
                    inputs[name][place] = self._given[member]
        return inputs


def _of_items(spec: TensorSpec, value: ir.Value) -> TensorSpec:
    """For a sequence of tensors, the spec of each."""
    if not isinstance(value.type, ir.SequenceType) or value.dtype is None:
        return spec
    shape = None if value.shape is None else clean_shape(value.shape)
    return TensorSpec(spec.name, value.dtype.numpy(), shape)


_FULL_COVERAGE = (1.0, 1.0)


def _coverage(sample: Sample) -> tuple[float, float]:
    """The share of the outputs that are informative, and the share that are free of NaN."""
    outputs = list(sample.outputs.values()) or [np.empty(0)]
    clean = [not any(is_float(x) and np.isnan(x).any() for x in tensors_in(y)) for y in outputs]
    return float(np.mean([is_informative(output) for output in outputs])), float(np.mean(clean))


def _is_empty(sample: Sample) -> bool:
    return all(x.size == 0 for x in tensors_in([*sample.outputs.values()]))


def _is_small_enough(shapes: Shapes) -> bool:
    return all(np.prod(shape, dtype=float) <= MOST_ELEMENTS for shape in shapes.values())
