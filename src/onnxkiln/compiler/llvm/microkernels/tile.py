"""A tile is a microkernel compiled for one shape: a function that multiplies rows by a panel.

Each sum adds its terms in one fixed order, whatever the tile's height. A row's result therefore
does not depend on the rows around it, or on how threads share the work.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.values import Number

if TYPE_CHECKING:
    from onnxkiln.compiler.llvm.isa import Isa

WORD = 4
CACHE_LINE = 64


class TileShape(NamedTuple):
    rows: int
    vectors: int  # Its width, in units of `Isa.lanes` columns.


def tile_shapes(*rows: int) -> tuple[TileShape, ...]:
    """The tiles that are 1, 2, 3... vectors wide, given how many rows each has."""
    return tuple(TileShape(count, vectors) for vectors, count in enumerate(rows, 1))


class TileCall(NamedTuple):
    """The arguments of a tile."""

    height: Number  # How many of the tile's rows exist.
    rows: Number  # The address of a `[tap, tile row]` table of addresses in the left operand.
    taps: Number
    skip: Number  # Bytes to add to each of those addresses.
    depth: Number  # How many steps to take along each row.
    stride: Number  # The bytes from one step of a row to the next.
    panel: Number  # The address of the right operand, as `[tap, step, column, element]`.
    sums: Number  # The address of the `[tile row, column]` results.
    resume: Number  # 1 to add to those results, and 0 to overwrite them.
    ahead: Number  # An address to prefetch from.
    ahead_step: Number  # How many bytes that address moves on at each step.


@dataclass(frozen=True)
class Tile(ABC):
    rows: int
    vectors: int

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def multiply(self, code: Code, height: int) -> None:
        """Emit the loop for the first `height` rows. The code's parameters are a `TileCall`."""

    def finish(self, code: Code) -> None:  # noqa: B027
        """Emit whatever follows the loops, once for all heights."""

    def function(self, isa: Isa) -> Function:
        code = Code(isa, len(TileCall._fields))
        for height in code.cases(code.parameters[0], range(1, self.rows + 1)):
            self.multiply(code, height)
        self.finish(code)
        return code.finish()
