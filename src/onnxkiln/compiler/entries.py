"""Plans a model's entry points, and gathers what the planner wrote into the image's header."""

from collections.abc import Sequence

import numpy as np

from onnxkiln.compiler.lowering.model import Lowered
from onnxkiln.compiler.lowering.streaming import LoweredStep
from onnxkiln.compiler.schedule.fusion import schedule
from onnxkiln.compiler.schedule.messages import OVERFLOW
from onnxkiln.compiler.schedule.planner import Planner
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.engine.header import EntryPoint, Header, Linked, ObjectTypes, StreamLayout
from onnxkiln.engine.plan import Opcode
from onnxkiln.engine.records import replaced


def plan_entry_point(
    planner: Planner, lowered: Lowered, also_stored: Sequence[Tensor] = ()
) -> EntryPoint:
    start, inputs = planner.code.here, planner.take_inputs(lowered.inputs)
    planner.write(schedule(lowered.scope, [*lowered.outputs, *also_stored]), lowered.outputs)
    planner.code.emit(Opcode.END)
    outputs = tuple(planner.outputs[name] for name, _ in lowered.outputs.values())
    names = tuple(spec.name for spec in lowered.specs)
    return EntryPoint(start, planner.code.here, inputs, outputs, names)


def plan_in_place(planner: Planner, step: LoweredStep, ordinary: EntryPoint) -> EntryPoint:
    """Its inputs and outputs are numbered as the ordinary one's, and the sizes come last."""
    entry = plan_entry_point(planner, step.lowered, step.appended)
    sizes, *inputs = entry.inputs
    outputs = (planner.outputs.get(x.name) or replaced(x, instruction=-1) for x in ordinary.outputs)
    return replaced(entry, inputs=(*inputs, sizes), outputs=tuple(outputs))


def header_of(
    planner: Planner,
    entry_points: Sequence[EntryPoint],
    stream: StreamLayout | None,
    objects: ObjectTypes | None,
    kernels: Linked,
    runtime: Linked,
) -> Header:
    code = planner.code
    registers = np.array(code.registers, np.int64)
    for name, register in planner.kernel_registers.items():
        registers[register] = kernels.exports[name]
    return Header(
        entry_points=tuple(entry_points),
        stream=stream,
        padding=None,
        table=memoryview(code.table()),
        instruction_count=code.here,
        registers=memoryview(registers.tobytes()),
        kernel_registers=tuple(planner.kernel_registers.values()),
        blocks=tuple(code.blocks),
        host_calls=tuple(planner.host_calls),
        failures=(*planner.failures, OVERFLOW),
        steps=planner.steps,
        objects=objects,
        kernels=kernels,
        runtime=runtime,
    )
