"""Opened models and their frames: how a run gets a frame and its outputs, and gives them back.

A model's frames form a list that only grows, and a run claims one with a compare-and-swap. There
are no locks, because a fork could leave one held.
"""

from collections.abc import Iterator

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory, SharedMemory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.runtime import builder
from onnxkiln.compiler.runtime.builder import (
    HEADER,
    HOST,
    IS_BUSY,
    KEPT_BYTES,
    MODEL,
    MODEL_FRAMES,
    MODEL_HEADER,
    MODEL_HOST,
    MODEL_RUNS,
    NEXT_FRAME,
    SCRATCH,
    View,
    return_if,
)
from onnxkiln.compiler.tensor.expr import UINT8
from onnxkiln.engine import abi, plan
from onnxkiln.engine.abi import Host, RequestWord, Status

_EVERY_RUN = 2**62


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [
        ("open_model", _open_model(isa)),
        ("close_model", _close_model(isa)),
        ("new_frame", _new_frame(isa)),
        ("take_frame", _take_frame(isa)),
        ("start", _start(isa)),
        ("make_outputs", _make_outputs(isa)),
        ("take_output", _take_output(isa)),
        ("finish", _finish(isa)),
        ("run", _run(isa)),
    ]


def _frames_of(model: Value) -> Iterator[SharedMemory]:
    """Yields the body of a loop, which may free the frame."""
    code = model.code
    following = code.variable(SharedMemory(model)[MODEL_FRAMES])
    with code.repeat() as leave_if:
        frame = SharedMemory(following.get())
        leave_if(frame.address.equals(0))
        following.set(frame[NEXT_FRAME])
        yield frame


def _open_model(isa: Isa) -> Function:
    code = Code(isa, 4)
    model = Memory(code.result_of("allocate", code.parameters[0], 8 * builder.MODEL_WORDS))
    with code.when(model.address > 0):
        for word, value in enumerate(code.parameters):
            model[word] = value
        model[MODEL_FRAMES] = model[MODEL_RUNS] = 0
    return code.finish(model.address)


def _close_model(isa: Isa) -> Function:
    code = Code(isa, 1)
    (model,) = code.parameters
    host = Memory(model)[MODEL_HOST]
    for frame in _frames_of(model):
        code.invoke("free_blocks", frame.address, _EVERY_RUN)
        code.invoke("release", host, frame[SCRATCH])
    code.invoke("release", host, model)
    return code.finish()


def _new_frame(isa: Isa) -> Function:
    """`new_frame(model)` gives one that is busy. Its registers follow its scratch memory."""
    code = Code(isa, 1)
    model = SharedMemory(code.parameters[0])
    host, header = model[MODEL_HOST], View.of_header(model[MODEL_HEADER])
    length = header.count("registers")
    scratch = code.result_of("allocate", host, length + plan.SCRATCH_BYTES)
    return_if(code, scratch.equals(0), 0)
    frame = Memory(scratch + plan.SCRATCH_BYTES)
    Memory(frame.address, UINT8).copy_from(Memory(header.words("registers").address, UINT8), length)
    for register in header.numbers("kernel_registers"):
        frame[register] = frame[register] + model[builder.MODEL_KERNELS]
    frame[plan.WEIGHTS], frame[plan.ALONE] = model[builder.MODEL_WEIGHTS], frame.address
    frame[MODEL], frame[HOST], frame[HEADER] = model.address, host, header.address
    frame[builder.TABLE], frame[SCRATCH], frame[IS_BUSY] = header.words("table").address, scratch, 1
    with code.repeat() as leave_if:
        frame[NEXT_FRAME] = first = model[MODEL_FRAMES]
        leave_if(model.replace(MODEL_FRAMES, first, frame.address))
    return code.finish(frame.address)


def _take_frame(isa: Isa) -> Function:
    """`take_frame(model)` takes the idle frame with the most memory, so that few arenas grow."""
    code = Code(isa, 1)
    (model,) = code.parameters
    with code.repeat() as leave_if:
        best, most = code.variable(0), code.variable(-1)
        for frame in _frames_of(model):
            is_better = frame[IS_BUSY].equals(0) & (frame[KEPT_BYTES] >= most.get())
            best.set(is_better.select(frame.address, best.get()))
            most.set(is_better.select(frame[KEPT_BYTES], most.get()))
        leave_if(best.get().equals(0))
        return_if(code, SharedMemory(best.get()).replace(IS_BUSY, 0, 1), best.get())
    return code.finish(code.result_of("new_frame", model))


