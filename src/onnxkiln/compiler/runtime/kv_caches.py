"""Where a stream's KV caches lie, and how they move.

For the entry point that appends in place, they are *packed*: they lie in one block, each with room
for the stream's capacity. One with a sliding window stops growing at a fixed number of rows. When
those are full it *slides*: the positions that still matter move to its front. No move changes what
the next step computes.
"""

from collections.abc import Iterator

from onnxkiln.base import decoder
from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.compiler.kernels.decoding import CHUNK
from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory, SharedMemory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.runtime.builder import View, return_if
from onnxkiln.compiler.runtime.slots import (
    BLOCK_BYTES,
    REFERENCES,
    call_or_fail,
    fail_if,
    is_bounded,
    layout_of,
    new_tensor,
    shape_of,
    states,
)
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, UINT8
from onnxkiln.engine import plan
from onnxkiln.engine.abi import TENSOR_DATA, TENSOR_SHAPE, TENSOR_WORDS
from onnxkiln.engine.stream_layout import CacheWord, Slot, StreamError, StreamWord

_PREFAULTED_BYTES = BLOCK_BYTES + 1
_PAGE = 4096
# Capacities are odd multiples of this. Heads that lie a power of two apart would share cache sets.
_CAPACITY_STEP = 16
# The block of an earlier text serves again, which saves page faults, unless it is far too large.
_MOST_OVERSIZE = 8


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [
        ("prefault_stream", _prefault_stream(isa)),
        ("make_room", _make_room(isa)),
        ("move_cache", _move_cache(isa)),
        ("convert_floats", _convert_floats(isa)),
        ("convert_halved", _convert_halved(isa)),
        ("reserve_block", _reserve_block(isa)),
        ("pack_caches", _pack_caches(isa)),
        ("unpack_caches", _unpack_caches(isa)),
    ]


def _aligned(length: Value) -> Value:
    return (length + (plan.ALIGNMENT - 1)) & -plan.ALIGNMENT


def _new_shape(stream: Memory, state: View, slot: Memory, positions: Value) -> Value:
    """A cache's shape with this many positions, in the stream's spare words."""
    rank = state.count("first_shape")
    shape = Memory(stream[StreamWord.SPARE])
    shape.copy_from(shape_of(slot[Slot.TENSOR]), rank)
    shape[state["axis"]] = positions
    return shape.address


