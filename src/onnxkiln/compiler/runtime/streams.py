"""The state of a stream: the tensors that one step gives and the next one takes.

Only `commit_step` changes what the state is. `begin_step` may move it, and a step writes only past
a KV cache's length, so a step that fails leaves the state as it was.

For the entry point that appends in place, the KV caches are *packed*: they lie in one block, each
with room for the stream's capacity. Nothing writes to any other tensor, so streams share those and
count their references. `engine/stream_layout.py` lists the functions that hosts call.
"""

from collections.abc import Iterator

from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory, SharedMemory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.runtime.builder import View, return_if
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, INT64, UINT8
from onnxkiln.engine import plan
from onnxkiln.engine.abi import TENSOR_DATA, TENSOR_SHAPE, TENSOR_WORDS
from onnxkiln.engine.header import StreamLayout
from onnxkiln.engine.stream_layout import SLOTS, Slot, StreamError, StreamWord

# The start of an allocation that slots refer to. Only a block has more than the first word.
_REFERENCES, _BLOCK_BYTES, _PREFAULTED_BYTES = range(3)
_PAGE = 4096
# Capacities are odd multiples of this. Heads that lie a power of two apart would share cache sets.
_CAPACITY_STEP = 16
# The block of an earlier text serves again, which saves page faults, unless it is far too large.
_MOST_OVERSIZE = 8


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [
        ("open_stream", _open_stream(isa)),
        ("close_stream", _close_stream(isa)),
        ("reset_stream", _reset_stream(isa)),
        ("stream_length", _stream_length(isa)),
        ("stream_bytes", _stream_bytes(isa)),
        ("rewind_stream", _rewind_stream(isa)),
        ("share_stream", _share_stream(isa)),
        ("copy_stream", _copy_stream(isa)),
        ("prefault_stream", _prefault_stream(isa)),
        ("begin_step", _begin_step(isa)),
        ("commit_step", _commit_step(isa)),
        ("drop_reference", _drop_reference(isa)),
        ("fill_slot", _fill_slot(isa)),
        ("first_state", _first_state(isa)),
        ("move_cache", _move_cache(isa)),
        ("reserve_block", _reserve_block(isa)),
        ("pack_caches", _pack_caches(isa)),
        ("unpack_caches", _unpack_caches(isa)),
    ]


def _layout(stream: Memory) -> View:
    return View(stream[StreamWord.HEADER], StreamLayout, stream[StreamWord.LAYOUT])


def _states(stream: Memory) -> Iterator[tuple[View, Memory]]:
    """Yields the body of a loop over each state's record and its slot."""
    for number, state in _layout(stream).items("states"):
        yield state, stream.at(SLOTS + number * len(Slot))


def _shape(tensor: Value) -> Memory:
    return Memory(Memory(tensor)[TENSOR_SHAPE])


def _size(axis_size: View, inputs: Memory) -> Value:
    code = inputs.address.code
    size = code.variable(axis_size["number"])
    with code.when(axis_size["input"] >= 0):
        size.set(_shape(inputs[axis_size["input"]])[axis_size["number"]])
    return size.get()


def _aligned(length: Value) -> Value:
    return (length + (plan.ALIGNMENT - 1)) & -plan.ALIGNMENT


def _fail_if(condition: Value, stream: Memory, error: StreamError, detail: Number) -> None:
    with condition.code.when(condition):
        stream[StreamWord.DETAIL] = detail
        condition.code.leave(error)


def _try(code: Code, function: str, *arguments: Number) -> None:
    """Call a function, and return its error if it gives one."""
    result = code.result_of(function, *arguments)
    return_if(code, result < 0, result)


def _new_shape(stream: Memory, state: View, slot: Memory, positions: Value) -> Value:
    """A cache's shape with this many positions, in the stream's spare words."""
    rank = state.count("first_shape")
    shape = Memory(stream[StreamWord.SPARE])
    shape.copy_from(_shape(slot[Slot.TENSOR]), rank)
    shape[state["axis"]] = positions
    return shape.address


