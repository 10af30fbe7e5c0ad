"""What shape rules take for granted, kept so that it can be checked before a run."""

from __future__ import annotations

from dataclasses import dataclass

from onnxkiln.base.errors import ModelError
from onnxkiln.sizes.dims import Dim, at_most, is_equal, is_less, symbols, terms


class ShapeError(ModelError):
    """Shapes that fit together for no input at all."""


@dataclass(frozen=True)
class Guard:
    """`holds` must be positive. Otherwise `message` is formatted with the values of `details`."""

    holds: Dim
    message: str
    details: tuple[Dim, ...]


class Guards:
    """The guards of one scope, which also knows the equalities of the scopes around it."""

    def __init__(self, outer: Guards | None = None) -> None:
        self.recorded: list[Guard] = []
        self._simpler: dict[Dim, Dim] = dict(outer._simpler) if outer else {}

    def require(self, holds: Dim, message: str, *details: Dim) -> None:
        if at_most(holds, 0):
            raise ShapeError(message.format(*details))
        if not at_most(1, holds):
            self.recorded.append(Guard(holds, message, details))

    def ordered(self, a: Dim, b: Dim, message: str) -> None:
        """Require `a <= b`. The message may show both."""
        self.require(is_less(a, b + 1), message, a, b)

    def equal(self, a: Dim, b: Dim, message: str = "sizes {} and {} must be equal") -> Dim:
        """Require `a == b`, and return the simpler of the two."""
        if self.simplest(a) == self.simplest(b):
            return self.simplest(a)
        self.require(is_equal(a, b), message, a, b)
        kept, dropped = sorted((self.simplest(a), self.simplest(b)), key=_complexity)
        if not isinstance(dropped, int):
            self._simpler[dropped] = kept
        return kept

    def simplest(self, dim: Dim) -> Dim:
        """The simplest formula that the guards so far make equal to `dim`."""
        while dim in self._simpler:
            dim = self._simpler[dim]
        return dim


def literal(text: str) -> str:
    """`text` as a part of a guard's message, in which braces stand for details."""
    return text.replace("{", "{{").replace("}", "}}")


def _complexity(dim: Dim) -> tuple[int, int]:
    """Newer atoms are built from older ones, so the newest one says how involved a formula is."""
    newest = max((atom.serial for monomial in terms(dim) for atom in monomial), default=-1)
    return newest, len(symbols(dim))
