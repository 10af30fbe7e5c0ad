"""Bounds on the values of one padded row, region by region, for the proof in `proof.py`."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from contextlib import suppress

import onnx_ir as ir

from onnxkiln.graph import intervals
from onnxkiln.graph.analysis.padding.magnitudes import ZERO, Magnitudes
from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.intervals import Interval
from onnxkiln.graph.nodes import operands
from onnxkiln.graph.operators import Kind, Operator
from onnxkiln.graph.operators.elementwise import Cast, Elementwise, Where
from onnxkiln.graph.operators.generators import Range
from onnxkiln.graph.operators.movement import Expand, Reshaping, Transpose, Trilu
from onnxkiln.graph.operators.normalization import Softmax
from onnxkiln.sizes.dims import Dim, Formula, bounds, symbol

_WHOLE = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


class Kept(enum.Enum):
    """Regions in which no position is padding."""

    ALL = enum.auto()
    DIAGONAL = enum.auto()  # All its position axes are at the same position.
    FIRST = enum.auto()  # They are all at position 0.


# An int is an axis. Its region is in the padding along that axis, and along no other.
Region = Kept | int
Bound = Interval | Formula  # On the diagonal, a formula in the position may give the exact value.
Sources = Mapping[ir.Value, Mapping[int, int]]  # For each input: result's axis -> its own axis.


class Positions:
    """Every axis of size `length` holds positions. `bounds` has the values with such an axis.

    Bounds leave NaN aside, so whoever relies on one must ask `magnitudes` about that.
    """

    def __init__(self, magnitudes: Magnitudes, length: Formula) -> None:
        self._facts, self._length, self._magnitudes = magnitudes.facts, length, magnitudes
        self._position = symbol("position", 0, length.bounds[1] - 1)
        self.bounds: dict[ir.Value, dict[Region, Bound]] = {}
        self.at_first: dict[ir.Value, Bound] = {}  # Values that are cut down to position 0.

    def axes(self, value: ir.Value) -> list[int]:
        return [
            at for at, size in enumerate(self._facts[value].shape or ()) if size == self._length
        ]

    def bound(self, op: Operator, result: ir.Value, region: Region, sources: Sources) -> Bound:
        """Bounds on one region of a result, from the inputs' bounds on the matching regions."""

        def bound_of(value: ir.Value) -> Bound:
            if value not in self.bounds:
                return self.at_first.get(value) or self._magnitudes[value]
            own, own_bounds = sources.get(value, {}), self.bounds[value]
            if isinstance(region, int):
                return own_bounds[own.get(region, Kept.ALL)]
            loses_an_axis = len(own) < len(self.axes(value))
            return own_bounds[Kept.ALL if loses_an_axis and region is Kept.DIAGONAL else region]

        found: Bound | None = None
        with suppress(Unknown):
            found = self._exact_bound(op, region, bound_of)
        if found is None and (op.elementwise or op.kind is Kind.MOVEMENT):
            found = self._magnitudes.result_of(op, lambda v: _as_interval(bound_of(v)), result)
        if found is None:  # It may combine regions.
            found = self._magnitudes[result]
        whole = intervals.of_type(self._facts[result].dtype)
        return found if _as_interval(found).within(whole) else whole

    def _exact_bound(
        self, op: Operator, region: Region, bound_of: Callable[[ir.Value], Bound]
    ) -> Bound | None:
        """Bounds on truth values and positions, for which the records' are too coarse."""
        match op:
            case Range() if region in (Kept.DIAGONAL, Kept.FIRST):
                (start,), (step,) = op.numbers(0), op.numbers(2)
                return self._as_bound(
                    start + step * (self._position if region is Kept.DIAGONAL else 0)
                )
            case Softmax() if region == softmax_axis(op):
                return ZERO
            case Where():
                condition = _as_interval(bound_of(op.operand(0)))
                need(condition.low == condition.high)
                return bound_of(op.operand(1 if condition.low else 2))
            case Elementwise() if any(map(self._magnitudes.may_be_nan, operands(op.node))):
                return None
            case Cast() if op.dtype() == ir.DataType.BOOL:
                x = _as_interval(bound_of(op.operand(0)))
                return Interval(int(x.low > 0 or x.high < 0), int(x != ZERO))
            case Cast() if op.x.is_integral and op.result.is_integral:
                return bound_of(op.operand(0))
            case Elementwise() if (function := type(op).on_sizes) and op.result.dtype in _WHOLE:
                given = [
                    _as_size(bound_of(value), self._facts[value].dtype)
                    for value in operands(op.node)
                ]
                return self._as_bound(function(*given))
            case Trilu() if region in (Kept.DIAGONAL, Kept.FIRST):
                need(self.axes(op.operand(0))[-2:] == [op.x.rank - 2, op.x.rank - 1])
                (offset,) = op.numbers(1) or [0]
                stays = offset <= 0 if op.attribute("upper", 1) else offset >= 0
                return bound_of(op.operand(0)) if stays else ZERO
            case Reshaping() | Expand() | Transpose():
                return bound_of(op.operand(0))
        return None

    def _as_bound(self, size: Dim) -> Bound:
        is_exact = isinstance(size, Formula) and size.symbols == self._position.symbols
        return size if isinstance(size, Formula) and is_exact else Interval(*bounds(size))

    def interval(self, value: ir.Value, region: Region) -> Interval:
        """Raises Unknown if the value may be NaN anywhere, since no weight of 0 hides that."""
        need(not self._magnitudes.may_be_nan(value))
        return _as_interval(self.bounds[value][region])

    def is_zero(self, value: ir.Value, region: Region) -> bool:
        return not self._magnitudes.may_be_nan(value) and self.interval(value, region) == ZERO


def softmax_axis(op: Softmax) -> int:
    need(len(op.axes()) == 1)
    return op.axes()[0]


def _as_interval(bound: Bound) -> Interval:
    return Interval(*bound.bounds) if isinstance(bound, Formula) else bound


def _as_size(bound: Bound, dtype: ir.DataType | None) -> Dim:
    """Whole numbers in the algebra of sizes, which can compare them. A float must be one number."""
    if isinstance(bound, Formula):
        return bound
    need(math.isfinite(bound.magnitude))
    if bound.low == bound.high == int(bound.low):
        return int(bound.low)
    need(dtype is not None and not dtype.is_floating_point())
    return symbol("?", int(bound.low), int(bound.high))