def _new_tensor(stream: Memory, state: View, shape: Value) -> Value:
    """A tensor of the model's own type, which nothing refers to yet."""
    code, described = shape.code, (state["item_size"], state.count("first_shape"), shape)
    tensor = code.result_of("new_tensor", stream[StreamWord.HOST], *described)
    length = code.result_of("tensor_bytes", *described)
    _fail_if(tensor.equals(0), stream, StreamError.NO_MEMORY, length)
    Memory(tensor)[_REFERENCES] = 0
    return tensor


def _adopt(stream: Memory, state: View, slot: Memory, tensor: Value) -> None:
    """Put a whole tensor of the model's own type in a slot."""
    code = tensor.code
    length = code.variable(0)
    with code.when(state["axis"] >= 0):
        length.set(_shape(tensor)[state["axis"]])
    contents = tensor, tensor, state["item_size"], length.get()
    code.invoke("fill_slot", stream.address, slot.address, *contents)


def _open_stream(isa: Isa) -> Function:
    code = Code(isa, 3)
    host, header, address = code.parameters
    layout = View(header, StreamLayout, address)
    words = SLOTS + layout.count("states") * len(Slot)
    stream = Memory(code.result_of("allocate", host, 8 * (words + layout["highest_rank"])))
    return_if(code, stream.address.equals(0), 0)
    with code.loop(words) as word:
        stream[word] = 0
    stream[StreamWord.HOST], stream[StreamWord.HEADER] = host, header
    stream[StreamWord.LAYOUT], stream[StreamWord.SPARE] = address, stream.at(words).address
    return code.finish(stream.address)


def _close_stream(isa: Isa) -> Function:
    code = Code(isa, 1)
    stream = Memory(code.parameters[0])
    code.invoke("reset_stream", stream.address)
    code.invoke("drop_reference", stream.address, stream[StreamWord.BLOCK])
    code.invoke("release", stream[StreamWord.HOST], stream.address)
    return code.finish()


def _reset_stream(isa: Isa) -> Function:
    code = Code(isa, 1)
    stream = Memory(code.parameters[0])
    stream[StreamWord.IS_STARTED] = stream[StreamWord.CAPACITY] = 0
    for _, slot in _states(stream):
        code.invoke("fill_slot", stream.address, slot.address, *[0] * len(Slot))
    return code.finish()


def _stream_length(isa: Isa) -> Function:
    code = Code(isa, 1)
    stream, length = Memory(code.parameters[0]), code.variable(0)
    for _, slot in _states(stream):
        length.set(length.get().max(slot[Slot.LENGTH]))
    return code.finish(length.get() * stream[StreamWord.IS_STARTED])


def _stream_bytes(isa: Isa) -> Function:
    code = Code(isa, 1)
    stream = Memory(code.parameters[0])
    total, block = code.variable(0), code.variable(stream[StreamWord.BLOCK])
    for state, slot in _states(stream):
        tensor, owner = slot[Slot.TENSOR], slot[Slot.OWNER]
        block.set(owner.equals(tensor).select(block.get(), owner))
        with code.when((tensor > 0) & owner.equals(tensor)):
            described = slot[Slot.ITEM_SIZE], state.count("first_shape"), _shape(tensor).address
            total.set(total.get() + code.result_of("tensor_bytes", *described))
    coming = stream[StreamWord.BLOCK]  # Another block, if `prefault_stream` has reserved one.
    for each in (block.get(), coming.equals(block.get()).select(0, coming)):
        with code.when(each > 0):
            total.set(total.get() + Memory(each)[_BLOCK_BYTES])
    return code.finish(total.get())


def _rewind_stream(isa: Isa) -> Function:
    code = Code(isa, 2)
    stream, count = Memory(code.parameters[0]), code.parameters[1]
    is_irreversible = _layout(stream).count("irreversible") > 0
    _fail_if(is_irreversible & ~count.equals(0), stream, StreamError.IRREVERSIBLE, 0)
    length = code.result_of("stream_length", stream.address)
    _fail_if((count < 0) | (count > length), stream, StreamError.TOO_FAR, length)
    for _, slot in _states(stream):
        slot[Slot.LENGTH] = (slot[Slot.LENGTH] - count).max(0)
    return code.finish(0)