def _capacity_for(positions: Value) -> Value:
    return ((positions + (_CAPACITY_STEP - 1)) // _CAPACITY_STEP | 1) * _CAPACITY_STEP


def _window_capacity(stream: Memory) -> Value:
    """The rows at which a cache with a window stops growing. A very long step needs more."""
    beyond_room = (stream[StreamWord.APPENDED] - decoder.CHUNK).max(0)
    room = layout_of(stream)["window_room"] + stream[StreamWord.MAX_REWIND]
    return _capacity_for(room + beyond_room)


def _rows_to_keep(stream: Memory, state: View, slot: Memory) -> tuple[Value, Value]:
    """The `FIRST` and `ORIGIN` of a packed cache after its next move.

    A step reads from the start of a chunk of keys, so that is where the rows start too.
    """
    behind = layout_of(stream)["window"] + stream[StreamWord.MAX_REWIND]
    first = (slot[Slot.LENGTH] - behind).max(0) // CHUNK * CHUNK * state["has_window"]
    first = first.max(Memory(slot[Slot.TENSOR])[CacheWord.FIRST])
    return first, first // CHUNK * CHUNK


def _prefault_stream(isa: Isa) -> Function:
    code = Code(isa, 3)
    stream, length, most = code.parameters
    call_or_fail(code, "reserve_block", stream, length)
    block = Memory(Memory(stream)[StreamWord.BLOCK])
    start = block[_PREFAULTED_BYTES]
    block[_PREFAULTED_BYTES] = end = (start + most).min(length).max(start)
    with code.loop(end, start, _PAGE) as at:
        Memory(block.address, UINT8)[at] = 0
    return code.finish((length - end).max(0))


def _make_room(isa: Isa) -> Function:
    """`make_room(stream, needed, room)` leaves the caches packed, with room up to `needed`."""
    code = Code(isa, 3)
    stream, (needed, room) = Memory(code.parameters[0]), code.parameters[1:]

    def windows() -> Iterator[tuple[View, Memory, Value]]:
        for state, slot in states(stream):
            with code.when(state["has_window"] > 0):
                yield state, slot, shape_of(slot[Slot.TENSOR])[state["axis"]]

    must_pack = code.variable(needed.max(1) > stream[StreamWord.CAPACITY])
    for state, slot, rows in windows():
        is_short = needed - _rows_to_keep(stream, state, slot)[1] > rows
        must_pack.set(must_pack.get() | is_short | (rows > 2 * _window_capacity(stream)))
    with code.when(must_pack.get()):
        call_or_fail(code, "pack_caches", stream.address, (needed <= room).select(room, 2 * needed))
    for state, slot, rows in windows():
        with code.when(needed - Memory(slot[Slot.TENSOR])[CacheWord.ORIGIN] > rows):
            place = slot[Slot.TENSOR], slot[Slot.OWNER], slot[Slot.ITEM_SIZE]
            _move(stream, state, slot, *place, *_rows_to_keep(stream, state, slot))
    return code.finish(0)


def _move(stream: Memory, state: View, slot: Memory, *new_place: Number) -> None:
    described = state.count("first_shape"), state["axis"]
    stream.address.code.invoke("move_cache", stream.address, slot.address, *described, *new_place)


def _move_cache(isa: Isa) -> Function:
    """`move_cache(stream, slot, rank, axis, tensor, owner, item size, first, origin)`.

    It copies the used positions from `first` on. The tensor may be the one that holds them now.
    Item sizes differ only between float32 and the float16 in which it may be packed.
    """
    code = Code(isa, 9)
    stream, address, rank, axis, tensor, owner, item_size, first, origin = code.parameters
    slot = Memory(address)
    old, old_item_size, length = slot[Slot.TENSOR], slot[Slot.ITEM_SIZE], slot[Slot.LENGTH]
    shape, old_row = shape_of(tensor), first - Memory(old)[CacheWord.ORIGIN]
    width = code.result_of("tensor_bytes", 1, rank - axis - 1, shape.at(axis + 1).address)
    count, zeros = (length - first) * width, (first - origin) * width * item_size
    heads = code.result_of("tensor_bytes", 1, axis, shape.address)
    with code.loop((count > 0).select(heads, 0)) as head:
        skipped = (head * shape_of(old)[axis] + old_row) * width * old_item_size
        start = Memory(tensor)[TENSOR_DATA] + head * shape[axis] * width * item_size
        source, target = Memory(old)[TENSOR_DATA] + skipped, start + zeros
        # Within one tensor, no piece may overlap its copy.
        size = count * item_size
        piece = tensor.equals(old).select(source - target, size)
        with (
            code.when(item_size.equals(old_item_size) & (piece > 0)),
            code.loop(size, 0, piece) as at,
        ):
            Memory(target + at, UINT8).copy_from(Memory(source + at, UINT8), piece.min(size - at))
        code.invoke("convert_floats", target, item_size, source, old_item_size, count)
        Memory(start, UINT8).clear(zeros)
    Memory(tensor)[CacheWord.FIRST], Memory(tensor)[CacheWord.ORIGIN] = first, origin
    code.invoke("fill_slot", stream, address, tensor, owner, item_size, length)
    return code.finish()


def _convert_floats(isa: Isa) -> Function:
    """`convert_floats(target, item size, source, item size, count)`, if the two sizes differ."""
    code = Code(isa, 5)
    target, item_size, source, old_item_size, count = code.parameters
    lanes = 4 * isa.lanes
    for before, after in ((FLOAT32, FLOAT16), (FLOAT16, FLOAT32)):
        old, new, whole = Memory(source, before), Memory(target, after), count & -lanes
        with code.when(old_item_size.equals(before.itemsize) & item_size.equals(after.itemsize)):
            with code.loop(whole, 0, lanes) as at:
                new.store(at, old.load(at, lanes).to(after))
            with code.loop(count, whole) as at:
                new[at] = old[at].to(after)
    return code.finish()


def _convert_halved(isa: Isa) -> Function:
    """`convert_halved(stream, in place)` gives those states the type that the entry point takes."""
    code = Code(isa, 2)
    stream, in_place = Memory(code.parameters[0]), code.parameters[1] > 0
    for state, slot in states(stream):
        item_size = in_place.select(FLOAT16.itemsize, state["item_size"])
        with code.when((state["is_halved"] > 0) & ~slot[Slot.ITEM_SIZE].equals(item_size)):
            old, shape = Memory(slot[Slot.TENSOR]), shape_of(slot[Slot.TENSOR]).address
            new = Memory(new_tensor(stream, state, shape, item_size))
            count = code.result_of("tensor_bytes", 1, state.count("first_shape"), shape)
            source = old[TENSOR_DATA], slot[Slot.ITEM_SIZE]
            code.invoke("convert_floats", new[TENSOR_DATA], item_size, *source, count)
            new[CacheWord.FIRST] = new[CacheWord.ORIGIN] = 0
            place = new.address, new.address, item_size, 0
            code.invoke("fill_slot", stream.address, slot.address, *place)
    return code.finish(0)


def _reserve_block(isa: Isa) -> Function:
    """`reserve_block(stream, bytes)` sees that the stream has such a block, with no cache in it."""
    code = Code(isa, 2)
    stream, total = Memory(code.parameters[0]), code.parameters[1]
    earlier = SharedMemory(stream[StreamWord.BLOCK])
    with code.when(earlier.address > 0):
        length, is_free = earlier[BLOCK_BYTES], earlier[REFERENCES].equals(1)
        return_if(code, is_free & (total <= length) & (length // _MOST_OVERSIZE <= total), 0)
    new = Memory(code.result_of("allocate", stream[StreamWord.HOST], total))
    fail_if(new.address.equals(0), stream, StreamError.NO_MEMORY, total)
    new[REFERENCES], new[BLOCK_BYTES], new[_PREFAULTED_BYTES] = 1, total, plan.ALIGNMENT
    stream[StreamWord.BLOCK] = new.address
    code.invoke("drop_reference", stream.address, earlier.address)
    return code.finish(0)


def _pack_caches(isa: Isa) -> Function:
    """`pack_caches(stream, positions)` moves the caches to a block that no other stream has."""
    code = Code(isa, 2)
    stream, positions = Memory(code.parameters[0]), code.parameters[1]
    capacity, window_capacity = _capacity_for(positions), _window_capacity(stream)

    def places() -> Iterator[tuple[View, Memory, Value, Value, Value]]:
        """Yields each cache with its new shape, and where its tensor and its data start."""
        end.set(plan.ALIGNMENT)
        for state, slot in states(stream):
            with code.when(state["packed_item_size"] > 0):
                rows = (state["has_window"] > 0).select(capacity.min(window_capacity), capacity)
                rank, shape = state.count("first_shape"), _new_shape(stream, state, slot, rows)
                length = code.result_of("tensor_bytes", state["packed_item_size"], rank, shape)
                data = end.get() + _aligned((rank + TENSOR_WORDS) * 8)
                yield state, slot, shape, end.get(), data
                end.set(_aligned(data + length).min(plan.LARGEST_SIZE))

    end = code.variable(0)
    for _ in places():
        pass
    call_or_fail(code, "reserve_block", stream.address, end.get())

    block, grows = stream[StreamWord.BLOCK], code.variable(capacity < window_capacity)
    for state, slot, shape, start, data in places():
        tensor, rank = Memory(block + start), state.count("first_shape")
        tensor[TENSOR_DATA], tensor[TENSOR_SHAPE] = block + data, tensor.at(TENSOR_WORDS).address
        tensor.at(TENSOR_WORDS).copy_from(Memory(shape), rank)
        new_place = tensor.address, block, state["packed_item_size"]
        _move(stream, state, slot, *new_place, *_rows_to_keep(stream, state, slot))
        grows.set(grows.get() | state["has_window"].equals(0))
    stream[StreamWord.CAPACITY] = grows.get().select(capacity, LONGEST_AXIS)
    return code.finish(0)


def _unpack_caches(isa: Isa) -> Function:
    """`unpack_caches(stream, in place)` gives each cache the tensor that the model itself takes.

    For a step in place, it leaves those that are packed.
    """
    code = Code(isa, 2)
    stream, in_place = Memory(code.parameters[0]), code.parameters[1] > 0
    stream[StreamWord.CAPACITY] = in_place.select(stream[StreamWord.CAPACITY], 0)
    for state, slot in states(stream):
        old, axis, length = slot[Slot.TENSOR], state["axis"], slot[Slot.LENGTH]
        stays, bounded = in_place & (state["packed_item_size"] > 0), is_bounded(stream, state)
        with code.when((axis >= 0) & (old > 0) & ~stays):
            is_plain = old.equals(slot[Slot.OWNER]) & (bounded | shape_of(old)[axis].equals(length))
            with code.when(~is_plain):
                rows = bounded.select(layout_of(stream)["window"], length)
                shape, first = _new_shape(stream, state, slot, rows), (length - rows).max(0)
                tensor, item_size = new_tensor(stream, state, shape), state["item_size"]
                with code.when(rows > length):
                    size = code.result_of(
                        "tensor_bytes", item_size, state.count("first_shape"), shape
                    )
                    Memory(Memory(tensor)[TENSOR_DATA], UINT8).clear(size)
                _move(stream, state, slot, tensor, tensor, item_size, first, first)
    return code.finish(0)
