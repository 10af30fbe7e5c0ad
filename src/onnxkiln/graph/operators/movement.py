"""Operators that move elements in a way that depends only on shapes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.fact import Unknown, need, unknown_size
from onnxkiln.graph.intervals import Interval, union
from onnxkiln.graph.nodes import operands, scalar
from onnxkiln.graph.operators.record import (
    AxisMap,
    IntervalOf,
    Kind,
    Operator,
    Role,
    Spans,
    define,
    record,
)
from onnxkiln.graph.operators.shape_rules import (
    broadcast_shapes,
    copy_zero,
    normalize_axes,
    normalize_axis,
    reshaped,
    sliced,
)
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, at_most, is_equal, long_divide, product
from onnxkiln.sizes.guards import Guards


class Movement(Operator):
    roles: ClassVar[Sequence[Role]] = (Role.DATA, Role.SIZE)
    kind = Kind.MOVEMENT
    rounds = False
    carriers = (ir.DataType.INT32, ir.DataType.FLOAT)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return union(map(of, self.inputs_as(Role.DATA).values()))

    def spans(self, result: Interval, of: IntervalOf) -> Spans:
        return [(index, result) for index in self.inputs_as(Role.DATA)]


class Reshaping(Movement):
    """It changes the shape, and leaves the elements in their order."""

    regroups = rearranges = True

    def compute(self) -> Any:
        return self.x.array

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        """The input's axis that has equally many elements before it. Axes of size 1 have none."""
        need(self.result.dims[axis] != 1)
        before = product(self.result.dims[:axis])
        for source in range(-self.x.rank, 0):
            if self.x.dims[source] != 1 and product(self.x.dims[:source]) == before:
                return AxisMap({0: source})
        raise Unknown


@record("Reshape", roles=[Role.DATA, Role.SIZE | Role.TARGET], length_input=1)
class Reshape(Reshaping):
    def shape(self) -> Shape:
        x, sizes, literal = self.x, self.fact(1).vector, self.attribute("allowzero", 0)
        if x.shape is None:
            lowest = 0 if literal else 1
            return tuple(size if at_most(lowest, size) else unknown_size() for size in sizes)
        doubtful = [axis for axis, size in enumerate(sizes) if not at_most(1, size)]
        if len(doubtful) == 1:  # Whether it is 0, -1 or a size, it gets what the other axes leave.
            (axis,) = doubtful
            left, rest = long_divide(product(x.shape), product(sizes[:axis] + sizes[axis + 1 :]))
            if rest == 0:
                return (*sizes[:axis], left, *sizes[axis + 1 :])
        if not literal:
            sizes[: x.rank] = map(copy_zero, sizes, x.shape)
        if not all(size == -1 or at_most(0, size) for size in sizes):
            return tuple(size if at_most(0, size) else unknown_size() for size in sizes)
        return reshaped(Guards(), x.shape, sizes)


@record("Flatten")
class Flatten(Reshaping):
    def shape(self) -> Shape:
        axis = self.attribute("axis", 1)
        return product(self.x.dims[:axis]), product(self.x.dims[axis:])


@record("Squeeze", former_attributes=["axes"], unstacks=True)
class Squeeze(Reshaping):
    def shape(self) -> Shape:
        if dropped := normalize_axes(self.numbers(1), self.x.rank):
            return tuple(size for axis, size in enumerate(self.x.dims) if axis not in dropped)
        need(not self.optional(1))  # Runtimes disagree about a list that is present but empty.
        need(all(is_equal(size, 1) in (0, 1) for size in self.x.dims))
        return tuple(size for size in self.x.dims if size != 1)


@record("Unsqueeze", former_attributes=["axes"])
class Unsqueeze(Reshaping):
    def shape(self) -> Shape:
        added, sizes = self.numbers(1), list(self.x.dims)
        for axis in sorted(normalize_axes(added, len(sizes) + len(added))):
            sizes.insert(axis, 1)
        return tuple(sizes)


@record("Transpose", rearranges=True)
class Transpose(Movement):
    def order(self) -> list[int]:
        order = list(self.attribute("perm") or range(self.x.rank)[::-1])
        need(sorted(order) == list(range(len(order if self.x.shape is None else self.x.shape))))
        return order

    def shape(self) -> Shape:
        return tuple(self.x.dims[axis] for axis in self.order())

    def compute(self) -> Any:
        return self.x.array.transpose(self.order())

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return AxisMap({0: self.order()[axis] - self.x.rank})


@record("DepthToSpace SpaceToDepth", sized_by_onnx=True)
class Shuffle(Movement):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_batch(result, axis, [0])


@record("Expand", roles=[Role.DATA, Role.SIZE | Role.EXTENT], length_input=1)
class Expand(Movement):
    def shape(self) -> Shape:
        return broadcast_shapes(Guards(), self.x.dims, tuple(self.fact(1).vector))

    def compute(self) -> Any:
        return np.broadcast_to(self.x.array, self.result.static_shape or ())

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return AxisMap({0: axis})


@record("Tile", roles=[Role.DATA, Role.SIZE | Role.EXTENT])
class Tile(Movement):
    def shape(self) -> Shape:
        return tuple(size * n for size, n in zip(self.x.dims, self.fact(1).vector, strict=True))

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_except(axis, [at for at, n in enumerate(self.numbers(1)) if n != 1])


