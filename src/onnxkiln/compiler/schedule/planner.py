"""Turns a schedule into a plan: guards, memory and kernel calls, stage by stage.

A stage ends after each operation that defines a size. At the start of one, all its sizes are
known: its guards are checked, and its tensors get one block of memory.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnxkiln.base.report import Rewrite
from onnxkiln.compiler.kernels.kernel import Address, Kernel
from onnxkiln.compiler.schedule import control
from onnxkiln.compiler.schedule.arena import assign_slots
from onnxkiln.compiler.schedule.assembler import Assembler
from onnxkiln.compiler.schedule.chains import with_chains
from onnxkiln.compiler.schedule.fusion import ControlStep, FusedKernel, Schedule
from onnxkiln.compiler.schedule.library import Library
from onnxkiln.compiler.tensor.cache import Appended
from onnxkiln.compiler.tensor.core import BitsOf, Input, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import Origin
from onnxkiln.engine import plan
from onnxkiln.engine.image import ImageWriter
from onnxkiln.engine.plan import Op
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
    def __init__(self, library: Library, image: ImageWriter) -> None:
        self.code = Assembler()
        self.rewrites: list[Rewrite] = []
        self.kernel_registers: dict[str, int] = {}
        self.host_calls: list[dict[str, Any]] = []
        # What to say about an instruction if it fails or is profiled, by its number.
        self.notes: dict[int, dict[str, Any]] = {}
        self._library, self._image = library, image
        self._givers: dict[Symbol, str] = {}  # The input that each free size is read from.
        self._weights: dict[Tensor, int] = {}

    def take_inputs(self, inputs: Sequence[Input]) -> list[dict[str, Any]]:
        """Read each input's address and sizes from its array object, in the next registers.

        This starts an entry point, which may count on nothing that an earlier one has computed.
        """
        code = self.code
        code.known.clear()
        objects = [code.new_register() for _ in inputs]
        for tensor, array in zip(inputs, objects, strict=True):
            code.known[tensor] = code.compute(Op.LOAD, array, plan.ARRAY_ADDRESS)
            sizes = code.compute(Op.LOAD, array, plan.ARRAY_SIZES)
            for axis, size in enumerate(tensor.shape):
                symbol = dims.as_atom(size)
                if isinstance(symbol, Symbol) and symbol not in code.known:
                    code.known[symbol] = code.compute(Op.LOAD, sizes, 8 * axis)
                    self._givers[symbol] = tensor.name
                    continue
                given = Symbol("given")
                code.known[given] = code.compute(Op.LOAD, sizes, 8 * axis)
                message = f'input "{literal(tensor.name)}" has size {{}} on axis {axis}, not {{}}'
                guard = Guard(dims.is_equal(given.dim, size), message, (given.dim, size))
                self._check(guard, Origin("", ""))
        return [self._describe_input(tensor) for tensor in inputs]

    def _describe_input(self, tensor: Input) -> dict[str, Any]:
        default = tensor.default
        stored = None if default is None else [self._image.add_weight(default), default.shape]
        return {"name": tensor.name, "dtype": tensor.dtype.str, "default": stored}

    def write(self, schedule: Schedule, outputs: Mapping[Tensor, tuple[str, Shape]]) -> None:
        """Plan one scope. Tensors among `outputs` are written straight into the caller's arrays."""
        steps = with_chains(schedule)
        kernels = {step: self._library.add(step) for step in steps if isinstance(step, FusedKernel)}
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
            self._allocate_outputs(
                {tensor: outputs[tensor] for tensor in lives if tensor in outputs},
                foreseen=not ends,
            )
            places = self._reserve({t: life for t, life in lives.items() if t not in outputs})
            for step in steps[start:end]:
                if isinstance(step, ControlStep):
                    control.write(self, step)
                    continue
                for target in filter(places.__contains__, _targets(step)):
                    self.code.known[target] = self._place(*places.pop(target), target.nbytes)
                self._call(step, *kernels.pop(step))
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
            message = guard.message + cause
            note = {"message": message, "details": details, "node": self.describe(origin)}
            code.known["checked", guard.holds] = holds = code.register(guard.holds)
            self.notes[code.emit(Op.GUARD, holds)] = note
        return True

    def describe(self, origin: Origin) -> list[Any]:
        """A node's name, its operator, and the registers of its inputs' sizes where known."""
        code = self.code
        inputs = [
            [name, [code.register(size) if code.can_compute(size) else None for size in shape]]
            for name, shape in origin.inputs
        ]
        return [origin.name, origin.operator, inputs]

    def host_call(self, call: dict[str, Any]) -> int:
        self.host_calls.append(call)
        return self.code.emit(Op.HOST_CALL, len(self.host_calls) - 1)

    def _allocate_outputs(
        self, outputs: Mapping[Tensor, tuple[str, Shape]], *, foreseen: bool
    ) -> None:
        """With `foreseen`, their shapes follow from those of the inputs."""
        code = self.code
        arrays = {tensor: code.new_register() for tensor in outputs}
        if outputs:
            wanted = [
                [name, _type_name(tensor), [code.register(size) for size in shape], arrays[tensor]]
                for tensor, (name, shape) in outputs.items()
            ]
            self.host_call({"kind": "outputs", "arrays": wanted, "foreseen": foreseen})
        for tensor, array in arrays.items():
            code.known[tensor] = code.compute(Op.LOAD, array, plan.ARRAY_ADDRESS)

    def _reserve(self, lives: Mapping[Tensor, tuple[int, int]]) -> dict[Tensor, tuple[int, int]]:
        """Ask for a stage's memory. Gives the registers of each tensor's base and offset."""
        code = self.code
        base, end = code.new_register(), code.register(0)
        places: dict[Tensor, tuple[int, int]] = {}
        for slot in assign_slots(lives):
            places |= dict.fromkeys(slot.tenants, (base, end))
            end = code.compute(Op.ADD, end, code.combine(Op.MAX, [*map(code.register, slot.sizes)]))
        if places:
            code.emit(Op.RESERVE, end, base, code.new_register())
        return places

    def _place(self, base: int, offset: int, length: Dim) -> int:
        address = self.code.new_register()
        self.code.emit(Op.PLACE, address, base, offset, self.code.register(length))
        return address

    def address(self, tensor: Tensor, offset: Dim = 0) -> int:
        """The register with the address of an element of a stored tensor."""
        code = self.code
        if tensor not in code.known:
            if tensor not in self._weights:
                self._weights[tensor] = self._image.add_weight(
                    value(tensor).transpose(tensor.order)
                )
            place = code.register(self._weights[tensor])
            code.known[tensor] = self._place(plan.WEIGHTS, place, tensor.nbytes)
        if offset == 0:
            return code.known[tensor]
        return code.compute(
            Op.ADD, code.known[tensor], code.register(offset * tensor.dtype.itemsize)
        )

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
        note = {
            "kernel": name,
            "operator": fused.operator,
            "nodes": [*dict.fromkeys(name for each in origins.values() for name in each.sources)],
            "flops": code.register(kernel.flops),
            "work": work[:2],
            "faults": [[subject, self.describe(origin)] for subject, origin in kernel.faults],
        }
        self.notes[code.call(self.kernel_registers[name], arguments, *work)] = note
        if len(nodes) > 1 or fused.declined:
            fusion = _FUSIONS.get(kernel.template, f"{kernel.template} epilogue")
            self.rewrites.append(Rewrite(fusion, nodes, fused.declined))


def _defines_sizes(step: FusedKernel | ControlStep) -> bool:
    return isinstance(step, ControlStep) and bool(step.operation.defines)


def _targets(step: FusedKernel) -> list[Tensor]:
    return [layer.target for layer in (*step.chained, step)]


def _touched(kernel: Kernel) -> Iterable[Tensor]:
    return (argument.tensor for argument in kernel.arguments if isinstance(argument, Address))


def _reads(step: ControlStep) -> Iterable[Tensor]:
    return (
        *step.operation.sources,
        *(used for block in step.blocks for used in block.captured),
    )


def _type_name(output: Tensor) -> str:
    return output.known_as.dtype.name if isinstance(output.known_as, BitsOf) else output.dtype.str