def _start(isa: Isa) -> Function:
    code = Code(isa, 2)
    model, request = code.parameters[0], Memory(code.parameters[1])
    frame = Memory(code.result_of("take_frame", model))
    return_if(code, frame.address.equals(0), 0)
    header = View.of_header(frame[HEADER])
    entry = header.item("entry_points", request[RequestWord.ENTRY_POINT])
    frame[builder.ENTRY_POINT], frame[plan.COUNTER] = entry.address, entry["start"]
    frame[plan.STATUS] = frame[plan.FAULT] = frame[builder.NEEDED_BYTES] = 0
    machine_bytes = Memory(frame[HOST])[Host.MEMORY]
    frame[builder.MEMORY_LIMIT] = request[RequestWord.MEMORY_LIMIT].min(machine_bytes)
    frame[builder.STOPS_AT_PLACES] = request[RequestWord.STOPS_AT_PLACES]
    for block in header.numbers("blocks"):
        frame[block + plan.BLOCK_NEEDED] = 0

    inputs = request.at(len(RequestWord))
    for number, spec in entry.items("inputs"):
        frame[spec["tensor"]] = given = inputs[number]
        with code.when(given.equals(0) & (spec["fallback"] > 0)):
            default = spec.record("fallback")
            tensor = frame.at(default["tensor"])
            tensor[abi.TENSOR_DATA] = frame[plan.WEIGHTS] + default["offset"]
            tensor[abi.TENSOR_SHAPE] = default.words("shape").address
            frame[spec["tensor"]] = tensor.address
    for number, spec in entry.items("outputs"):
        frame[spec["tensor"]] = inputs[entry.count("inputs") + number]
    return code.finish(frame.address)


def _make_outputs(isa: Isa) -> Function:
    """`make_outputs(frame, instruction)` gives the frame's next status."""
    code = Code(isa, 2)
    frame, instruction = Memory(code.parameters[0]), code.parameters[1]
    shape, status = Memory(frame[SCRATCH]), code.variable(Status.RUNNING)
    for _, spec in View.of_entry_point(frame).items("outputs"):
        with code.when(spec["instruction"].equals(instruction)):
            register, rank = spec["tensor"], spec.count("sizes")
            offered = frame[register]
            fits = code.variable(offered > abi.ASK)
            with code.loop(rank) as axis:
                shape[axis] = size = frame[spec.words("sizes")[axis]]
                with code.when(fits.get()):
                    fits.set(Memory(Memory(offered)[abi.TENSOR_SHAPE])[axis].equals(size))
            described = spec["item_size"], rank, shape.address
            length = code.result_of("tensor_bytes", *described)
            is_allowed = code.result_of("count_memory", frame.address, length)
            return_if(code, is_allowed.equals(0), Status.OVER_LIMIT)
            with code.when(~fits.get() & (offered > 0)):
                frame[register] = abi.ASK
                status.set(Status.OUTPUTS)
            with code.when(offered.equals(0)):
                tensor = code.result_of("new_tensor", frame[HOST], *described)
                frame[register] = frame[register + 1] = tensor
                frame[plan.DETAIL] = length
                return_if(code, tensor.equals(0), Status.NO_MEMORY)
    return code.finish(status.get())


def _take_output(isa: Isa) -> Function:
    code = Code(isa, 2)
    frame = Memory(code.parameters[0])
    register = View.of_entry_point(frame).item("outputs", code.parameters[1])["tensor"]
    frame[register + 1] = 0
    return code.finish(frame[register])


def _finish(isa: Isa) -> Function:
    code = Code(isa, 1)
    frame = Memory(code.parameters[0])
    model, host = frame[MODEL], frame[HOST]
    for _, spec in View.of_entry_point(frame).items("outputs"):
        code.invoke("release", host, frame[spec["tensor"] + 1])
        frame[spec["tensor"] + 1] = 0
    with code.when(frame[KEPT_BYTES] > (Memory(host)[Host.MEMORY] // 16).min(abi.HUGE_ARENA)):
        code.invoke("free_blocks", frame.address, _EVERY_RUN)
    SharedMemory(frame.address)[IS_BUSY] = 0

    # Now and then, free the memory that unusually large requests left in idle frames.
    runs = SharedMemory(model).add(MODEL_RUNS, 1) + 1
    return_if(code, runs % abi.RUNS_BETWEEN_TRIMS > 0)
    for idle in _frames_of(model):
        with code.when(idle[KEPT_BYTES] > abi.LARGE_ARENA), code.when(idle.replace(IS_BUSY, 0, 1)):
            code.invoke("free_blocks", idle.address, runs - abi.RUNS_BETWEEN_TRIMS)
            idle[IS_BUSY] = 0
    return code.finish()


def _run(isa: Isa) -> Function:
    code = Code(isa, 2)
    request = Memory(code.parameters[1])
    frame = Memory(code.result_of("start", *code.parameters))
    return_if(code, frame.address.equals(0), -1)
    threads, budget = request[RequestWord.THREADS], request[RequestWord.BUDGET]
    code.invoke("walk", frame.at(plan.ALONE).address, 1, threads, budget)
    return_if(code, ~frame[plan.STATUS].equals(Status.DONE), frame.address)
    code.invoke("finish", frame.address)
    return code.finish(0)
