"""Closed intervals, and the ones that each element type holds exactly.

Bounds are Python integers wherever they can be, so that arithmetic on them does not round.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array


@dataclass(frozen=True)
class Interval:
    low: float
    high: float

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __abs__(self) -> "Interval":
        return Interval(0, self.magnitude)

    def __sub__(self, other: "Interval") -> "Interval":
        return self + -other

    def __mul__(self, other: "Interval") -> "Interval":
        corners = [
            a * b if a and b else 0 for a in (self.low, self.high) for b in (other.low, other.high)
        ]
        return Interval(min(corners), max(corners))

    def __str__(self) -> str:
        return f"{self.low:.4g} to {self.high:.4g}"

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def rounded(self, to_integer: Callable[[float], int]) -> "Interval":
        low, high = (to_integer(x) if math.isfinite(x) else x for x in (self.low, self.high))
        return Interval(low, high)


EVERYTHING = Interval(-math.inf, math.inf)
INT32 = Interval(-(2**31), 2**31 - 1)
FLOAT32_INTEGERS = Interval(-(2**24), 2**24)


def around_zero(magnitude: float) -> Interval:
    return Interval(-magnitude, magnitude)


def union(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*((each.low, each.high) for each in intervals), strict=True)
    return Interval(min(lows), max(highs))


def common(a: Interval, b: Interval) -> Interval:
    """What two intervals that overlap share."""
    return Interval(max(a.low, b.low), min(a.high, b.high))


def larger(*all_: Interval) -> Interval:
    return Interval(max(each.low for each in all_), max(each.high for each in all_))


def smaller(*all_: Interval) -> Interval:
    return Interval(min(each.low for each in all_), min(each.high for each in all_))


def positive_part(interval: Interval) -> Interval:
    return larger(interval, Interval(0, 0))


def quotient(a: Interval, b: Interval, integral: bool) -> Interval:
    if b.low <= 0 <= b.high:
        return around_zero(a.magnitude) if integral else EVERYTHING
    if not math.isfinite(a.magnitude):
        return EVERYTHING
    divide: Callable[[float, float], float] = _truncated if integral else lambda x, y: x / y
    corners = [divide(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return Interval(min(corners), max(corners))


def _truncated(a: float, b: float) -> float:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def of_type(dtype: ir.DataType | None) -> Interval:
    if dtype == ir.DataType.BOOL:
        return Interval(0, 1)
    if dtype is not None and dtype.is_integer():
        return Interval(int(dtype.min), int(dtype.max))
    return EVERYTHING


def of_array(array: Array) -> Interval:
    if array.size == 0:
        return Interval(0, 0)
    if array.dtype.kind in "biu":
        return Interval(int(array.min()), int(array.max()))
    if array.dtype.kind != "f":
        return EVERYTHING
    low, high = float(array.min()), float(array.max())
    # An infinity stands only at its own end, so that no sum of two bounds is inf - inf.
    return Interval(low if np.isfinite(low) else -math.inf, high if np.isfinite(high) else math.inf)
