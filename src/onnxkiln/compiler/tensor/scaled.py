"""Rows of floats that are rounded to integers at run time, with a scale for each group of them."""

from typing import NamedTuple

from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import INT32
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.sizes import dims

# A 32-bit sum may wrap on its way, so only its end must fit. By the Cauchy-Schwarz inequality it
# does if the 16-bit levels of both factors have at most this Euclidean norm. It is the square root
# of 2**31, less room for rounding each level of a group by a whole step.
LARGEST_NORM = 46_300
LONGEST_GROUP = 128
# Attention's values get fewer bits than 16, which leaves more for its weights.
LARGEST_VALUE_LEVEL = 8191
ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's lowest bits.
SMALLEST_SCALE = 2.0**-126  # It keeps a group of zeros from dividing by zero.


class ScaleGroup(NamedTuple):
    """Neighbouring elements of a row, or of a column of weights, that share one float32 scale."""

    operands: Operands  # INT16 or INT8.
    length: int
    stored: DType  # The type in which the microkernel reads a row's levels.

    @property
    def largest_level(self) -> int:
        return 32767 if self.operands is Operands.INT16 else 127

    @property
    def is_rotated(self) -> bool:
        """Whether both factors are multiplied by a Hadamard matrix before they are rounded.

        That leaves their product as it is, and spreads an outlier over its whole group.
        """
        return self.operands is Operands.INT8

    @property
    def zero_level(self) -> int:
        """What is added to a row's levels, if the microkernel reads them as unsigned."""
        return 128 if self.stored.kind == "u" else 0

    @property
    def words(self) -> int:
        """The size of one group of a row: its levels, and then its scale."""
        return self.length * self.stored.itemsize // 4 + 1


class ScaledRows(Tensor):
    """The rows of `x` as 32-bit words, group after group. `x` holds a whole number of groups.

    A group with a NaN has the scale NaN. In 16 bits, one with infinities has the scale infinity,
    and its levels are the signs of those. In 8 bits, an infinity counts as a NaN.
    """

    def __init__(self, x: Tensor, group: ScaleGroup) -> None:
        self.group, self.count = group, dims.ceil_divide(x.shape[-1], group.length)
        super().__init__(INT32, (*x.shape[:-1], self.count * group.words), None, [x])
