"""Prove that a row which is padded on the right may run at its own length.

Rows must be independent, so it is enough to look at one row of L positions, whose mask is n ones
and then zeros. Every axis of size L holds positions. The claim, for each value in turn, is that
cutting those axes to n gives the value that a run at length n computes.

A node that keeps positions apart passes the claim on. One that combines them needs the padding to
count for nothing: zeros in a sum, or scores so low that a softmax gives them no weight. So the
proof also keeps bounds on each value in a few regions, starting from the mask's ones and zeros.

It assumes that activations are finite, and that those of products and normalizations are moderate.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxkiln.base.merged import METADATA_KEY
from onnxkiln.base.padding import Padding
from onnxkiln.base.specs import LONGEST_AXIS, Array
from onnxkiln.graph import intervals
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.analysis.ranges import Ranges
from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.intervals import Interval
from onnxkiln.graph.nodes import constant, is_used, operands, scalar, subgraphs
from onnxkiln.graph.operators import Kind, Operator, operator
from onnxkiln.graph.operators.elementwise import Cast, Elementwise, Where
from onnxkiln.graph.operators.generators import ConstantOfShape, Range
from onnxkiln.graph.operators.indexing import Gather, GatherElements
from onnxkiln.graph.operators.movement import Expand, Reshaping, Slice, Transpose, Trilu
from onnxkiln.graph.operators.normalization import Softmax
from onnxkiln.graph.operators.products import Attention, Einsum, Gemm, MatMul
from onnxkiln.graph.operators.reductions import CumSum, Reduction
from onnxkiln.graph.operators.rows import Rows
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.graph.signature import clean_shape
from onnxkiln.sizes.dims import Dim, Formula, bounds, symbol, symbols
from onnxkiln.sizes.guards import ShapeError

# Old exports hide a score by adding -10,000, which works only for scores well under that.
_MODERATE = intervals.around_zero(4000)
_UNDERFLOW = 120  # exp(-120) is 0 in float32.
_LOWEST = np.finfo(np.float32).min
_ZERO = Interval(0, 0)
_MOST_MASKS_TRIED = 3

_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2")


class Kept(enum.Enum):
    """Regions in which no position is padding."""

    ALL = enum.auto()
    DIAGONAL = enum.auto()  # All its position axes are at the same position.
    FIRST = enum.auto()  # They are all at position 0.


# An axis stands for the region that is padding along it, and along no other axis.
Region = Kept | int
Bound = Interval | Formula  # On the diagonal, a formula in the position may give the exact value.
Sources = Mapping[ir.Value, Mapping[int, int]]  # For each input: result's axis -> its own axis.


def find_padding(model: ir.Model, rows_dependent: str | None) -> Padding | str | None:
    """How the model may skip padding, or why it may not. None if it takes no mask."""
    masks, reasons = _possible_masks(model)[:_MOST_MASKS_TRIED], []
    if rows_dependent is not None:
        return rows_dependent if any(map(_is_called_mask, masks)) else None
    for mask in masks:
        proof = _Proof(model, mask, LONGEST_AXIS)
        if proof.longest_supported() < LONGEST_AXIS:
            proof = _Proof(model, mask, proof.longest_supported())
        found = proof.conclude()
        if isinstance(found, Padding) and (proof.has_hidden or _is_called_mask(mask)):
            return found
        if isinstance(found, str) and _is_called_mask(mask):
            reasons.append(found)
    return reasons[0] if reasons else None


def _possible_masks(model: ir.Model) -> list[ir.Value]:
    """The inputs that could be a mask over rows and positions, the likeliest first."""
    required = [value for value in model.graph.inputs if value.const_value is None]
    if len(required) < 2 or METADATA_KEY in model.metadata_props:
        return []
    masks = [value for value in required if len(_axes(value)) == 2 and _is_free(_axes(value)[1])]
    return [value for value in masks if _is_called_mask(value)] or masks[::-1]


def _is_called_mask(value: ir.Value) -> bool:
    return "mask" in (value.name or "").lower()


def _axes(value: ir.Value) -> Sequence[int | str | None]:
    return () if value.shape is None else clean_shape(value.shape)


def _is_free(axis: int | str | None) -> bool:
    return not isinstance(axis, int)


class _Proof:
    def __init__(self, model: ir.Model, mask: ir.Value, longest: int) -> None:
        self._model, self._mask, self._longest = model, mask, longest
        self._length = symbol("length", 1, longest)
        self._position = symbol("position", 0, longest - 1)
        self._facts = Facts(model, shortest=1)
        self._ranges = Ranges(self._facts)
        self._bounds: dict[ir.Value, dict[Region, Bound]] = {}  # Of the values with positions.
        self._counters: set[ir.Value] = set()  # Shapes that hold the length.
        self.has_hidden = False  # Some node needed the mask to hide the padding.

        rows, positions = _axes(mask)
        required = [value for value in model.graph.inputs if value.const_value is None]
        self._with_rows = [
            value
            for value in required
            if _axes(value) and (_is_free(_axes(value)[0]) or _axes(value)[0] == rows == 1)
        ]
        self._with_positions = [
            value
            for value in self._with_rows
            if len(axes := _axes(value)) > 1
            and _is_free(axes[1])
            and (len(axes) == 2 or axes[1] in (positions, None))
        ]
        for value in self._with_rows:
            sizes = [1, *self._facts[value].dims[1:]]
            if value in self._with_positions:
                sizes[1] = self._length
            self._facts[value].shape = tuple(sizes)
        self._known = symbols(*(s for v in model.graph.inputs for s in self._facts[v].shape or ()))
        self._facts.infer_graph(model.graph)

    def longest_supported(self) -> int:
        """A table of positions cuts a size short, as in `min(length, 512)`."""
        sizes = {size for fact in self._facts.values() for size in fact.shape or ()}
        limits = [bounds(size)[1] for size in sizes if symbols(size) == self._length.symbols]
        return min((limit for limit in limits if limit > 1), default=self._longest)

    def conclude(self) -> Padding | str:
        if self._mask not in self._with_positions:
            return "the number of rows is fixed"
        for value in self._with_positions:
            anything = intervals.of_type(self._facts[value].dtype)
            kept, padded = (Interval(1, 1), _ZERO) if value is self._mask else (anything, anything)
            self._bounds[value] = {**dict.fromkeys(Kept, kept), 1: padded}
        for node in self._model.graph:
            try:
                self._follow(node)
            except (Unknown, ShapeError, ValueError, LookupError):
                return f'{node.op_type} node "{node.name}" may see the padding, or its length'
        outputs = {value.name or "": value for value in self._model.graph.outputs}
        for name, value in outputs.items():
            if value in self._counters or 0 in self._position_axes(value):
                return f'output "{name}" depends on the padded length'
        return Padding(
            mask=self._mask.name or "",
            with_rows=[value.name or "" for value in self._with_rows],
            with_positions=[value.name or "" for value in self._with_positions],
            position_axes={name: self._position_axes(value) for name, value in outputs.items()},
            telling=[name for name, value in outputs.items() if self._tells(value)],
            longest=self._longest,
        )

    def _tells(self, value: ir.Value) -> bool:
        axes = self._position_axes(value)
        return len(axes) > 1 or any(self._interval(value, axis) != _ZERO for axis in axes)

    def _position_axes(self, value: ir.Value) -> list[int]:
        return [
            at for at, size in enumerate(self._facts[value].shape or ()) if size == self._length
        ]

    def _has_length(self, *dims: Dim) -> bool:
        return not symbols(*dims).isdisjoint(self._length.symbols)

    def _follow(self, node: ir.Node) -> None:
        """Raises Unknown unless the claim holds for the node's results."""
        inputs, facts, op = operands(node), self._facts, operator(node, self._facts)
        need(not subgraphs(node))
        if not any(value in self._bounds or value in self._counters for value in inputs):
            return
        result = node.outputs[0]
        if op.kind is Kind.MEASUREMENT or (
            facts[result].elements is not None and self._bounds.keys().isdisjoint(inputs)
        ):
            need(symbols(*facts[result].vector) <= self._known)  # An unknown could hide the length.
            if self._has_length(*facts[result].vector):
                self._counters.add(result)
            return
        counted = {at for at, value in enumerate(op.inputs) if value in self._counters}
        need(counted <= ({1, 2} if isinstance(op, Slice | Range) else {op.row_count_input}))
        used = [value for value in node.outputs if is_used(value)]
        for size in (size for value in used for size in facts[value].dims):
            need(
                size == self._length
                or (not self._has_length(size) and symbols(size) <= self._known)
            )
        sources = self._sources(op)
        for value in used:
            axes = self._position_axes(value)
            need(all(set(own) <= set(axes) for own in sources.values()))
            need(
                isinstance(op, _GENERATORS)
                or {at for own in sources.values() for at in own} == set(axes)
            )
            if axes:
                self._bounds[value] = {
                    region: self._bound(op, value, region, sources) for region in (*Kept, *axes)
                }

    def _sources(self, op: Operator) -> Sources:
        """Where the result's position axes come from. Raises Unknown if the padding may count."""
        placed = {v: self._position_axes(v) for v in operands(op.node) if v in self._bounds}
        first = op.optional(0)
        axes = placed.get(first, []) if first else []
        match op:
            case Elementwise() | Expand() | Trilu():
                need(not isinstance(op, Expand | Trilu) or placed.keys() <= {first})
                return {value: self._aligned(value, op) for value in placed}
            case ConstantOfShape():
                need(not placed)
                return {}
            case Range():
                need(not placed and not self._has_length(*op.fact(0).vector, *op.fact(2).vector))
                return {}
            case Slice():
                need(placed.keys() <= {first})
                return {op.operand(0): self._sliced(op, axes)}
            case Gather() if first not in placed:
                return {v: {op.axis() + at: at for at in own} for v, own in placed.items()}
            case GatherElements() if first not in placed:
                return {value: self._aligned(value, op) for value in placed}
            case Gather() if op.axis() in axes:
                indices = constant(op.operand(1))
                need(indices is not None and not indices.any())
                shift = op.fact(1).rank - 1
                return {
                    op.operand(0): {a + shift * (a > op.axis()): a for a in axes if a != op.axis()}
                }
            case MatMul() if op.node.op_type == "MatMul" and min(op.x.rank, op.fact(1).rank) > 1:
                return self._multiplied(op)
            case Softmax() if (axis := self._softmax_axis(op)) in axes:
                need(op.node.op_type == "Softmax")
                self._require_no_weight(op.operand(0), axis)
                return {op.operand(0): self._aligned(op.operand(0), op)}
            case CumSum() if not op.attribute("reverse"):
                need(len(op.numbers(1)) == 1)  # A sum up to a position sees nothing after it.
                return {op.operand(0): self._aligned(op.operand(0), op)}
            case Reduction() if set(op.axes()) & set(axes):
                return {op.operand(0): self._reduced(op, axes)}
            case Attention():
                return self._attended(op)
        return self._by_record(op, placed)

    def _by_record(self, op: Operator, placed: Mapping[ir.Value, Sequence[int]]) -> Sources:
        """An operator that keeps rows apart along an axis keeps positions apart along it too."""
        sources: dict[ir.Value, dict[int, int]] = {value: {} for value in placed}
        need(placed and (len(placed) == 1 or all(len(own) == 1 for own in placed.values())))
        for chosen in zip(*placed.values(), strict=True):
            axes = dict(zip(placed, chosen, strict=True))
            found = op.rows(Rows(self._facts, self._length, axes))
            if not isinstance(found, int):
                raise Unknown
            for value, axis in axes.items():
                need(found not in sources[value])
                sources[value][found] = axis
        return sources

    def _aligned(self, value: ir.Value, op: Operator) -> dict[int, int]:
        shift = op.result.rank - self._facts[value].rank
        return {axis + shift: axis for axis in self._position_axes(value)}

    def _sliced(self, op: Slice, axes: Sequence[int]) -> dict[int, int]:
        """It may take all positions, the first one, or a table's entry for each."""
        kept = {axis: axis for axis in axes}
        for axis, (start, count, step) in op.taken().items():
            need(not self._has_length(start) and symbols(start) <= self._known)
            if axis in axes:
                need(start == 0 and step == 1 and count in (1, self._length))
                if count == 1:
                    del kept[axis]
        return kept

    def _multiplied(self, op: MatMul) -> Sources:
        a, b = operands(op.node)
        need(a is not b)
        summed = {a: op.x.rank - 1, b: op.fact(1).rank - 2}
        over_positions = [axis in self._position_axes(value) for value, axis in summed.items()]
        if any(over_positions):
            need(all(over_positions))
            need(any(self._interval(value, axis) == _ZERO for value, axis in summed.items()))
            self.has_hidden = True
        return {
            value: {at: own for at, own in self._aligned(value, op).items() if own != axis}
            for value, axis in summed.items()
        }

    def _softmax_axis(self, op: Softmax) -> int:
        is_old = self._facts.opset < 13
        axis = normalize_axis(op.attribute("axis", 1 if is_old else -1), op.x.rank)
        need(not is_old or axis == op.x.rank - 1)  # Then it spans all later axes too.
        return axis

    def _require_no_weight(self, scores: ir.Value, axis: int) -> None:
        """Every kept row must have a kept score that is far above all of its padding's."""
        witness = Kept.FIRST if len(self._position_axes(scores)) == 1 else Kept.DIAGONAL
        lows = [self._interval(scores, Kept.ALL).low]
        if len(self._position_axes(scores)) <= 2:
            lows.append(self._interval(scores, witness).low)
        need(self._interval(scores, axis).high + _UNDERFLOW < max(lows))
        self.has_hidden = True

    def _reduced(self, op: Reduction, axes: Sequence[int]) -> dict[int, int]:
        (axis,) = set(op.axes()) & set(axes)
        x, name = op.operand(0), op.node.op_type
        padded, kept = self._interval(x, axis), self._interval(x, Kept.ALL)
        need(
            (name in _SUMS and padded == _ZERO)
            or (name == "ReduceMax" and padded.high <= kept.low)
            or (name == "ReduceMin" and padded.low >= kept.high)
        )
        self.has_hidden = True
        dropped = () if op.keeps_axes() else op.axes()
        return {at - sum(each < at for each in dropped): at for at in axes if at != axis}

    def _attended(self, op: Attention) -> Sources:
        """The fused operator, with no past, on keys and values that have positions."""
        need(all(value is None for value in op.inputs[4:]))
        need(not any(map(is_used, op.node.outputs[1:])))
        query, key, value, mask = map(op.operand, range(4))
        for each in (key, value):
            need(self._position_axes(each) == [self._facts[each].rank - 2])
        need(self._position_axes(query) in ([], [op.x.rank - 2]))
        axes, keys = self._position_axes(mask), self._facts[mask].rank - 1
        need(axes in ([keys], [keys - 1, keys]) and not op.attribute("softcap"))
        # Each query is sure of its own key only if the mask has both axes, or hides no kept key.
        seen = Kept.DIAGONAL if len(axes) == 2 else Kept.ALL
        if self._facts[mask].dtype == ir.DataType.BOOL:
            need(self._interval(mask, keys) == _ZERO and self._interval(mask, seen).low == 1)
        else:
            gap = self._interval(mask, seen).low - self._interval(mask, keys).high
            need(gap > _UNDERFLOW + 2 * _MODERATE.magnitude)
        self.has_hidden = True
        return {query: self._aligned(query, op)}

    def _bound(self, op: Operator, result: ir.Value, region: Region, sources: Sources) -> Bound:
        """Bounds on one region of a result, from the inputs' bounds on the matching regions."""

        def bound_of(value: ir.Value) -> Bound:
            if value not in self._bounds:
                return self._everywhere(value)
            own, own_bounds = sources.get(value, {}), self._bounds[value]
            if isinstance(region, int):
                return own_bounds[own.get(region, Kept.ALL)]
            loses_an_axis = len(own) < len(self._position_axes(value))
            return own_bounds[Kept.ALL if loses_an_axis and region is Kept.DIAGONAL else region]

        dtype = self._facts[result].dtype
        found: Bound | None = None
        with suppress(Unknown):
            found = self._exact_bound(op, region, bound_of)
        if found is None and (op.elementwise or op.kind is Kind.MOVEMENT):
            found = op.interval(lambda value: _as_interval(bound_of(value)), result)
        if found is None:  # It may combine regions.
            is_moderate = isinstance(op, MatMul | Gemm | Einsum) or op.kind is Kind.NORMALIZATION
            is_float = dtype is not None and dtype.is_floating_point()
            found = _MODERATE if is_moderate and is_float else self._ranges[result]
        whole = intervals.of_type(dtype)
        return found if _as_interval(found).within(whole) else whole

    def _exact_bound(
        self, op: Operator, region: Region, bound_of: Callable[[ir.Value], Bound]
    ) -> Bound | None:
        """What the records' intervals are too coarse for: truth values, and positions."""
        match op:
            case Range() if region in (Kept.DIAGONAL, Kept.FIRST):
                (start,), (step,) = op.numbers(0), op.numbers(2)
                return self._as_bound(
                    start + step * (self._position if region is Kept.DIAGONAL else 0)
                )
            case ConstantOfShape():
                return _point(op.fill())
            case Softmax() if region == self._softmax_axis(op):
                return _ZERO
            case Where():
                condition = _as_interval(bound_of(op.operand(0)))
                need(condition.low == condition.high)
                return bound_of(op.operand(1 if condition.low else 2))
            case Cast() if op.dtype() == ir.DataType.BOOL:
                x = _as_interval(bound_of(op.operand(0)))
                return Interval(int(x.low > 0 or x.high < 0), int(x != _ZERO))
            case Cast() if op.x.is_integral and op.result.is_integral:
                return bound_of(op.operand(0))
            case Elementwise() if (function := type(op).on_sizes) and op.result.dtype in _WHOLE:
                given = [
                    _as_size(bound_of(value), self._facts[value].dtype)
                    for value in operands(op.node)
                ]
                return self._as_bound(function(*given))
            case Trilu() if region in (Kept.DIAGONAL, Kept.FIRST):
                need(self._position_axes(op.operand(0))[-2:] == [op.x.rank - 2, op.x.rank - 1])
                (offset,) = op.numbers(1) or [0]
                stays = offset <= 0 if op.attribute("upper", 1) else offset >= 0
                return bound_of(op.operand(0)) if stays else _ZERO
            case Reshaping() | Expand() | Transpose():
                return bound_of(op.operand(0))
        return None

    def _everywhere(self, value: ir.Value) -> Interval:
        """Bounds on a value that has no positions."""
        number = scalar(value)
        return self._ranges[value] if number is None else _point(number)

    def _as_bound(self, size: Dim) -> Bound:
        is_exact = isinstance(size, Formula) and size.symbols == self._position.symbols
        return size if isinstance(size, Formula) and is_exact else Interval(*bounds(size))

    def _interval(self, value: ir.Value, region: Region) -> Interval:
        return _as_interval(self._bounds[value][region])


_GENERATORS = (ConstantOfShape, Expand, Range, Slice)  # They may make a new axis of positions.
_WHOLE = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


def _point(number: Array) -> Interval:
    """An interval cannot hold minus infinity alone, and the lowest float hides just as well."""
    return intervals.of_array(np.asarray(_LOWEST if number == -math.inf else number))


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
