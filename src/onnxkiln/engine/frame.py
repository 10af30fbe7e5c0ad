"""One run's registers and memory, and what Python does when the run is suspended."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array
from onnxkiln.base.system import total_memory
from onnxkiln.engine import plan
from onnxkiln.engine.failures import describe_failure, describe_node
from onnxkiln.engine.image import Loaded
from onnxkiln.engine.memory import Block
from onnxkiln.engine.objects import STRING, Codec
from onnxkiln.engine.plan import COUNTER, FAULT, SUSPENDED, WORDS, Op

_MACHINE_BYTES = total_memory() or plan.LARGEST_SIZE
# Between runs, a frame keeps a small arena always, a large one while needed, and a huge one never.
LARGE_ARENA = 16 << 20
HUGE_ARENA = min(1 << 30, _MACHINE_BYTES // 16)
_HOST_CALL, _RESERVE = int(Op.HOST_CALL), int(Op.RESERVE)


class Frame:
    """Serves one request at a time, and keeps its arena for the next."""

    def __init__(self, program: Loaded) -> None:
        self._program = program
        self._own = Block(8 * len(program.registers), huge=False), Block(plan.SCRATCH_BYTES)
        self.address, self.scratch = (block.address for block in self._own)
        self.registers = self._own[0].words()
        self.registers[: len(program.registers)] = program.registers
        self.registers[plan.ALONE] = self.address
        self._words, self.entry = np.asarray(self.registers), program.entry_points[0]
        self._blocks: dict[int, Block] = {}  # By the register of their capacity.
        self._underused: set[int] = set()  # Blocks of which no recent run has needed a quarter.
        self.kept_bytes = 0
        self._held: dict[int, Any] = {}  # What the run points into.
        self._needs: dict[int, int] = {}
        self._limit = _MACHINE_BYTES
        self._furthest = 0
        self._out: Mapping[str, Array] = {}
        self.outputs: dict[str, Array] = {}
        self._codec: Codec | None = None
        self._refusal: InputError | None = None  # Of inputs that the codec could not encode.

    @property
    def arena_bytes(self) -> int:
        """What the last run needed, if it had a memory limit."""
        return sum(self._needs.get(capacity, 0) for capacity in self._blocks)

    def share_done(self) -> float:
        """How far along the plan the run has come. A loop does not take it back."""
        self._furthest = max(self._furthest, self.registers[COUNTER])
        return (self._furthest - self.entry.start) / (self.entry.end - self.entry.start)

    def begin(self, request: Request) -> None:
        registers, program = self.registers, self._program
        given = {**program.defaults, **request.inputs} if program.defaults else request.inputs
        self.entry = inputs, _, start, _, first = program.entry_points[request.in_place]
        registers[COUNTER] = self._furthest = start
        registers[SUSPENDED] = registers[FAULT] = 0
        self._out, self._needs, self._limit = request.out or {}, {}, _MACHINE_BYTES
        if program.objects:
            self._codec = Codec(program.objects, self._out)
            self._out = self._codec.numeric_buffers
            try:
                given = self._held[first] = self._codec.encode_inputs(given)
            except InputError as error:  # It is raised later, so that it fails this run alone.
                self._refusal, registers[SUSPENDED] = error, 1
                return
        self._words[first : first + len(inputs)] = [id(given[name]) for name in inputs]
        if request.memory_limit is not None:
            self._limit = min(request.memory_limit, _MACHINE_BYTES)
            # Have the plan ask for every block, so that all of them are counted.
            for capacity in self._blocks:
                registers[capacity] = 0

    def answer(self, names: Sequence[str]) -> dict[str, Array]:
        if self._codec is None:
            return {name: self.outputs[name] for name in names}
        return {name: self._codec.decode_output(name, self.outputs) for name in names}

    def end(self) -> None:
        self._codec = self._refusal = None
        self._out, self._held, self.outputs = {}, {}, {}
        if self.kept_bytes > HUGE_ARENA:
            self._free(list(self._blocks))

    def trim(self) -> None:
        """Free the blocks that have been far too large for every run since the last call."""
        self._free(list(self._underused))
        self._underused = set(self._blocks)
        for capacity, block in self._blocks.items():
            # Understate the capacity: a run that needs the block suspends and marks it as used.
            self.registers[capacity] = min(self.registers[capacity], block.length // 4)

    def _free(self, capacities: Sequence[int]) -> None:
        for capacity in capacities:
            self.registers[capacity] = 0
            self._underused.discard(capacity)
            self.kept_bytes -= self._blocks.pop(capacity).length

    def serve(self) -> bool:
        """Do what the suspended plan waits for. Says whether the run is over."""
        registers, program = self.registers, self._program
        if self._refusal:
            raise self._refusal
        at = registers[COUNTER]
        op, *operands = program.table[at * WORDS : (at + 1) * WORDS]
        if op == _HOST_CALL and program.host_calls[operands[0]]["kind"] == "end":
            return True
        self._serve(op, operands)
        registers[COUNTER], registers[SUSPENDED] = at + 1, 0
        return False

    def _serve(self, op: int, operands: Sequence[int]) -> None:
        if op == _HOST_CALL:
            call = self._program.host_calls[operands[0]]
            if call["kind"] == "outputs":
                self._make_outputs(call["arrays"])
            else:
                self._call_numpy(call)
        elif op == _RESERVE:
            self._reserve(*operands[:4])
        else:
            note = self._program.image.notes.get(self._show(COUNTER), {})
            raise InputError(describe_failure(op, note, self.registers[FAULT], self._show))

    def _new_output(self, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def _count(self, register: int, length: int) -> None:
        self._needs[register] = length
        if (total := sum(self._needs.values())) > self._limit:
            whose = "this machine has" if self._limit == _MACHINE_BYTES else "the limit is"
            raise InputError(
                f"these inputs need at least {total:,} bytes of memory, and {whose} {self._limit:,}"
            )

    def _reserve(self, length: int, base: int, capacity: int, keep: int) -> None:
        registers, old = self.registers, self._blocks.get(capacity)
        needed = registers[length]
        self._count(capacity, needed)
        if old is None or old.length < needed:
            # Grow geometrically, so that inputs which get longer with every run rarely reallocate.
            roomy = max(needed, min(old.length * 2, self._limit // 4)) if old else needed
            try:
                block = self._blocks[capacity] = Block(roomy)
            except (OSError, MemoryError):
                raise InputError(f"there is no memory for an arena of {needed:,} bytes") from None
            self.kept_bytes += block.length - (old.length if old else 0)
            if old and keep:
                ctypes.memmove(block.address, old.address, old.length)
        block = self._blocks[capacity]
        if block is not old or needed > block.length // 4:
            self._underused.discard(capacity)
        offered = block.length // 4 if capacity in self._underused else block.length
        registers[base], registers[capacity] = block.address, min(offered, self._limit)

    def _make_outputs(self, wanted: Sequence[Any]) -> None:
        registers = self.registers
        for name, dtype, sizes, register in wanted:
            shape = tuple([registers[size] for size in sizes])
            array = self._out.get(name)
            if array is None:
                # Counting first keeps the debug frame, which fills its memory, within the limit.
                if (count := math.prod(shape)) > 512:
                    self._count(register, count * np.dtype(dtype).itemsize)
                try:
                    array = self._new_output(shape, dtype)
                except (MemoryError, OSError, ValueError):
                    raise InputError(f'there is no memory for output "{name}" {shape}') from None
            elif (array.shape, array.dtype) != (shape, dtype):
                raise InputError(
                    f'the buffer for output "{name}" is {array.dtype} of shape {array.shape}, '
                    f"but the output is {np.dtype(dtype)} of shape {shape}"
                )
            self.outputs[name], registers[register] = array, id(array)

    def _call_numpy(self, call: Mapping[str, Any]) -> None:
        from onnxkiln.engine import host

        registers = self.registers
        inputs = [None if given is None else self._view(*given) for given in call["inputs"]]
        try:
            results = host.call(call["function"], inputs, call["attributes"])
        except (ArithmeticError, LookupError, MemoryError, ValueError) as error:
            raise InputError(str(error) + describe_node(call["node"], self._show)) from error
        undefined = set(call["defines"])
        for result, (register, dtype, sizes) in zip(results, call["results"], strict=False):
            result = self._codec.encode(result) if self._codec and dtype == STRING else result
            array = np.require(result, dtype, ["C", "O", "A"])
            for size, length in zip(sizes, array.shape, strict=False):
                if size in undefined:
                    undefined.remove(size)
                    registers[size] = length
            if array.shape != (shape := tuple(registers[size] for size in sizes)):
                problem = f"it gave shape {array.shape} where {shape} was expected"
                raise InputError(problem + describe_node(call["node"], self._show))
            self._count(register, array.nbytes)
            self._held[register], registers[register] = array, id(array)

    def _view(self, address: int, dtype: str, sizes: Sequence[int]) -> Array:
        shape = [self.registers[size] for size in sizes]
        if 0 in shape:
            return np.empty(shape, object if dtype == STRING else dtype)
        endless = (ctypes.c_char * 2**60).from_address(self.registers[address])
        view: Array = np.ndarray(shape, dtype, memoryview(endless).toreadonly())
        return self._codec.decode(view) if self._codec and dtype == STRING else view

    def _show(self, register: int) -> str:
        return str(self.registers[register])
