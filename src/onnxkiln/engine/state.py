"""What a stream carries from step to step, and the requests by which it takes a step.

Nothing that a step can see changes until `commit`, so a step that fails leaves the state as it was.
A step only rebinds attributes and writes beyond `length`, so a shallow copy from before undoes it.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import Request
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import LONGEST_AXIS, Array
from onnxkiln.base.state import SIZES, Append, InPlace, StateLayout, first_state
from onnxkiln.engine.memory import Block
from onnxkiln.engine.plan import ALIGNMENT

# Capacities are odd multiples of this. Heads that lie a power of two apart would share cache sets.
_CAPACITY_STEP = 16


class State:
    """`pairs` maps outputs to inputs. With `in_place`, caches live in buffers with room to grow."""

    def __init__(
        self,
        signature: Signature,
        pairs: Mapping[str, str],
        layout: StateLayout,
        in_place: InPlace | None,
    ) -> None:
        self._signature, self.pairs = signature, pairs
        appends = [each for each in layout.appends if pairs.get(each.output) == each.input]
        self._layout = layout._replace(appends=appends)
        self._axes = {each.input: each.axis for each in appends}
        self._replaced = [  # The states that cannot rewind.
            name
            for output, name in pairs.items()
            if name not in self._axes and output not in layout.placeholders
        ]
        usable = in_place is not None and in_place.dtypes.keys() <= self._axes.keys()
        self._in_place = in_place if usable else None
        cached = self._in_place.dtypes if self._in_place else ()
        self._swapped = {output: name for output, name in pairs.items() if name not in cached}
        self._block: Block | None = None
        self.length: int = 0  # Of the caches, in positions.
        self._pending_length = 0
        self.reset({})

    def reset(self, values: Mapping[str, Array]) -> None:
        """Start again from these values, and from zeros for the rest."""
        self._values = dict(values)
        self._buffers: dict[str, Array] = {}  # Caches are either all here, or all in `_values`.
        self._capacity = self._wanted_capacity = 0
        self._started = False
        self.length = self._length_of(self._values)

    def reserve(self, positions: int) -> None:
        """When the caches next grow, make room for this many positions."""
        self._wanted_capacity = positions

    def arrays(self) -> dict[str, Array]:
        """The state by the names of its inputs, as views that the next step may change."""
        return self._values | {
            name: _cut(buffer, self._axes[name], self.length)
            for name, buffer in self._buffers.items()
        }

    def rewind(self, count: int) -> None:
        if count and self._replaced:
            raise InputError(
                f'this stream cannot rewind: a step replaces the state "{self._replaced[0]}" '
                "instead of appending to it. Use fork() to keep a state to come back to."
            )
        if count > self.length:
            raise InputError(f"cannot rewind {count} positions: the stream holds {self.length}")
        self.length -= count
        for name in self._axes.keys() & self._values.keys():
            value, axis = self._values[name], self._axes[name]
            self._values[name] = _cut(value, axis, max(value.shape[axis] - count, 0))

    def fork(self) -> Self:
        other = copy.copy(self)
        other._values, other._block = dict(self._values), None  # Values are never written to.
        if self._buffers:
            other._allocate(self.arrays(), self._capacity)
        return other

    def request(self, step: Request) -> Request:
        """`step` with the state among its inputs and outputs, for any runner."""
        specs = self._signature.inputs
        state = {
            name: np.require(value, specs[name].dtype, "C")
            for name, value in self._current(step).items()
        }
        inputs = self._signature.check_inputs({**step.inputs, **state})
        return dataclasses.replace(
            step, inputs=inputs, outputs=(*(step.outputs or ()), *self.pairs)
        )

    def request_in_place(self, step: Request, rows: int = LONGEST_AXIS) -> Request | None:
        """`step` for the entry point that appends in place, if there is one that can take it.

        Outputs that have a row for each new position may then have only their last `rows`.
        """
        if self._in_place is None:
            return None
        values = self._values if self._started else self._current(step)
        name, axis = self._in_place.growth
        needed = self.length + step.inputs[name].shape[axis]
        if not self._buffers or needed > self._capacity:
            current = self._current(step)
            if any(current[n].shape[self._axes[n]] != self.length for n in self._in_place.dtypes):
                return None
            roomy = self._wanted_capacity if needed <= self._wanted_capacity else 2 * needed
            self._allocate(current, (math.ceil(roomy / _CAPACITY_STEP) | 1) * _CAPACITY_STEP)
        self._pending_length = needed
        sizes = np.empty((self.length, rows, 0), np.uint8)
        inputs = {**step.inputs, **values, **self._buffers, SIZES: sizes}
        outputs = (*(step.outputs or ()), *self._swapped)
        return dataclasses.replace(step, inputs=inputs, outputs=outputs, in_place=True)

    def commit(self, request: Request, answer: dict[str, Array]) -> dict[str, Array]:
        """Take the state out of the answer to one of this object's requests, and give the rest."""
        values = dict[str, Array]()
        for output, name in (self._swapped if request.in_place else self.pairs).items():
            new, old = answer.pop(output), request.inputs.get(name)
            if old is not None and np.ndim(new) != np.ndim(old):
                raise InputError(f'"{output}" has rank {np.ndim(new)}, unlike the state "{name}"')
            is_placeholder = output in self._layout.placeholders and not np.size(new)
            values[name] = old if is_placeholder and old is not None else new
        length = self._pending_length if request.in_place else self._length_of(values)
        buffers = self._buffers if request.in_place else {}
        # In one statement, so that a fork by another thread sees all of the step or none of it.
        self._values, self._buffers, self.length, self._started = values, buffers, length, True
        return answer

    def _current(self, step: Request) -> dict[str, Array]:
        if self._started:
            return self.arrays()
        # A first step that failed may have had another batch, so its buffers do not count.
        self._buffers = {}
        inputs, outputs = self._signature.inputs, self._signature.outputs
        given = {**step.inputs, **self._values}
        zeros = first_state(
            [*inputs.values()], [*outputs.values()], self.pairs, self._layout, given
        )
        return zeros | self._values

    def _length_of(self, values: Mapping[str, Array]) -> int:
        present = self._axes.keys() & values.keys()
        return max((values[name].shape[self._axes[name]] for name in present), default=0)

    def _allocate(self, current: Mapping[str, Array], capacity: int) -> None:
        """Move the caches into one block of memory, each with `capacity` positions."""
        assert self._in_place is not None
        layout, end = {}, 0
        for name, dtype in self._in_place.dtypes.items():
            shape = list(current[name].shape)
            shape[self._axes[name]] = capacity
            layout[name] = shape, dtype, end
            end += math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / ALIGNMENT) * ALIGNMENT
        block = self._block
        if block is None or self._buffers or not end <= block.length <= 8 * end:
            try:
                block = Block(end + ALIGNMENT)
            except (OSError, MemoryError, OverflowError):
                raise InputError(f"there is no memory for a state of {end:,} bytes") from None
        memory, buffers = block.words(), {}
        for name, (shape, dtype, offset) in layout.items():
            buffers[name] = np.ndarray(shape, dtype, memory, offset)
            _cut(buffers[name], self._axes[name], self.length)[...] = current[name]
        self._block, self._buffers, self._capacity = block, buffers, capacity
        if self._started:
            self._values = {name: self._values[name] for name in self._swapped.values()}


def run_in_place(
    run: Callable[[Request], dict[str, Array]],
    signature: Signature,
    appends: Sequence[Append],
    in_place: InPlace | None,
    request: Request,
) -> dict[str, Array]:
    """Answer an ordinary request as a stream would, so that the check can compare the answer."""
    pairs = {append.output: append.input for append in appends}
    state, rest = State(signature, pairs, StateLayout(appends), in_place), dict(request.inputs)
    state.reset({name: rest.pop(name) for name in pairs.values()})
    step = state.request_in_place(Request(rest, [n for n in signature.outputs if n not in pairs]))
    try:
        answer = None if step is None else state.commit(step, run(step))
    except InputError:
        answer = None
    if answer is None:
        return run(request)
    caches = state.arrays()
    return {
        name: caches[pairs[name]].astype(spec.dtype) if name in pairs else answer[name]
        for name, spec in signature.outputs.items()
    }


def _cut(array: Array, axis: int, length: int) -> Array:
    return array[(*[slice(None)] * axis, slice(length))]