@record("Concat", roles=[Role.DATA], concatenates=True)
class Concat(Movement):
    def shape(self) -> Shape:
        axis = normalize_axis(self.attribute("axis"), self.x.rank)
        parts = [self.facts[value].dims for value in operands(self.node)]
        # ONNX Runtime lets an empty part disagree on the other axes.
        columns = list(
            zip(*([part for part in parts if part[axis] != 0] or parts[:1]), strict=True)
        )
        guards, result = Guards(), [column[0] for column in columns]
        for index, column in enumerate(columns):
            for size in dict.fromkeys(column) if index != axis else ():
                result[index] = guards.equal(result[index], size)
        result[axis] = sum(columns[axis])
        return tuple(result)

    def compute(self) -> Any:
        parts = [self.facts[value].array for value in operands(self.node)]
        return np.concatenate(parts, self.attribute("axis"))

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(self.x.rank + axis != normalize_axis(self.attribute("axis"), self.x.rank))
        return self.map_broadcast(axis)


@record("Split", former_attributes=["split"], unstacks=True)
class Split(Movement):
    def shape(self) -> list[Shape]:
        shape, count = self.x.dims, len(self.node.outputs)
        axis = normalize_axis(self.attribute("axis", 0), len(shape))
        given = self.integers(1)
        sizes: Sequence[Dim] = self.fact(1).vector if given is None else given
        if not sizes and "num_outputs" in self.node.attributes:
            each = dims.ceil_divide(shape[axis], count)
            sizes = [each] * (count - 1) + [shape[axis] - each * (count - 1)]
        sizes = sizes or [shape[axis] // count] * count
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_except(axis, [self.attribute("axis", 0)])


@record("Slice", former_attributes=["starts", "ends", "axes"], length_input=2)
class Slice(Movement):
    def bounds(self) -> dict[int, tuple[Dim, Dim, int]]:
        """For each axis that it names: the start, the end and the step, as they are given."""
        starts, ends = self.fact(1).vector, self.fact(2).vector
        named = normalize_axes(self.numbers(3) or range(len(starts)), self.x.rank)
        steps = self.numbers(4) or [1] * len(starts)
        need(len(named) == len(starts) == len(ends) == len(steps))
        return dict(zip(named, zip(starts, ends, steps, strict=True), strict=True))

    def constant_bounds(self) -> dict[int, tuple[int, int, int]]:
        need(None not in (self.integers(1), self.integers(2)))
        return self.bounds()  # type: ignore[return-value]

    def taken(self) -> dict[int, tuple[Dim, Dim, int]]:
        """For each axis that it names: the first index, the number of indices and the step."""
        taken = {}
        for axis, (start, end, step) in self.bounds().items():
            # ONNX Runtime takes the largest integers for "to the end" even when walking backwards.
            need(step >= 0 or dims.bounds(end)[1] < 2**31 - 1 or at_most(end, self.x.dims[axis]))
            taken[axis] = (*sliced(self.x.dims[axis], start, end, step), step)
        return taken

    def shape(self) -> Shape:
        taken = self.taken()
        return tuple(taken[at][1] if at in taken else size for at, size in enumerate(self.x.dims))

    def compute(self) -> Any:
        array = self.x.array
        for axis, (first, count, step) in self.taken().items():
            if not (isinstance(first, int) and isinstance(count, int)):
                raise Unknown
            array = array.take(np.array(range(first, first + step * count, step), np.int64), axis)
        return array

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        if self.taken().get(self.x.rank + axis) in (None, (0, self.x.dims[axis], 1)):
            return AxisMap({0: axis})
        return AxisMap({}, causal=True)

    def first_only_axes(self) -> Sequence[int]:
        return [axis for axis, taken in self.taken().items() if taken == (0, 1, 1)]

    def picked_columns(self, count: int) -> Sequence[int] | None:
        starts, ends = self.integers(1), self.integers(2)
        if starts is None or ends is None:
            return None
        return range(count)[starts[-1] : ends[-1]] if starts and ends else ()


@record("Pad", former_attributes=["pads", "value"])
class Pad(Movement):
    roles = (Role.DATA, Role.SIZE, Role.DATA | Role.SCALAR, Role.SIZE)

    def widths(self) -> list[tuple[Dim, Dim]]:
        """The padding before and after each axis."""
        pads, axes = self.fact(1).vector, self.numbers(3)
        rank = self.x.rank if self.optional(3) else len(pads) // 2
        named = normalize_axes(axes if self.optional(3) else range(rank), rank)
        need(len(pads) == 2 * len(named))
        given = dict(zip(named, zip(pads, pads[len(named) :], strict=False), strict=True))
        return [given.get(axis, (0, 0)) for axis in range(rank)]

    def fill(self) -> Any:
        """The number that it pads with. None if that is not one constant."""
        if self.attribute("mode", "constant") != "constant":
            return None
        return scalar(self.optional(2)) if self.optional(2) else 0

    def shape(self) -> Shape:
        pairs = zip(self.x.dims, self.widths(), strict=True)
        return tuple(size + (before + after) for size, (before, after) in pairs)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_except(
            axis, [at for at, pair in enumerate(self.widths()) if pair != (0, 0)]
        )

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        fill = of(self.operand(2)) if self.optional(2) else Interval(0, 0)
        return union((of(self.operand(0)), fill))


@record("Trilu")
class Trilu(Movement):
    def shape(self) -> Shape:
        return self.x.dims

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return AxisMap({0: axis}, causal=axis >= -2)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return union((of(self.operand(0)), Interval(0, 0)))


define("CenterCropPad Col2Im Pack Unpack")
