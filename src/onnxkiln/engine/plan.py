"""The plan's instructions, and the memory that Python and native code both know the layout of.

A plan is a table of instructions for a small machine. Its registers are the int64 words of a
*frame*, one frame for each run. Native code walks the table, and suspends a frame at any
instruction that needs the host, which is the program that opened the model.
"""

import enum

# An instruction is this many int32: an `Op` and its operands, which name registers unless noted.
WORDS = 6


class Op(enum.IntEnum):
    ADD = 0  # result, a, b; suspends on overflow
    MULTIPLY = 1  # result, a, b; suspends on overflow
    FLOOR = 2  # result, a, b: `a // max(b, 1)`
    MIN = 3  # result, a, b
    MAX = 4  # result, a, b
    CHOOSE = 5  # result, test, a, b: `a if test > 0 else b`
    MOVE = 6  # result, a
    LOAD = 7  # result, address, a number of bytes to add
    PLACE = 8  # result, base, offset, length: where a tensor lies
    COPY = 9  # destination, source, length
    JUMP = 10  # test, the number of the instruction to go to unless the test is positive
    GUARD = 11  # test; suspends unless it is positive
    RESERVE = 12  # length, base, capacity, the number 1 to keep the contents; suspends to grow
    HOST_CALL = 13  # the number of a host call; always suspends
    # Kernel, the position of its argument list, units, cost, and a number of weight panels, which
    # is negated if one call of the kernel can serve several frames.
    CALL = 14


# The first registers of every frame.
COUNTER = 0  # The number of the next instruction.
SUSPENDED = 1
FAULT = 2  # Which of its index checks a kernel failed, from 1; then the index and the axis's size.
FAULT_INDEX = 3
FAULT_SIZE = 4
WEIGHTS = 5
ALONE = 6  # The frame's own address and a spare word: the list of frames for a walk of one.
FIRST_FREE = 8

# Sizes read from tensors are clamped to this, so that arithmetic on INT64_MAX cannot overflow.
LARGEST_SIZE = 2**61

# Arrays are handed over by their `id`, which is several times quicker than asking for an address.
# NumPy's ABI puts the data, the rank and the address of the sizes right after the object header.
ARRAY_ADDRESS = object.__basicsize__
ARRAY_SIZES = ARRAY_ADDRESS + 16

# Below this many cycles, handing a step to other threads takes longer than doing it.
WORTH_THREADS = 12_000

ALIGNMENT = 64
# Every thread that runs kernels has this much memory of its own.
SCRATCH_BYTES = 1 << 20

# The thread pool, in words. It starts with its size, three functions, and a flag that ends it.
POOL_SIZE, POOL_SLEEP, POOL_WAKE, POOL_YIELD, POOL_STOP = range(5)
MOST_THREADS = 256
LINE = 8  # Words in a cache line.
# Then come the workers, each a line of its own and a work queue that a run can borrow.
WORKER_QUEUE, WORKER_RANK, WORKER_ASLEEP, WORKER_LOCK, WORKER_SCRATCH, WORKER_POOL = range(6)
WORKER_WORDS = LINE * (4 + MOST_THREADS)
