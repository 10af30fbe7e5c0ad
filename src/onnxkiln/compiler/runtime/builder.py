"""What the runtime's functions share: their private words, and how they read the header."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.engine import plan
from onnxkiln.engine.header import EntryPoint, Header
from onnxkiln.engine.records import COUNT_SHIFT, OFFSET_MASK, Record

# The words of an opened model. FRAMES starts the list of all its frames, which only grows.
MODEL_HOST, MODEL_HEADER, MODEL_WEIGHTS, MODEL_KERNELS, MODEL_FRAMES, MODEL_RUNS = range(6)
MODEL_WORDS = 6

# A frame's private registers.
MODEL, HOST, HEADER, TABLE, SCRATCH = range(plan.FIRST_PRIVATE, plan.FIRST_PRIVATE + 5)
NEXT_FRAME, IS_BUSY, KEPT_BYTES = range(SCRATCH + 1, SCRATCH + 4)
ENTRY_POINT, MEMORY_LIMIT, NEEDED_BYTES, STOPS_AT_PLACES = range(KEPT_BYTES + 1, KEPT_BYTES + 5)


@dataclass(frozen=True)
class View:
    """Emits the reads of one record of the header."""

    header: Value
    kind: type[Record]
    address: Value

    @classmethod
    def of_header(cls, header: Value) -> View:
        return cls(header, Header, header)

    @classmethod
    def of_entry_point(cls, frame: Memory) -> View:
        return cls(frame[HEADER], EntryPoint, frame[ENTRY_POINT])

    def __getitem__(self, field: str) -> Value:
        """The field's word. For a record that is None, it is 0."""
        return Memory(self.address)[list(self.kind.kinds).index(field)]

    def count(self, field: str) -> Value:
        return self[field] >> COUNT_SHIFT

    def words(self, field: str) -> Memory:
        """What the field refers to."""
        return Memory(self.header + (self[field] & OFFSET_MASK))

    def record(self, field: str) -> View:
        return View(self.header, self.kind.kinds[field], self.words(field).address)

    def item(self, field: str, number: Number) -> View:
        """A record of a tuple."""
        address = self.header + (self.words(field)[number] & OFFSET_MASK)
        return View(self.header, get_args(self.kind.kinds[field])[0], address)

    def items(self, field: str) -> Iterator[tuple[Value, View]]:
        """Yields the body of a loop over a tuple of records."""
        with self.header.code.loop(self.count(field)) as number:
            yield number, self.item(field, number)

    def numbers(self, field: str) -> Iterator[Value]:
        """Yields the body of a loop over a tuple of integers."""
        with self.header.code.loop(self.count(field)) as number:
            yield self.words(field)[number]


def return_if(code: Code, condition: Value, result: Number | None = None) -> None:
    with code.when(condition):
        code.leave(result)
