"""Turns a schedule into a plan: guards, memory and kernel calls, stage by stage.

A stage ends after each operation that defines a size. At the start of one, all its sizes are
known: its guards are checked, and its tensors get one block of memory.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import Array
from onnxkiln.compiler.kernels.kernel import Address, Kernel
from onnxkiln.compiler.schedule import control
from onnxkiln.compiler.schedule.arena import assign_slots
from onnxkiln.compiler.schedule.assembler import Assembler
from onnxkiln.compiler.schedule.chains import with_chains
from onnxkiln.compiler.schedule.fusion import ControlStep, FusedKernel, Schedule
from onnxkiln.compiler.schedule.library import Library
from onnxkiln.compiler.schedule.messages import message
from onnxkiln.compiler.tensor.cache import Appended
from onnxkiln.compiler.tensor.core import BitsOf, Constant, Input, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import STRING, Origin
from onnxkiln.engine import abi, plan
from onnxkiln.engine.header import (
    ONNX_TYPES,
    Default,
    Failure,
    HostCall,
    PlanInput,
    PlanOutput,
    ProfileStep,
)
from onnxkiln.engine.image import ImageWriter
from onnxkiln.engine.plan import Opcode
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol
from onnxkiln.sizes.guards import Guard, literal

_FUSIONS = {
    "map": "elementwise chain",
    "reduce": "reduction chain",
    "quantize": "quantization of a product's rows",
    "attention": "fused attention",
    "chain": "convolution chain",
}


class Planner:
    def __init__(
        self, library: Library, image: ImageWriter, after_step: Callable[[], None]
    ) -> None:
        """`after_step` is called when a kernel has been written, and again when it is planned."""
        self.code = Assembler()
        self.rewrites: list[Rewrite] = []
        self.kernel_registers: dict[str, int] = {}
        self.host_calls: list[HostCall] = []
        self.failures: list[Failure] = []
        self.steps: dict[int, ProfileStep] = {}
        self.outputs: dict[str, PlanOutput] = {}  # Those of the current entry point.
        self._library, self._image, self._after_step = library, image, after_step
        self._givers: dict[Symbol, str] = {}  # The input that each free size is read from.
        self._weights: dict[Hashable, int] = {}

    def take_inputs(self, inputs: Sequence[Input]) -> tuple[PlanInput, ...]:
        """Read each input's address and sizes from its tensor.

        This starts an entry point, which may count on nothing that an earlier one has computed.
        """
        code = self.code
        code.known.clear()
        self.outputs = {}
        objects = [code.new_register() for _ in inputs]
        for tensor, array in zip(inputs, objects, strict=True):
            code.known[tensor] = code.compute(Opcode.LOAD, array, 8 * abi.TENSOR_DATA)
            sizes = code.compute(Opcode.LOAD, array, 8 * abi.TENSOR_SHAPE)
            for axis, size in enumerate(tensor.shape):
                symbol = dims.as_atom(size)
                if isinstance(symbol, Symbol) and symbol not in code.known:
                    code.known[symbol] = code.compute(Opcode.LOAD, sizes, 8 * axis)
                    self._givers[symbol] = tensor.name
                    continue
                given = Symbol("given")
                code.known[given] = code.compute(Opcode.LOAD, sizes, 8 * axis)
                problem = f'input "{literal(tensor.name)}" has size {{}} on axis {axis}, not {{}}'
                guard = Guard(dims.is_equal(given.dim, size), problem, (given.dim, size))
                self._check(guard, Origin("", ""))
        return tuple(map(self._describe_input, inputs, objects))

    def _describe_input(self, tensor: Input, register: int) -> PlanInput:
        default = None
        if tensor.default is not None:
            offset = self._image.add_weight(tensor.default)
            room = self.code.new_registers(abi.TENSOR_WORDS)
            default = Default(offset, tensor.default.shape, room)
        types = tensor.dtype.str, _onnx_type(tensor)
        return PlanInput(tensor.name, *types, _fixed_sizes(tensor.shape), register, default)

    def write(self, schedule: Schedule, outputs: Mapping[Tensor, tuple[str, Shape]]) -> None:
        """Plan one scope. Tensors among `outputs` are written straight into the caller's arrays."""
        steps = with_chains(schedule)
        kernels: dict[FusedKernel, tuple[str, Kernel]] = {}
        for step in steps:
            if isinstance(step, FusedKernel):
                kernels[step] = self._library.add(step)
                self._after_step()
        last_use = {
            tensor: position
            for position, step in enumerate(steps)
            for tensor in (
                _reads(step) if isinstance(step, ControlStep) else _touched(kernels[step][1])
            )
        } | dict.fromkeys(schedule.results, len(steps))
        ends = [at + 1 for at, step in enumerate(steps) if _defines_sizes(step)]
        checks = schedule.scope.checks
        for start, end in zip([0, *ends], [*ends, len(steps)], strict=True):
            checks = [check for check in checks if not self._check(*check)]
            lives: dict[Tensor, tuple[int, int]] = {}
            for position in range(start, end):
                if not isinstance(step := steps[position], FusedKernel):
                    continue
                if isinstance(step.target, Appended):
                    self.code.known[step.target] = self.address(step.target.buffer)
                else:
                    for target in filter(last_use.__contains__, _targets(step)):
                        lives.setdefault(target, (position, last_use[target]))
            self._allocate_outputs({x: outputs[x] for x in lives if x in outputs})
            places = self._reserve({t: life for t, life in lives.items() if t not in outputs})
            for step in steps[start:end]:
                if isinstance(step, ControlStep):
                    control.write(self, step)
                    continue
                for target in filter(places.__contains__, _targets(step)):
                    self.code.known[target] = self._place(*places.pop(target), target.nbytes)
                self._call(step, *kernels.pop(step))
                self._after_step()
        assert not checks

    def _check(self, guard: Guard, origin: Origin) -> bool:
        """Emit a guard, if the sizes that it is about are known by now."""
        code = self.code
        if not all(map(code.can_compute, (guard.holds, *guard.details))):
            return False
        if ("checked", guard.holds) not in code.known:
            details = [code.register(detail) for detail in guard.details]
            givers = {self._givers.get(symbol) for symbol in dims.symbols(guard.holds)}
            names = " and ".join(sorted(f'"{literal(name)}"' for name in givers if name))
            cause = f", given the shape of {names}" if names and origin.operator else ""
            text = message(code, guard.message + cause, details, origin)
            code.known["checked", guard.holds] = holds = code.register(guard.holds)
            self.failures.append(Failure(code.emit(Opcode.GUARD, holds), 0, text))
        return True

    def _allocate_outputs(self, outputs: Mapping[Tensor, tuple[str, Shape]]) -> None:
        if not outputs:
            return
        code = self.code
        sizes = {x: tuple(map(code.register, shape)) for x, (_, shape) in outputs.items()}
        instruction = code.emit(Opcode.OUTPUTS)
        for tensor, (name, shape) in outputs.items():
            self.outputs[name] = output = PlanOutput(
                name=name,
                dtype=_type_name(tensor),
                onnx_type=_onnx_type(tensor),
                shape=_fixed_sizes(shape),
                tensor=code.new_registers(2),
                item_size=tensor.dtype.itemsize,
                sizes=sizes[tensor],
                instruction=instruction,
            )
            code.known[tensor] = code.compute(Opcode.LOAD, output.tensor, 8 * abi.TENSOR_DATA)

    def _reserve(self, lives: Mapping[Tensor, tuple[int, int]]) -> dict[Tensor, tuple[int, int]]:
        """Ask for a stage's memory. Gives the registers of each tensor's base and offset."""
        code = self.code
        if not lives:
            return {}
        base, end = code.new_block(), code.register(0)
        places: dict[Tensor, tuple[int, int]] = {}
        for slot in assign_slots(lives):
            places |= dict.fromkeys(slot.tenants, (base, end))
            end = code.compute(
                Opcode.ADD, end, code.combine(Opcode.MAX, [*map(code.register, slot.sizes)])
            )
        code.emit(Opcode.RESERVE, end, base)
        return places

    def _place(self, base: int, offset: int, length: Dim) -> int:
        address = self.code.new_register()
        self.code.emit(Opcode.PLACE, address, base, offset, self.code.register(length))
        return address

    def address(self, tensor: Tensor, offset: Dim = 0) -> int:
        """The register with the address of an element of a stored tensor."""
        code = self.code
        if tensor not in code.known:
            place = code.register(self._weight_offset(tensor))
            code.known[tensor] = self._place(plan.WEIGHTS, place, tensor.nbytes)
        if offset == 0:
            return code.known[tensor]
        return code.compute(
            Opcode.ADD, code.known[tensor], code.register(offset * tensor.dtype.itemsize)
        )

    def _weight_offset(self, tensor: Tensor) -> int:
        identify = tensor.identify if isinstance(tensor, Constant) else None
        key = identify() if identify else tensor

        def load() -> Array:
            return value(tensor).transpose(tensor.order)

        if key not in self._weights and identify:
            self._weights[key] = self._image.defer_weight(tensor.fixed_bytes, load)
        elif key not in self._weights:
            self._weights[key] = self._image.add_weight(load())
        return self._weights[key]

    def _call(self, fused: FusedKernel, name: str, kernel: Kernel) -> None:
        code = self.code
        if name not in self.kernel_registers:
            self.kernel_registers[name] = code.new_register()
        arguments = [
            self.address(*argument) if isinstance(argument, Address) else code.register(argument)
            for argument in kernel.arguments
        ]
        origins = {origin.name: origin for origin in reversed(fused.origins) if origin.name}
        nodes = tuple(origins)
        panels = -kernel.panels if kernel.joins_frames else kernel.panels
        work = code.register(kernel.units), code.register(kernel.cost), panels
        sources = dict.fromkeys(name for each in origins.values() for name in each.sources)
        step = ProfileStep(
            name, fused.operator, (*sources,), code.register(kernel.flops), *work[:2]
        )
        quoted = plan.FAULT_INDEX, plan.FAULT_SIZE
        faults = [message(code, str(subject), quoted, origin) for subject, origin in kernel.faults]
        instruction = code.call(self.kernel_registers[name], arguments, *work)
        self.steps[instruction] = step
        self.failures += [Failure(instruction, *each) for each in enumerate(faults, 1)][::-1]
        if len(nodes) > 1 or fused.declined:
            fusion = _FUSIONS.get(kernel.template, f"{kernel.template} epilogue")
            self.rewrites.append(Rewrite(fusion, nodes, fused.declined))


def _defines_sizes(step: FusedKernel | ControlStep) -> bool:
    return isinstance(step, ControlStep) and bool(step.operation.defines)


def _targets(step: FusedKernel) -> list[Tensor]:
    targets = [layer.target for layer in (*step.chained, step)]
    return targets if step.floats is None else [*targets, step.floats]


def _touched(kernel: Kernel) -> Iterable[Tensor]:
    return (argument.tensor for argument in kernel.arguments if isinstance(argument, Address))


def _reads(step: ControlStep) -> Iterable[Tensor]:
    return (
        *step.operation.sources,
        *(used for block in step.blocks for used in block.captured),
    )


def _fixed_sizes(shape: Shape) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else -1 for size in shape)


def _onnx_type(tensor: Tensor) -> int:
    dtype = tensor.known_as.dtype if isinstance(tensor.known_as, BitsOf) else tensor.dtype
    return ONNX_TYPES.get("object" if dtype == STRING else dtype.name, 0)


def _type_name(output: Tensor) -> str:
    return output.known_as.dtype.name if isinstance(output.known_as, BitsOf) else output.dtype.str
