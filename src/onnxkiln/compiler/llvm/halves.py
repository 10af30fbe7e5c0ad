"""float16 to float32 and back in integer arithmetic, for instruction sets that cannot convert.

LLVM would call a function for each lane.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, INT16, INT32, UINT16

if TYPE_CHECKING:
    from onnxkiln.compiler.llvm.values import Value

_BIAS = (127 - 15) << 23  # The difference of the two exponents' biases.
_INFINITY = 0x7C00 << 13  # float16's, with its fields where float32 has them.
_SMALLEST_NORMAL = 2.0**-14


def widened(half: Value) -> Value:
    bits = half.bits_as(INT16).to(INT32)
    size = (bits & 0x7FFF) << 13
    normal = size + _BIAS + (size >= _INFINITY).select(size.like(_BIAS), 0)
    # A subnormal gets an implicit 1, which is then subtracted. No operand is a slow denormal.
    subnormal = (normal + (1 << 23)).bits_as(FLOAT32) - _SMALLEST_NORMAL
    result = (size < 1 << 23).select(subnormal.bits_as(INT32), normal)
    return (result | bits & -(2**31)).bits_as(FLOAT32)


def widened_weights(half: Value) -> Value:
    """A third of the instructions of `widened`, for numbers that pass `are_plain_weights`."""
    fields = half.bits_as(INT16).to(INT32) << 13 & ~(0b111 << 28)  # Clears the copies of the sign.
    return fields.bits_as(FLOAT32) * 2.0 ** (127 - 15)


def are_plain_weights(floats: Array) -> bool:
    """All are finite and few are subnormal, as Intel's cores multiply those very slowly."""
    subnormal = (floats != 0) & (np.abs(floats) < _SMALLEST_NORMAL)
    return bool(np.isfinite(floats).all() and subnormal.mean() < 0.01)


def narrowed(x: Value) -> Value:
    """Rounds to the nearest, and a tie to even."""
    bits = x.bits_as(INT32)
    size = bits & 0x7FFFFFFF
    normal = ((size - _BIAS + 0xFFF + (size >> 13 & 1)) >> 13).min(0x7C00)
    # The last place of 0.5 is that of a subnormal float16, so the addition does the rounding.
    subnormal = (abs(x) + 0.5).bits_as(INT32) & 0x7FF
    result = (abs(x) < _SMALLEST_NORMAL).select(subnormal, normal)
    result = x.equals(x).select(result, 0x7E00)
    return (result | bits >> 16 & 0x8000).to(UINT16).bits_as(FLOAT16)
