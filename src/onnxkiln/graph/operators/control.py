"""Branches, loops, sequences and optional values."""

from onnxkiln.graph.fact import Fact, unknown_size
from onnxkiln.graph.nodes import subgraphs
from onnxkiln.graph.operators.record import Operator, Role, define, record


@record("If", roles=[Role.SCALAR])
class If(Operator):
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


@record("Loop Scan")
class Loop(Operator):
    def results(self) -> list[Fact]:
        conditions = int(self.node.op_type == "Loop")
        outputs = self.attribute("body").outputs[conditions:]
        return [Fact(self.facts[value].dtype) for value in outputs]


define("ConcatFromSequence SequenceAt SequenceErase SequenceInsert", takes_containers=True)
define("Optional OptionalGetElement OptionalHasElement SequenceLength", takes_containers=True)
define("SequenceMap", takes_containers=True)
define("SequenceConstruct SequenceEmpty SplitToSequence")
define("FlexAttention", domain="ai.onnx.preview")
