"""What all kernels share: how they are called, and where their arguments come from.

A kernel is `(frame, argument list, first unit, end unit, scratch, frames, count)`. Its work is a
number of *units* that threads may do in any order. Each argument is the number of a register in the
frame, so one function serves every step that differs only in its sizes and addresses. `frames`
lists just that frame, unless the kernel `joins_frames`.
"""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import INT32, Subject
from onnxkiln.engine import plan
from onnxkiln.sizes.dims import Dim

KERNEL_PARAMETERS = 7


class Address(NamedTuple):
    """An element of a stored tensor."""

    tensor: Tensor
    offset: Dim


class Subroutine(Hashable, Protocol):
    """A function that kernels call, and that is compiled once for all models."""

    @property
    def name(self) -> str: ...

    def function(self, isa: Isa) -> Function: ...


@dataclass(frozen=True)
class Kernel:
    template: str
    function: Function
    arguments: tuple[Address | Dim, ...]
    units: Dim
    cost: Dim  # Roughly, in cycles of one core. It decides whether threads are worth waking.
    faults: tuple[Subject, ...]  # For each index check, what its error message names.
    tiles: frozenset[Subroutine] = frozenset()
    flops: Dim = 0
    panels: int = 0  # How many panels of constant weights there are, if units are ordered by them.
    joins_frames: bool = False  # Whether one call can serve frames that have one unit a panel.


class KernelCode(Code):
    def __init__(self, isa: Isa) -> None:
        super().__init__(isa, KERNEL_PARAMETERS)
        frame, numbers, self.first, self.end, self.scratch, frames, self.frame_count = (
            self.parameters
        )
        self.frames = Memory(frames)
        self._frame, self._list = Memory(frame), Memory(numbers, INT32)
        self._arguments: dict[Address | Dim, int] = {}
        self._loaded: dict[int, Value] | None = {}
        self._faults: list[Subject] = []
        self.relocated: dict[Tensor, Value] = {}  # Addresses that do not come from the plan.

    def size(self, dim: Dim) -> Value:
        """The value of a formula that depends on no loop index."""
        return self.constant(dim) if isinstance(dim, int) else self._argument(dim)

    def memory(self, tensor: Tensor, offset: Dim = 0) -> Memory:
        if tensor in self.relocated:
            return Memory(self.relocated[tensor], tensor.dtype).at(self.size(offset))
        return Memory(self._argument(Address(tensor, offset)), tensor.dtype)

    def _argument(self, argument: Address | Dim) -> Value:
        number = self._arguments.setdefault(argument, len(self._arguments))
        if self._loaded is None:
            return self._frame[self._list[number]]
        if number not in self._loaded:
            with self.at_entry():
                self._loaded[number] = self._frame[self._list[number]]
        return self._loaded[number]

    @contextlib.contextmanager
    def in_frame(self, frame: Value) -> Iterator[None]:
        """Read arguments from another frame, at the point of use instead of at the entry."""
        outer = self._frame, self._loaded
        self._frame, self._loaded = Memory(frame), None
        yield
        self._frame, self._loaded = outer

    def fail(self, subject: Subject, index: Number, size: Number) -> None:
        """Record that an index lies outside its axis. The run stops after this kernel."""
        self._faults.append(subject)
        self._frame[plan.FAULT] = len(self._faults)
        self._frame[plan.FAULT_INDEX] = index
        self._frame[plan.FAULT_SIZE] = size

    def kernel(
        self,
        template: str,
        units: Dim,
        cost: Dim,
        tiles: frozenset[Subroutine] = frozenset(),
        flops: Dim = 0,
        panels: int = 0,
    ) -> Kernel:
        arguments, faults = tuple(self._arguments), tuple(self._faults)
        return Kernel(template, self.finish(), arguments, units, cost, faults, tiles, flops, panels)
