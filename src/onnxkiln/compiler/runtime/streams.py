"""The state of a stream: the tensors that one step gives and the next one takes.

Only `commit_step` changes what the state is. `begin_step` may move it, and a step writes only past
a KV cache's length, so a step that fails leaves the state as it was.

`kv_caches.py` places the KV caches. Nothing writes to any other tensor, so streams share those and
count their references. `engine/stream_layout.py` lists the functions that hosts call.
"""

from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory, SharedMemory
from onnxkiln.compiler.llvm.values import Value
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
from onnxkiln.compiler.tensor.expr import INT64, UINT8
from onnxkiln.engine.abi import TENSOR_DATA, TENSOR_SHAPE, TENSOR_WORDS
from onnxkiln.engine.header import StreamLayout
from onnxkiln.engine.stream_layout import SLOTS, CacheWord, Slot, StreamError, StreamWord


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [
        ("open_stream", _open_stream(isa)),
        ("close_stream", _close_stream(isa)),
        ("reset_stream", _reset_stream(isa)),
        ("stream_length", _stream_length(isa)),
        ("earliest_length", _earliest_length(isa)),
        ("stream_bytes", _stream_bytes(isa)),
        ("rewind_stream", _rewind_stream(isa)),
        ("share_stream", _share_stream(isa)),
        ("copy_stream", _copy_stream(isa)),
        ("begin_step", _begin_step(isa)),
        ("commit_step", _commit_step(isa)),
        ("drop_reference", _drop_reference(isa)),
        ("fill_slot", _fill_slot(isa)),
        ("first_state", _first_state(isa)),
    ]


def _size(axis_size: View, inputs: Memory) -> Value:
    code = inputs.address.code
    size = code.variable(axis_size["number"])
    with code.when(axis_size["input"] >= 0):
        size.set(shape_of(inputs[axis_size["input"]])[axis_size["number"]])
    return size.get()


def _adopt(stream: Memory, state: View, slot: Memory, tensor: Value, total: Value) -> None:
    """Put a whole tensor of the model's own type in a slot. `total` is for a bounded cache."""
    code, window = tensor.code, layout_of(stream)["window"]
    length, first = code.variable(0), code.variable(0)
    with code.when(state["axis"] >= 0):
        length.set(shape_of(tensor)[state["axis"]])
    with code.when(is_bounded(stream, state)):
        # Where a larger tensor than the window has its positions is up to the model.
        first.set(length.get().equals(window).select((total - window).max(0), total))
        length.set(total)
    Memory(tensor)[CacheWord.FIRST] = Memory(tensor)[CacheWord.ORIGIN] = first.get()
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
    stream[StreamWord.MAX_REWIND] = layout["total"].equals(0).to(INT64) * LONGEST_AXIS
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
    for _, slot in states(stream):
        code.invoke("fill_slot", stream.address, slot.address, *[0] * len(Slot))
    return code.finish()


def _stream_length(isa: Isa) -> Function:
    code = Code(isa, 1)
    stream, length = Memory(code.parameters[0]), code.variable(0)
    for _, slot in states(stream):
        length.set(length.get().max(slot[Slot.LENGTH]))
    return code.finish(length.get() * stream[StreamWord.IS_STARTED])


def _earliest_length(isa: Isa) -> Function:
    code = Code(isa, 1)
    stream, first = Memory(code.parameters[0]), code.variable(0)
    for _, slot in states(stream):
        with code.when(slot[Slot.TENSOR] > 0):
            first.set(first.get().max(Memory(slot[Slot.TENSOR])[CacheWord.FIRST]))
    earliest = (first.get() > 0).select(first.get() + layout_of(stream)["window"], 0)
    return code.finish(earliest.min(code.result_of("stream_length", stream.address)))


