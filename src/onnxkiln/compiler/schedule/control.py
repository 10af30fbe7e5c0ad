"""Plans the steps that are not kernels: reading sizes, host calls, branches and loops."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from onnxkiln.compiler.schedule.fusion import ControlStep, Schedule
from onnxkiln.compiler.schedule.messages import message
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.operations import Branch, HostCall, Measure, Repeat
from onnxkiln.engine import abi, header
from onnxkiln.engine.plan import Opcode
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol

if TYPE_CHECKING:
    from onnxkiln.compiler.schedule.planner import Planner


def write(planner: Planner, step: ControlStep) -> None:
    match step.operation:
        case Measure() as measure:
            _measure(planner, measure)
        case HostCall() as call:
            _host_call(planner, call)
        case Branch() as branch:
            _branch(planner, branch, step.blocks)
        case Repeat() as repeat:
            _repeat(planner, repeat, *step.blocks)


def _measure(planner: Planner, measure: Measure) -> None:
    code = planner.code
    address = planner.address(measure.sources[0])
    for number, symbol in enumerate(measure.defines):
        size = code.new_register()
        code.emit(Opcode.LOAD, size, address, 8 * number)
        size = code.compute(Opcode.MAX, size, code.register(symbol.low))
        code.known[symbol] = code.compute(Opcode.MIN, size, code.register(symbol.high))


def _host_call(planner: Planner, call: HostCall) -> None:
    code = planner.code
    sources = iter(call.sources)

    def operand(address: int, tensor: Tensor, shape: Shape) -> header.Operand:
        return header.Operand(address, tensor.dtype.str, tuple(map(code.register, shape)))

    inputs = tuple(
        None if shape is None else operand(planner.address(x := next(sources)), x, shape)
        for shape in call.shapes
    )
    origin, seed = call.origin, call.attributes.get("seed")
    place = message(code, "", (), origin)
    defines = tuple(map(code.define, call.defines))
    results = tuple(operand(code.new_register(), x, x.shape) for x in call.results)
    instruction, nothing = code.emit(Opcode.HOST_CALL, len(planner.host_calls)), code.register(0)
    planner.host_calls.append(
        header.HostCall(
            function=call.function,
            attributes=json.dumps(call.attributes),
            has_seed=seed is not None,
            seed=int(np.float64(0 if seed is None else seed).view(np.int64)),
            inputs=inputs,
            results=results,
            defines=defines,
            node=origin.name,
            op_type=origin.operator,
            place=place,
        )
    )
    names = f"host_{call.function}", origin.operator, tuple(origin.sources)
    planner.steps[instruction] = header.ProfileStep(*names, nothing, nothing, nothing)
    for result, described in zip(call.results, results, strict=True):
        code.known[result] = code.compute(Opcode.LOAD, described.address, 8 * abi.TENSOR_DATA)


def _assign(planner: Planner, sizes: Mapping[Symbol, Dim]) -> None:
    """Set symbols all at once: a new value may be in terms of the old ones."""
    code = planner.code
    fresh = [code.compute(Opcode.MOVE, code.register(size)) for size in sizes.values()]
    for symbol, register in zip(sizes, fresh, strict=True):
        code.emit(Opcode.MOVE, code.known[symbol], register)


def _branch(planner: Planner, branch: Branch, schedules: list[Schedule]) -> None:
    code = planner.code
    tests = code.register(branch.test), code.register(1 - branch.test)
    for symbol in branch.defines:
        code.define(symbol)
    addresses = {result: code.new_register() for result in branch.results}
    for test, block, schedule in zip(tests, branch.blocks, schedules, strict=True):
        with code.only_if(test):
            planner.write(schedule, {})
            _assign(planner, block.sizes)
            for address, result in zip(addresses.values(), block.results, strict=True):
                code.emit(Opcode.MOVE, address, planner.address(result))
    code.known.update(addresses.items())


def _repeat(planner: Planner, loop: Repeat, schedule: Schedule) -> None:
    code, counter = planner.code, loop.counter.dim
    blocks = [code.new_block() for _ in loop.results]

    def copy_into(block: int, offset: Dim, source: int, length: Dim) -> None:
        code.emit(Opcode.RESERVE, code.register(offset + length), block, int(offset != 0))
        destination = code.new_register()
        code.emit(Opcode.ADD, destination, block, code.register(offset))
        code.emit(Opcode.COPY, destination, source, code.register(length))

    for symbol in loop.defines:
        code.define(symbol)
    _assign(planner, {loop.counter: 0, **loop.start})
    for carried, first, block in zip(loop.carried, loop.sources, blocks, strict=False):
        copy_into(block, 0, planner.address(first), first.nbytes)
        code.known[carried] = block
    code.register(loop.limit)

    top = code.here
    with code.only_if(code.register(dims.minimum(loop.limit - counter, loop.going.dim))):
        planner.write(schedule, {})
        for number, (result, block) in enumerate(zip(loop.body.results, blocks, strict=True)):
            offset = 0 if number < len(loop.carried) else counter * result.nbytes
            copy_into(block, offset, planner.address(result), result.nbytes)
        _assign(planner, {loop.counter: counter + 1, **loop.body.sizes})
        # A call with no work, so that even a loop without kernels can be cancelled.
        nothing = code.register(0)
        code.call(nothing, [], nothing, nothing, 0)
        code.emit(Opcode.JUMP, nothing, top)
    code.known.update(zip(loop.results, blocks, strict=True))
