"""The plan's instructions, and the layout of a frame.

A plan is a table of instructions for a small machine. Its registers are the int64 words of a
*frame*, one frame for each run. The runtime walks the table, and suspends a frame at any
instruction that needs the host, which is the program that opened the model: see `abi.py`.
"""

import enum

# An instruction is this many int32: an `Opcode` and its operands, registers unless noted.
WORDS = 6


class Opcode(enum.IntEnum):
    ADD = 0  # result, a, b; fails on overflow
    MULTIPLY = 1  # result, a, b; fails on overflow
    FLOOR = 2  # result, a, b: `a // max(b, 1)`
    MIN = 3  # result, a, b
    MAX = 4  # result, a, b
    CHOOSE = 5  # result, test, a, b: `a if test > 0 else b`
    MOVE = 6  # result, a
    LOAD = 7  # result, address, a number of bytes to add
    PLACE = 8  # result, base, offset, length: where a tensor lies
    COPY = 9  # destination, source, length
    JUMP = 10  # test, the number of the instruction to go to unless the test is positive
    GUARD = 11  # test; fails unless it is positive
    RESERVE = 12  # length, the first register of a block, the number 1 to keep its contents
    HOST_CALL = 13  # the number of a host call; always suspends
    # Kernel, the position of its argument list, units, cost, and a number of weight panels, which
    # is negated if one call of the kernel can serve several frames.
    CALL = 14
    OUTPUTS = 15  # Makes the outputs that name this instruction.
    END = 16


# The first registers of every frame.
COUNTER = 0  # The number of the next instruction.
STATUS = 1
FAULT = 2  # Which of its index checks a kernel failed, from 1; then the index and the axis's size.
FAULT_INDEX = 3
FAULT_SIZE = 4
WEIGHTS = 5
ALONE = 6  # The frame's own address and a spare word: the list of frames for a walk of one.
DETAIL = 8  # More about the status.
FIRST_PRIVATE = 9  # From here on, they are the runtime's own.
FIRST_FREE = 24

# The registers of a block of the arena: its address, its length, how much of it this run needs,
# and the last run that needed over a quarter of it.
BLOCK_START, BLOCK_LENGTH, BLOCK_NEEDED, BLOCK_LAST_USE = range(4)
BLOCK_WORDS = 4

# Sizes read from tensors are clamped to this, so that arithmetic on INT64_MAX cannot overflow.
LARGEST_SIZE = 2**61

# Below this many cycles, handing a step to other threads takes longer than doing it.
WORTH_THREADS = 12_000

ALIGNMENT = 64
# Every thread that runs kernels has this much memory of its own.
SCRATCH_BYTES = 1 << 20
# The word at this offset in it is 0 when a thread starts on a step. A kernel may set it, to tell
# its next call that the scratch memory still holds what this call left there.
SCRATCH_KEPT = SCRATCH_BYTES - 128
