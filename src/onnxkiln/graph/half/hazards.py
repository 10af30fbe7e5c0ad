"""Decide which nodes must stay in float32.

Samples show only part of what a model will see, so the measured peaks are not the only evidence:
variances, masks and coordinates are found by their structure, whatever the samples held.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import is_constant, operand, operands
from onnxkiln.graph.operators import Kind, Role, operator

Hazard = tuple[ir.Node, str]

LARGEST = 65504 / 8  # The rest is headroom for inputs that the samples did not cover.
SMALLEST = 2**-14  # Below this float16 loses digits, and GPUs may flush it to zero.

_MOVES = Kind.MOVEMENT | Kind.CONVERSION
_PLAIN = _MOVES | Kind.ARITHMETIC | Kind.EXTREMUM | Kind.SUMMATION  # No learned layer is.


def find_hazards(graph: ir.Graph, facts: Facts, peaks: Mapping[str, float]) -> dict[ir.Node, str]:
    """The nodes that float16 would damage, each with the first reason found."""
    found: dict[ir.Node, str] = {}
    for node, reason in (
        *_measured(graph, peaks),
        *_masks(graph, facts, peaks),
        *_structural(graph, facts),
        *_sizing(graph),
    ):
        found.setdefault(node, reason)
    return found


def fits(peak: float) -> bool:
    return peak == 0 or SMALLEST <= peak <= LARGEST


def _measured(graph: ir.Graph, peaks: Mapping[str, float]) -> Iterator[Hazard]:
    for node in graph:
        for value in (*operands(node), *node.outputs):
            peak = peaks.get(str(value.name), 0)
            if peak > LARGEST:
                yield node, f'"{value.name}" reaches {peak:.3g}, too near or past 65504'
            elif not fits(peak):
                yield node, f'"{value.name}" is at most {peak:.3g}, and would vanish'


def _masks(graph: ir.Graph, facts: Facts, peaks: Mapping[str, float]) -> Iterator[Hazard]:
    """A huge constant shows in no measurement when the samples happen to mask nothing."""

    def passes_on(node: ir.Node, value: ir.Value) -> bool:
        op = operator(node)
        if op.kind is Kind.EXTREMUM:  # As a bound, it only means "no bound".
            return not is_constant(value)
        changed = op.widens or value in op.inputs_as(Role.DIVISOR).values()
        return op.kind in _MOVES | Kind.ARITHMETIC and not changed

    fills = [node.outputs[0] for node in graph if node.op_type == "ConstantOfShape"]
    starts = [*graph.initializers.values(), *fills]
    huge = [value for value in starts if peaks.get(str(value.name), 0) > LARGEST]
    for node in _downstream(huge, facts, passes_on):
        yield node, "it may carry a mask value that float16 cannot hold"


def _structural(graph: ir.Graph, facts: Facts) -> Iterator[Hazard]:
    divisors: list[ir.Value] = []
    exact: list[ir.Value] = []
    inverses = []
    for node in graph:
        op = operator(node)
        steep = [v for v in op.inputs_as(Role.DIVISOR).values() if not is_constant(v)]
        if op.kind is Kind.NORMALIZATION:
            yield node, "its variance may overflow, and its epsilon vanish"
        elif op.kind is Kind.SUMMATION:
            yield node, "a long sum may overflow, or stop growing"
        elif steep:
            yield node, "its operand may be a variance, or near zero"
            divisors += steep
            if node.op_type in ("Pow", "Reciprocal") or is_constant(node.inputs[0]):
                inverses.append(node.outputs[0])
        if values := op.inputs_as(Role.EXACT).values():
            yield node, "it needs an exact index, coordinate or phase"
            exact += values
    for node in _upstream(divisors, facts, _feeds_divisor):
        yield node, "it computes a variance or another divisor"
    for node in _downstream(inverses, facts, lambda node, _: operator(node).kind in _MOVES):
        yield node, "it reads the inverse of a number that may be near zero"
    for node in _upstream(exact, facts, lambda node: _feeds_coordinate(node, facts)):
        yield node, "it computes an index, a coordinate or a phase"


def _sizing(graph: ir.Graph) -> Iterator[Hazard]:
    """Everything that a size is computed from, such as the durations in a speech model."""
    sizes: set[ir.Value | None] = set()
    for node in reversed(graph):
        if operator(node).kind is Kind.MEASUREMENT:
            continue
        if not sizes.isdisjoint(node.outputs):
            sizes.update(operands(node))
            yield node, "it decides the size of a tensor"
        else:
            sizes.update(operator(node).inputs_as(Role.SIZE).values())


def _feeds_divisor(node: ir.Node) -> Iterable[ir.Value] | None:
    """The walk ends at the square or exponential that widened the range."""
    op = operator(node)
    if op.widens or (node.op_type == "Mul" and len(set(node.inputs)) == 1):
        return ()
    return operands(node) if op.kind in _PLAIN else None


def _feeds_coordinate(node: ir.Node, facts: Facts) -> Iterable[ir.Value] | None:
    """The walk ends before a learned layer. An outer product of positions is none."""
    outer = node.op_type == "MatMul" and facts[operand(node, 0)].fixed_size(-1) == 1
    return operands(node) if outer or operator(node).kind in _PLAIN else None


def _upstream(
    starts: Iterable[ir.Value], facts: Facts, onward: Callable[[ir.Node], Iterable[ir.Value] | None]
) -> Iterator[ir.Node]:
    """Producers of float32 values, as far back as `onward` leads. None leaves a node out."""
    waiting, seen = list(starts), set()
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is not None and node not in seen and facts[value].dtype == ir.DataType.FLOAT:
            seen.add(node)
            if (values := onward(node)) is not None:
                yield node
                waiting.extend(values)


def _downstream(
    starts: Iterable[ir.Value], facts: Facts, passes_on: Callable[[ir.Node, ir.Value], bool]
) -> Iterator[ir.Node]:
    """Readers of float32 values, as far forward as they pass them on."""
    waiting = list(starts)
    seen = set(waiting)
    while waiting:
        value = waiting.pop()
        for node in value.consumers() if facts[value].dtype == ir.DataType.FLOAT else ():
            yield node
            if passes_on(node, value):
                waiting.extend(result for result in node.outputs if result not in seen)
                seen.update(node.outputs)
