"""Operators that make a tensor from attributes, sizes or random numbers."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph import intervals
from onnxkiln.graph.fact import Fact, need, unknown_shape
from onnxkiln.graph.intervals import Interval
from onnxkiln.graph.nodes import constant_tensor, scalar
from onnxkiln.graph.operators.record import (
    AxisMap,
    IntervalOf,
    Kind,
    Operator,
    Role,
    SameShape,
    define,
    record,
)
from onnxkiln.sizes.dims import Shape, ceil_divide, maximum, product


@record("Constant")
class Constant(Operator):
    def results(self) -> list[Fact]:
        return [Fact.of_tensor(constant_tensor(self.node))]


@record("Shape", kind=Kind.MEASUREMENT)
class ShapeOf(Operator):
    def shape(self) -> Shape:
        return unknown_shape(1) if self.x.shape is None else (len(self.compute()),)

    def compute(self) -> Any:
        return list(self.x.dims[self.attribute("start") : self.attribute("end")])

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return Interval(0, self.x.longest())


@record("Size", kind=Kind.MEASUREMENT)
class SizeOf(Operator):
    def shape(self) -> Shape:
        return ()

    def compute(self) -> Any:
        return [product(self.x.dims)]


@record("ConstantOfShape", roles=[Role.SIZE | Role.EXTENT], length_input=0)
class ConstantOfShape(Operator):
    def fill(self) -> Array:
        """Its element, as an array of no axes."""
        tensor: ir.TensorProtocol | None = self.attribute("value")
        return np.zeros((), np.float32) if tensor is None else tensor.numpy().reshape(())

    def dtype(self) -> ir.DataType:
        return ir.DataType.from_numpy(self.fill().dtype)

    def shape(self) -> Shape:
        return tuple(self.x.vector)

    def compute(self) -> Any:
        fill = self.fill().astype(np.int64) if self.result.is_followed else self.fill()
        return np.full(self.result.static_shape or (), fill)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return AxisMap({})

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return intervals.of_array(self.fill())


@record("Range", roles=[Role.SIZE | Role.EXTENT | Role.EXACT], length_input=1)
class Range(Operator):
    def shape(self) -> Shape:
        stored = [tensor for index in range(3) if (tensor := self.fact(index).constant)]
        if len(stored) == 3 and not self.x.is_followed:
            bounds = [float(tensor.numpy().item()) for tensor in stored]
            # Runtimes round this quotient differently, so only whole numbers are certain.
            need(all(x.is_integer() and abs(x) < 2**23 for x in bounds))
            return (len(range(*map(int, bounds))),)
        (step,), span = self.numbers(2), self.fact(1).vector[0] - self.x.vector[0]
        return (maximum(ceil_divide(span if step > 0 else -span, abs(step)), 0),)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return AxisMap({}, causal=True)

    def interval(self, of: IntervalOf, result: ir.Value) -> Interval:
        return intervals.union((of(self.operand(0)), of(self.operand(1))))


define("EyeLike", sized_by_onnx=True)


class Random(Operator):
    def is_random(self) -> bool:
        return True


define("Multinomial", Random)
define("RandomNormal RandomUniform", Random, sized_by_onnx=True)


@record("Bernoulli RandomNormalLike RandomUniformLike")
class RandomLike(Random, SameShape):
    pass


@record("Dropout")
class Dropout(Operator):
    def is_random(self) -> bool:
        return self.optional(2) is not None and scalar(self.optional(2)) != np.False_

    def shape(self) -> Shape:
        return self.x.dims

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(not self.is_random())
        return AxisMap({0: axis})


define("BlackmanWindow HammingWindow HannWindow MelWeightMatrix")
