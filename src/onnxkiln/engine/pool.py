"""The process's worker threads.

Workers run native code from start to end, and sleep on CPython's own locks, which need no GIL and
are the same on every system.
"""

import ctypes
import threading

from onnxkiln.base.system import after_fork, c_function, keep_for_ever
from onnxkiln.engine import plan
from onnxkiln.engine.memory import Block, Executable, Linked

_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_Walk = ctypes.CFUNCTYPE(None, *[_WORD] * 7)

_new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _POINTER, _POINTER)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class Pool:
    def __init__(self, walker: Linked) -> None:
        self._code = Executable(walker)
        self.walk = _Walk(self._code.addresses["walk"])
        self.reset()
        keep_for_ever(self)  # Workers outlive the interpreter.

    def reset(self) -> None:
        self.threads = 1
        self._growing = threading.Lock()
        self._blocks = [Block(8 * (plan.LINE + plan.MOST_THREADS * plan.WORKER_WORDS), huge=False)]
        self.address, self._words = self._blocks[0].address, self._blocks[0].words()
        self._words[plan.POOL_SLEEP] = c_function("PyThread_acquire_lock")
        self._words[plan.POOL_WAKE] = c_function("PyThread_release_lock")
        self._words[plan.POOL_YIELD] = c_function("sched_yield")

    def grow(self, threads: int) -> None:
        """Have enough workers for a run on `threads` threads, or as many as the system allows."""
        with self._growing:
            while self.threads < min(threads, plan.MOST_THREADS):
                worker = plan.LINE + (self.threads - 1) * plan.WORKER_WORDS
                self._blocks.append(Block(plan.SCRATCH_BYTES))
                self._words[worker + plan.WORKER_SCRATCH] = self._blocks[-1].address
                self._words[worker + plan.WORKER_POOL] = self.address
                self._words[worker + plan.WORKER_LOCK] = lock = _new_lock()
                _acquire(lock, 1)
                if _start_thread(self._code.addresses["work"], self.address + 8 * worker) == -1:
                    self._blocks.pop()
                    return
                self._words[plan.POOL_SIZE] = self.threads
                self.threads += 1


_pools: list[Pool] = []


def shared_pool(walker: Linked) -> Pool:
    """The one pool. Every model that this release can open carries an equivalent walker."""
    if not _pools:
        _pools.append(Pool(walker))
    return _pools[0]


def _forget_workers() -> None:
    for pool in _pools:
        pool.reset()


after_fork(_forget_workers)
