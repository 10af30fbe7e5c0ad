"""Expressions that match trees of nodes, for operators that exporters spell out.

`Var("x") * OpPattern("Sigmoid", Var("x"))` matches in either order of the product, and only if both
`x` are one value. `a | b` matches either. A number matches a constant of one element that is
exactly that number in the constant's own precision.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxkiln.graph.fact import Fact
from onnxkiln.graph.nodes import constant, made_by
from onnxkiln.graph.operators import operator


@dataclass(frozen=True)
class Match:
    values: Mapping[str, ir.Value] = field(default_factory=dict)
    nodes: tuple[ir.Node, ...] = ()
    scalar_rank: int = 0  # The highest rank among the scalars.

    def __getitem__(self, name: str) -> ir.Value:
        return self.values[name]

    def keeps_rank(self, x: Fact) -> bool:
        """A scalar of shape [1, 1, 1] would broadcast `x` up to three axes."""
        return self.scalar_rank <= len(x.shape or ())

    def bound(self, name: str | None, value: ir.Value) -> Iterator[Match]:
        if name is None or self.values.get(name) is value:
            yield self
        elif name not in self.values:
            yield replace(self, values={**self.values, name: value})


class Pattern:
    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        """Every way in which `value` fits this pattern and agrees with `match`."""
        raise NotImplementedError

    def match(self, node: ir.Node) -> Match | None:
        return next(self.extend(node.outputs[0], Match()), None)

    def __add__(self, other: Pattern | float) -> Pattern:
        return OpPattern("Add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return OpPattern("Sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return OpPattern("Mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return OpPattern("Div", self, other)

    def __pow__(self, other: Pattern | float) -> Pattern:
        return OpPattern("Pow", self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)


@dataclass(frozen=True)
class Var(Pattern):
    """Any value."""

    name: str

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        return match.bound(self.name, value)


@dataclass(frozen=True)
class Scalar(Pattern):
    """A constant of one element: the given one, or any."""

    number: float | None = None
    name: str | None = None

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        array = constant(value)
        if array is None or array.size != 1:
            return
        if self.number is not None:
            wanted = array.dtype.type(self.number) if array.dtype.kind == "f" else self.number
            if array.item() != wanted:
                return
        rank = max(match.scalar_rank, array.ndim)
        yield from replace(match, scalar_rank=rank).bound(self.name, value)


@dataclass(frozen=True)
class Either(Pattern):
    first: Pattern
    second: Pattern

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        yield from self.first.extend(value, match)
        yield from self.second.extend(value, match)


class OpPattern(Pattern):
    """A standard operator. Its attributes and any further inputs are the rule's to check."""

    def __init__(self, op_type: str, *inputs: Pattern | float, name: str | None = None) -> None:
        self.op_type, self.name = op_type, name
        self.inputs = [each if isinstance(each, Pattern) else Scalar(each) for each in inputs]

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        node = made_by(value, self.op_type)
        if node is None or len(node.inputs) < len(self.inputs):
            return
        for named in match.bound(self.name, value):
            entered = named if node in named.nodes else replace(named, nodes=(*named.nodes, node))
            yield from _extend_all(self.inputs, node.inputs, entered)
            if operator(node).commutative:
                yield from _extend_all(self.inputs, node.inputs[::-1], entered)


def product(a: Pattern, b: Pattern | float, c: Pattern | float) -> Pattern:
    """Three factors, in any order and grouping."""
    return (a * b) * c | (a * c) * b | a * OpPattern("Mul", b, c)


def _extend_all(
    patterns: Sequence[Pattern], values: Sequence[ir.Value | None], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
    elif values[0] is not None:
        for extended in patterns[0].extend(values[0], match):
            yield from _extend_all(patterns[1:], values[1:], extended)