def _stream_bytes(isa: Isa) -> Function:
    code = Code(isa, 1)
    stream = Memory(code.parameters[0])
    total, block = code.variable(0), code.variable(stream[StreamWord.BLOCK])
    for state, slot in states(stream):
        tensor, owner = slot[Slot.TENSOR], slot[Slot.OWNER]
        block.set(owner.equals(tensor).select(block.get(), owner))
        with code.when((tensor > 0) & owner.equals(tensor)):
            described = slot[Slot.ITEM_SIZE], state.count("first_shape"), shape_of(tensor).address
            total.set(total.get() + code.result_of("tensor_bytes", *described))
    coming = stream[StreamWord.BLOCK]  # Another block, if `prefault_stream` has reserved one.
    for each in (block.get(), coming.equals(block.get()).select(0, coming)):
        with code.when(each > 0):
            total.set(total.get() + Memory(each)[BLOCK_BYTES])
    return code.finish(total.get())


def _rewind_stream(isa: Isa) -> Function:
    code = Code(isa, 2)
    stream, count = Memory(code.parameters[0]), code.parameters[1]
    is_irreversible = layout_of(stream).count("irreversible") > 0
    fail_if(is_irreversible & ~count.equals(0), stream, StreamError.IRREVERSIBLE, 0)
    length = code.result_of("stream_length", stream.address)
    fail_if((count < 0) | (count > length), stream, StreamError.TOO_FAR, length)
    most = length - code.result_of("earliest_length", stream.address)
    fail_if(count > most, stream, StreamError.EVICTED, most)
    for _, slot in states(stream):
        slot[Slot.LENGTH] = (slot[Slot.LENGTH] - count).max(0)
    return code.finish(0)


def _share_stream(isa: Isa) -> Function:
    code = Code(isa, 2)
    target, source = map(Memory, code.parameters)
    for _, slot in states(source):
        place = slot.address - source.address + target.address
        code.invoke("fill_slot", target.address, place, *(slot[word] for word in Slot))
    for word in (StreamWord.IS_STARTED, StreamWord.CAPACITY, StreamWord.MAX_REWIND):
        target[word] = source[word]
    return code.finish()


def _copy_stream(isa: Isa) -> Function:
    code = Code(isa, 4)
    address, source, count, room = code.parameters
    target = Memory(address)
    code.invoke("share_stream", address, source)
    target[StreamWord.APPENDED] = 0
    result = code.variable(code.result_of("rewind_stream", address, count))
    capacity, length = target[StreamWord.CAPACITY], code.result_of("stream_length", address)
    with code.when(result.get().equals(0) & (capacity > 0)):
        wanted = (room > 0).select(room.max(length), capacity)
        result.set(code.result_of("pack_caches", address, wanted))
    with code.when(result.get() < 0):
        code.invoke("reset_stream", address)
    return code.finish(result.get())


