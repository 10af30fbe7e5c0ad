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
    AxisMap,
    Float64,
    IntervalOf,
    Kind,
    Operator,
    Role,
    SameShape,
    Spans,
    define,
    record,
)
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes.dims import Shape


class Indexing(Movement):
    """Its second input holds indices into one axis of its first."""

    roles = (Role.DATA, Role.INDEX, Role.DATA)

    def indexed_axes(self) -> Sequence[int]:
        return [self.attribute("axis", 0)]

    def table(self, index: int) -> tuple[ir.Value, int] | None:
        return (self.operand(0), self.attribute("axis", 0)) if index == 1 else None

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(self.attribute("batch_dims") or normalize_axis(self.attribute("axis", 0), self.x.rank))
        need(all(self.facts[value].dims[0] == self.x.dims[0] for value in operands(self.node)))
        return self.map_batch(result, axis, range(len(self.inputs)))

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

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        """The axes of the indices stand in place of the table's indexed axis."""
        later, count = self.x.rank - 1 - self.axis(), self.fact(1).rank
        if axis >= -later:
            return AxisMap({0: axis})
        return AxisMap({1: axis + later} if axis >= -later - count else {0: axis + count - 1})

    def first_only_axes(self) -> Sequence[int]:
        indices = self.integers(1)
        return [] if indices is None or any(indices) else [self.axis()]

    def picked_columns(self, count: int) -> Sequence[int] | None:
        return self.integers(1)


@record("GatherElements")
class GatherElements(Indexing):
    def shape(self) -> Shape:
        return self.fact(1).dims

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        if self.x.rank + axis == normalize_axis(self.attribute("axis", 0), self.x.rank):
            return AxisMap({1: axis})
        if self.x.dims[axis] == self.fact(1).dims[axis]:
            return self.map_broadcast(axis)
        return AxisMap({1: axis}, causal=True)  # It reads a prefix of the longer data.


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


@record("Scatter ScatterElements", float64=Float64.RUNTIME)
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
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        added = normalize_axis(self.attribute("axis", -1), self.result.rank) - self.result.rank
        need(axis != added)
        return AxisMap({0: axis + (axis < added)})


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
    returns_scores = True

    def is_unsorted(self) -> bool:
        return not self.attribute("sorted", 1)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_except(axis, [self.attribute("axis", -1)])

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        places = Interval(0, self.x.longest([self.attribute("axis", -1)]))
        return places if result.index() == 1 else EVERYTHING


define(
    "NonMaxSuppression",
    roles=[Role.EXACT, Role.EXACT, Role.OTHER, Role.EXACT],
    sized_by_onnx=True,
    chooses_from=2,
)
define("StringNormalizer", passes_columns=True)
define("StringSplit")
define("ReverseSequence", SameShape)
define("TensorScatter")
