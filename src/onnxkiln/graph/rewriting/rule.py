"""What a rewrite rule is, and what it may answer.

A rule looks at one node and the nodes before it, and changes nothing. It drafts new nodes and
constants on its `Site`, and the driver then either puts them in or throws them away.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from onnxkiln.graph.analysis.fact import Fact
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import is_constant, operands
from onnxkiln.graph.operators.families import FUSED_SINCE

# The bytes of constants that one rewrite may add beyond those that it frees.
ALLOWANCE = 4096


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


@dataclass
class Site:
    """What a rule may know, and where it drafts.

    A model that is not `portable` is bound for the native compiler, and is never written as ONNX.
    """

    facts: Facts
    portable: bool
    nodes: list[ir.Node] = field(default_factory=list)
    constants: list[ir.Value] = field(default_factory=list)

    def __getitem__(self, value: ir.Value | None) -> Fact:
        return Fact() if value is None else self.facts[value]

    @property
    def opset(self) -> int:
        return self.facts.opset

    def lacks(self, op_type: str) -> Declined | None:
        """Why a fusion may not make this operator here, if it may not."""
        if self.portable and self.opset < FUSED_SINCE[op_type]:
            needed = FUSED_SINCE[op_type]
            return Declined(f"{op_type} needs opset {needed}, and the model has {self.opset}")
        return None

    def op(self, op_type: str, /, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self,
        op_type: str,
        inputs: Iterable[ir.Value | None],
        attributes: dict[str, Any],
        outputs: int = 1,
    ) -> ir.Node:
        present = list(inputs)
        while present and present[-1] is None:
            present.pop()
        self.nodes.append(ir.node(op_type, present, attributes, num_outputs=outputs))
        return self.nodes[-1]

    def like(self, node: ir.Node, *inputs: ir.Value | None, **changes: Any) -> ir.Value:
        """The node's operator and attributes, on other inputs. None removes an attribute."""
        return self.op(node.op_type, *inputs, **{**node.attributes, **changes})

    def with_axes(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Squeeze or Unsqueeze, as this opset spells it."""
        if self.opset < 13:
            return self.op(op_type, x, axes=list(axes))
        return self.op(op_type, x, self.constant(axes, np.int64))

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
        return self.tensor(ir.Tensor(np.asarray(content, dtype)))

    def tensor(self, tensor: ir.TensorProtocol) -> ir.Value:
        shape, kind = ir.Shape(tensor.shape.numpy()), ir.TensorType(tensor.dtype)
        self.constants.append(ir.Value(const_value=tensor, shape=shape, type=kind))
        return self.constants[-1]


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
