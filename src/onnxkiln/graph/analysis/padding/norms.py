"""Bounds on matrix products, from the Euclidean norms of their rows and columns.

Intervals alone let an attention score be millions. But a normalization puts each row on a sphere,
a weight stretches that by at most its largest singular value, and a score is at most the product
of two norms. That bounds the scores of a BERT by a few thousand, which a mask of -10,000 hides.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph.fact import FactTable, Unknown, need
from onnxkiln.graph.intervals import Interval, around_zero
from onnxkiln.graph.nodes import attribute, constant, made_by, operands, optional, scalar
from onnxkiln.graph.operators import Operator, Role, operator
from onnxkiln.graph.operators.contrib import (
    EmbedLayerNormalization,
    FusedAttention,
    ProjectedAttention,
    SkipLayerNormalization,
)
from onnxkiln.graph.operators.elementwise import Add, Cast, Div, Identity, Mul, Sub
from onnxkiln.graph.operators.movement import Expand, Movement, Reshaping, Split
from onnxkiln.graph.operators.normalization import LayerNormalization, QuantizeLinear
from onnxkiln.graph.operators.products import Attention, MatMul
from onnxkiln.graph.operators.record import IntervalOf
from onnxkiln.graph.operators.reductions import Reduction

_DEEPEST = 16  # How many nodes a norm is followed back through.
_WIDEST_HEAD = 256  # Singular values of more columns would take too long.
_ROWS_AT_ONCE = 256


class Normalized(NamedTuple):
    """`gain * z + bias`. `z` is the sum of the terms, scaled to a norm of at most sqrt(width)."""

    terms: list[ir.Value]
    width: int
    gain: ir.Value | None = None
    bias: ir.Value | None = None


class _Ellipsoid(NamedTuple):
    """Each vector along a value's last axis is `gain * z + centre`, with `z` in the unit ball."""

    gain: Array
    centre: Array


def normalization_of(value: ir.Value, facts: FactTable) -> Normalized | None:
    """What makes this value, if it is a normalization over the last axis, fused or spelled out."""
    node = value.producer()
    if node is None or node.outputs[0] is not value:
        return None
    op = operator(node, facts)
    epsilon = op.attribute("epsilon", 1e-5)
    match op:
        case EmbedLayerNormalization():
            terms, gain, bias = op.inputs[2:5], op.optional(5), op.optional(6)
        case SkipLayerNormalization():
            has_bias = "Simplified" not in node.op_type
            terms = [*op.inputs[:2], op.optional(3 + has_bias)]
            gain, bias = op.optional(2), op.optional(3) if has_bias else None
        case _ if isinstance(op, LayerNormalization) or node.op_type.startswith("SimplifiedLayer"):
            need(op.attribute("axis", -1) in (-1, op.x.rank - 1))
            terms, gain, bias = op.inputs[:1], op.optional(1), op.optional(2)
        case Mul() | Div() if spelled := _spelled_out(op):
            terms, gain, bias, epsilon = [spelled[0]], None, None, spelled[1]
        case _:
            return None
    width = facts[value].fixed_size(-1)
    if not (width and epsilon > 0):
        return None
    return Normalized([term for term in terms if term], width, gain, bias)


def _spelled_out(op: Mul | Div) -> tuple[ir.Value, float] | None:
    """`x` and `epsilon` in `x / sqrt(mean(x * x) + epsilon)`, which not every model has fused."""
    left, right = operands(op.node)
    sides = (
        [(left, right, 0.5)] if isinstance(op, Div) else [(left, right, -0.5), (right, left, -0.5)]
    )
    for x, factor, wanted in sides:
        base, exponent = _as_power(factor)
        if exponent != wanted or (guarded := made_by(base, "Add")) is None:
            continue
        for mean, epsilon in (operands(guarded), operands(guarded)[::-1]):
            if (maker := made_by(mean, "ReduceMean")) is None or scalar(epsilon) is None:
                continue
            reduction = Reduction(maker, op.facts)
            is_last = reduction.keeps_axes() and reduction.axes() == (reduction.x.rank - 1,)
            if is_last and _as_power(reduction.operand(0)) == (x, 2):
                return x, float(scalar(epsilon))
    return None


def _as_power(value: ir.Value) -> tuple[ir.Value, float]:
    """The base and the exponent of a square, a root or a reciprocal, however it is spelled."""
    node = made_by(value, "Sqrt", "Reciprocal", "Pow", "Mul", "Div")
    match (node.op_type, *operands(node)) if node else ():
        case ("Sqrt", ir.Value() as x):
            return x, 0.5
        case ("Pow", ir.Value() as x, ir.Value() as power) if scalar(power) is not None:
            return x, float(scalar(power))
        case ("Mul", ir.Value() as x, other) if other is x:
            return x, 2
        case ("Div", ir.Value() as numerator, _) if scalar(numerator) != 1:
            pass
        case ("Reciprocal" | "Div", *_, ir.Value() as x):
            base, exponent = _as_power(x)
            return base, -exponent
    return value, 1


