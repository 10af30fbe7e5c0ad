"""Prove that a row which is padded on the right may run at its own length.

Rows must be independent, so it is enough to look at one row of L positions, whose mask is n ones
and then zeros. Every axis of size L holds positions. The claim, for each value in turn, is that
cutting those axes to n gives the value that a run at length n computes.

A node passes the claim on if its record maps each position axis of its inputs to one of its result.
A node that combines positions needs the padding to count for nothing: zeros in a sum, or scores so
low that a softmax gives them no weight. So the proof also keeps bounds on each value in a few
regions, starting from the mask's ones and zeros.

Nothing is assumed about values. That scores are small enough for the mask, that no NaN arises in
the padding, and that its indices are valid, all follow from the weights and from limits on the
inputs. Each run checks those limits on all positions, and runs whole if one is exceeded.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxkiln.base.merged import METADATA_KEY
from onnxkiln.base.padding import Padding
from onnxkiln.graph import intervals
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.analysis.padding.lookups import index_limits, lengths_of_tables, lookups
from onnxkiln.graph.analysis.padding.magnitudes import ZERO, Magnitudes, of_numbers
from onnxkiln.graph.analysis.padding.positions import Kept, Positions, Sources, softmax_axis
from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.intervals import Interval
from onnxkiln.graph.nodes import is_used, operands, subgraphs
from onnxkiln.graph.operators import Kind, Operator, operator
from onnxkiln.graph.operators.contrib import EmbedLayerNormalization, FusedAttention
from onnxkiln.graph.operators.elementwise import Cast
from onnxkiln.graph.operators.normalization import Softmax
from onnxkiln.graph.operators.products import Attention, MatMul
from onnxkiln.graph.operators.reductions import ReduceSum, Reduction
from onnxkiln.graph.signature import clean_shape
from onnxkiln.sizes.dims import Dim, bounds, symbol, symbols
from onnxkiln.sizes.guards import ShapeError

_UNDERFLOW, _UNDERFLOW_IN_FLOAT64 = 120, 760  # The exponential of anything lower is 0.
_LONGEST = 2**20
_FLOAT_LIMITS = [2.0**power for power in (*range(11), 12, 16, 24, 32)]
_MOST_MASKS_TRIED = 3

_COUNTS = (ir.DataType.INT32, ir.DataType.INT64)


def find_padding(model: ir.Model, rows_dependent: str | None) -> Padding | str | None:
    """How the model may skip padding, or why it may not. None if it takes no mask."""
    masks, reasons = _possible_masks(model)[:_MOST_MASKS_TRIED], []
    if rows_dependent is not None:
        return rows_dependent if any(map(_is_called_mask, masks)) else None
    for mask in masks:
        found, has_hidden = _prove(model, mask)
        if isinstance(found, Padding) and (has_hidden or _is_called_mask(mask)):
            return found
        if isinstance(found, str) and _is_called_mask(mask):
            reasons.append(found)
    return reasons[0] if reasons else None


def _prove(model: ir.Model, mask: ir.Value) -> tuple[Padding | str, bool]:
    """Also says whether the mask hid anything. Float inputs get the widest limit that will do."""
    proof = _Proof(model, mask, _LONGEST, _FLOAT_LIMITS[0])
    if (longest := proof.longest_supported()) < _LONGEST:
        proof = _Proof(model, mask, longest, _FLOAT_LIMITS[0])
    found = [proof.conclude()]

    def fails(limit: float) -> bool:
        wider = _Proof(model, mask, longest, limit).conclude()
        if (
            isinstance(wider, str)
            or isinstance(found[0], str)
            or wider.padding_dependent_outputs != found[0].padding_dependent_outputs
        ):
            return True
        found.append(wider)
        return False

    if isinstance(found[0], Padding) and proof.has_float_inputs:
        bisect.bisect_left(_FLOAT_LIMITS, True, lo=1, key=fails)
    return found[-1], proof.has_hidden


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
    def __init__(self, model: ir.Model, mask: ir.Value, longest: int, float_limit: float) -> None:
        self._model, self._mask, self._longest = model, mask, longest
        self._length = symbol("length", 1, longest)
        self._facts = Facts(model, shortest=1)
        self._from_data = set(model.graph.inputs)  # The others depend on sizes and weights alone.
        self._lengths: set[ir.Value] = set()  # Each holds the number of kept positions.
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

        floats = [value for value in required if value is not mask and self._holds_floats(value)]
        self.has_float_inputs = bool(floats)
        self._limits = index_limits(model.graph, self._facts)
        self._limits |= dict.fromkeys(floats, intervals.around_zero(float_limit))
        for value in model.graph.inputs:  # A weight that a run may override.
            default = value.const_value
            if (
                default is not None
                and self._holds_floats(value)
                and (own := of_numbers(default.numpy()))
            ):
                self._limits[value] = own
        self._magnitudes = Magnitudes(self._facts, self._limits | {mask: Interval(0, 1)})
        self._positions = Positions(self._magnitudes, self._length)
        self._bounds = self._positions.bounds

    def _holds_floats(self, value: ir.Value) -> bool:
        return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()

    def longest_supported(self) -> int:
        """The longest row that the model's position tables allow, when sliced or looked up."""
        sizes = {size for fact in self._facts.values() for size in fact.shape or ()}
        limits = [bounds(size)[1] for size in sizes if symbols(size) == self._length.symbols]
        limits += lengths_of_tables(self._model.graph, self._magnitudes, self._longest)
        return min((limit for limit in limits if limit > 1), default=self._longest)

    def conclude(self) -> Padding | str:
        if self._mask not in self._with_positions:
            return "the number of rows is fixed"
        for value in self._with_positions:
            anything = self._magnitudes[value]
            kept, padded = (Interval(1, 1), ZERO) if value is self._mask else (anything, anything)
            self._bounds[value] = {**dict.fromkeys(Kept, kept), 1: padded}
        for node in self._model.graph:
            try:
                self._follow(node)
            except (Unknown, ShapeError, ValueError, LookupError):
                return f'{node.op_type} node "{node.name}" may see the padding, or its length'
        outputs = {value.name or "": value for value in self._model.graph.outputs}
        for name, value in outputs.items():
            if value in self._counters or 0 in self._positions.axes(value):
                return f'output "{name}" depends on the padded length'
        return Padding(
            mask=self._mask.name or "",
            with_rows=[value.name or "" for value in self._with_rows],
            with_positions=[value.name or "" for value in self._with_positions],
            position_axes={name: self._positions.axes(value) for name, value in outputs.items()},
            padding_dependent_outputs=[
                name for name, value in outputs.items() if self._depends_on_padding(value)
            ],
            longest=self._longest,
            limits={v.name or "": (each.low, each.high) for v, each in self._limits.items()},
        )

    def _depends_on_padding(self, value: ir.Value) -> bool:
        axes = self._positions.axes(value)
        return len(axes) > 1 or not all(self._positions.is_zero(value, axis) for axis in axes)

    def _has_length(self, *dims: Dim) -> bool:
        return not symbols(*dims).isdisjoint(self._length.symbols)

    def _follow(self, node: ir.Node) -> None:
        """Raises Unknown unless the claim holds for the node's results."""
        inputs, facts, op = operands(node), self._facts, operator(node, self._facts)
        need(not subgraphs(node))
        if op.kind is not Kind.MEASUREMENT and not self._from_data.isdisjoint(inputs):
            self._from_data.update(node.outputs)
        if isinstance(op, Cast) and inputs[0] in self._lengths and op.dtype() in _COUNTS:
            self._lengths.add(node.outputs[0])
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
        need(all(at == op.length_input for at, v in enumerate(op.inputs) if v in self._counters))
        used = [value for value in node.outputs if is_used(value)]
        for size in (size for value in used for size in facts[value].dims):
            need(
                size == self._length
                or (not self._has_length(size) and symbols(size) <= self._known)
            )
        self._require_no_failure(op)
        for value in used:
            axes = self._positions.axes(value)
            sources = self._mapped(op, value)
            if sources is None:
                sources = self._combined(op)
                if value in self._lengths:
                    continue
                need({at for own in sources.values() for at in own} == set(axes))
            if axes:
                self._bounds[value] = {
                    region: self._positions.bound(op, value, region, sources)
                    for region in (*Kept, *axes)
                }
            elif op.first_only_axes() and op.operand(0) in self._bounds:
                self._positions.at_first[value] = self._bounds[op.operand(0)][Kept.FIRST]

    def _require_no_failure(self, op: Operator) -> None:
        """The data in the padding must not be able to fail a run, which skipping would conceal."""
        for indices, valid in lookups(op):
            if indices in self._bounds and indices in self._from_data:
                need(valid and self._magnitudes[indices].within(valid))
        divisor = op.integer_divisor() if op.result.is_integral else None
        if divisor is not None and divisor in self._bounds:
            need(not ZERO.within(self._magnitudes[divisor]))

    def _mapped(self, op: Operator, result: ir.Value) -> Sources | None:
        """Where the result's position axes come from. None if the node combines positions."""
        try:
            return self._map_positions(op, result, {0: op.first_only_axes()})
        except Unknown:
            return None

    def _map_positions(
        self, op: Operator, result: ir.Value, dropped: Mapping[int, Sequence[int]]
    ) -> Sources:
        """Each position axis of an input must reach the result, or be `dropped` at that input."""
        rank = self._facts[result].rank
        maps = {at: op.axis_map(result, at - rank).inputs for at in self._positions.axes(result)}
        sources: dict[ir.Value, dict[int, int]] = {}
        for index, value in enumerate(op.node.inputs):
            if value is None:
                continue
            mapped = {
                axis: own
                for axis, inputs in maps.items()
                if index in inputs
                and (own := self._facts[value].rank + inputs[index]) >= 0
                and self._facts[value].dims[own] != 1
            }
            axes = set(self._positions.axes(value))
            need(set(mapped.values()) == axes - set(dropped.get(index, ())))
            if axes:
                need(sources.setdefault(value, mapped) == mapped)
        return sources

    def _combined(self, op: Operator) -> Sources:
        """For a node that combines positions. Raises Unknown if the padding may count."""
        match op:
            case MatMul() if not op.weight_levels:
                return self._multiplied(op)
            case Softmax() if op.gives_weights:
                self._require_no_weight(op.operand(0), softmax_axis(op))
                self._note_if_never_fully_masked(op, op.operand(0), softmax_axis(op))
                return {op.operand(0): self._aligned(op.operand(0), op)}
            case Reduction():
                return self._reduced(op)
            case Attention():
                return self._attended(op)
            case FusedAttention():
                return self._attended_by_contrib(op)
            case EmbedLayerNormalization():
                return self._embedded(op)
        raise Unknown

    def _aligned(self, value: ir.Value, op: Operator) -> dict[int, int]:
        shift = op.result.rank - self._facts[value].rank
        return {axis + shift: axis for axis in self._positions.axes(value)}

    def _multiplied(self, op: MatMul) -> Sources:
        """A sum over positions, in which one factor is 0 in the padding and both are finite."""
        a, b = operands(op.node)
        need(a is not b and min(op.x.rank, op.fact(1).rank) > 1)
        summed = {a: op.x.rank - 1, b: op.fact(1).rank - 2}
        need(all(axis in self._positions.axes(value) for value, axis in summed.items()))
        need(all(map(self._magnitudes.is_finite, summed)))
        need(any(self._positions.is_zero(value, axis) for value, axis in summed.items()))
        self.has_hidden = True
        return self._map_positions(op, op.node.outputs[0], {0: [summed[a]], 1: [summed[b]]})

    def _require_no_weight(self, scores: ir.Value, axis: int) -> None:
        """Each query needs a score far above those of the padding, so that they underflow."""
        need(axis in self._positions.axes(scores))
        witness = Kept.FIRST if len(self._positions.axes(scores)) == 1 else Kept.DIAGONAL
        lows = [self._positions.interval(scores, Kept.ALL).low]
        if len(self._positions.axes(scores)) <= 2:
            lows.append(self._positions.interval(scores, witness).low)
        need(max(lows) - self._positions.interval(scores, axis).high > self._underflow(scores))
        self.has_hidden = True

    def _underflow(self, value: ir.Value) -> int:
        is_double = self._facts[value].dtype == ir.DataType.DOUBLE
        return _UNDERFLOW_IN_FLOAT64 if is_double else _UNDERFLOW

    def _note_if_never_fully_masked(self, op: Operator, scores: ir.Value, keys: int) -> None:
        """A query in the padding whose scores are all -inf gets NaN, which later layers spread."""
        queries = [axis for axis in self._positions.axes(scores) if axis != keys]
        lows = [self._positions.interval(scores, axis).low for axis in queries]
        if len(lows) < 2 and -math.inf not in lows:
            self._magnitudes.never_fully_masked.add(op.node)

    def _reduced(self, op: Reduction) -> Sources:
        x = op.operand(0)
        (axis,) = set(op.axes()) & set(self._positions.axes(x))
        need(op.ignores(self._positions.interval(x, axis), self._positions.interval(x, Kept.ALL)))
        self.has_hidden = True
        if isinstance(op, ReduceSum) and op.x.is_integral and self._is_mask(x):
            self._lengths.add(op.node.outputs[0])
        return self._map_positions(op, op.node.outputs[0], {0: [axis]})

    def _is_mask(self, value: ir.Value) -> bool:
        """Whether it is a row of ones and then zeros, as the model's mask is."""
        if self._facts[value].shape != (1, self._length):
            return False
        kept, padded = (self._positions.interval(value, region) for region in (Kept.ALL, 1))
        return (kept, padded) == (Interval(1, 1), ZERO)

    def _embedded(self, op: EmbedLayerNormalization) -> Sources:
        """Its second result counts the ones of its mask."""
        need(op.x.dims == (1, self._length))
        if any(map(is_used, op.node.outputs[1:2])):
            need(self._is_mask(op.operand(7)))
            self._lengths.add(op.node.outputs[1])
        return {op.operand(0): {1: 1}}

    def _attended_by_contrib(self, op: FusedAttention) -> Sources:
        need(op.has_no_past())
        need(all(self._positions.axes(op.operand(index)) == [1] for index in op.sequences))
        mask, bias = op.optional(op.mask_input), op.optional(op.score_bias_input)
        if mask is None:
            self._require_hiding(op, op.operand(op.score_bias_input))
        else:
            need(mask in self._lengths or self._is_mask(mask))
            need(bias is None)
            self._require_gap(op, 0, op.attribute("mask_filter_value", -10000))
        self.has_hidden = True
        return {op.operand(0): {1: 1}}

    def _attended(self, op: Attention) -> Sources:
        """The fused operator, with no past, on keys and values that have positions."""
        need(all(value is None for value in op.inputs[4:]))
        need(not any(map(is_used, op.node.outputs[1:])))
        query, key, value, mask = map(op.operand, range(4))
        for each in (key, value):
            need(self._positions.axes(each) == [self._facts[each].rank - 2])
        need(self._positions.axes(query) in ([], [op.x.rank - 2]))
        need(not op.attribute("softcap"))
        self._require_hiding(op, mask)
        self.has_hidden = True
        return {query: self._aligned(query, op)}

    def _require_hiding(self, op: Attention | FusedAttention, mask: ir.Value) -> None:
        """A mask of queries by keys, which is applied to scores that we do not see."""
        axes, keys = self._positions.axes(mask), self._facts[mask].rank - 1
        need(axes in ([keys], [keys - 1, keys]))
        # Each query is sure of its own key only if the mask has both axes, or hides no kept key.
        seen = self._positions.interval(mask, Kept.DIAGONAL if len(axes) == 2 else Kept.ALL)
        padded = self._positions.interval(mask, keys)
        if self._facts[mask].dtype == ir.DataType.BOOL:
            need(padded == ZERO and seen.low == 1)
            self._require_gap(op, 0, -float(ir.DataType.FLOAT.max))
        else:
            self._note_if_never_fully_masked(op, mask, keys)
            self._require_gap(op, seen.low, padded.high)

    def _require_gap(self, op: Attention | FusedAttention, seen: float, hidden: float) -> None:
        """The mask's bias must outweigh any score, and the masked values must be finite."""
        scores, rounding = self._magnitudes.score_bound(op), abs(seen) * 2**-20
        need(seen - hidden > self._underflow(op.operand(0)) + 2 * scores + rounding)
        need(self._magnitudes.is_finite(op.node.outputs[0]))
