"""What the samples leave uncompared, and the search for further inputs that reach it.

An output is uncompared if it is never anything but empty, NaN or infinite, and a branch if no
sample takes it.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array
from onnxkiln.check.branches import Clues, clues_to, deciding_values, untaken
from onnxkiln.check.compare import is_float, is_informative, tensors_in
from onnxkiln.check.inputs import InputSearch
from onnxkiln.check.reference import Sample, Tensors

# The search ends at either limit. A model whose samples cover it never starts one.
MOST_ATTEMPTS = 100
SEARCH_SECONDS = 2.0

_MOST_THRESHOLDS = 4


def uninformative_outputs(samples: Sequence[Sample]) -> list[str]:
    return [
        name
        for name in samples[0].outputs
        if not any(is_informative(sample.outputs[name]) for sample in samples)
    ]


def further_samples(
    model: ir.Model,
    samples: Sequence[Sample],
    search: InputSearch,
    answer: Callable[[Tensors, float], Sample],
) -> list[Sample]:
    """Variations of the samples that take other branches, or give numbers in place of NaN."""
    found, attempts = list(samples), 0
    gaps = _gaps(model, found)
    deadline = time.monotonic() + SEARCH_SECONDS
    is_growing = True
    while gaps and is_growing:
        is_growing = False
        # The newest sample goes first, since it may have opened the way to a nested branch.
        clues = clues_to(model, chain.from_iterable(gaps.values()))
        variations = (_variations(sample.inputs, clues, search) for sample in reversed(found))
        for inputs in islice(chain.from_iterable(variations), MOST_ATTEMPTS - attempts):
            attempts += 1
            if time.monotonic() > deadline:
                break
            try:
                sample = answer(inputs, SEARCH_SECONDS)
            except InputError:
                continue
            if _fills_a_gap(sample, gaps) and not _overflows(sample, found[0]):
                found.append(sample)
                gaps, is_growing = _gaps(model, found), True
                break
    return found[len(samples) :]


def _gaps(model: ir.Model, samples: Sequence[Sample]) -> dict[str, list[ir.Value]]:
    """Each uncovered branch and output, with the values that would have to change."""
    gaps = {name: deciding_values(node) for name, node in untaken(model, samples).items()}
    outputs = {value.name: value for value in model.graph.outputs}
    for name in uninformative_outputs(samples):
        # An empty output is left alone: it is how a detector answers any noise.
        if not _is_finite(samples[0].outputs[name]):
            gaps[name] = [outputs[name]]
    return gaps


def _fills_a_gap(sample: Sample, gaps: dict[str, list[ir.Value]]) -> bool:
    shown = {name for name, output in sample.outputs.items() if _shows_numbers(output)}
    return not gaps.keys().isdisjoint(sample.branches | shown)


def _shows_numbers(output: object) -> bool:
    """An input that turns an overflow into an underflow gives zeros, which tell as little."""
    floats = filter(is_float, tensors_in(output))
    return is_informative(output) and any((np.isfinite(x) & (x != 0)).any() for x in floats)


def _overflows(sample: Sample, first: Sample) -> bool:
    """Engines need not agree on where the NaN and infinities of an extreme input end up."""
    return any(
        _is_finite(first.outputs[name]) and not _is_finite(output)
        for name, output in sample.outputs.items()
    )


def _is_finite(output: object) -> bool:
    return all(np.isfinite(x).all() for x in tensors_in(output) if is_float(x))


def _variations(inputs: Tensors, clues: Clues, search: InputSearch) -> Iterator[Tensors]:
    """The mildest come first. Each input changes alone, and then all change together."""
    thresholds = clues.thresholds[:_MOST_THRESHOLDS]
    if clues.reads_sizes:
        whole = [int(number) for number in thresholds if number == int(number)]
        sizes = dict.fromkeys([1, *(n + step for n in whole for step in (0, 1, -1))])
        for size in sizes:
            yield from search.with_size(size) if size > 0 else ()
    names = [name for name in clues.inputs if isinstance(inputs.get(name), np.ndarray)]
    options = {name: _other_values(inputs[name], thresholds) for name in names}
    while changes := {n: x for n in names if (x := next(options[n], None)) is not None}:
        yield from (inputs | {name: x} for name, x in changes.items())
        if len(changes) > 1:
            yield inputs | changes


def _other_values(x: Array, thresholds: Sequence[float]) -> Iterator[Array]:
    for values in _candidates(x, thresholds):
        with np.errstate(all="ignore"):
            changed = np.broadcast_to(values, x.shape).astype(x.dtype, order="C")
        if not np.array_equal(changed, x):
            yield changed


def _candidates(x: Array, thresholds: Sequence[float]) -> Iterator[Array | float]:
    if x.dtype.kind == "b":
        yield from (~x, True, False)
    elif x.dtype.kind in "iu":
        yield from (number + step for number in thresholds for step in (0, 1, -1))
        yield from (0, 1, -1, 100)
    elif is_float(x):
        sizes = np.abs(x.astype(np.float64))
        yield from (sizes, -sizes, x * 0.01)
        for number in thresholds:
            offsets = (0.1 + sizes / 4) * (abs(number) or 1)
            yield from (number + offsets, number - offsets, number)
        yield from (sign * scale * (1 + sizes) for scale in (10, 1e3, 1e5) for sign in (1, -1))
        yield from (x * 1e-6, 0)
