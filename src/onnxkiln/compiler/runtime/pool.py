"""The thread pool: work stealing over a team of threads.

A run recruits the free workers into a team, and publishes each kernel launch in a work queue, as
one range of parts for each rank. A thread takes parts from the front of its own range, so that it
gets the same rows in every step, and then steals from the back of the others. The run waits until
the parts are finished, not until the threads arrive, so a worker that wakes late delays nothing.

Queues belong to the workers and last as long, so a late worker may safely look at one after its
run has ended. It reads a launch only after claiming a part, which keeps that launch from ending.
"""

from typing import NamedTuple

from onnxkiln.compiler.kernels.product import BLOCK_ROWS
from onnxkiln.compiler.llvm.code import Code, Function, Variable
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory, SharedMemory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.runtime.builder import return_if
from onnxkiln.compiler.tensor.expr import INT32
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.engine import plan
from onnxkiln.engine.abi import MOST_THREADS, POOL, Host

LINE = 8  # Words in a cache line.
# The pool's part of the host's words. The address of each worker follows.
POOL_SIZE, POOL_STOP, POOL_IS_GROWING = range(POOL, POOL + 3)
POOL_WORKERS = POOL + LINE
# A worker is a line of these words, a work queue that a run can borrow, and its scratch memory.
WORKER_QUEUE, WORKER_RANK, WORKER_ASLEEP, WORKER_LOCK, WORKER_HOST, WORKER_THREAD = range(6)
WORKER_WORDS = LINE * (4 + MOST_THREADS)
# A queue, in words. What different threads write lies in different cache lines.
_POSTED, _TEAM_SIZE, _FINISHED, _LAUNCH, _RANGES = 0, 1, LINE, 2 * LINE, 3 * LINE
# Enough parts to balance the load. Neighbouring parts of one frame are one call.
_PARTS_A_THREAD = 32
# A waiting thread offers its core to others after this many pauses, about 2 µs,
_PAUSES_A_YIELD = 64
# and a worker without a run sleeps after this many, about 0.3 ms.
_PAUSES_BEFORE_SLEEP = 128 * _PAUSES_A_YIELD


class Launch(NamedTuple):
    kernel: Value
    arguments: Value
    frames: Value
    requests: Value  # How many frames there are.
    units: Value  # The register that says how many units a frame has.
    panels: Value


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [
        ("run_parts", _run_parts(isa)),
        ("take_parts", _take_parts(isa)),
        ("work", _work(isa)),
        ("start_workers", _start_workers(isa)),
        ("free_worker", _free_worker(isa)),
        ("stop_workers", _stop_workers(isa)),
    ]


def _wait(code: Code, host: Value, pauses: Variable) -> None:
    code.pause()
    pauses.set(pauses.get() + 1)
    with code.when((pauses.get() % _PAUSES_A_YIELD).equals(0)):
        code.invoke(Memory(host)[Host.YIELD])