def _share_stream(isa: Isa) -> Function:
    code = Code(isa, 2)
    target, source = map(Memory, code.parameters)
    for _, slot in _states(source):
        place = slot.address - source.address + target.address
        code.invoke("fill_slot", target.address, place, *(slot[word] for word in Slot))
    for word in (StreamWord.IS_STARTED, StreamWord.CAPACITY):
        target[word] = source[word]
    return code.finish()


def _copy_stream(isa: Isa) -> Function:
    code = Code(isa, 4)
    address, source, count, room = code.parameters
    target = Memory(address)
    code.invoke("share_stream", address, source)
    result = code.variable(code.result_of("rewind_stream", address, count))
    capacity, length = target[StreamWord.CAPACITY], code.result_of("stream_length", address)
    with code.when(result.get().equals(0) & (capacity > 0)):
        wanted = (room > 0).select(room.max(length), capacity)
        result.set(code.result_of("pack_caches", address, wanted))
    with code.when(result.get() < 0):
        code.invoke("reset_stream", address)
    return code.finish(result.get())


def _prefault_stream(isa: Isa) -> Function:
    code = Code(isa, 3)
    stream, length, most = code.parameters
    _try(code, "reserve_block", stream, length)
    block = Memory(Memory(stream)[StreamWord.BLOCK])
    start = block[_PREFAULTED_BYTES]
    block[_PREFAULTED_BYTES] = end = (start + most).min(length).max(start)
    with code.loop(end, start, _PAGE) as at:
        Memory(block.address, UINT8)[at] = 0
    return code.finish((length - end).max(0))


