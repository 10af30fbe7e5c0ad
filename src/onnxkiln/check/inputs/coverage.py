"""What the samples leave uncompared, and the search for further inputs that reach it.

An output is uncompared if it is never anything but empty, NaN or infinite, and a branch if no
sample takes it. An output that does not depend on the inputs' values, such as a shape, is not
enough to pass a model.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array
from onnxkiln.check.branches import Dependencies, dependencies_of, untaken
from onnxkiln.check.compare import is_float, is_informative, tensors_in
from onnxkiln.check.inputs.search import InputSearch
from onnxkiln.check.reference import Sample, Tensors
from onnxkiln.check.stopwatch import Stopwatch
from onnxkiln.graph.nodes import values_read
from onnxkiln.graph.operators import Kind, operator

# The search ends at either limit. A model whose samples cover it never starts one.
MOST_ATTEMPTS = 100
SEARCH_SECONDS = 2.0
PERSISTENCE = 5  # Both limits are this many times higher while nothing at all can be compared.

_MOST_THRESHOLDS = 4
_MOST_CONSTANTS = 2


def uninformative_outputs(samples: Sequence[Sample]) -> list[str]:
    return [
        name
        for name in samples[0].outputs
        if not any(is_informative(sample.outputs[name]) for sample in samples)
    ]


def compares_nothing(model: ir.Model, samples: Sequence[Sample]) -> bool:
    """Whether the samples show nothing of what the model computes.

    If one output is all NaN, a constant output beside it does not count: it may be the ArgMax.
    """
    computed, unseen = _computed_outputs(model), uninformative_outputs(samples)
    if set(computed).isdisjoint(unseen):
        return not computed
    return not any(name not in unseen and _varies(name, samples) for name in computed)


def fed_by_inputs(model: ir.Model) -> set[ir.Value]:
    """The values of the main graph that depend on the inputs' elements, and not just on sizes."""
    fed = set(model.graph.inputs)
    for node in model.graph:
        if operator(node).kind is not Kind.MEASUREMENT and not fed.isdisjoint(values_read(node)):
            fed.update(node.outputs)
    return fed


def _computed_outputs(model: ir.Model) -> list[str]:
    """The outputs that are not shapes, constants or copies of an input. If none are, all."""
    fed, copies = fed_by_inputs(model), set(model.graph.inputs)
    for node in model.graph:
        is_move = operator(node).kind in (Kind.MOVEMENT, Kind.CONVERSION)
        if is_move and node.inputs[0] in copies and fed.isdisjoint(node.inputs[1:]):
            copies.update(node.outputs)
    outputs = list(model.graph.outputs)
    return [str(x.name) for x in [x for x in outputs if x in fed and x not in copies] or outputs]


def _varies(name: str, samples: Sequence[Sample]) -> bool:
    """Whether the output holds two different values, not counting NaN and the infinities."""
    seen: set[object] = set()
    for x in tensors_in([sample.outputs[name] for sample in samples]):
        values = x[np.isfinite(x)] if is_float(x) else x.reshape(-1)
        seen.update(values[:1].tolist())
        if len(seen) > 1 or (values != values[:1]).any():
            return True
    return False


def further_samples(
    model: ir.Model,
    samples: Sequence[Sample],
    search: InputSearch,
    answer: Callable[[Tensors, float], Sample],
) -> list[Sample]:
    """Variations of the samples that take other branches, or give numbers in place of NaN."""
    found, attempts = list(samples), 0
    gaps = _gaps(model, found)
    stopwatch, is_growing = Stopwatch(), True
    while gaps and is_growing:
        is_growing, effort = False, PERSISTENCE if compares_nothing(model, found) else 1
        left = max(MOST_ATTEMPTS * effort - attempts, 0)
        # Vary the newest sample first: it may have entered a branch that holds further ones.
        dependencies = dependencies_of(model, chain.from_iterable(gaps.values()))
        variations = (
            _variations(sample.inputs, dependencies, search) for sample in reversed(found)
        )
        for inputs in islice(chain.from_iterable(variations), left):
            attempts += 1
            if stopwatch.seconds > SEARCH_SECONDS * effort:
                break
            try:
                sample = answer(inputs, SEARCH_SECONDS)
            except InputError:
                continue
            if _fills_a_gap(sample, found, gaps) and not _overflows(sample, found[0]):
                found.append(sample)
                gaps, is_growing = _gaps(model, found), True
                break
    return found[len(samples) :]


