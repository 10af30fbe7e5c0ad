"""What a host and the runtime in an image agree on. Everything is an int64 word.

The runtime's functions, which `compiler/runtime/` emits:

    allocate(host, bytes) -> address      Aligned. 0 if there is no memory, here and below.
    release(host, address)                The same as FREE of the word before the address.
    new_tensor(host, item size, rank, shape) -> tensor     One allocation, with room for the data.
    open_model(host, header, weights, kernels) -> model
    close_model(model)                    Frees its frames. No run may be in progress.
    start(model, request) -> frame
    walk(frames, count, threads, budget)  Until a frame's STATUS changes, or the budget is spent.
    count_memory(frame, bytes) -> 1 or 0  For memory of the host's. 0 sets the status OVER_LIMIT.
    take_output(frame, number) -> tensor  The host now owns this output.
    finish(frame)                         Frees the other outputs, and keeps the frame for reuse.
    run(model, request) -> frame          `start`, `walk`, and `finish` if the status is DONE.
                                          It then gives 0, and -1 if there is no frame.
    stop_workers(host, are_alive)         After a fork they are not. Later walks start new ones.
"""

import enum


class Host(enum.IntEnum):
    """The words that a host fills in. The rest of its HOST_WORDS start as 0, and hold the pool."""

    ALLOCATE = 0  # (bytes) -> address, as malloc
    FREE = 1  # (address)
    ADVISE = 2  # (address, bytes, advice), as Linux's madvise. It may be 0.
    START_THREAD = 3  # (function, argument) -> thread, or -1
    JOIN_THREAD = 4  # (thread). It may be 0, if workers are stopped only after a fork.
    NEW_LOCK = 5  # () -> a lock that is free, or 0
    FREE_LOCK = 6  # (lock). It may be 0.
    SLEEP = 7  # (lock, 1): take the lock, when it is free
    WAKE = 8  # (lock): free it, from any thread
    YIELD = 9  # ()
    MEMORY = 10  # How many bytes the machine has.


MOST_THREADS = 256
POOL = 16  # Where the pool's words start.
HOST_WORDS = POOL + 8 + MOST_THREADS

# A tensor is laid out as the start of a NumPy array. So Python hands one over by its `id`, which is
# several times quicker than asking for its address.
TENSOR_DATA = object.__basicsize__ // 8
TENSOR_SHAPE = TENSOR_DATA + 2  # The address of its sizes.
TENSOR_WORDS = TENSOR_SHAPE + 1  # In one that the runtime made, the sizes follow.


class RequestWord(enum.IntEnum):
    """The start of a request. A word for each input follows, and then one for each output.

    An input's word is its tensor, or 0 for its default. An output's is 0 for the runtime to
    allocate it, or ASK for the host to. It can also be a tensor of the right rank, which is used if
    its sizes turn out to be right, and else counts as ASK.
    """

    ENTRY_POINT = 0
    THREADS = 1  # These two are for `run`.
    BUDGET = 2  # In cycles of work.
    MEMORY_LIMIT = 3
    STOPS_AT_PLACES = 4


ASK = 1


class Status(enum.IntEnum):
    """A frame's STATUS. The host serves the three that follow RUNNING, and then walks again."""

    RUNNING = 0
    OUTPUTS = 1  # Give a tensor to each output of this instruction whose register is ASK.
    HOST_CALL = 2  # DETAIL is its number.
    PLACE = 3  # The host may choose where a tensor lies, to debug.
    DONE = 4
    FAILED = 5  # The header's failures say why.
    OVER_LIMIT = 6  # DETAIL is how many bytes the run needs so far.
    NO_MEMORY = 7  # DETAIL is how many bytes could not be allocated.


# Between runs, a frame keeps a small arena always, a large one while needed, and a huge one never.
LARGE_ARENA = 16 << 20
HUGE_ARENA = 1 << 30  # Or a sixteenth of the machine's memory, if that is less.
RUNS_BETWEEN_TRIMS = 50