def _begin_step(isa: Isa) -> Function:
    code = Code(isa, 5)
    address, words, may_append, rows, room = code.parameters
    stream, inputs = Memory(address), Memory(words)
    layout = _layout(stream)
    with code.when(stream[StreamWord.IS_STARTED].equals(0)):
        _try(code, "first_state", address, words)

    length, in_place = code.variable(0), code.variable((may_append > 0) & (layout["growth"] > 0))
    for state, slot in _states(stream):
        is_given = (inputs[state["input"]] > 0) & (stream[StreamWord.IS_STARTED] > 0)
        _fail_if(is_given, stream, StreamError.STATE_GIVEN, state["input"])
        length.set(length.get().max(slot[Slot.LENGTH]))
    for state, slot in _states(stream):
        is_whole = (slot[Slot.TENSOR] > 0) & slot[Slot.LENGTH].equals(length.get())
        in_place.set(in_place.get() & (is_whole | state["packed_item_size"].equals(0)))
    with code.when(in_place.get()):
        stream[StreamWord.APPENDED] = _size(layout.record("growth"), inputs)
        needed = length.get() + stream[StreamWord.APPENDED]
        in_place.set(needed <= LONGEST_AXIS // 4)
        with code.when(in_place.get() & (needed.max(1) > stream[StreamWord.CAPACITY])):
            _try(code, "pack_caches", address, (needed <= room).select(room, 2 * needed))
    _try(code, "unpack_caches", address, in_place.get().to(INT64))

    for state, slot in _states(stream):
        inputs[state["input"]] = slot[Slot.TENSOR]
    sizes = stream.at(len(StreamWord))  # The input `base.state.SIZES`.
    sizes[TENSOR_SHAPE] = sizes.at(TENSOR_WORDS).address
    sizes[TENSOR_WORDS], sizes[TENSOR_WORDS + 1] = length.get(), rows
    with code.when(in_place.get()):
        inputs[layout["input_count"]] = sizes.address
    return code.finish(in_place.get().to(INT64))


def _commit_step(isa: Isa) -> Function:
    code = Code(isa, 2)
    stream, frame = Memory(code.parameters[0]), code.parameters[1]
    for state, slot in _states(stream):
        is_packed = (stream[StreamWord.CAPACITY] > 0) & (state["packed_item_size"] > 0)
        with code.when(is_packed):
            slot[Slot.LENGTH] = slot[Slot.LENGTH] + stream[StreamWord.APPENDED]
        with code.when(~is_packed):
            tensor = code.result_of("take_output", frame, state["output"])
            described = 1, state.count("first_shape"), _shape(tensor).address
            is_empty = code.result_of("tensor_bytes", *described).equals(0)
            for is_kept in code.cases(is_empty & (state["has_placeholder"] > 0), (True, False)):
                if is_kept:
                    code.invoke("release", stream[StreamWord.HOST], tensor)
                else:
                    Memory(tensor)[_REFERENCES] = 0
                    _adopt(stream, state, slot, tensor)
    stream[StreamWord.IS_STARTED] = 1
    return code.finish()


def _drop_reference(isa: Isa) -> Function:
    """`drop_reference(stream, allocation)` frees the allocation if that was the last one."""
    code = Code(isa, 2)
    stream, owner = code.parameters
    with code.when(owner > 0), code.when(SharedMemory(owner).add(_REFERENCES, -1).equals(1)):
        code.invoke("release", Memory(stream)[StreamWord.HOST], owner)
    return code.finish()


def _fill_slot(isa: Isa) -> Function:
    """`fill_slot(stream, slot, *words)` takes a value for each word of `Slot`."""
    code = Code(isa, 2 + len(Slot))
    stream, address, *words = code.parameters
    slot = Memory(address)
    with code.when(words[Slot.OWNER] > 0):
        SharedMemory(words[Slot.OWNER]).add(_REFERENCES, 1)
    code.invoke("drop_reference", stream, slot[Slot.OWNER])
    for word, value in enumerate(words):
        slot[word] = value
    return code.finish()


def _first_state(isa: Isa) -> Function:
    """`first_state(stream, inputs)` copies what is given. The rest is its default, or else zeros.

    A first step that failed may have had another batch, so nothing of it is kept.
    """
    code = Code(isa, 2)
    stream, inputs = map(Memory, code.parameters)
    code.invoke("reset_stream", stream.address)
    for state, slot in _states(stream):
        given, shape = inputs[state["input"]], Memory(stream[StreamWord.SPARE])
        with code.when((given > 0) | state["has_default"].equals(0)):
            for axis, axis_size in state.items("first_shape"):
                for is_given in code.cases(given > 0, (True, False)):
                    shape[axis] = _shape(given)[axis] if is_given else _size(axis_size, inputs)
            tensor = _new_tensor(stream, state, shape.address)
            described = state["item_size"], state.count("first_shape"), shape.address
            length = code.result_of("tensor_bytes", *described)
            data = Memory(Memory(tensor)[TENSOR_DATA], UINT8)
            for is_given in code.cases(given > 0, (True, False)):
                if is_given:
                    data.copy_from(Memory(Memory(given)[TENSOR_DATA], UINT8), length)
                else:
                    data.clear(length)
            _adopt(stream, state, slot, tensor)
    return code.finish(0)


def _move_cache(isa: Isa) -> Function:
    """`move_cache(stream, slot, rank, axis, tensor, owner, item size)` copies the used positions.

    Item sizes differ only between float32 and the float16 in which it may be packed.
    """
    code = Code(isa, 7)
    stream, address, rank, axis, tensor, owner, item_size = code.parameters
    slot = Memory(address)
    old, old_item_size, length = slot[Slot.TENSOR], slot[Slot.ITEM_SIZE], slot[Slot.LENGTH]
    shape = _shape(tensor)
    width = code.result_of("tensor_bytes", 1, rank - axis - 1, shape.at(axis + 1).address)
    count = length * width
    rows = code.result_of("tensor_bytes", 1, axis, shape.address)
    with code.loop((count > 0).select(rows, 0)) as row:
        source = Memory(old)[TENSOR_DATA] + row * _shape(old)[axis] * width * old_item_size
        target = Memory(tensor)[TENSOR_DATA] + row * shape[axis] * width * item_size
        with code.when(item_size.equals(old_item_size)):
            Memory(target, UINT8).copy_from(Memory(source, UINT8), count * item_size)
        for before, after in ((FLOAT32, FLOAT16), (FLOAT16, FLOAT32)):
            converts = old_item_size.equals(before.itemsize) & item_size.equals(after.itemsize)
            with code.when(converts), code.loop(count) as at:
                Memory(target, after)[at] = Memory(source, before)[at].to(after)
    code.invoke("fill_slot", stream, address, tensor, owner, item_size, length)
    return code.finish()


def _reserve_block(isa: Isa) -> Function:
    """`reserve_block(stream, bytes)` sees that the stream has such a block, with no cache in it."""
    code = Code(isa, 2)
    stream, total = Memory(code.parameters[0]), code.parameters[1]
    earlier = SharedMemory(stream[StreamWord.BLOCK])
    with code.when(earlier.address > 0):
        length, is_free = earlier[_BLOCK_BYTES], earlier[_REFERENCES].equals(1)
        return_if(code, is_free & (total <= length) & (length // _MOST_OVERSIZE <= total), 0)
    new = Memory(code.result_of("allocate", stream[StreamWord.HOST], total))
    _fail_if(new.address.equals(0), stream, StreamError.NO_MEMORY, total)
    new[_REFERENCES], new[_BLOCK_BYTES], new[_PREFAULTED_BYTES] = 1, total, plan.ALIGNMENT
    stream[StreamWord.BLOCK] = new.address
    code.invoke("drop_reference", stream.address, earlier.address)
    return code.finish(0)


def _pack_caches(isa: Isa) -> Function:
    """`pack_caches(stream, positions)` moves the caches to a block that no other stream has."""
    code = Code(isa, 2)
    stream, positions = Memory(code.parameters[0]), code.parameters[1]
    capacity = ((positions + (_CAPACITY_STEP - 1)) // _CAPACITY_STEP | 1) * _CAPACITY_STEP

    def places() -> Iterator[tuple[View, Memory, Value, Value, Value]]:
        """Yields each cache with its new shape, and where its tensor and its data start."""
        end.set(plan.ALIGNMENT)
        for state, slot in _states(stream):
            with code.when(state["packed_item_size"] > 0):
                rank, shape = state.count("first_shape"), _new_shape(stream, state, slot, capacity)
                length = code.result_of("tensor_bytes", state["packed_item_size"], rank, shape)
                data = end.get() + _aligned((rank + TENSOR_WORDS) * 8)
                yield state, slot, shape, end.get(), data
                end.set(_aligned(data + length).min(plan.LARGEST_SIZE))

    end = code.variable(0)
    for _ in places():
        pass
    _try(code, "reserve_block", stream.address, end.get())

    block = stream[StreamWord.BLOCK]
    for state, slot, shape, start, data in places():
        tensor, rank = Memory(block + start), state.count("first_shape")
        tensor[TENSOR_DATA], tensor[TENSOR_SHAPE] = block + data, tensor.at(TENSOR_WORDS).address
        tensor.at(TENSOR_WORDS).copy_from(Memory(shape), rank)
        new_place = tensor.address, block, state["packed_item_size"]
        code.invoke("move_cache", stream.address, slot.address, rank, state["axis"], *new_place)
    stream[StreamWord.CAPACITY] = capacity
    return code.finish(0)


def _unpack_caches(isa: Isa) -> Function:
    """`unpack_caches(stream, in place)` gives each cache a tensor of just its length.

    For a step in place, it leaves those that are packed.
    """
    code = Code(isa, 2)
    stream, in_place = Memory(code.parameters[0]), code.parameters[1] > 0
    stream[StreamWord.CAPACITY] = in_place.select(stream[StreamWord.CAPACITY], 0)
    for state, slot in _states(stream):
        old, axis, length = slot[Slot.TENSOR], state["axis"], slot[Slot.LENGTH]
        stays = in_place & (state["packed_item_size"] > 0)
        with code.when((axis >= 0) & (old > 0) & ~stays):
            is_plain = old.equals(slot[Slot.OWNER]) & _shape(old)[axis].equals(length)
            with code.when(~is_plain):
                tensor = _new_tensor(stream, state, _new_shape(stream, state, slot, length))
                rank, new_place = state.count("first_shape"), (tensor, tensor, state["item_size"])
                code.invoke("move_cache", stream.address, slot.address, rank, axis, *new_place)
    return code.finish(0)
