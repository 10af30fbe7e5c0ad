"""Operators that pick or place elements by indices or by their values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.fact import Unknown, need, unknown_size
from onnxkiln.graph.intervals import EVERYTHING, Interval
from onnxkiln.graph.nodes import operands
from onnxkiln.graph.operators.movement import Movement
from onnxkiln.graph.operators.record import (
    IntervalOf,
    Kind,
    Operator,
    Role,
    SameShape,
    Spans,
    define,
    record,
)
from onnxkiln.graph.operators.rows import Rows
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes.dims import Shape


class Indexing(Movement):
    """Its second input names places along one axis of its first."""

    roles = (Role.DATA, Role.INDEX, Role.DATA)

    def indexed_axes(self) -> Sequence[int]:
        return [self.attribute("axis", 0)]

    def table(self, index: int) -> tuple[ir.Value, int] | None:
        return (self.operand(0), self.attribute("axis", 0)) if index == 1 else None

    def rows(self, rows: Rows) -> int:
        for value in operands(self.node):
            need(rows.axes.get(value) == 0 and self.facts[value].dims[0] == self.x.dims[0])
        need(self.attribute("batch_dims") or normalize_axis(self.attribute("axis", 0), self.x.rank))
        return 0

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        yield 0, result
        sizes = [self.x.fixed_size(axis) for axis in self.indexed_axes()]
        if sizes and None not in sizes:
            longest = max(size or 0 for size in sizes)
            yield 1, Interval(-longest - 1, longest)  # Both ends are already out of bounds.


@record("Gather", unstacks=True)
class Gather(Indexing):
    def axis(self) -> int:
        return normalize_axis(self.attribute("axis", 0), self.x.rank)

    def shape(self) -> Shape:
        return (*self.x.dims[: self.axis()], *self.fact(1).dims, *self.x.dims[self.axis() + 1 :])

    def compute(self) -> Any:
        return self.x.array.take(np.array(self.numbers(1), np.int64), self.axis())

    def rows(self, rows: Rows) -> int:
        table, indices = operands(self.node)
        if table not in rows.axes:
            return self.axis() + rows.axes[indices]
        axis = rows.beside(self.node, [self.axis()])
        return axis if axis < self.axis() else axis + rows.rank(indices) - 1


@record("GatherElements")
class GatherElements(Indexing):
    def shape(self) -> Shape:
        return self.fact(1).dims


@record("GatherND")
class GatherND(Indexing):
    def indexed_axes(self) -> Sequence[int]:
        first = self.attribute("batch_dims", 0)
        return range(first, first + (self.fact(1).fixed_size(-1) or 0))

    def table(self, index: int) -> None:
        return None

    def shape(self) -> Shape:
        *leading, depth = self.fact(1).dims
        if not isinstance(depth, int):
            raise Unknown
        return (*leading, *self.x.dims[self.attribute("batch_dims", 0) + depth :])


@record("Scatter ScatterElements")
class Scatter(SameShape, Indexing):
    def replaces(self) -> bool:
        return bool(self.attribute("reduction", "none") == "none")

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return super().interval(of, result) if self.replaces() else EVERYTHING

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        return ()


@record("ScatterND")
class ScatterND(Scatter):
    def table(self, index: int) -> None:
        return None


@record("OneHot", roles=[Role.EXACT, Role.EXACT, Role.OTHER], sized_by_onnx=True)
class OneHot(Operator):
    def rows(self, rows: Rows) -> int:
        axis = rows.only_in_first(self.node)
        return axis + (normalize_axis(self.attribute("axis", -1), self.result.rank) <= axis)


define("Compress Unique", kind=Kind.SELECTION)


@record("NonZero", kind=Kind.SELECTION)
class NonZero(Operator):
    def shape(self) -> Shape:
        return self.x.rank or unknown_size(), unknown_size()

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return Interval(0, self.x.longest())


@record("TopK", roles=[Role.OTHER, Role.SIZE], former_attributes=["k"], sized_by_onnx=True)
class TopK(Operator):
    chooses_from = 1

    def rows(self, rows: Rows) -> int:
        return rows.beside(self.node, [self.attribute("axis", -1)])

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        places = Interval(0, self.x.longest([self.attribute("axis", -1)]))
        return places if result.index() == 1 else EVERYTHING


define(
    "NonMaxSuppression",
    roles=[Role.EXACT, Role.EXACT, Role.OTHER, Role.EXACT],
    sized_by_onnx=True,
    chooses_from=2,
)
define("StringNormalizer StringSplit")
define("ReverseSequence", SameShape)
define("TensorScatter")
