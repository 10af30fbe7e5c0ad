"""Bounds on a model's activations, and which of them may be NaN, given bounds on its inputs.

Nothing is assumed: a result that no rule covers may be anything, NaN included. float16 arithmetic
is taken to run in float32, as it does on the CPU.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph import intervals
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.analysis.padding.norms import Norms, normalization_of, requantized
from onnxkiln.graph.analysis.ranges import Ranges
from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.intervals import EVERYTHING, Interval, around_zero
from onnxkiln.graph.nodes import constant, made_by, operands
from onnxkiln.graph.operators import Kind, Operator, operator
from onnxkiln.graph.operators.contrib import (
    EmbedLayerNormalization,
    FusedAttention,
    ProjectedAttention,
)
from onnxkiln.graph.operators.elementwise import Add, Cast, Div, Mul, Sub, Where
from onnxkiln.graph.operators.generators import ConstantOfShape, Range
from onnxkiln.graph.operators.normalization import QuantizeLinear, Softmax
from onnxkiln.graph.operators.products import Attention, MatMul
from onnxkiln.graph.operators.record import IntervalOf
from onnxkiln.sizes.dims import bounds

ZERO = Interval(0, 0)
_MARGIN = 2**-6  # More than any one operator's rounding adds, as a share of its bound.
_KEEP_VALUES = Kind.MOVEMENT | Kind.CONVERSION | Kind.EXTREMUM


class Magnitudes(Ranges):
    """`limits` has the interval of each input that is known to lie within one, and to be no NaN."""

    def __init__(self, facts: Facts, limits: Mapping[ir.Value, Interval]) -> None:
        super().__init__(facts)
        self._known.update(limits)
        self._nans: set[ir.Value] = set()  # Besides those that have no bounds at all.
        self._norms = Norms(facts, self.__getitem__)
        # Softmaxes and attentions in which some score of each row is known to be over -inf.
        self.never_fully_masked: set[ir.Node] = set()

    def may_be_nan(self, value: ir.Value) -> bool:
        return self[value] == EVERYTHING or value in self._nans

    def is_finite(self, value: ir.Value) -> bool:
        return math.isfinite(self[value].magnitude) and not self.may_be_nan(value)

    def _work_out(self, value: ir.Value) -> Interval:
        fact, node = self.facts[value], value.producer()
        if (array := constant(value)) is not None:
            found = None if array.dtype.kind in "cOSU" else of_numbers(array)  # Complex, or text.
        elif node is None:
            found = None
        elif fact.is_integral and fact.is_followed and fact.elements is not None and fact.vector:
            found = intervals.union(Interval(*bounds(size)) for size in fact.vector)
        else:
            for each in operands(node):
                self._earlier(each)
            op = operator(node, self.facts)
            found = self.result_of(op, self.__getitem__, value)
            if _is_float(fact.dtype) and self._gives_nan(op, found):
                self._nans.add(value)
        return found or intervals.of_type(fact.dtype)

    def result_of(self, op: Operator, of: IntervalOf, result: ir.Value) -> Interval:
        """Bounds on a result, NaN aside, where the operands are within `of`."""
        dtype = self.facts[result].dtype
        whole = intervals.of_type(dtype)
        try:
            need(_is_float(dtype) or not any(map(self.may_be_nan, operands(op.node))))
            found = self._exact_result(op, of, result)
        except (Unknown, ArithmeticError, LookupError, ValueError):
            return whole
        if not _is_float(dtype):
            return found if found.within(whole) else whole  # Otherwise it may wrap around.
        if op.rounds and not isinstance(op, Add | Sub | Mul | Div | Cast | ConstantOfShape):
            found = found * Interval(1 - _MARGIN, 1 + _MARGIN)
        is_own = dtype is not None and (isinstance(op, Cast) or dtype == ir.DataType.DOUBLE)
        return _rounded(found, dtype if dtype and is_own else ir.DataType.FLOAT)

    def score_bound(self, op: Attention | FusedAttention) -> float:
        """No score of a fused attention is larger in magnitude, before its mask is applied."""
        need(self.is_finite(op.operand(0)) and self.is_finite(op.operand(1)))
        bound = self._norms.of_attention_scores(op) * (1 + _MARGIN)
        need(bound < ir.DataType.FLOAT.max / 4)
        return bound

    def _exact_result(self, op: Operator, of: IntervalOf, result: ir.Value) -> Interval:
        """In real numbers. The records give the rules that need no more than intervals."""
        if normalization := normalization_of(result, self.facts):
            return self._norms.of_normalized(normalization)
        match op:
            case ConstantOfShape():
                return of_numbers(op.fill()) or EVERYTHING
            case Range() if op.result.is_integral and of(op.operand(2)).low > 0:
                start = of(op.operand(0))
                return Interval(start.low, max(start.high, of(op.operand(1)).high - 1))
            case Mul() if op.operand(0) is op.operand(1):
                return Interval(0, of(op.operand(0)).magnitude ** 2)
            case MatMul():
                need(not op.weight_levels)
                if self._are_shares(op.operand(0)):
                    return intervals.union((of(op.operand(1)), ZERO))
                return around_zero(self._norms.of_product(op))
            case Attention() | FusedAttention() if result is op.node.outputs[0]:
                return self._attended(op, of)
            case QuantizeLinear() if op.dequantizes:
                rounding = requantized(op.node, self.facts)
                if rounding and self.is_finite(rounding[0]):
                    return intervals.union((self[rounding[0]], ZERO)) + around_zero(rounding[1])
                offset = of(op.operand(2)) if op.optional(2) else ZERO
                return (of(op.operand(0)) - offset) * of(op.operand(1))
        if _is_float(op.result.dtype) and (found := op.float_interval(*map(of, operands(op.node)))):
            return found
        if op.node.outputs[0] is not result and "LayerNormalization" in op.node.op_type:
            return self._sum_before_normalizing(op, of, result)
        return op.interval(of, result)

    def _are_shares(self, value: ir.Value) -> bool:
        """Whether they are not negative, and add up to at most 1 along the last axis."""
        node = made_by(self._cleared_softmax(value, ZERO) or value, "Softmax", "Cast")
        if node is None or node.op_type == "Cast":
            return node is not None and self._are_shares(operands(node)[0])
        op = operator(node, self.facts)
        return isinstance(op, Softmax) and op.axes()[-1] == op.x.rank - 1

    def _cleared_softmax(self, value: ir.Value, fill: Interval) -> ir.Value | None:
        """The softmax in `Where(IsNaN(softmax), fill, softmax)`."""
        if (node := made_by(value, "Where")) is None:
            return None
        condition, filled, shares = operands(node)
        test = made_by(condition, "IsNaN")
        is_test = test is not None and test.inputs[0] is shares and made_by(shares, "Softmax")
        is_filled = self[filled].within(fill) and not self.may_be_nan(filled)
        return shares if is_test and is_filled else None

    def _attended(self, op: Attention | FusedAttention, of: IntervalOf) -> Interval:
        """A weighted mean of the values, or 0."""
        need(isinstance(op, FusedAttention) or not any(op.inputs[4:]))
        need(isinstance(op, Attention) or op.has_no_past())
        self.score_bound(op)
        if isinstance(op, ProjectedAttention):
            values, bias = around_zero(self._norms.of_product(op)), op.optional(2)
        else:
            values, bias = of(op.operand(2)), None if isinstance(op, Attention) else op.optional(3)
        return intervals.union((values + (of(bias) if bias else ZERO), ZERO))

    def _sum_before_normalizing(self, op: Operator, of: IntervalOf, result: ir.Value) -> Interval:
        """The last result of ONNX Runtime's fused normalizations."""
        need(result.index() == (2 if isinstance(op, EmbedLayerNormalization) else 3))
        normalization = normalization_of(op.node.outputs[0], self.facts)
        if normalization is None:
            raise Unknown
        return sum(map(of, normalization.terms), ZERO)

    def _gives_nan(self, op: Operator, found: Interval) -> bool:
        given = operands(op.node)
        if isinstance(op, Where) and self._cleared_softmax(op.node.outputs[0], EVERYTHING):
            return False
        if any(map(self.may_be_nan, given)):
            return True
        first, last = (self[given[at]] if given else ZERO for at in (0, -1))
        match op:
            case _ if op.kind & _KEEP_VALUES:
                return False
            case ConstantOfShape():
                return of_numbers(op.fill()) is None
            case Add() | Sub():
                other = last if isinstance(op, Add) else -last
                return math.isnan(first.low + other.high) or math.isnan(first.high + other.low)
            case Mul():
                pairs = ((first, last), (last, first))
                return any(math.isinf(a.magnitude) and ZERO.within(b) for a, b in pairs)
            case Softmax() if op.gives_weights:
                return self._fails_as_scores(op, first)
            case Attention() if mask := op.optional(3):  # A row that sees nothing gives zeros.
                given.remove(mask)
                if self[mask].high > ir.DataType.FLOAT.max / 4:
                    return True
            case FusedAttention() if bias := op.optional(op.score_bias_input):
                given.remove(bias)
                if self._fails_as_scores(op, self[bias]):
                    return True
        return not (math.isfinite(found.magnitude) and all(map(self.is_finite, given)))

    def _fails_as_scores(self, op: Operator, scores: Interval) -> bool:
        may_be_fully_masked = scores.low == -math.inf and op.node not in self.never_fully_masked
        return may_be_fully_masked or scores.high > ir.DataType.FLOAT.max / 4


def of_numbers(array: Array) -> Interval | None:
    """None if one is NaN. An infinity stands only at its own end of an interval."""
    if array.size == 0 or array.dtype.kind in "biu":
        return intervals.of_array(array)
    low, high = float(array.min()), float(array.max())
    largest = float(ir.DataType.FLOAT.max)
    if math.isnan(low) or math.isnan(high):
        return None
    return Interval(largest if low == math.inf else low, -largest if high == -math.inf else high)


def _is_float(dtype: ir.DataType | None) -> bool:
    return dtype is None or dtype.is_floating_point()


def _rounded(exact: Interval, dtype: ir.DataType) -> Interval:
    """Rounding keeps the order of numbers, so it is enough to round the ends."""
    with np.errstate(over="ignore"):
        low, high = np.array([exact.low, exact.high], np.float64).astype(dtype.numpy()).tolist()
    if math.isnan(low) or math.isnan(high):
        return EVERYTHING
    return Interval(min(low, float(dtype.max)), max(high, -float(dtype.max)))
