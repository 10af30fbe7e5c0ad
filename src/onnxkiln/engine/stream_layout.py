"""What a host and the runtime agree on about streams, beside `abi.py`.

The runtime's functions, which `compiler/runtime/streams.py` emits. One thread at a time may use a
stream, and a result below 0 is a `StreamError`.

    open_stream(host, header, layout) -> stream     `layout` is a `StreamLayout` within `header`.
    close_stream(stream)
    begin_step(stream, inputs, may append, rows, room) -> entry point
    commit_step(stream, frame)            After the status DONE, and before `finish`.
    reset_stream(stream)
    stream_length(stream) -> positions
    earliest_length(stream) -> positions  How far back its sliding window lets it rewind.
    stream_bytes(stream) -> bytes         What it holds, with the room that is not used yet.
    rewind_stream(stream, positions) -> 0
    copy_stream(target, source, positions, room) -> 0       The target lacks the last `positions`.
    share_stream(target, source)          Copies no KV cache, so only one of the two may go on.
    prefault_stream(stream, bytes, most) -> bytes left

`inputs` are a request's words for the model's inputs, and one more. The host gives the state only
in a first step, if at all, and `begin_step` fills it in. The request's word for each output of the
state must be 0. If the entry point is 1 and the run fails, the host begins again with `may append`
0, since the ordinary entry point accepts more. Outputs with a row for each new position may have
only their last `rows`. KV caches that must grow get `room` positions if that is enough.

A stream evicts what lies more than `MAX_REWIND` positions before its sliding window. Once appends
have lost positions so, the ordinary entry point cannot take them, and `begin_step` says `EVICTED`.

The first write to fresh memory is slow. `prefault_stream` lets a host spread that cost over time:
it reserves the block that the KV caches will next move to, and touches `most` more of its bytes.
"""

import enum
from collections.abc import Mapping, Sequence

import numpy as np

from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.state import InPlace, StateLayout, first_shape, irreversible_states
from onnxkiln.engine.abi import TENSOR_WORDS
from onnxkiln.engine.header import AxisSize, EntryPoint, StateTensor, StreamLayout


class StreamError(enum.IntEnum):
    NO_MEMORY = -1  # DETAIL is how many bytes could not be allocated.
    STATE_GIVEN = -2  # After the first step. DETAIL is the number of the input.
    IRREVERSIBLE = -3  # The layout names the state that cannot rewind.
    TOO_FAR = -4  # DETAIL is how many positions the stream holds.
    EVICTED = -5  # DETAIL is how many positions the stream can rewind.


class StreamWord(enum.IntEnum):
    """The start of a stream. A tensor for `SIZES` follows, and then a slot for each state."""

    DETAIL = 0
    IS_STARTED = 1
    HOST = 2
    HEADER = 3
    LAYOUT = 4
    BLOCK = 5  # The memory of the packed KV caches, which is kept after a reset.
    CAPACITY = 6  # In positions, or 0 if the KV caches are not packed.
    APPENDED = 7  # How many positions the step in progress appends in place.
    SPARE = 8  # The address of room for one shape.
    TOTAL = 9  # For bounded caches, how many positions the text has after the step in progress.
    # A host may set it. It starts as 0 for bounded caches, and otherwise as the longest axis.
    MAX_REWIND = 10


SLOTS = len(StreamWord) + TENSOR_WORDS + 4


class Slot(enum.IntEnum):
    """Where one state is."""

    TENSOR = 0  # 0 while the state is the model's default.
    OWNER = 1  # The allocation that holds it: the tensor itself, or a block.
    ITEM_SIZE = 2
    LENGTH = 3  # How many positions of a KV cache are in use. Its shape may have room for more.


class CacheWord(enum.IntEnum):
    """Spare words of a state's tensor. Streams that share it must all see its window slide."""

    FIRST = 1  # The first position that it holds.
    ORIGIN = 3  # The position of its first row. The rows before `FIRST` hold zeros.


def describe_stream(
    ordinary: EntryPoint,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    pairs: Mapping[str, str],
    state: StateLayout,
    in_place: InPlace | None,
) -> StreamLayout | None:
    """The layout of a stream in which each output of `pairs` feeds its input.

    None if the runtime cannot hold that state, because it has strings or containers.
    """
    state = state.of_pairs(pairs)
    places = {spec.name: place for place, spec in enumerate(ordinary.inputs)}
    specs = {spec.name: spec for spec in inputs}
    fed = [(specs[pairs[spec.name]], spec) for spec in outputs if spec.name in pairs]
    if not fed or not all(_is_plain_tensor(*pair) and pair[0].name in places for pair in fed):
        return None

    axes = {append.input: append.axis for append in state.appends}
    window = in_place.window if in_place else None
    bounded = window.axes if window and window.total else {}
    caches = {*axes, *(name for name in bounded if name in pairs.values())}
    if in_place and (
        in_place.dtypes.keys() - caches
        or set(in_place.halved).difference(pairs.values())
        or in_place.growth[0] in pairs.values()
    ):
        in_place, window, bounded = None, None, {}
    axes |= bounded
    packed = in_place.dtypes if in_place else {}
    numbers = {spec.name: number for number, spec in enumerate(ordinary.outputs)}
    # Each axis of the other inputs goes through `first_shape` as a negative number of its own.
    known = [
        (AxisSize(places[spec.name], axis), size)
        for spec in inputs
        if spec.name in places and spec.name not in pairs.values() and not spec.optional
        for axis, size in enumerate(spec.shape or ())
    ]
    named = {size: ~code for code, (_, size) in enumerate(known) if isinstance(size, str)}
    states = [
        StateTensor(
            input=places[input.name],
            output=numbers[output.name],
            item_size=input.dtype.itemsize,
            packed_item_size=np.dtype(packed[input.name]).itemsize if input.name in packed else 0,
            axis=axes.get(input.name, -1),
            has_window=window is not None and input.name in window.axes,
            is_halved=in_place is not None and input.name in in_place.halved,
            has_default=input.optional,
            has_placeholder=output.name in state.placeholders,
            first_shape=tuple(
                known[~size][0] if size < 0 else AxisSize(-1, size)
                for size in first_shape(input, output, state, named, ~0 if known else 1)
            ),
        )
        for input, output in fed
    ]
    return StreamLayout(
        states=tuple(states),
        input_count=len(places),
        highest_rank=max(len(each.first_shape) for each in states),
        growth=AxisSize(places[in_place.growth[0]], in_place.growth[1]) if in_place else None,
        window=window.size if window else 0,
        window_room=window.room if window else 0,
        total=AxisSize(places[window.total[0]], window.total[1])
        if window and window.total
        else None,
        irreversible=next((x for x in irreversible_states(pairs, state) if x not in bounded), ""),
    )


def _is_plain_tensor(input: TensorSpec, output: TensorSpec) -> bool:
    if input.shape is None or output.shape is None or input.dtype.hasobject:
        return False
    return (input.dtype, len(input.shape)) == (output.dtype, len(output.shape))
