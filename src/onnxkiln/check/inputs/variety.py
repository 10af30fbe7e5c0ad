"""More generated samples, for a check that may take longer than a preparation's.

A fault in a unit that a ReLU keeps at 0, or at a position past the end of a short sequence, changes
no output of the first samples.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.check.compare import is_float, tensors_in
from onnxkiln.check.inputs.search import SEARCH_SECONDS, InputSearch
from onnxkiln.check.reference import Sample, Tensors

# Small inputs expose wrong biases and epsilons, and large ones activate other units.
_GAINS = (0.1, 0.01, 4.0)

# Longer than the usual windows of local attention, and not a multiple of a vector's width.
_LONG = 150

# A longer sample may have this many more elements. A larger batch is tried only where the first
# sample's inputs and outputs have no more than this, as in a model of tables.
_FEW_ELEMENTS = 1 << 12


def varied_samples(
    samples: Sequence[Sample], search: InputSearch, answer: Callable[[Tensors, float], Sample]
) -> Iterator[Sample]:
    """Those of the variations that the reference accepts, and answers with finite numbers."""
    for inputs in _variations(samples, search):
        try:
            sample = answer(inputs, SEARCH_SECONDS)
        except InputError:
            continue
        if all(np.isfinite(x).all() for x in tensors_in([*sample.outputs.values()]) if is_float(x)):
            yield sample


def _variations(samples: Sequence[Sample], search: InputSearch) -> Iterator[Tensors]:
    longest = max((_signals(sample.inputs) for sample in samples), key=_lengths)
    for sample in {each.branches: each for each in reversed(samples)}.values():
        signals = _signals(sample.inputs)
        for gain in _GAINS if signals else ():
            yield sample.inputs | _scaled(signals, gain)
        # The search may have reached this branch only with its shortest signal.
        if _lengths(longest) > _lengths(signals):
            yield sample.inputs | _scaled(longest, _GAINS[0])
    first = samples[0].inputs
    is_small = _elements(first) + _elements(samples[0].outputs) <= _FEW_ELEMENTS
    for inputs in search.with_size(_LONG):
        is_longer = _batches(inputs) == _batches(first)
        if _elements(inputs) - _elements(first) <= _FEW_ELEMENTS if is_longer else is_small:
            yield inputs


def _signals(inputs: Tensors) -> Tensors:
    """An input of one axis or none is often a setting, such as a speed."""
    return {name: x for name, x in inputs.items() if _is_signal(x)}


def _scaled(signals: Tensors, gain: float) -> Tensors:
    return {name: x * x.dtype.type(gain) for name, x in signals.items()}


def _lengths(signals: Tensors) -> int:
    return sum(x.shape[-1] for x in signals.values())


def _is_signal(x: object) -> bool:
    return isinstance(x, np.ndarray) and is_float(x) and x.ndim > 1 and not np.isin(x, (0, 1)).all()


def _batches(inputs: Tensors) -> list[tuple[int, ...]]:
    return [x.shape[:1] for x in tensors_in([*inputs.values()])]


def _elements(inputs: Tensors) -> int:
    return sum(x.size for x in tensors_in([*inputs.values()]))
