"""The runtime's memory: allocations, tensors, the blocks of an arena, and a run's limit.

All of it comes from the host's ALLOCATE. A frame keeps its blocks from one run to the next.
"""

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory, SharedMemory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.runtime.builder import (
    HEADER,
    HOST,
    KEPT_BYTES,
    MEMORY_LIMIT,
    MODEL,
    MODEL_RUNS,
    NEEDED_BYTES,
    View,
    return_if,
)
from onnxkiln.compiler.tensor.expr import UINT8
from onnxkiln.engine import abi, plan
from onnxkiln.engine.abi import Host, Status
from onnxkiln.engine.plan import BLOCK_LAST_USE, BLOCK_LENGTH, BLOCK_NEEDED, BLOCK_START

_HUGE_PAGE = 2 << 20
_MADV_DONTNEED, _MADV_HUGEPAGE = 4, 14
_TOO_LARGE = 2 * plan.LARGEST_SIZE


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [
        ("allocate", _allocate(isa)),
        ("release", _release(isa)),
        ("tensor_bytes", _tensor_bytes(isa)),
        ("new_tensor", _new_tensor(isa)),
        ("count_memory", _count_memory(isa)),
        ("reserve", _reserve(isa)),
        ("free_block", _free_block(isa)),
        ("free_blocks", _free_blocks(isa)),
    ]


def _rounded_up(length: Value, alignment: Number) -> Value:
    return (length + alignment - 1) & -alignment


def _allocate(isa: Isa) -> Function:
    code = Code(isa, 2)
    host, length = Memory(code.parameters[0]), code.parameters[1]
    return_if(code, length > plan.LARGEST_SIZE, 0)
    # Kernels stride through tensors, and huge pages spare them most misses of the TLB.
    is_huge = (length >= _HUGE_PAGE) & (host[Host.ADVISE] > 0)
    alignment = is_huge.select(_HUGE_PAGE, plan.ALIGNMENT)
    length = _rounded_up(length, alignment)
    given = code.result_of(host[Host.ALLOCATE], length + alignment)
    return_if(code, given.equals(0), 0)
    address = _rounded_up(given + 1, alignment)
    Memory(address)[-1] = given
    with code.when(is_huge):
        code.invoke(host[Host.ADVISE], address, length, _MADV_HUGEPAGE)
    return code.finish(address)


def _release(isa: Isa) -> Function:
    code = Code(isa, 2)
    host, address = code.parameters
    with code.when(address > 0):
        code.invoke(Memory(host)[Host.FREE], Memory(address)[-1])
    return code.finish()


def _tensor_bytes(isa: Isa) -> Function:
    """`tensor_bytes(item size, rank, shape)` stops growing at more than any machine holds."""
    code = Code(isa, 3)
    item_size, rank, shape = code.parameters
    total = code.variable(item_size)
    with code.loop(rank) as axis:
        product, overflowed = total.get().checked("mul", Memory(shape)[axis])
        total.set(overflowed.select(_TOO_LARGE, product.min(_TOO_LARGE)))
    return code.finish(total.get())


def _new_tensor(isa: Isa) -> Function:
    code = Code(isa, 4)
    host, item_size, rank, shape = code.parameters
    front = _rounded_up((rank + abi.TENSOR_WORDS) * 8, plan.ALIGNMENT)
    length = code.result_of("tensor_bytes", item_size, rank, shape)
    tensor = Memory(code.result_of("allocate", host, front + length))
    return_if(code, tensor.address.equals(0), 0)
    sizes = tensor.at(abi.TENSOR_WORDS)
    tensor[abi.TENSOR_DATA], tensor[abi.TENSOR_SHAPE] = tensor.address + front, sizes.address
    with code.loop(rank) as axis:
        sizes[axis] = Memory(shape)[axis]
    return code.finish(tensor.address)


def _count_memory(isa: Isa) -> Function:
    """The system may promise more memory than it has, and end the process when that is used."""
    code = Code(isa, 2)
    frame, length = Memory(code.parameters[0]), code.parameters[1]
    frame[NEEDED_BYTES] = total = frame[NEEDED_BYTES] + length.min(_TOO_LARGE)
    return_if(code, total <= frame[MEMORY_LIMIT], 1)
    frame[plan.STATUS], frame[plan.DETAIL] = Status.OVER_LIMIT, total
    return code.finish(0)


def _reserve(isa: Isa) -> Function:
    """`reserve(frame, block, bytes, keep)` gives 1, or else sets the frame's status."""
    code = Code(isa, 4)
    address, number, needed, keep = code.parameters
    frame = Memory(address)
    block = frame.at(number)
    is_allowed = code.result_of("count_memory", address, needed - block[BLOCK_NEEDED])
    return_if(code, is_allowed.equals(0), 0)
    block[BLOCK_NEEDED], length = needed, block[BLOCK_LENGTH]
    with code.when(needed > length // 4):
        block[BLOCK_LAST_USE] = SharedMemory(frame[MODEL])[MODEL_RUNS]
    return_if(code, needed <= length, 1)

    # Grow geometrically, so that inputs which get longer with every run rarely reallocate.
    roomy = needed.max((length * 2).min(frame[MEMORY_LIMIT] // 4))
    with code.when(keep.equals(0)):
        code.invoke("free_block", address, number)
    start = code.result_of("allocate", frame[HOST], roomy)
    with code.when(start.equals(0)):
        frame[plan.STATUS], frame[plan.DETAIL] = Status.NO_MEMORY, needed
        code.leave(0)
    with code.when(block[BLOCK_LENGTH] > 0):
        Memory(start, UINT8).copy_from(Memory(block[BLOCK_START], UINT8), length)
        code.invoke("free_block", address, number)
    block[BLOCK_START], block[BLOCK_LENGTH] = start, roomy
    frame[KEPT_BYTES] = frame[KEPT_BYTES] + roomy
    return code.finish(1)


def _free_block(isa: Isa) -> Function:
    """`free_block(frame, block)`"""
    code = Code(isa, 2)
    frame = Memory(code.parameters[0])
    block, advise = frame.at(code.parameters[1]), Memory(frame[HOST])[Host.ADVISE]
    start, length = block[BLOCK_START], block[BLOCK_LENGTH]
    with code.when((length >= _HUGE_PAGE) & (advise > 0)):  # The C heap might keep its pages.
        code.invoke(advise, start, _rounded_up(length, _HUGE_PAGE), _MADV_DONTNEED)
    code.invoke("release", frame[HOST], start)
    frame[KEPT_BYTES] = frame[KEPT_BYTES] - length
    block[BLOCK_START] = block[BLOCK_LENGTH] = 0
    return code.finish()


def _free_blocks(isa: Isa) -> Function:
    """`free_blocks(frame, run)` frees those that have been far too large since that run."""
    code = Code(isa, 2)
    frame, run = Memory(code.parameters[0]), code.parameters[1]
    for block in View.of_header(frame[HEADER]).numbers("blocks"):
        with code.when(frame[block + BLOCK_LAST_USE] < run):
            code.invoke("free_block", frame.address, block)
    return code.finish()
