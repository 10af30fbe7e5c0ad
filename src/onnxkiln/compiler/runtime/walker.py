"""The native code that walks a plan, for one frame or for several in lockstep."""

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.runtime.builder import HOST, SCRATCH, STOPS_AT_PLACES, TABLE
from onnxkiln.compiler.runtime.pool import Launch, Team
from onnxkiln.compiler.tensor.expr import INT32, INT64, UINT8
from onnxkiln.engine.abi import Status
from onnxkiln.engine.plan import (
    BLOCK_NEEDED,
    COUNTER,
    DETAIL,
    FAULT,
    STATUS,
    WORDS,
    WORTH_THREADS,
    Opcode,
)

_NO_STEP = 2**62
# The rows of this many frames fit in the scratch memory of one call.
_MOST_JOINED = 64


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [("advance", _advance(isa)), ("walk", _walk(isa))]


def _operands(table: Value, counter: Value) -> list[Value]:
    instruction = Memory(table, INT32).at(counter * WORDS)
    return [instruction[word].to(INT64) for word in range(WORDS)]


def _advance(isa: Isa) -> Function:
    """`advance(frame)` runs instructions up to the next kernel, or until it suspends."""
    code = Code(isa, 1)
    frame = Memory(code.parameters[0])
    table, counter = frame[TABLE], code.variable(frame[COUNTER])
    with code.repeat():
        here = counter.get()
        opcode, a, b, c, d, _ = _operands(table, here)
        counter.set(here + 1)
        for op in code.cases(opcode, Opcode):
            if op == Opcode.JUMP:
                counter.set((frame[a] > 0).select(here + 1, b))
            else:
                _execute(code, Opcode(op), frame, here, (a, b, c, d))
    return code.finish()


def _execute(
    code: Code, op: Opcode, frame: Memory, here: Value, operands: tuple[Value, ...]
) -> None:
    def stop(status: Number) -> None:
        frame[COUNTER], frame[STATUS] = here, status
        code.leave()

    a, b, c, d = operands
    match op:
        case Opcode.ADD | Opcode.MULTIPLY:
            frame[a], overflowed = frame[b].checked("add" if op == Opcode.ADD else "mul", frame[c])
            with code.when(overflowed):
                stop(Status.FAILED)
        case Opcode.FLOOR:
            frame[a] = frame[b].floor_divide(frame[c].max(1))
        case Opcode.MIN:
            frame[a] = frame[b].min(frame[c])
        case Opcode.MAX:
            frame[a] = frame[b].max(frame[c])
        case Opcode.CHOOSE:
            frame[a] = (frame[b] > 0).select(frame[c], frame[d])
        case Opcode.MOVE:
            frame[a] = frame[b]
        case Opcode.LOAD:
            frame[a] = Memory(frame[b] + c)[0]
        case Opcode.PLACE:
            frame[a] = frame[b] + frame[c]
            with code.when(frame[STOPS_AT_PLACES] > 0):
                stop(Status.PLACE)
        case Opcode.COPY:
            Memory(frame[a], UINT8).copy_from(Memory(frame[b], UINT8), frame[c])
        case Opcode.GUARD:
            with code.when(frame[a] <= 0):
                stop(Status.FAILED)
        case Opcode.RESERVE:
            with (
                code.when(frame[a] > frame[b + BLOCK_NEEDED]),
                code.when(code.result_of("reserve", frame.address, b, frame[a], c).equals(0)),
            ):
                stop(frame[STATUS])
        case Opcode.OUTPUTS:
            status = code.result_of("make_outputs", frame.address, here)
            with code.when(status > Status.RUNNING):
                stop(status)
        case Opcode.HOST_CALL:
            frame[DETAIL] = a
            stop(Status.HOST_CALL)
        case Opcode.CALL:
            stop(Status.RUNNING)
        case Opcode.END:
            stop(Status.DONE)


def _walk(isa: Isa) -> Function:
    """`walk(frames, count, threads, budget)` runs kernels, for frames of one model.

    It returns once a frame suspends, or after about `budget` cycles of work. `frames` has room for
    twice `count` addresses. The frames that are furthest behind go first, so that frames which
    took different branches meet again.
    """
    code = Code(isa, 4)
    addresses, count, most_threads, budget = code.parameters
    frames, ready = Memory(addresses), Memory(addresses).at(count)
    first, left = Memory(frames[0]), code.variable(budget)
    table, scratch, team = first[TABLE], first[SCRATCH], Team(code, first[HOST], most_threads)
    with code.loop(count) as number:
        frame = Memory(frames[number])
        with code.when((frame[STATUS] > Status.RUNNING) & (frame[STATUS] < Status.DONE)):
            frame[COUNTER], frame[STATUS] = frame[COUNTER] + 1, Status.RUNNING  # It was served.
    with code.repeat() as leave_if:
        earliest = code.variable(_NO_STEP)
        with code.loop(count) as number:
            frame = Memory(frames[number])
            with code.when(frame[STATUS].equals(0)):
                code.invoke("advance", frame.address)
                earliest.set((frame[STATUS] > 0).select(-1, frame[COUNTER].min(earliest.get())))
        step = earliest.get()
        leave_if((step < 0) | step.equals(_NO_STEP) | (left.get() < 0))

        _, kernel, arguments, units, cost, panels = _operands(table, step)
        present, all_units, all_cost = code.variable(0), code.variable(0), code.variable(0)
        joinable = code.variable(panels < 0)
        with code.loop(count) as number:
            frame = Memory(frames[number])
            with code.when(frame[STATUS].equals(0) & frame[COUNTER].equals(step)):
                ready[present.get()] = frame.address
                present.set(present.get() + 1)
                all_units.set(all_units.get() + frame[units])
                all_cost.set(all_cost.get() + frame[cost].min(2**48))
                joinable.set(joinable.get() & frame[units].equals(-panels))

        joined = joinable.get() & (present.get() <= _MOST_JOINED)
        all_units.set(joined.select(-panels, all_units.get()))
        launch = Launch(
            kernel=Memory(ready[0])[kernel],
            arguments=Memory(table, INT32).at(arguments).address,
            frames=ready.address,
            requests=joined.select(1, present.get()),
            units=units,
            panels=abs(panels),
        )
        worth_threads = (all_cost.get() > WORTH_THREADS) & (all_units.get() > 1)
        team.run(launch, joined.select(present.get(), 1), all_units.get(), worth_threads, scratch)
        with code.loop(present.get()) as number:
            frame = Memory(ready[number])
            frame[STATUS] = frame[FAULT].equals(0).select(Status.RUNNING, Status.FAILED)
            frame[COUNTER] = step + frame[FAULT].equals(0).to(INT64)
        left.set(left.get() - all_cost.get().max(0) - 1000)
    team.release()
    return code.finish()
