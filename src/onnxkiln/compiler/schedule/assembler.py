"""Writes a plan's instructions, and turns formulas into registers."""

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import assert_never

import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.engine import plan
from onnxkiln.engine.plan import Opcode
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Atom, Derived, Dim, SizeOp, Symbol


class Assembler:
    def __init__(self) -> None:
        self.registers = [0] * plan.FIRST_FREE  # What a frame starts with.
        self._instructions: list[list[int]] = []
        self._argument_lists: list[int] = []
        self.blocks: list[int] = []  # The first register of each block of the arena.
        self._constants: dict[int, int] = {}
        # Registers that are sure to hold a value at this point of the plan.
        self.known: collections.ChainMap[Hashable, int] = collections.ChainMap()

    @property
    def here(self) -> int:
        """The number of the next instruction."""
        return len(self._instructions)

    def new_register(self, initial: int = 0) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def new_registers(self, count: int) -> int:
        """The first of several in a row."""
        self.registers += [0] * count
        return len(self.registers) - count

    def new_block(self) -> int:
        """The register with the address of a new block of the arena."""
        self.blocks.append(self.new_registers(plan.BLOCK_WORDS))
        return self.blocks[-1]

    def emit(self, op: Opcode, *operands: int) -> int:
        self._instructions.append([op, *operands, *[0] * (plan.WORDS - 1 - len(operands))])
        return self.here - 1

    def compute(self, op: Opcode, *operands: int) -> int:
        """A register with the result of an instruction that only computes."""
        if (op, operands) not in self.known:
            self.known[op, operands] = self.new_register()
            self.emit(op, self.known[op, operands], *operands)
        return self.known[op, operands]

    def call(
        self, kernel: int, arguments: Sequence[int], units: int, cost: int, panels: int
    ) -> int:
        position = len(self._argument_lists)
        self._argument_lists += arguments
        return self.emit(Opcode.CALL, kernel, position, units, cost, panels)

    @contextlib.contextmanager
    def only_if(self, test: int) -> Iterator[None]:
        """What is written inside runs only if the register is positive."""
        jump = self.emit(Opcode.JUMP, test)
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self._instructions[jump][2] = self.here

    def define(self, symbol: Symbol) -> int:
        """The register of a size that the plan will set."""
        return self.known.setdefault(symbol, self.new_register())

    def can_compute(self, dim: Dim) -> bool:
        return all(symbol in self.known for symbol in dims.symbols(dim))

    def register(self, dim: Dim) -> int:
        if isinstance(dim, int):
            if not -dims.WIDEST <= dim < dims.WIDEST:
                raise ModelError(f"the model needs a size of {dim}, which overflows 64 bits")
            if dim not in self._constants:
                self._constants[dim] = self.new_register(dim)
            return self._constants[dim]
        if dim not in self.known:
            terms = []
            for monomial, coefficient in dim.terms.items():
                number = [self.register(coefficient)] if coefficient != 1 or not monomial else []
                terms.append(self.combine(Opcode.MULTIPLY, [*map(self._atom, monomial), *number]))
            self.known[dim] = self.combine(Opcode.ADD, terms)
        return self.known[dim]

    def combine(self, op: Opcode, registers: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self.compute, op), registers)

    def _atom(self, atom: Atom) -> int:
        if atom not in self.known:
            assert isinstance(atom, Derived), f"{atom} is used before it is known"
            self.known[atom] = self._derive(atom)
        return self.known[atom]

    def _derive(self, atom: Derived) -> int:
        match atom.operation:
            case SizeOp.FLOOR | SizeOp.MIN | SizeOp.MAX | SizeOp.CHOOSE:
                return self.compute(Opcode[atom.operation.name], *map(self.register, atom.operands))
            case SizeOp.BROADCAST:
                first, *others = atom.operands
                rest = dims.stretched(*others)
                return self.register(dims.choose(dims.is_equal(first, 1), rest, first))
            case _:
                assert_never(atom.operation)

    def table(self) -> bytes:
        """The instructions, followed by the argument lists of the calls."""
        table = np.array(self._instructions, np.int32)
        table[table[:, 0] == Opcode.CALL, 2] += table.size
        return table.tobytes() + np.array(self._argument_lists, np.int32).tobytes()
