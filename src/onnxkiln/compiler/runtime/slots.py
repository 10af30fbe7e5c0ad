"""How the runtime's functions for streams reach a stream's layout, its slots and their tensors."""

from collections.abc import Iterator

from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.runtime.builder import View, return_if
from onnxkiln.engine.abi import TENSOR_SHAPE
from onnxkiln.engine.header import StreamLayout
from onnxkiln.engine.stream_layout import SLOTS, Slot, StreamError, StreamWord

# The start of an allocation that slots refer to. Only a block has the second word.
REFERENCES, BLOCK_BYTES = 0, 1


def layout_of(stream: Memory) -> View:
    return View(stream[StreamWord.HEADER], StreamLayout, stream[StreamWord.LAYOUT])


def states(stream: Memory) -> Iterator[tuple[View, Memory]]:
    """Yields the body of a loop over each state's record and its slot."""
    for number, state in layout_of(stream).items("states"):
        yield state, stream.at(SLOTS + number * len(Slot))


def shape_of(tensor: Value) -> Memory:
    return Memory(Memory(tensor)[TENSOR_SHAPE])


def fail_if(condition: Value, stream: Memory, error: StreamError, detail: Number) -> None:
    with condition.code.when(condition):
        stream[StreamWord.DETAIL] = detail
        condition.code.leave(error)


def call_or_fail(code: Code, function: str, *arguments: Number) -> None:
    """Call a function, and return its error if it gives one."""
    result = code.result_of(function, *arguments)
    return_if(code, result < 0, result)


def new_tensor(stream: Memory, state: View, shape: Value, item_size: Value | None = None) -> Value:
    """A tensor that nothing refers to yet. By default it is of the model's own type."""
    item_size = state["item_size"] if item_size is None else item_size
    code, described = shape.code, (item_size, state.count("first_shape"), shape)
    tensor = code.result_of("new_tensor", stream[StreamWord.HOST], *described)
    length = code.result_of("tensor_bytes", *described)
    fail_if(tensor.equals(0), stream, StreamError.NO_MEMORY, length)
    Memory(tensor)[REFERENCES] = 0
    return tensor


def is_bounded(stream: Memory, state: View) -> Value:
    """Whether the model's own tensor for this cache holds only its sliding window."""
    return (state["has_window"] > 0) & (layout_of(stream)["total"] > 0)
