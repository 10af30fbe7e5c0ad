"""Python as a host of the runtime: it lends C's memory and CPython's threads.

The runtime calls these functions directly, and none of them needs the GIL. Every image that this
release can open carries an equivalent runtime, so the process loads the first one, and has one pool
of workers.
"""

import ctypes
import sys
from collections.abc import Callable

from onnxkiln.base.system import after_fork, c_function, keep_for_ever, total_memory
from onnxkiln.engine.abi import HOST_WORDS, Host
from onnxkiln.engine.header import Linked
from onnxkiln.engine.memory import Executable
from onnxkiln.engine.plan import LARGEST_SIZE

MACHINE_BYTES = total_memory() or LARGEST_SIZE

_HOST_FUNCTIONS = {
    Host.ALLOCATE: "malloc",
    Host.FREE: "free",
    Host.START_THREAD: "PyThread_start_new_thread",
    Host.NEW_LOCK: "PyThread_allocate_lock",
    Host.SLEEP: "PyThread_acquire_lock",
    Host.WAKE: "PyThread_release_lock",
    Host.YIELD: "sched_yield",
} | ({Host.ADVISE: "madvise"} if sys.platform == "linux" else {})

# ctypes keeps a type for each length of array for ever, so all get this length.
_Endless = ctypes.c_int64 * 2**57
Words = ctypes.Array[ctypes.c_int64]


def words_at(address: int) -> Words:
    return _Endless.from_address(address)


class Runtime:
    """The functions that `abi.py` lists. One that takes a request takes it as bytes."""

    def __init__(self, linked: Linked) -> None:
        self._code, self._exports = Executable(linked), linked.exports
        self.host_words = (ctypes.c_int64 * HOST_WORDS)()
        self.host = ctypes.addressof(self.host_words)
        for word, name in _HOST_FUNCTIONS.items():
            self.host_words[word] = c_function(name)
        self.host_words[Host.MEMORY] = MACHINE_BYTES

        self.open_model = self.function("open_model", 4)
        self.close_model = self.function("close_model", 1)
        self.start = self.function("start", 2)
        self.walk = self.function("walk", 4)
        self.count_memory = self.function("count_memory", 2)
        self.finish = self.function("finish", 1)
        self.run = self.function("run", 2)
        stop_workers = self.function("stop_workers", 2)
        after_fork(lambda: stop_workers(self.host, False))
        keep_for_ever(self)  # Workers outlive the interpreter.

    def function(
        self, name: str, parameters: int, *, holds_gil: bool = False
    ) -> Callable[..., int]:
        prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
        kind = prototype(ctypes.c_int64, *[ctypes.c_void_p] * parameters)
        return kind(self._code.start + self._exports[name])


_runtimes: list[Runtime] = []


def shared_runtime(linked: Linked) -> Runtime:
    if not _runtimes:
        _runtimes.append(Runtime(linked))
    return _runtimes[0]
