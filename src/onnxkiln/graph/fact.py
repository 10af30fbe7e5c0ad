"""What is known about values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import LONGEST_AXIS, Array
from onnxkiln.graph.limits import HIGHEST_RANK
from onnxkiln.graph.nodes import is_constant
from onnxkiln.sizes.dims import Dim, Formula, Shape, bounds, symbol

# Elements are followed only in tensors of these types and up to this size.
FOLLOWED = {
    ir.DataType.INT64: (-(2**63), 2**63 - 1),
    ir.DataType.INT32: (-(2**31), 2**31 - 1),
    ir.DataType.BOOL: (0, 1),
}
MOST_ELEMENTS = 64


class Unknown(Exception):
    """Raised on asking for what is not known. It ends a rule, which then has nothing to say."""


def need(condition: object) -> None:
    if not condition:
        raise Unknown


@dataclass(slots=True)
class Fact:
    """None is unknown. `elements` holds `Dim` objects or, while folding, a constant's numbers."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    elements: Array | None = None
    constant: ir.TensorProtocol | None = None

    @classmethod
    def of_tensor(cls, tensor: ir.TensorProtocol | None) -> Fact:
        if tensor is None:
            return cls()
        return cls(tensor.dtype, tuple(tensor.shape.numpy()), constant=tensor)

    @property
    def is_integral(self) -> bool:
        return self.dtype is not None and self.dtype.is_integer()

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Unknown
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or not all(isinstance(size, int) for size in self.shape):
            return None
        return self.shape  # type: ignore[return-value]

    @property
    def is_followed(self) -> bool:
        shape = self.static_shape if self.dtype in FOLLOWED else None
        return shape is not None and math.prod(filter(None, shape)) <= MOST_ELEMENTS

    @property
    def array(self) -> Array:
        """The elements. Those about which nothing is known become symbols of their own."""
        if self.elements is None:
            shape = self.static_shape
            if shape is None or self.dtype is None or not self.is_followed:
                raise Unknown
            if self.constant is not None:
                self.elements = self.constant.numpy().astype(np.int64).astype(object)
            else:
                unknowns = [symbol("?", *FOLLOWED[self.dtype]) for _ in range(math.prod(shape))]
                self.elements = np.array(unknowns, object).reshape(shape)
        return self.elements

    @property
    def vector(self) -> list[Dim]:
        need(self.array.dtype == object)
        return list(self.array.flat)

    @property
    def numbers(self) -> list[int]:
        """The elements, if they are the same in every run."""
        vector = self.vector
        if any(isinstance(element, Formula) for element in vector):
            raise Unknown
        return vector  # type: ignore[return-value]

    def size_bounds(self, axes: Sequence[int] | None) -> list[tuple[int, int]]:
        """The least and greatest size of each of these axes, or of all if none are named."""
        if self.shape is None or any(not -self.rank <= axis < self.rank for axis in axes or ()):
            return [(0, LONGEST_AXIS)] * HIGHEST_RANK
        found = (bounds(self.shape[axis]) for axis in axes or range(self.rank))
        return [(max(least, 0), min(most, LONGEST_AXIS)) for least, most in found]

    def longest(self, axes: Sequence[int] | None = None) -> int:
        return max((most for _, most in self.size_bounds(axes)), default=0)

    def fixed_size(self, axis: int) -> int | None:
        least, most = self.size_bounds([axis])[0]
        return most if least == most else None


class FactTable(dict[ir.Value, Fact]):
    """Of a value that is not listed, it knows what is stored with the value."""

    opset = 0

    def __missing__(self, value: ir.Value) -> Fact:
        # A stored type can be trusted, since a runtime refuses a model in which it is wrong.
        dtype = value.type.dtype if isinstance(value.type, ir.TensorType) else None
        typed = Fact(None if dtype == ir.DataType.UNDEFINED else dtype)
        self[value] = Fact.of_tensor(value.const_value) if is_constant(value) else typed
        return self[value]


def unknown_size() -> Dim:
    return symbol("?")


def unknown_shape(rank: int) -> Shape:
    return tuple(unknown_size() for _ in range(rank))
