"""Finds where a decoder's arithmetic depends on the length of its text.

Lengths give sizes, masks and positions, none of which changes what an earlier position computes.
What does change it is one number that comes from a length and applies to all positions: a test
that picks a rotary table, or a float that scales the frequencies or the scores. Each such number
is worked out for every length at once, both for the text in one step and for its last token alone.
"""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxkiln.base.decoder import InputRole
from onnxkiln.base.specs import LONGEST_AXIS, Array
from onnxkiln.graph.analysis.appends import find_appends
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import operands
from onnxkiln.graph.operators import Kind, Role, operator
from onnxkiln.sizes.dims import Dim, symbol, terms

_LONGEST_TEXT = 2**18 + 1
# A number that changes more often is not worth computing the past again for.
_MOST_LIMITS = 4

_FUNCTIONS: Mapping[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Mod": np.mod,
    "Pow": np.power,
    "Neg": np.negative,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sign": np.sign,
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x, low=None, high=None: np.clip(x, -np.inf if low is None else low, high),
    "Max": lambda *x: functools.reduce(np.maximum, x),
    "Min": lambda *x: functools.reduce(np.minimum, x),
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
    "Range": lambda _start, limit, step: limit - step,
}


def find_length_dependence(
    model: ir.Model, roles: Mapping[str, InputRole]
) -> tuple[tuple[int, ...], int]:
    """`DecoderSpec.length_limits` and `DecoderSpec.longest_chunked`."""
    numbers, limits, longest = _Numbers(model, roles), set[int](), LONGEST_AXIS
    for value, number in numbers.last.items():
        if number.ndim and _applies_to_all_positions(value, numbers.facts):
            whole, alone = number
            # Many graphs treat a single token apart. The check compares that with a longer step.
            changes = (np.flatnonzero(whole[1:-1] != whole[2:]) + 2).tolist()
            if len(changes) <= _MOST_LIMITS and np.array_equal(whole[1:], alone[1:]):
                limits.update(changes)
            elif changes:
                longest = min(longest, changes[0])
    return tuple(sorted(limits)), longest


def _applies_to_all_positions(value: ir.Value, facts: Facts) -> bool:
    dtype = facts[value].dtype
    if not _is_single(value, facts) or dtype is None:
        return False
    return dtype == ir.DataType.BOOL or any(
        not _is_single(node.outputs[0], facts)
        and (dtype.is_floating_point() or _picks_a_table(node, slot))
        and not operator(node).role(slot) & (Role.SIZE | Role.EXTENT)
        for node, slot in value.uses()
    )


def _picks_a_table(node: ir.Node, slot: int) -> bool:
    found = operator(node).table(slot)
    table = None if found is None else found[0].const_value
    return table is not None and len(table.shape) > 2


def _is_single(value: ir.Value, facts: Facts) -> bool:
    shape = facts[value].shape
    return shape is not None and all(size == 1 for size in shape)


class _Numbers:
    """`last` holds the last element of each value that follows from lengths and constants alone.

    It is 0-dimensional for a constant. Otherwise its two rows are for the whole text and for the
    last token alone, and column `n` is for a text of `n + 1` tokens.
    """

    def __init__(self, model: ir.Model, roles: Mapping[str, InputRole]) -> None:
        self.facts = Facts(model)
        self.last: dict[ir.Value, Array] = {}
        past, new = symbol("past"), symbol("new", low=1)
        total = np.tile(np.arange(1, _LONGEST_TEXT + 1, dtype=np.float32), (2, 1))
        counts = np.stack([total[0], np.ones_like(total[0])])
        self._lengths = {next(iter(terms(past))): total - counts, next(iter(terms(new))): counts}
        self._formulas: dict[Dim, Array | None] = {}
        self._masks: set[ir.Value] = set()
        self._total = total
        sizes = {InputRole.TOKENS: new, InputRole.POSITIONS: new, InputRole.MASK: past + new}
        known = {
            InputRole.POSITIONS: total - 1,
            InputRole.MASK: np.ones((), np.float32),
            InputRole.PAST_LENGTH: total - counts,
            InputRole.TOTAL_LENGTH: total,
        }
        axes = {found.append.input: found.append.axis for found in find_appends(model)}
        for value in model.graph.inputs:
            role, fact = roles.get(str(value.name)), self.facts[value]
            if role is not None and role in sizes:
                rank = role.ranks[0] if fact.shape is None else len(fact.shape)
                fact.shape = (*[1] * (rank - 1), sizes[role])
            elif (axis := axes.get(str(value.name))) is not None and fact.shape:
                fact.shape = (*fact.shape[:axis], past, *fact.shape[axis + 1 :])
            if role is not None and role in known:
                self.last[value] = known[role]
            if role is InputRole.MASK:
                self._masks.add(value)
        self.facts.infer_graph(model.graph)
        with np.errstate(all="ignore"):
            for node in model.graph.all_nodes():
                if node.outputs and (number := self._result(node)) is not None:
                    self.last[node.outputs[0]] = number

    def _of(self, value: ir.Value) -> Array | None:
        """Its last element, also if it is a constant or a size."""
        fact = self.facts[value]
        if value in self.last or not _is_single(value, self.facts):
            return self.last.get(value)
        if fact.constant is not None and fact.dtype != ir.DataType.STRING:
            return fact.constant.numpy().astype(np.float32).reshape(())
        return None if fact.elements is None else self._linear(fact.elements.item())

    def _linear(self, size: Dim) -> Array | None:
        if size not in self._formulas:
            parts = dict(terms(size))
            number = np.array(parts.pop((), 0), np.float32)
            is_linear = parts.keys() <= self._lengths.keys()
            self._formulas[size] = (
                sum((self._lengths[part] * times for part, times in parts.items()), number)
                if is_linear
                else None
            )
        return self._formulas[size]

    def _result(self, node: ir.Node) -> Array | None:
        result, op, given = node.outputs[0], operator(node), operands(node)
        if (stated := self._of(result)) is not None or node.domain or not given:
            return stated
        dtype = self.facts[result].dtype
        if given[0] in self._masks and node.op_type in ("ReduceSum", "CumSum"):
            return self._total
        if node.op_type in _FUNCTIONS:
            numbers = [value and self._of(value) for value in op.inputs]
            if sum(number is not None for number in numbers) < len([*filter(None, op.inputs)]):
                return None
            number = np.asarray(_FUNCTIONS[node.op_type](*numbers), np.float32)
        elif op.kind is Kind.MEASUREMENT or len(op.inputs_as(Role.DATA)) > 1:
            return None
        elif op.elementwise or op.kind in Kind.MOVEMENT | Kind.EXTREMUM:
            # These keep the last element, or at least change whenever it does.
            if given[0] in self._masks:
                self._masks.add(result)
            if (kept := self._of(given[0])) is None:
                return None
            number = kept
        else:
            return None
        if dtype == ir.DataType.BOOL:
            return np.asarray(number != 0, np.float32)
        return np.asarray(np.trunc(number)) if dtype and dtype.is_integer() else number
