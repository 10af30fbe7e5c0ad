"""Branches, loops, sequences and optional values."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.graph.fact import Fact, unknown_size
from onnxkiln.graph.nodes import subgraphs
from onnxkiln.graph.operators.record import Operator, Role, define, record


@record("If", roles=[Role.SCALAR], has_branches=True)
class If(Operator):
    def has_fixed_branch(self) -> bool:
        known = self.x.elements is not None and all(isinstance(x, int) for x in self.x.vector)
        return known or self.x.constant is not None

    def results(self) -> list[Fact]:
        joined = []
        for pair in zip(*(branch.outputs for branch in subgraphs(self.node)), strict=True):
            a, b = (self.facts[value] for value in pair)
            fact = Fact(a.dtype if a.dtype == b.dtype else None)
            if a.shape is not None and b.shape is not None and a.rank == b.rank:
                sizes = zip(a.shape, b.shape, strict=True)
                fact.shape = tuple(x if x == y else unknown_size() for x, y in sizes)
            joined.append(fact)
        return joined


@record("Scan", has_branches=True)
class Scan(Operator):
    conditions = 0  # How many of its body's outputs come before the results.

    def results(self) -> list[Fact]:
        outputs = self.attribute("body").outputs[self.conditions :]
        return [Fact(self.facts[value].dtype) for value in outputs]


@record("Loop", conditions=1)
class Loop(Scan):
    def deciding_inputs(self) -> Sequence[ir.Value]:
        """The number of turns and the condition."""
        return [value for value in self.node.inputs[:2] if value is not None]


define("ConcatFromSequence SequenceAt SequenceErase SequenceInsert", takes_containers=True)
define("Optional OptionalGetElement OptionalHasElement SequenceLength", takes_containers=True)
define("SequenceMap", takes_containers=True)
define("SequenceConstruct SequenceEmpty SplitToSequence")
define("FlexAttention", domain="ai.onnx.preview")