def _gaps(model: ir.Model, samples: Sequence[Sample]) -> dict[str, list[ir.Value]]:
    """Each uncovered branch and output, with the values that would have to change."""
    gaps = {
        name: list(operator(node).deciding_inputs())
        for name, node in untaken(model, samples).items()
    }
    outputs = {value.name: value for value in model.graph.outputs}
    for name in uninformative_outputs(samples):
        # An empty output is left alone while others can be compared, as an empty cache is.
        if not _is_finite(samples[0].outputs[name]) or compares_nothing(model, samples):
            gaps[name] = [outputs[name]]
    computed = _computed_outputs(model)
    if not any(_varies(name, samples) for name in computed):  # As after an underflow.
        floats = (n for n in computed if any(map(is_float, tensors_in(samples[0].outputs[n]))))
        gaps |= {name: [outputs[name]] for name in floats}
    return gaps


def _fills_a_gap(sample: Sample, found: list[Sample], gaps: dict[str, list[ir.Value]]) -> bool:
    unseen = uninformative_outputs(found)
    shown = {
        name
        for name in gaps.keys() & sample.outputs.keys()
        if _shows_numbers(sample.outputs[name])
        and (name in unseen or _varies(name, [*found, sample]))
    }
    return not gaps.keys().isdisjoint(sample.branches | shown)


def _shows_numbers(output: object) -> bool:
    """An input that turns an overflow into an underflow gives zeros, which test nothing."""
    return is_informative(output) and any(
        (np.isfinite(x) & (x != 0)).any() if is_float(x) else x.size for x in tensors_in(output)
    )


def _overflows(sample: Sample, first: Sample) -> bool:
    """Engines need not agree on where the NaN and infinities of an extreme input end up."""
    return any(
        _is_finite(first.outputs[name]) and not _is_finite(output)
        for name, output in sample.outputs.items()
    )


def _is_finite(output: object) -> bool:
    return all(np.isfinite(x).all() for x in tensors_in(output) if is_float(x))


def _variations(
    inputs: Tensors, dependencies: Dependencies, search: InputSearch
) -> Iterator[Tensors]:
    """The smallest changes come first. Each input changes alone, and then all together."""
    thresholds = dependencies.thresholds[:_MOST_THRESHOLDS]
    if dependencies.reads_sizes:
        whole = [int(number) for number in thresholds if number == int(number)]
        sizes = dict.fromkeys([1, *(n + step for n in whole for step in (0, 1, -1))])
        for size in sizes:
            yield from search.with_size(size) if size > 0 else ()
    names = [name for name in dependencies.inputs if isinstance(inputs.get(name), np.ndarray)]
    options = {name: _other_values(inputs[name], dependencies) for name in names}
    while changes := {n: x for n in names if (x := next(options[n], None)) is not None}:
        yield from (inputs | {name: x} for name, x in changes.items())
        if len(changes) > 1:
            yield inputs | changes


def _other_values(x: Array, dependencies: Dependencies) -> Iterator[Array]:
    for values in _candidates(x, dependencies):
        with np.errstate(all="ignore"):
            changed = np.broadcast_to(values, x.shape).astype(x.dtype, order="C")
        if not np.array_equal(changed, x):
            yield changed


def _candidates(x: Array, dependencies: Dependencies) -> Iterator[Array | float]:
    thresholds = dependencies.thresholds[:_MOST_THRESHOLDS]
    shifts = [
        sign * number for number in dependencies.offsets[:_MOST_CONSTANTS] for sign in (1, -1)
    ]
    if x.dtype.kind == "b":
        yield from (~x, True, False)
    elif x.dtype.kind in "iu":
        yield from (number + step for number in thresholds for step in (0, 1, -1))
        yield from (0, 1, -1, 100)
        yield from (x + shift for shift in shifts)
    elif is_float(x):
        sizes = np.abs(x.astype(np.float64))
        yield from (sizes, -sizes, x * 0.01)
        for number in thresholds:
            offsets = (0.1 + sizes / 4) * (abs(number) or 1)
            yield from (number + offsets, number - offsets, number)
        # Undo what the model adds and multiplies by, which may be what makes it overflow.
        yield from (x + np.float64(shift) for shift in shifts)
        for factor in map(np.float64, dependencies.factors[:_MOST_CONSTANTS]):
            yield from (x / factor, x * factor)
        yield from (sign * scale * (1 + sizes) for scale in (10, 1e3, 1e5) for sign in (1, -1))
        yield from (x * 1e-6, 0)
