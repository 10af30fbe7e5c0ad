"""What a stream carries from step to step, on any target.

On the native engine the runtime holds the state from the first step on (`engine/stream.py`). Until
then, and for a model that has no image, the state is a dict of arrays that each step replaces.
Either way a step that fails leaves it as it was.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import Request
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import LONGEST_AXIS, Array
from onnxkiln.base.state import StateLayout, first_state, irreversible_states
from onnxkiln.engine.stream import NativeStream


class State:
    """`pairs` maps outputs to inputs."""

    def __init__(
        self,
        signature: Signature,
        pairs: Mapping[str, str],
        layout: StateLayout,
        native: NativeStream | None,
    ) -> None:
        self._signature, self._pairs, self._native = signature, pairs, native
        self._layout = layout.of_pairs(pairs)
        self._axes = {each.input: each.axis for each in self._layout.appends}
        self._replaced = irreversible_states(pairs, self._layout)
        bounded = native.bounded_caches if native else ()
        self.irreversible = [name for name in self._replaced if name not in bounded]
        self._values: Mapping[str, Array] = {}  # Neither the dict nor its arrays are written to.
        self.room = 0  # When the KV caches next grow, they get room for this many positions.

    @property
    def _held(self) -> NativeStream | None:
        return self._native if self._native and self._native.is_started else None

    @property
    def length(self) -> int:
        """Of the KV caches, in positions."""
        if held := self._held:
            return held.length
        lengths = (x.shape[self._axes[n]] for n, x in self._values.items() if n in self._axes)
        return max(lengths, default=0)

    @property
    def earliest_length(self) -> int:
        """How far back it can rewind."""
        if self.irreversible or (self._replaced and not self._held):
            return self.length
        return held.earliest_length if (held := self._held) else 0

    @property
    def has_lost_inputs(self) -> bool:
        """Whether it has evicted positions, and so can take only steps that are in place."""
        return (held := self._held) is not None and held.has_lost_inputs

    @property
    def nbytes(self) -> int:
        own = sum(getattr(value, "nbytes", 0) for value in self._values.values())
        return own + (self._native.nbytes if self._native else 0)

    def prefault(self, positions: int, nbytes: int) -> bool:
        """See `stream.prefault`."""
        return self.has_room_for(positions) or not self._native or self._native.prefault(nbytes)

    def has_room_for(self, positions: int) -> bool:
        return not self._native or positions <= self._native.capacity

    def arrays(self) -> Mapping[str, Array]:
        """The state by the names of its inputs, as views that last until it next changes."""
        return held.arrays() if (held := self._held) else self._values

    def reset(self, values: Mapping[str, Array]) -> None:
        """Start again from these values, and from zeros for the rest."""
        self._values, self.room = values, 0
        if self._native:
            self._native.reset()

    def rewind(self, count: int) -> None:
        self._check_rewind(count)
        if held := self._held:
            held.rewind(count)
        else:
            self._values = {name: self._cut(name, count) for name in self._values}

    def fork(self, without: int = 0, room: int = 0, spare: Self | None = None) -> Self:
        """A copy that lacks the last positions, with room for `room` if that is not 0.

        It takes over the memory of `spare`, a state that is no longer used.
        """
        self._check_rewind(without)
        other, held = copy.copy(self), self._held
        other.room = room or self.room
        into = spare._native if spare else None
        other._native = self._native and self._native.copy(without if held else 0, room, into)
        if not held:
            other.rewind(without)
        return other

    def checkpoint(self) -> Self:
        """A copy that shares this one's memory. It stays valid while this one takes a step."""
        other = copy.copy(self)
        other._native = self._native and self._native.shared()
        return other

    def request(
        self, step: Request, rows: int = LONGEST_AXIS, *, may_append: bool = True
    ) -> Request:
        """`step` with the state. Outputs with a row for each new position may have only `rows`.

        A request that is `in_place` may be refused where one without `may_append` is not.
        """
        state = {} if self._held else self._as_inputs(step)
        if native := self._native:
            return native.begin(step, state, may_append=may_append, rows=rows, room=self.room)
        inputs = self._signature.check_inputs({**step.inputs, **state})
        outputs = (*(step.outputs or ()), *self._pairs)
        return dataclasses.replace(step, inputs=inputs, outputs=outputs)

    def commit(self, request: Request, answer: dict[str, Array]) -> dict[str, Array]:
        """Take the state out of the answer to one of this object's requests, and give the rest."""
        values = {}
        for output, name in () if request.state else self._pairs.items():
            new, old = answer.pop(output), request.inputs.get(name)
            if old is not None and np.ndim(new) != np.ndim(old):
                raise InputError(f'"{output}" has rank {np.ndim(new)}, unlike the state "{name}"')
            is_placeholder = output in self._layout.placeholders and not np.size(new)
            values[name] = old if is_placeholder and old is not None else new
        self._values = values
        return answer

    def _as_inputs(self, step: Request) -> dict[str, Array]:
        inputs, values = self._signature.inputs, self._values
        if len(values) < len(self._pairs):
            specs = [*inputs.values()], [*self._signature.outputs.values()]
            given = {**step.inputs, **values}
            values = {**first_state(*specs, self._pairs, self._layout, given), **values}
        return {name: np.require(value, inputs[name].dtype, "C") for name, value in values.items()}

    def _check_rewind(self, count: int) -> None:
        if count and (replaced := self.irreversible if self._held else self._replaced):
            raise InputError(
                f'this stream cannot rewind: a step replaces the state "{replaced[0]}" '
                "instead of appending to it. Use fork() to keep a state to come back to."
            )
        if count > self.length:
            raise InputError(f"cannot rewind {count} positions: the stream holds {self.length}")
        if count and count > (most := self.length - self.earliest_length):
            raise InputError(
                f"cannot rewind {count} positions: the sliding window has moved on, and the stream "
                f"can rewind only {most}. Open it with a larger max_rewind, or use fork()."
            )

    def _cut(self, name: str, count: int) -> Array:
        value, axis = self._values[name], self._axes.get(name)
        if axis is None:
            return value
        return value[(*[slice(None)] * axis, slice(max(value.shape[axis] - count, 0)))]
