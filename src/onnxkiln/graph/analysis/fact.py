"""What is known about one value."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.sizes.dims import Dim, Formula, Shape, symbol

# Elements are followed only in tensors of these types and up to this size.
FOLLOWED = {
    ir.DataType.INT64: (-(2**63), 2**63 - 1),
    ir.DataType.INT32: (-(2**31), 2**31 - 1),
    ir.DataType.BOOL: (0, 1),
}
MOST_ELEMENTS = 64


class Unknown(Exception):
    """Raised on asking for what is not known. It ends a rule, which then has nothing to say."""


@dataclass(slots=True)
class Fact:
    """Each field is None if it is unknown. `elements` is an array of `Dim` objects."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    elements: Array | None = None
    constant: ir.TensorProtocol | None = None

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
        return list(self.array.flat)

    @property
    def numbers(self) -> list[int]:
        """The elements, if they are the same in every run."""
        vector = self.vector
        if any(isinstance(element, Formula) for element in vector):
            raise Unknown
        return vector  # type: ignore[return-value]


def unknown_size() -> Dim:
    return symbol("?")


def unknown_shape(rank: int) -> Shape:
    return tuple(unknown_size() for _ in range(rank))
