"""The native side of the thread pool.

A run recruits the workers that are free, and posts each step on a *board* as a range of parts for
every seat. A thread works through its own range from the front, so that it meets the same rows
step after step, and then takes from the back of the others. The run waits for parts to be
finished, never for a thread to arrive: a worker that is slow to wake simply finds less to do.

Boards belong to the pool and are never freed. A late worker may thus look at one after its run has
ended, and can only read a job after claiming a part of it, which keeps that job from ending.
"""

from typing import NamedTuple

from onnxkiln.compiler.llvm.code import Code, Function, Variable
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory, SharedMemory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.engine import plan
from onnxkiln.engine.plan import LINE, WORKER_ASLEEP, WORKER_BOARD, WORKER_LOCK, WORKER_SEAT

# A board, in words. What different threads write lies in different cache lines.
_POSTED, _SEATS, _FINISHED, _JOB, _RANGES = 0, 1, LINE, 2 * LINE, 3 * LINE
# Fine enough to even out the threads. Neighbouring parts of one frame are one call.
_PARTS_A_SEAT = 32
# Frames share a panel of weights in groups of about this many tiles, whose rows then stay in L2.
_TILES_A_GROUP = 44
# A waiting thread offers its core to others after this many pauses, about 2 µs,
_PAUSES_A_YIELD = 64
# and a worker without a run sleeps after this many, about 0.3 ms.
_PAUSES_BEFORE_SLEEP = 128 * _PAUSES_A_YIELD


class Job(NamedTuple):
    kernel: Value
    arguments: Value
    frames: Value
    requests: Value  # How many frames there are.
    units: Value  # The register that says how many units a frame has.
    panels: Value


def pool_functions(isa: Isa) -> list[tuple[str, Function]]:
    return [("run_parts", _run_parts(isa)), ("take_parts", _take_parts(isa)), ("work", _work(isa))]


def _wait(code: Code, pool: Value, pauses: Variable) -> None:
    code.pause()
    pauses.set(pauses.get() + 1)
    with code.when((pauses.get() % _PAUSES_A_YIELD).equals(0)):
        code.invoke(Memory(pool)[plan.POOL_YIELD])


