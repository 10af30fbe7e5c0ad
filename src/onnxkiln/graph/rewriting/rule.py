"""What a rewrite rule is, and what it may answer.

A rule looks at one node and the nodes before it, and changes nothing. It builds new nodes and
constants on its `Site`, and the driver then either puts them in or throws them away.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.fact import Fact
from onnxkiln.graph.nodes import is_constant, operands
from onnxkiln.graph.operators.record import RECORDS, Operator, operator

# The bytes of constants that one rewrite may add beyond those that it frees.
ALLOWANCE = 4096

_Record = TypeVar("_Record", bound=Operator)


@dataclass(frozen=True)
class Replacement:
    """Values to stand for the node's outputs. Outputs beyond them must be unused.

    `absorbs` are the earlier nodes whose work the replacement takes over. The driver declines if
    anything else needs one of their results.
    """

    values: ir.Value | Sequence[ir.Value]
    absorbs: Sequence[ir.Node] = ()
    allowance: int = ALLOWANCE


@dataclass(frozen=True)
class Declined:
    """The pattern is there, but a condition cannot be proved."""

    reason: str


Outcome = Replacement | Declined | None


class Site(Builder):
    """What a rule may know, and where it builds.

    A model that is not `portable` is bound for the native compiler, and is never written as ONNX.
    """

    def __init__(self, facts: Facts, portable: bool) -> None:
        super().__init__(facts.opset)
        self.facts, self.portable = facts, portable

    def __getitem__(self, value: ir.Value | None) -> Fact:
        return Fact() if value is None else self.facts[value]

    def read(self, family: type[_Record], node: ir.Node) -> _Record:
        """The record of a node that is known to be of this family."""
        found = operator(node, self.facts)
        assert isinstance(found, family)
        return found

    def lacks(self, op_type: str) -> Declined | None:
        """Why a fusion may not make this operator here, if it may not."""
        if self.portable and self.opset < (needed := RECORDS["", op_type].fused_since):
            return Declined(f"{op_type} needs opset {needed}, and the model has {self.opset}")
        return None


def freed_bytes(nodes: Sequence[ir.Node]) -> int:
    """The size of the constants that only these nodes use."""
    total = 0
    for value in {value for node in nodes for value in operands(node) if is_constant(value)}:
        assert value.const_value is not None
        # Looking at every use of a much-used scalar would take quadratic time.
        if value.const_value.size > 16 and value.const_value.dtype != ir.DataType.STRING:
            alone = not value.is_graph_output() and all(use.node in nodes for use in value.uses())
            total += value.const_value.nbytes if alone else 0
    return total


Propose = Callable[[ir.Node, Site], Outcome]


@dataclass(frozen=True)
class Rule:
    op_types: frozenset[str]  # Empty for a rule that looks at every standard operator.
    propose: Propose


def rewrite(*op_types: str) -> Callable[[Propose], Rule]:
    return lambda propose: Rule(frozenset(op_types), propose)


@dataclass(frozen=True)
class Pass:
    """Rules under one name, by which they are listed, skipped and reported."""

    name: str
    description: str
    rules: Sequence[Rule] = ()
    routine: bool = False  # It applies so often that the report sums it up in one entry.
    native: bool = True  # The native compiler wants it too.
