"""State: the outputs of one step that are inputs of the next, and what they start from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array, TensorSpec

# An empty input of the in-place entry point. Its shape is the length of the past, the rows of
# logits to keep, the position in the first row of the caches that have a sliding window, and 0.
SIZES = "@sizes"


class Append(NamedTuple):
    """An output that is an input followed by new positions along `axis`: a key-value cache."""

    input: str
    output: str
    axis: int


class StateLayout(NamedTuple):
    """What the graph says about the inputs that may be state."""

    appends: Sequence[Append] = ()
    # Sizes of axes that an input leaves free, such as the head size. None for the other axes.
    sizes: Mapping[str, Sequence[int | None]] = {}
    # A merged decoder gives the encoder's keys and values in its first step. In later steps these
    # outputs are empty placeholders, and the state stays as it is.
    placeholders: Sequence[str] = ()

    def of_pairs(self, pairs: Mapping[str, str]) -> "StateLayout":
        """The layout of a stream that feeds back only these outputs, each to its input."""
        appends = [each for each in self.appends if pairs.get(each.output) == each.input]
        return self._replace(appends=appends)


class SlidingWindow(NamedTuple):
    """The KV caches of which a step reads only the latest positions, so a stream may evict others.

    Most are appends, whose window is in a mask. They are *bounded* if the model's own inputs and
    outputs hold only the window: the latest positions, and then unused rows. Such a tensor does not
    tell how long the text is, so `total` is the input and axis that does.
    """

    size: int  # A query sees at most this many keys, its own included.
    room: int  # The rows that each cache needs, besides those that are kept for rewinding.
    axes: Mapping[str, int]  # The axis of the positions, by the name of the input.
    total: tuple[str, int] | None = None  # None unless they are bounded.


class InPlace(NamedTuple):
    """A program's second entry point, which appends to caches where they lie.

    It takes each cache with its whole capacity, and `SIZES`, and has no output for a cache. It may
    refuse a step that the first entry point accepts, and then leaves the past as it was.
    """

    dtypes: Mapping[str, str]  # How each cache is stored, by the name of its input.
    growth: tuple[str, int]  # The input and axis whose size is the number of new positions.
    window: SlidingWindow | None = None
    # The inputs, besides the caches, that it takes in float16: a merged decoder's encoder keys.
    halved: Sequence[str] = ()


def irreversible_states(pairs: Mapping[str, str], layout: StateLayout) -> list[str]:
    """The states that a step replaces, so that a stream cannot rewind them."""
    kept = {*(each.output for each in layout.appends), *layout.placeholders}
    return [name for output, name in pairs.items() if output not in kept]


def mismatch(output: TensorSpec, input: TensorSpec) -> str | None:
    """Why the output could never be fed to the input, if it could not."""
    if output.dtype != input.dtype:
        return f'"{output.name}" is {output.dtype}, but "{input.name}" takes {input.dtype}'
    if output.shape is None or input.shape is None:
        return None
    fits = len(output.shape) == len(input.shape) and not any(
        isinstance(given, int) and isinstance(taken, int) and given != taken
        for given, taken in zip(output.shape, input.shape, strict=True)
    )
    if fits:
        return None
    return f'"{output.name}" has shape {output.shape}, but "{input.name}" takes {input.shape}'


def first_state(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    pairs: Mapping[str, str],
    layout: StateLayout,
    given: Mapping[str, Array],
) -> dict[str, Array]:
    """Zeros for each state input that `given`, the other inputs of the first step, lacks.

    A cache is empty. A state with a default value in the model starts from that, and is left out.
    """
    specs = {spec.name: spec for spec in (*outputs, *inputs)}
    named = {
        axis: size
        for name, array in given.items()
        for axis, size in zip(specs[name].shape or (), np.shape(array), strict=False)
        if isinstance(axis, str)
    }
    batch = next((len(array) for array in given.values() if np.ndim(array)), 1)
    return {
        name: np.zeros(
            first_shape(specs[name], specs[output], layout, named, batch), specs[name].dtype
        )
        for output, name in pairs.items()
        if name not in given and not specs[name].optional
    }


def first_shape(
    input: TensorSpec,
    output: TensorSpec,
    layout: StateLayout,
    named: Mapping[str, int],
    batch: int,
) -> tuple[int, ...]:
    """A free axis that no input names is the batch if none else is, and otherwise empty."""
    if input.shape is None:
        raise InputError(
            f'the state "{input.name}" has no declared shape. Give its first value to reset().'
        )
    following = output.shape or (None,) * len(input.shape)
    has_batch = any(axis in named for axis in input.shape if isinstance(axis, str))
    growing = next((each.axis for each in layout.appends if each.input == input.name), None)
    derived = layout.sizes.get(input.name) or (None,) * len(input.shape)
    shape = []
    for number, (axis, later) in enumerate(zip(input.shape, following, strict=True)):
        if isinstance(axis, int):
            shape.append(axis)
        elif number == growing:
            shape.append(0)
        elif size := derived[number]:
            shape.append(size)
        elif axis is not None and axis in named:
            shape.append(named[axis])
        elif isinstance(later, int) and later:
            shape.append(later)
        else:
            shape.append(0 if has_batch else batch)
            has_batch = True
    return tuple(shape)