class Team:
    """Emits the code that recruits workers for one walk and shares its launches among them."""

    def __init__(self, code: Code, host: Value, most_threads: Value) -> None:
        self._code, self._host, self._most = code, host, most_threads
        self._queue, self._threads = code.variable(0), code.variable(1)
        with code.when(SharedMemory(host)[POOL_SIZE] + 1 < most_threads):
            code.invoke("start_workers", host, most_threads)
        self._size = SharedMemory(host)[POOL_SIZE]

    def _worker(self, number: Value) -> SharedMemory:
        return SharedMemory(Memory(self._host)[POOL_WORKERS + number])

    def _recruit(self) -> None:
        code = self._code
        with code.loop(self._size) as number:
            worker, rank = self._worker(number), self._threads.get()
            queue = rank.equals(1).select(worker.at(LINE).address, self._queue.get())
            free = (rank < self._most) & worker[WORKER_QUEUE].equals(0)
            with code.when(free), code.when(worker.replace(WORKER_QUEUE, 0, queue)):
                worker[WORKER_RANK] = rank
                self._queue.set(queue)
                self._threads.set(rank + 1)
                with code.when(worker.exchange(WORKER_ASLEEP, 0) > 0):
                    code.invoke(Memory(self._host)[Host.WAKE], worker[WORKER_LOCK])

    def release(self) -> None:
        """Free the workers, last of all the one whose queue this is."""
        code, queue = self._code, self._queue.get()
        with code.when(queue > 0):
            with code.loop(self._size) as number:
                worker = self._worker(number)
                with code.when(~worker.at(LINE).address.equals(queue)):
                    worker.replace(WORKER_QUEUE, queue, 0)
            SharedMemory(queue)[WORKER_QUEUE - LINE] = 0

    def run(
        self, launch: Launch, joined: Value, units: Value, worth_threads: Value, scratch: Value
    ) -> None:
        """A launch of one request may stand for `joined` frames, which each call then serves."""
        code = self._code
        with code.when(worth_threads & (self._threads.get() < self._most)):
            self._recruit()
        threads = worth_threads.select(self._threads.get(), 1)
        # Frames in lockstep take each panel of weights in turn, so that it is read once for all.
        by_panel = (launch.requests > 1) & (launch.panels > 0)
        wanted = threads.equals(1).select(1, (threads * _PARTS_A_THREAD).min(units))
        parts = by_panel.select(launch.panels, (wanted + launch.requests - 1) // launch.requests)
        # A group of frames has about as many tiles as a product's block, whose rows stay in L2.
        tiles = BLOCK_ROWS // code.isa.microkernel(Operands.F32).widest.rows
        groups = (units // launch.panels.max(1) + (tiles - 1)) // tiles
        group = by_panel.select((launch.requests - 1) // groups.max(1) + 1, joined)
        for alone in code.cases(threads.equals(1), (True, False)):
            # Alone, the launch is described at the end of the scratch memory, which no kernel uses.
            notes = scratch + (plan.SCRATCH_BYTES - 8 * LINE)
            posted = Memory(notes if alone else self._queue.get() + 8 * _LAUNCH)
            for word, value in enumerate((*launch, parts, group)):
                posted[word] = value
            if alone:
                Memory(scratch + plan.SCRATCH_KEPT)[0] = 0
                code.invoke("run_parts", posted.address, 0, parts * launch.requests, scratch)
            else:
                self._share(
                    SharedMemory(self._queue.get()), threads, parts * launch.requests, scratch
                )

    def _share(self, queue: SharedMemory, threads: Value, parts: Value, scratch: Value) -> None:
        code = self._code
        queue[_FINISHED], queue[_TEAM_SIZE] = 0, threads
        with code.loop(threads) as rank:
            front, back = parts * rank // threads, parts * (rank + 1) // threads
            queue[_RANGES + rank * LINE] = back << 32 | front
        queue[_POSTED] = queue[_POSTED] + 1
        code.invoke("take_parts", queue.address, 0, scratch)
        pauses = code.variable(0)
        with code.repeat() as leave_if:
            leave_if(queue[_FINISHED].equals(parts))
            _wait(code, self._host, pauses)


def _run_parts(isa: Isa) -> Function:
    """`run_parts(launch, first, end, scratch)` calls the kernel.

    Parts are numbered by group of frames, then by part of a frame, then by frame of the group.
    """
    code = Code(isa, 4)
    address, first, end, scratch = code.parameters
    *fields, parts, group = (Memory(address)[word] for word in range(len(Launch._fields) + 2))
    launch = Launch(*fields)
    cursor = code.variable(first)
    with code.repeat() as leave_if:
        at = cursor.get()
        leave_if(at >= end)
        top = at // (group * parts) * group
        members, in_group = (launch.requests - top).min(group), at - top * parts
        frames, part = Memory(launch.frames).at(top + in_group % members), in_group // members
        frame, joined = Memory(frames[0]), launch.requests.equals(1).select(group, 1)
        span = members.equals(1).select((parts - part).min(end - at), 1)
        units = frame[launch.units]
        start, stop = units * part // parts, units * (part + span) // parts
        with code.when(start < stop):
            arguments = frame.address, launch.arguments, start, stop, scratch
            code.invoke(launch.kernel, *arguments, frames.address, joined)
        cursor.set(at + span)
    return code.finish()


def _take_parts(isa: Isa) -> Function:
    """`take_parts(queue, rank, scratch)` does parts of the posted launch until none is left."""
    code = Code(isa, 3)
    address, rank, scratch = code.parameters
    queue, finished = SharedMemory(address), code.variable(0)
    threads = queue[_TEAM_SIZE]
    Memory(scratch + plan.SCRATCH_KEPT)[0] = 0
    with code.loop(threads) as distance, code.repeat() as leave_if:
        place = _RANGES + (rank + distance) % threads * LINE
        both = queue[place]
        front, back = both & 0xFFFFFFFF, both >> 32
        leave_if(front >= back)
        own, share = distance.equals(0), ((back - front) // 2).max(1)
        with code.when(queue.replace(place, both, own.select(both + share, both - (share << 32)))):
            first = own.select(front, back - share)
            code.invoke("run_parts", queue.at(_LAUNCH).address, first, first + share, scratch)
            finished.set(finished.get() + share)
    with code.when(finished.get() > 0):
        queue.add(_FINISHED, finished.get())
    return code.finish()


def _work(isa: Isa) -> Function:
    """`work(worker)` is the main loop of a worker thread."""
    code = Code(isa, 1)
    worker = SharedMemory(code.parameters[0])
    host, seen, pauses = worker[WORKER_HOST], code.variable(0), code.variable(0)
    with code.repeat() as leave_if:
        leave_if(SharedMemory(host)[POOL_STOP] > 0)
        queue = worker[WORKER_QUEUE]
        with code.when(queue > 0):
            posted = SharedMemory(queue)[_POSTED]
            with code.when(~posted.equals(seen.get())):
                code.invoke(
                    "take_parts", queue, worker[WORKER_RANK], worker.at(WORKER_WORDS).address
                )
                seen.set(posted)
                pauses.set(0)
        with code.when(queue.equals(0) & (pauses.get() > _PAUSES_BEFORE_SLEEP)):
            # The thread that clears the flag must wake this one, unless this one cleared it.
            worker.exchange(WORKER_ASLEEP, 1)
            must_wait = code.variable(worker[WORKER_QUEUE].equals(0))
            with code.when(~must_wait.get()):
                must_wait.set(worker.exchange(WORKER_ASLEEP, 0).equals(0))
            with code.when(must_wait.get()):
                code.invoke(Memory(host)[Host.SLEEP], worker[WORKER_LOCK], 1)
            pauses.set(0)
        _wait(code, host, pauses)
    return code.finish()


def _start_workers(isa: Isa) -> Function:
    """`start_workers(host, threads)` starts those that a run lacks, or all that the system allows.

    A run that finds another at it makes do with the workers that are there.
    """
    code = Code(isa, 2)
    host, threads = SharedMemory(code.parameters[0]), code.parameters[1]
    return_if(code, ~host.replace(POOL_IS_GROWING, 0, 1))
    with code.repeat() as leave_if:
        size = host[POOL_SIZE]
        leave_if(size + 1 >= threads.min(MOST_THREADS))
        length = 8 * WORKER_WORDS + plan.SCRATCH_BYTES
        worker = Memory(code.result_of("allocate", host.address, length))
        leave_if(worker.address.equals(0))
        with code.loop(WORKER_WORDS) as word:
            worker[word] = 0
        worker[WORKER_HOST] = host.address
        worker[WORKER_LOCK] = lock = code.result_of(host[Host.NEW_LOCK])
        failed = code.variable(lock.equals(0))
        with code.when(lock > 0):
            code.invoke(host[Host.SLEEP], lock, 1)
            arguments = code.address_of("work", 1), worker.address
            worker[WORKER_THREAD] = thread = code.result_of(host[Host.START_THREAD], *arguments)
            failed.set(thread.to(INT32).equals(-1))  # CPython's is a `long`, 32 bits on Windows.
        with code.when(failed.get()):
            code.invoke("free_worker", worker.address)
        leave_if(failed.get())
        host[POOL_WORKERS + size] = worker.address
        host[POOL_SIZE] = size + 1
    host[POOL_IS_GROWING] = 0
    return code.finish()


def _free_worker(isa: Isa) -> Function:
    code = Code(isa, 1)
    worker = Memory(code.parameters[0])
    host = Memory(worker[WORKER_HOST])
    with code.when((host[Host.FREE_LOCK] > 0) & (worker[WORKER_LOCK] > 0)):
        code.invoke(host[Host.FREE_LOCK], worker[WORKER_LOCK])
    code.invoke("release", host.address, worker.address)
    return code.finish()


def _stop_workers(isa: Isa) -> Function:
    code = Code(isa, 2)
    host, are_alive = SharedMemory(code.parameters[0]), code.parameters[1]
    host.exchange(POOL_STOP, 1)
    # A worker may look at another's queue, so all of them end before any is freed.
    with code.when(are_alive > 0), code.loop(host[POOL_SIZE]) as number:
        worker = Memory(host[POOL_WORKERS + number])
        code.invoke(host[Host.WAKE], worker[WORKER_LOCK])
        code.invoke(host[Host.JOIN_THREAD], worker[WORKER_THREAD])
    with code.loop(host[POOL_SIZE]) as number:
        code.invoke("free_worker", host[POOL_WORKERS + number])
    host[POOL_SIZE] = host[POOL_IS_GROWING] = host[POOL_STOP] = 0
    return code.finish()