class Norms:
    """`of` gives the interval of each value that comes before the one that is asked about."""

    def __init__(self, facts: FactTable, of: IntervalOf) -> None:
        self._facts, self._of = facts, of
        self._known: dict[tuple[ir.Value, int, int], float] = {}

    def of_normalized(self, normalized: Normalized) -> Interval:
        largest = sum(self._of(term).magnitude for term in normalized.terms)
        need(normalized.width * (2 * largest) ** 2 < ir.DataType.FLOAT.max)  # The sum of squares.
        gain = self._of(normalized.gain).magnitude if normalized.gain else 1
        bias = self._of(normalized.bias).magnitude if normalized.bias else 0
        return around_zero(math.sqrt(normalized.width) * gain + bias)

    def of_product(self, op: Operator) -> float:
        """No element of the product of its first two inputs is larger in magnitude."""
        a, b = op.operand(0), op.operand(1)
        depth, weight = op.x.longest([-1]), _weight(b)
        if weight is not None:
            return self._norm(a, -1, depth) * _largest_norm(weight.T)
        return self._norm(a, -1, depth) * self._norm(b, -min(op.fact(1).rank, 2), depth)

    def of_attention_scores(self, op: Attention | FusedAttention) -> float:
        """It holds for a head's scores after scaling, and is infinite if they overflow before."""
        heads = op.attribute("num_heads") or op.attribute("q_num_heads")
        if isinstance(op, ProjectedAttention):
            weight, bias = constant(op.operand(1)), constant(op.optional(2))
            if weight is None or (bias is None and op.optional(2)):
                raise Unknown
            width = (op.attribute("qkv_hidden_sizes") or [weight.shape[1] // 3])[0]
            size, shift = width // heads, np.zeros(2 * width) if bias is None else bias
            query, key = (
                self._projected(op.operand(0), weight[:, part], size)
                + _largest_norm(shift[part].reshape(-1, size))
                for part in (slice(width), slice(width, 2 * width))
            )
        else:
            size = op.x.longest([-1]) // (heads if op.x.rank == 3 else 1)
            added = op.optional(3) if isinstance(op, FusedAttention) else None
            offset = self._norm(added, -1, size) if added else 0
            query, key = (self._norm(op.operand(at), -1, size) + offset for at in (0, 1))
        scale: float = abs(op.attribute("scale") or size**-0.5)
        return query * key * scale if query * key < ir.DataType.FLOAT.max else math.inf

    def _norm(self, value: ir.Value, axis: int, run: int, depth: int = 0) -> float:
        """A bound on the norm of each `run` elements into which an axis, from the end, is cut."""
        if (value, axis, run) not in self._known:
            found = self._of(value).magnitude * math.sqrt(run)
            try:
                size = self._facts[value].fixed_size(axis)
                need(size and size % run == 0 and depth < _DEEPEST and math.isfinite(found))
                found = min(found, self._followed(value, axis, run, depth + 1))
            except Unknown:
                pass
            self._known[value, axis, run] = found
        return self._known[value, axis, run]

    def _followed(self, value: ir.Value, axis: int, run: int, depth: int) -> float:
        if (array := constant(value)) is not None:
            return _largest_norm(np.moveaxis(array, axis, -1).reshape(-1, run))
        if (node := value.producer()) is None:
            raise Unknown
        op, size = operator(node, self._facts), self._facts[value].dims[axis]

        def of_operand(index: int) -> float:
            """Of one that is broadcast along the axis, only the interval says anything."""
            given, dims = op.operand(index), op.fact(index).dims
            if len(dims) < -axis or dims[axis] != size:
                return self._of(given).magnitude * math.sqrt(run)
            return self._norm(given, axis, run, depth)

        if axis == -1 and (ellipsoid := self._normalized(value)):
            return float(np.abs(ellipsoid.gain).max() + np.linalg.norm(ellipsoid.centre))
        match op:
            case Identity() | Expand():
                return of_operand(0)
            case Cast() if not op.result.is_integral and op.dtype().bitwidth >= 16:
                return of_operand(0)
            case Add() | Sub():
                return of_operand(0) + of_operand(1)
            case Mul():
                left, right = (self._of(each).magnitude for each in operands(node))
                return min(of_operand(0) * right, left * of_operand(1))
            case Div() if (least := self._of(op.operand(1)).low) > 0:
                return of_operand(0) / least
            case QuantizeLinear() if rounding := requantized(node, self._facts):
                need(math.isfinite(self._of(rounding[0]).magnitude))
                return self._norm(rounding[0], axis, run, depth) + rounding[1] * math.sqrt(run)
            case Reshaping() if axis == -1 and op.x.rank:
                need((op.x.fixed_size(-1) or 1) % run == 0)
                return self._norm(op.operand(0), -1, run, depth)
            case Split() if axis == -1:
                need(all((self._facts[v].fixed_size(-1) or 1) % run == 0 for v in node.outputs))
                return self._norm(op.operand(0), -1, run, depth)
            case Movement() if not op.regroups and _moves_only_first_input(op):
                sources, causal = op.axis_map(value, axis)
                need(not causal and sources.keys() == {0})
                return self._norm(op.operand(0), sources[0], run, depth)
            case MatMul() if axis == -1 and node.op_type == "MatMul":
                weight = _weight(op.operand(1))
                if weight is not None and run <= _WIDEST_HEAD:
                    return self._projected(op.operand(0), weight, run, depth)
        raise Unknown

    def _projected(self, x: ir.Value, weight: Array, run: int, depth: int = 0) -> float:
        """A bound on the norm of each `run` columns of `x @ weight`."""
        width = len(weight)
        gain, centre = self._normalized(x) or (self._norm(x, -1, width, depth), np.zeros(width))
        need(np.isfinite(gain).all())
        found = 0.0
        for start in range(0, weight.shape[1], run):
            head = weight[:, start : start + run].astype(np.float64)
            stretched = head * np.reshape(gain, (-1, 1))
            radius = math.sqrt(max(np.linalg.eigvalsh(stretched.T @ stretched)[-1], 0))
            found = max(found, radius + float(np.linalg.norm(centre @ head)))
        return found

    def _normalized(self, value: ir.Value) -> _Ellipsoid | None:
        """For a normalization, and for one that is then scaled and shifted by constants."""
        node, width = value.producer(), self._facts[value].fixed_size(-1)
        if node is None or width is None or not math.isfinite(self._of(value).magnitude):
            return None
        if found := normalization_of(value, self._facts):
            gain, centre = _vector(found.gain, width, 1), _vector(found.bias, width, 0)
            if gain is None or centre is None:
                return None
            return _Ellipsoid(gain * math.sqrt(width), centre)
        if node.op_type not in ("Add", "Mul"):
            return None
        for x, other in (operands(node), operands(node)[::-1]):
            vector, is_as_wide = _vector(other, width, 0), self._facts[x].dims[-1:] == (width,)
            if vector is not None and is_as_wide and (inner := self._normalized(x)):
                if node.op_type == "Add":
                    return _Ellipsoid(inner.gain, inner.centre + vector)
                return _Ellipsoid(inner.gain * vector, inner.centre * vector)
        return None


def requantized(node: ir.Node, facts: FactTable) -> tuple[ir.Value, float] | None:
    """For DequantizeLinear(QuantizeLinear(x)): `x`, and the most that this moves it away from 0."""
    inner = (
        made_by(node.inputs[0], "QuantizeLinear") if node.op_type == "DequantizeLinear" else None
    )
    if inner is None or not facts[inner.outputs[0]].is_integral:
        return None
    outer, own = (
        [scalar(v) if (v := optional(n, at)) else 0 for at in (1, 2)] for n in (node, inner)
    )
    return (operands(inner)[0], abs(float(own[0]))) if None not in own and outer == own else None


def _weight(value: ir.Value) -> Array | None:
    """A constant matrix, which may be stored as levels with a scale for it or for each column."""
    node = made_by(value, "DequantizeLinear")
    stored = constant(node.inputs[0] if node else value)
    if stored is None or stored.ndim != 2:
        return None
    if node is None:
        return stored
    scale, zero = (_vector(optional(node, at), stored.shape[1], 0) for at in (1, 2))
    is_by_column = scalar(node.inputs[1]) is not None or attribute(node, "axis", 1) in (1, -1)
    if scale is None or zero is None or not is_by_column:
        return None
    weight: Array = (stored.astype(np.float64) - zero) * scale
    return weight


def _vector(value: ir.Value | None, width: int, absent: float) -> Array | None:
    """A constant that varies along the last axis alone, at its full width."""
    array = np.array(absent) if value is None else constant(value)
    if array is None or array.size not in (1, width) or math.prod(array.shape[:-1]) != 1:
        return None
    return np.broadcast_to(array.reshape(-1).astype(np.float64), width)


def _largest_norm(rows: Array) -> float:
    """A few rows at a time, so that no weight is copied whole."""
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    parts = (rows[start : start + _ROWS_AT_ONCE].astype(np.float64) for start in starts)
    return math.sqrt(max((np.einsum("ij,ij->i", each, each).max() for each in parts), default=0))


def _moves_only_first_input(op: Operator) -> bool:
    return not any(x and Role.DATA in op.role(at) for at, x in enumerate(op.inputs) if at)
