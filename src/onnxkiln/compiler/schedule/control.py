"""Plans the steps that are not kernels: reading sizes, host calls, branches and loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from onnxkiln.compiler.schedule.fusion import ControlStep, Schedule
from onnxkiln.compiler.tensor.operations import Branch, HostCall, Measure, Repeat
from onnxkiln.engine import plan
from onnxkiln.engine.plan import Op
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Symbol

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
        code.emit(Op.LOAD, size, address, 8 * number)
        size = code.compute(Op.MAX, size, code.register(symbol.low))
        code.known[symbol] = code.compute(Op.MIN, size, code.register(symbol.high))


def _host_call(planner: Planner, call: HostCall) -> None:
    code = planner.code
    sources = iter(call.sources)
    inputs = []
    for shape in call.shapes:
        source = None if shape is None else next(sources)
        inputs.append(
            None
            if source is None or shape is None
            else [planner.address(source), source.dtype.str, [*map(code.register, shape)]]
        )
    node = planner.describe(call.origin)
    defined = [code.define(symbol) for symbol in call.defines]
    results = [
        [code.new_register(), result.dtype.str, [*map(code.register, result.shape)]]
        for result in call.results
    ]
    call_site = {"function": call.function, "attributes": call.attributes, "node": node}
    arrays = {"inputs": inputs, "results": results, "defines": defined}
    planner.notes[planner.host_call({"kind": "host", **call_site, **arrays})] = {
        "kernel": f"host_{call.function}",
        "operator": call.origin.operator,
        "nodes": call.origin.sources,
        "flops": code.register(0),
    }
    for result, (array, *_) in zip(call.results, results, strict=True):
        assert isinstance(array, int)
        code.known[result] = code.compute(Op.LOAD, array, plan.ARRAY_ADDRESS)


def _assign(planner: Planner, sizes: Mapping[Symbol, Dim]) -> None:
    """Set symbols all at once: a new value may be in terms of the old ones."""
    code = planner.code
    fresh = [code.compute(Op.MOVE, code.register(size)) for size in sizes.values()]
    for symbol, register in zip(sizes, fresh, strict=True):
        code.emit(Op.MOVE, code.known[symbol], register)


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
                code.emit(Op.MOVE, address, planner.address(result))
    code.known.update(addresses.items())


def _repeat(planner: Planner, loop: Repeat, schedule: Schedule) -> None:
    code, counter = planner.code, loop.counter.dim
    blocks = [(code.new_register(), code.new_register()) for _ in loop.results]

    def copy_into(block: tuple[int, int], offset: Dim, source: int, length: Dim) -> None:
        code.emit(Op.RESERVE, code.register(offset + length), *block, int(offset != 0))
        destination = code.new_register()
        code.emit(Op.ADD, destination, block[0], code.register(offset))
        code.emit(Op.COPY, destination, source, code.register(length))

    for symbol in loop.defines:
        code.define(symbol)
    _assign(planner, {loop.counter: 0, **loop.start})
    for carried, first, block in zip(loop.carried, loop.sources, blocks, strict=False):
        copy_into(block, 0, planner.address(first), first.nbytes)
        code.known[carried] = block[0]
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
        code.emit(Op.JUMP, nothing, top)
    code.known.update(
        (result, base) for result, (base, _) in zip(loop.results, blocks, strict=True)
    )
