"""Python as the host of a stream whose state the runtime holds: see `stream_layout.py`.

The runtime's functions run with the GIL held, so that a fork by another thread sees all of a change
or none of it.
"""

import array
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import LONGEST_AXIS, Array, TensorSpec
from onnxkiln.engine.abi import ASK, TENSOR_DATA, TENSOR_SHAPE
from onnxkiln.engine.header import EntryPoint, StateTensor, StreamLayout
from onnxkiln.engine.native import Runtime, Words, words_at
from onnxkiln.engine.records import encode
from onnxkiln.engine.stream_layout import SLOTS, CacheWord, Slot, StreamWord

_PREFAULT_BYTES = 2 << 20  # One huge page.


@functools.cache
def _function(runtime: Runtime, name: str, parameters: int) -> Callable[..., int]:
    return runtime.function(name, parameters, holds_gil=True)


class StreamKind:
    """What the streams of one model with the same pairs share. It outlives the model."""

    def __init__(
        self,
        runtime: Runtime,
        layout: StreamLayout,
        ordinary: EntryPoint,
        inputs: Sequence[TensorSpec],
    ) -> None:
        self.runtime, self.layout, self.states = runtime, layout, layout.states
        self.appends_in_place = layout.growth is not None
        self.encoded = array.array("q", encode(layout))
        self.input_names = [spec.name for spec in ordinary.inputs]
        self.dtypes = {spec.name: spec.dtype for spec in inputs}
        fed_back = {state.output for state in layout.states}
        self.output_words = [0 if n in fed_back else ASK for n in range(len(ordinary.outputs))]

    def call(self, name: str, *arguments: int) -> int:
        return _function(self.runtime, name, len(arguments))(*arguments)


class NativeStream:
    """A `HeldState`. Its memory is freed with this object."""

    # No Python code runs in this finalizer, since a Ctrl-C that came during it would be lost.
    __del__ = property(operator.attrgetter("_close"))
    _close: Callable[[], object] = tuple  # Until there is something to close.

    def __init__(self, kind: StreamKind) -> None:
        self._kind, layout = kind, kind.encoded.buffer_info()[0]
        self._address = kind.call("open_stream", kind.runtime.host, layout, layout)
        if not self._address:
            raise InputError("there is no memory for another stream")
        self._close = functools.partial(_function(kind.runtime, "close_stream", 1), self._address)
        self._words = words_at(self._address)
        self._input_words = array.array("q")

    def _call(self, name: str, *arguments: int) -> int:
        """Callers rule out every error but a lack of memory."""
        result = self._kind.call(name, self._address, *arguments)
        if result < 0:
            length = self._words[StreamWord.DETAIL]
            raise InputError(f"there is no memory for a state of {length:,} bytes")
        return result

    @property
    def is_started(self) -> bool:
        return bool(self._words[StreamWord.IS_STARTED])

    @property
    def length(self) -> int:
        return self._call("stream_length")

    @property
    def earliest_length(self) -> int:
        return self._call("earliest_length")

    @property
    def bounded_caches(self) -> list[str]:
        """These can rewind here, although the model replaces them in each step."""
        kind = self._kind
        return [
            kind.input_names[x.input] for x in kind.states if x.has_window and kind.layout.total
        ]

    @property
    def has_lost_inputs(self) -> bool:
        """Whether it has evicted positions that the ordinary entry point takes."""
        return self._kind.layout.total is None and self.earliest_length > 0

    def limit_rewind(self, positions: int) -> None:
        self._words[StreamWord.MAX_REWIND] = min(positions, LONGEST_AXIS)

    @property
    def nbytes(self) -> int:
        return self._call("stream_bytes")

    @property
    def capacity(self) -> int:
        """How many positions the KV caches can hold before they have to move to another block."""
        if self._kind.appends_in_place and not self.is_started:
            return 0
        return self._words[StreamWord.CAPACITY] or LONGEST_AXIS  # With 0, they lie in no block.

    def prefault(self, nbytes: int) -> bool:
        """Touch some more pages of that block. Says whether `nbytes` of it are done."""
        return not self._call("prefault_stream", nbytes, _PREFAULT_BYTES)

    def reset(self) -> None:
        self._kind.call("reset_stream", self._address)

    def rewind(self, count: int) -> None:
        self._call("rewind_stream", count)

    def copy(self, without: int, room: int, into: Self | None = None) -> Self:
        """Another stream, which lacks the last positions of this one."""
        other = into or type(self)(self._kind)
        other._call("copy_stream", self._address, without, room)
        return other

    def shared(self) -> Self:
        """Another stream with the very same memory. Only one of the two may go on."""
        other = type(self)(self._kind)
        self._kind.call("share_stream", other._address, self._address)
        return other

    def begin(
        self,
        step: Request,
        first: Mapping[str, Array],
        *,
        may_append: bool,
        rows: int = LONGEST_AXIS,
        room: int = 0,
    ) -> Request:
        """`step` as a request that runs on this state. `first` is the state of a first step."""
        given = {**step.inputs, **first} if first else step.inputs
        ids = [id(given[name]) if name in given else 0 for name in self._kind.input_names]
        words = array.array("q", [*ids, 0])
        in_place = self._call("begin_step", words.buffer_info()[0], may_append, rows, room)
        self._input_words = words
        asked = step.inputs, step.outputs, step.out, step.watch, step.memory_limit
        return Request(*asked, state=self, in_place=bool(in_place))

    def request_words(self, inputs: Sequence[int]) -> list[int]:
        merged = [own or held for own, held in zip(inputs, self._input_words, strict=False)]
        return merged + self._kind.output_words

    def commit(self, frame: int) -> None:
        self._kind.call("commit_step", self._address, frame)

    def buffers(self) -> dict[str, Array]:
        return {name: buffer for name, buffer, *_ in self._tensors()}

    def arrays(self) -> dict[str, Array]:
        """The state by the names of its inputs. These may be views that last until it changes."""
        layout, arrays = self._kind.layout, {}
        for name, buffer, state, slot in self._tensors():
            is_bounded = state.has_window and layout.total is not None
            if state.axis < 0 or (is_bounded and slot[Slot.OWNER] == slot[Slot.TENSOR]):
                arrays[name] = buffer
                continue
            tensor, length = words_at(slot[Slot.TENSOR]), slot[Slot.LENGTH]
            first = max(length - layout.window, 0) if is_bounded else tensor[CacheWord.FIRST]
            rows = slice(first - tensor[CacheWord.ORIGIN], length - tensor[CacheWord.ORIGIN])
            held = buffer[(*[slice(None)] * state.axis, rows)]
            zeros = [(0, 0)] * buffer.ndim
            zeros[state.axis] = (0, layout.window - length + first) if is_bounded else (first, 0)
            arrays[name] = np.pad(held, zeros) if any(zeros[state.axis]) else held
        return arrays

    def _tensors(self) -> Iterator[tuple[str, Array, StateTensor, Words]]:
        kind = self._kind
        for number, state in enumerate(kind.states):
            slot = words_at(self._address + 8 * (SLOTS + number * len(Slot)))
            if not slot[Slot.TENSOR]:
                continue
            name, tensor = kind.input_names[state.input], words_at(slot[Slot.TENSOR])
            dtype = kind.dtypes[name] if slot[Slot.ITEM_SIZE] == state.item_size else np.float16
            shape = words_at(tensor[TENSOR_SHAPE])[: len(state.first_shape)]
            memory = memoryview(words_at(tensor[TENSOR_DATA])).cast("B")
            yield name, np.ndarray(shape, dtype, memory), state, slot