def _begin_step(isa: Isa) -> Function:
    code = Code(isa, 5)
    address, words, may_append, rows, room = code.parameters
    stream, inputs = Memory(address), Memory(words)
    layout = layout_of(stream)
    with code.when(layout["growth"] > 0):
        stream[StreamWord.APPENDED] = _size(layout.record("growth"), inputs)
    with code.when(layout["total"] > 0):
        stream[StreamWord.TOTAL] = _size(layout.record("total"), inputs)
    with code.when(stream[StreamWord.IS_STARTED].equals(0)):
        call_or_fail(code, "first_state", address, words)

    length, in_place = code.variable(0), code.variable((may_append > 0) & (layout["growth"] > 0))
    for state, slot in states(stream):
        is_given = (inputs[state["input"]] > 0) & (stream[StreamWord.IS_STARTED] > 0)
        fail_if(is_given, stream, StreamError.STATE_GIVEN, state["input"])
        length.set(length.get().max(slot[Slot.LENGTH]))
    for state, slot in states(stream):
        is_whole = (slot[Slot.TENSOR] > 0) & slot[Slot.LENGTH].equals(length.get())
        in_place.set(in_place.get() & (is_whole | state["packed_item_size"].equals(0)))
        with code.when(is_bounded(stream, state) & slot[Slot.TENSOR].equals(slot[Slot.OWNER])):
            rows_given = shape_of(slot[Slot.TENSOR])[state["axis"]]
            in_place.set(in_place.get() & rows_given.equals(layout["window"]))
    needed = length.get() + stream[StreamWord.APPENDED]
    in_place.set(in_place.get() & (needed <= LONGEST_AXIS // 4))
    with code.when(in_place.get()):
        call_or_fail(code, "make_room", address, needed, room)
    with code.when(~in_place.get() & layout["total"].equals(0)):
        fail_if(code.result_of("earliest_length", address) > 0, stream, StreamError.EVICTED, 0)
    call_or_fail(code, "unpack_caches", address, in_place.get().to(INT64))
    call_or_fail(code, "convert_halved", address, in_place.get().to(INT64))

    sizes = stream.at(len(StreamWord))  # The input `base.state.SIZES`.
    sizes[TENSOR_SHAPE] = sizes.at(TENSOR_WORDS).address
    sizes[TENSOR_WORDS], sizes[TENSOR_WORDS + 1] = length.get(), rows
    for state, slot in states(stream):
        inputs[state["input"]] = slot[Slot.TENSOR]
        with code.when(state["has_window"] > 0):
            sizes[TENSOR_WORDS + 2] = Memory(slot[Slot.TENSOR])[CacheWord.ORIGIN]
    with code.when(in_place.get()):
        inputs[layout["input_count"]] = sizes.address
    return code.finish(in_place.get().to(INT64))


def _commit_step(isa: Isa) -> Function:
    code = Code(isa, 2)
    stream, frame = Memory(code.parameters[0]), code.parameters[1]
    for state, slot in states(stream):
        is_packed = (stream[StreamWord.CAPACITY] > 0) & (state["packed_item_size"] > 0)
        with code.when(is_packed):
            slot[Slot.LENGTH] = slot[Slot.LENGTH] + stream[StreamWord.APPENDED]
        with code.when(~is_packed):
            tensor = code.result_of("take_output", frame, state["output"])
            described = 1, state.count("first_shape"), shape_of(tensor).address
            is_empty = code.result_of("tensor_bytes", *described).equals(0)
            for is_kept in code.cases(is_empty & (state["has_placeholder"] > 0), (True, False)):
                if is_kept:
                    code.invoke("release", stream[StreamWord.HOST], tensor)
                else:
                    Memory(tensor)[REFERENCES] = 0
                    _adopt(stream, state, slot, tensor, stream[StreamWord.TOTAL])
    stream[StreamWord.IS_STARTED] = 1
    return code.finish()


def _drop_reference(isa: Isa) -> Function:
    """`drop_reference(stream, allocation)` frees the allocation if that was the last one."""
    code = Code(isa, 2)
    stream, owner = code.parameters
    with code.when(owner > 0), code.when(SharedMemory(owner).add(REFERENCES, -1).equals(1)):
        code.invoke("release", Memory(stream)[StreamWord.HOST], owner)
    return code.finish()


def _fill_slot(isa: Isa) -> Function:
    """`fill_slot(stream, slot, *words)` takes a value for each word of `Slot`."""
    code = Code(isa, 2 + len(Slot))
    stream, address, *words = code.parameters
    slot = Memory(address)
    with code.when(words[Slot.OWNER] > 0):
        SharedMemory(words[Slot.OWNER]).add(REFERENCES, 1)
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
    for state, slot in states(stream):
        given, shape = inputs[state["input"]], Memory(stream[StreamWord.SPARE])
        with code.when((given > 0) | state["has_default"].equals(0)):
            for axis, axis_size in state.items("first_shape"):
                for is_given in code.cases(given > 0, (True, False)):
                    shape[axis] = shape_of(given)[axis] if is_given else _size(axis_size, inputs)
            tensor = new_tensor(stream, state, shape.address)
            described = state["item_size"], state.count("first_shape"), shape.address
            length = code.result_of("tensor_bytes", *described)
            data = Memory(Memory(tensor)[TENSOR_DATA], UINT8)
            for is_given in code.cases(given > 0, (True, False)):
                if is_given:
                    data.copy_from(Memory(Memory(given)[TENSOR_DATA], UINT8), length)
                else:
                    data.clear(length)
            past = (stream[StreamWord.TOTAL] - stream[StreamWord.APPENDED]).max(0)
            _adopt(stream, state, slot, tensor, past)
    return code.finish(0)
