"""Where the rows of a batch lie in each value, and the questions that records ask about that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkiln.graph.fact import FactTable, need
from onnxkiln.graph.nodes import constant, made_by, operand, optional
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.sizes.dims import Dim, symbols


@dataclass
class Rows:
    """A value that is in neither `axes` nor `counters` is the same for every batch."""

    facts: FactTable
    count: Dim
    axes: dict[ir.Value, int]
    counters: set[ir.Value] = field(default_factory=set)  # Shapes that hold the number of rows.

    def counts(self, *dims: Dim) -> bool:
        return not symbols(*dims).isdisjoint(symbols(self.count))

    def rank(self, value: ir.Value) -> int:
        return self.facts[value].rank

    def only_in_first(self, node: ir.Node) -> int:
        """The rows' axis in the first input, given that no other input has rows."""
        x, *rest = node.inputs
        need(x in self.axes and self.axes.keys().isdisjoint(rest))
        return self.axes[operand(node, 0)]

    def beside(self, node: ir.Node, worked: Iterable[int]) -> int:
        """Likewise, given that it is none of the axes that the node works along."""
        axis = self.only_in_first(node)
        need(axis not in normalize_axes(list(worked), self.rank(operand(node, 0))))
        return axis

    def is_uniform(self, value: ir.Value, axis: int) -> bool:
        """Whether a value without rows is the same all along an axis, counted from the end."""
        if self.rank(value) < -axis or self.facts[value].dims[axis] == 1:
            return True
        if spread := made_by(value, "Expand"):
            return self.is_uniform(operand(spread, 0), axis)
        if (array := constant(value)) is not None:
            return bool((array == array.take([0], axis)).all())
        return made_by(value, "ConstantOfShape") is not None

    def aligned(self, values: Sequence[ir.Value], result: ir.Value) -> int:
        """The rows' axis in the result of values that are broadcast together."""
        (axis,) = {self.axes[value] - self.rank(value) for value in values if value in self.axes}
        for value in values:
            if value in self.axes:
                need(self.facts[value].dims[axis] == self.facts[result].dims[axis])
            else:
                need(self.is_uniform(value, axis))
        return self.rank(result) + axis

    def counting_axis(self, value: ir.Value) -> int:
        """The one axis whose size depends on the number of rows."""
        (axis,) = [axis for axis, size in enumerate(self.facts[value].dims) if self.counts(size)]
        return axis

    def counted_only_at(self, node: ir.Node, index: int, axis: int) -> int:
        """`axis`, given that the shape in the input `index` has the number of rows nowhere else."""
        if (target := optional(node, index)) is not None and target in self.counters:
            sizes = self.facts[target].vector
            del sizes[axis - self.rank(node.outputs[0])]
            need(not self.counts(*sizes))
        return axis