class Crew:
    """Writes the code by which one walk gets help."""

    def __init__(self, code: Code, pool: Value, most_threads: Value) -> None:
        self._code, self._pool, self._most = code, pool, most_threads
        self._board, self._seats = code.variable(0), code.variable(1)
        self._size = SharedMemory(pool)[plan.POOL_SIZE]

    def _worker(self, number: Value) -> SharedMemory:
        return SharedMemory(Memory(self._pool).at(LINE + number * plan.WORKER_WORDS).address)

    def _recruit(self) -> None:
        code = self._code
        with code.loop(self._size) as number:
            worker, seat = self._worker(number), self._seats.get()
            board = seat.equals(1).select(worker.at(LINE).address, self._board.get())
            free = (seat < self._most) & worker[WORKER_BOARD].equals(0)
            with code.when(free), code.when(worker.replace(WORKER_BOARD, 0, board)):
                worker[WORKER_SEAT] = seat
                self._board.set(board)
                self._seats.set(seat + 1)
                with code.when(worker.exchange(WORKER_ASLEEP, 0) > 0):
                    code.invoke(Memory(self._pool)[plan.POOL_WAKE], worker[WORKER_LOCK])

    def dismiss(self) -> None:
        """Free the workers, last of all the one whose board this is."""
        code, board = self._code, self._board.get()
        with code.when(board > 0):
            with code.loop(self._size) as number:
                worker = self._worker(number)
                with code.when(~worker.at(LINE).address.equals(board)):
                    worker.replace(WORKER_BOARD, board, 0)
            SharedMemory(board)[WORKER_BOARD - LINE] = 0

    def run(self, job: Job, units: Value, worth_threads: Value, scratch: Value) -> None:
        code = self._code
        with code.when(worth_threads & (self._seats.get() < self._most)):
            self._recruit()
        seats = worth_threads.select(self._seats.get(), 1)
        # Frames in lockstep take each panel of weights in turn, so that it is read once for all.
        by_panel = (job.requests > 1) & (job.panels > 0)
        wanted = seats.equals(1).select(1, (seats * _PARTS_A_SEAT).min(units))
        parts = by_panel.select(job.panels, (wanted + job.requests - 1) // job.requests)
        groups = (units // job.panels.max(1) + (_TILES_A_GROUP - 1)) // _TILES_A_GROUP
        group = by_panel.select((job.requests - 1) // groups.max(1) + 1, 1)
        for alone in code.cases(seats.equals(1), (True, False)):
            # Alone, the job is described at the end of the scratch memory, which no kernel uses.
            notes = scratch + (plan.SCRATCH_BYTES - 8 * LINE)
            posted = Memory(notes if alone else self._board.get() + 8 * _JOB)
            for word, value in enumerate((*job, parts, group)):
                posted[word] = value
            if alone:
                code.invoke("run_parts", posted.address, 0, parts * job.requests, scratch)
            else:
                self._share(SharedMemory(self._board.get()), seats, parts * job.requests, scratch)

    def _share(self, board: SharedMemory, seats: Value, parts: Value, scratch: Value) -> None:
        code = self._code
        board[_FINISHED], board[_SEATS] = 0, seats
        with code.loop(seats) as seat:
            front, back = parts * seat // seats, parts * (seat + 1) // seats
            board[_RANGES + seat * LINE] = back << 32 | front
        board[_POSTED] = board[_POSTED] + 1
        code.invoke("take_parts", board.address, 0, scratch)
        pauses = code.variable(0)
        with code.repeat() as leave_if:
            leave_if(board[_FINISHED].equals(parts))
            _wait(code, self._pool, pauses)


def _run_parts(isa: Isa) -> Function:
    """`run_parts(job, first, end, scratch)` calls the kernel.

    Parts are numbered by group of frames, then by part of a frame, then by frame of the group.
    """
    code = Code(isa, 4)
    address, first, end, scratch = code.parameters
    *fields, parts, group = (Memory(address)[word] for word in range(len(Job._fields) + 2))
    job = Job(*fields)
    cursor = code.variable(first)
    with code.repeat() as leave_if:
        at = cursor.get()
        leave_if(at >= end)
        top = at // (group * parts) * group
        members, in_group = (job.requests - top).min(group), at - top * parts
        frame, part = Memory(Memory(job.frames)[top + in_group % members]), in_group // members
        span = members.equals(1).select((parts - part).min(end - at), 1)
        units = frame[job.units]
        start, stop = units * part // parts, units * (part + span) // parts
        with code.when(start < stop):
            code.invoke(job.kernel, frame.address, job.arguments, start, stop, scratch)
        cursor.set(at + span)
    return code.finish()


def _take_parts(isa: Isa) -> Function:
    """`take_parts(board, seat, scratch)` does parts of the posted job until none is left."""
    code = Code(isa, 3)
    address, seat, scratch = code.parameters
    board, finished = SharedMemory(address), code.variable(0)
    seats = board[_SEATS]
    with code.loop(seats) as distance, code.repeat() as leave_if:
        place = _RANGES + (seat + distance) % seats * LINE
        both = board[place]
        front, back = both & 0xFFFFFFFF, both >> 32
        leave_if(front >= back)
        own, share = distance.equals(0), ((back - front) // 2).max(1)
        with code.when(board.replace(place, both, own.select(both + share, both - (share << 32)))):
            first = own.select(front, back - share)
            code.invoke("run_parts", board.at(_JOB).address, first, first + share, scratch)
            finished.set(finished.get() + share)
    with code.when(finished.get() > 0):
        board.add(_FINISHED, finished.get())
    return code.finish()


def _work(isa: Isa) -> Function:
    """`work(worker)` is the whole life of a worker thread."""
    code = Code(isa, 1)
    worker = SharedMemory(code.parameters[0])
    pool, seen, pauses = worker[plan.WORKER_POOL], code.variable(0), code.variable(0)
    with code.repeat():
        board = worker[WORKER_BOARD]
        with code.when(board > 0):
            posted = SharedMemory(board)[_POSTED]
            with code.when(~posted.equals(seen.get())):
                code.invoke("take_parts", board, worker[WORKER_SEAT], worker[plan.WORKER_SCRATCH])
                seen.set(posted)
                pauses.set(0)
        with code.when(board.equals(0) & (pauses.get() > _PAUSES_BEFORE_SLEEP)):
            # Whoever takes the flag down wakes this thread, unless that is the thread itself.
            worker.exchange(WORKER_ASLEEP, 1)
            must_wait = code.variable(worker[WORKER_BOARD].equals(0))
            with code.when(~must_wait.get()):
                must_wait.set(worker.exchange(WORKER_ASLEEP, 0).equals(0))
            with code.when(must_wait.get()):
                code.invoke(Memory(pool)[plan.POOL_SLEEP], worker[WORKER_LOCK], 1)
            pauses.set(0)
        _wait(code, pool, pauses)
    return code.finish()
