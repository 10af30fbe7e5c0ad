"""The native code that walks a plan, for one frame or for several in lockstep."""

from collections.abc import Callable

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.runtime.pool import Launch, Team, pool_functions
from onnxkiln.compiler.tensor.expr import INT32, INT64, UINT8
from onnxkiln.engine.plan import COUNTER, FAULT, SUSPENDED, WORDS, WORTH_THREADS, Op

_NO_STEP = 2**62
# The rows of this many frames fit in the scratch memory of one call.
_MOST_JOINED = 64


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [("advance", _advance(isa)), ("walk", _walk(isa)), *pool_functions(isa)]


def _operands(table: Value, counter: Value) -> list[Value]:
    instruction = Memory(table, INT32).at(counter * WORDS)
    return [instruction[word].to(INT64) for word in range(WORDS)]


def _advance(isa: Isa) -> Function:
    """`advance(plan, frame)` runs instructions up to the next kernel, or until it suspends."""
    code = Code(isa, 2)
    table, frame = code.parameters[0], Memory(code.parameters[1])
    counter = code.variable(frame[COUNTER])

    def stop(suspended: int = 1) -> None:
        frame[COUNTER], frame[SUSPENDED] = here, suspended
        code.leave()

    with code.repeat():
        here = counter.get()
        opcode, a, b, c, d, _ = _operands(table, here)
        counter.set(here + 1)
        for op in code.cases(opcode, Op):
            if op == Op.JUMP:
                counter.set((frame[a] > 0).select(here + 1, b))
            else:
                _execute(code, Op(op), frame, (a, b, c, d), stop)
    return code.finish()


def _execute(
    code: Code, op: Op, frame: Memory, operands: tuple[Value, ...], stop: Callable[..., None]
) -> None:
    a, b, c, d = operands
    match op:
        case Op.ADD | Op.MULTIPLY:
            frame[a], overflowed = frame[b].checked("add" if op == Op.ADD else "mul", frame[c])
            with code.when(overflowed):
                stop()
        case Op.FLOOR:
            frame[a] = frame[b].floor_divide(frame[c].max(1))
        case Op.MIN:
            frame[a] = frame[b].min(frame[c])
        case Op.MAX:
            frame[a] = frame[b].max(frame[c])
        case Op.CHOOSE:
            frame[a] = (frame[b] > 0).select(frame[c], frame[d])
        case Op.MOVE:
            frame[a] = frame[b]
        case Op.LOAD:
            frame[a] = Memory(frame[b] + c)[0]
        case Op.PLACE:
            frame[a] = frame[b] + frame[c]
        case Op.COPY:
            Memory(frame[a], UINT8).copy_from(Memory(frame[b], UINT8), frame[c])
        case Op.GUARD | Op.RESERVE:
            with code.when(frame[a] <= 0 if op == Op.GUARD else frame[a] > frame[c]):
                stop()
        case Op.HOST_CALL | Op.CALL:
            stop(suspended=op == Op.HOST_CALL)


def _walk(isa: Isa) -> Function:
    """`walk(plan, frames, count, threads, budget, pool, scratch)` runs kernels.

    It returns once a frame suspends, or after about `budget` cycles of work. `frames` has room for
    twice `count` addresses. The frames that are furthest behind go first, so that frames which
    took different branches meet again.
    """
    code = Code(isa, 7)
    table, addresses, count, most_threads, budget, pool, scratch = code.parameters
    frames, ready = Memory(addresses), Memory(addresses).at(count)
    left = code.variable(budget)
    team = Team(code, pool, most_threads)
    with code.repeat() as leave_if:
        earliest = code.variable(_NO_STEP)
        with code.loop(count) as number:
            frame = Memory(frames[number])
            with code.when(frame[SUSPENDED].equals(0)):
                code.invoke("advance", table, frame.address)
                earliest.set((frame[SUSPENDED] > 0).select(-1, frame[COUNTER].min(earliest.get())))
        step = earliest.get()
        leave_if((step < 0) | step.equals(_NO_STEP) | (left.get() < 0))

        _, kernel, arguments, units, cost, panels = _operands(table, step)
        present, all_units, all_cost = code.variable(0), code.variable(0), code.variable(0)
        joinable = code.variable(panels < 0)
        with code.loop(count) as number:
            frame = Memory(frames[number])
            with code.when(frame[SUSPENDED].equals(0) & frame[COUNTER].equals(step)):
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
            frame[SUSPENDED] = frame[FAULT]
            frame[COUNTER] = step + frame[FAULT].equals(0).to(INT64)
        left.set(left.get() - all_cost.get().max(0) - 1000)
    team.release()
    return code.finish()
