"""Decide which nodes must stay in float32.

Samples show only part of what a model will see, so the measured peaks are not the only evidence:
variances, masks and coordinates are found by their structure, whatever the samples held.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import attribute, is_constant, operand, operands, optional, scalar
from onnxkiln.graph.webgpu.kernels import reads_on_host
from onnxkiln.graph.webgpu.ranges import MOVERS, size_of

Hazard = tuple[ir.Node, str]

LARGEST = 65504 / 8  # The rest is headroom for inputs that the samples did not cover.
SMALLEST = 2**-14  # Below this float16 loses digits, and GPUs may flush it to zero.

_MOVES = MOVERS | {"Cast", "Concat", "Pad", "ScatterElements", "ScatterND", "Trilu", "Where"}
_ARITHMETIC = frozenset(
    {"Abs", "Add", "Clip", "Div", "Max", "Min", "Mul", "Neg", "Relu", "Sub", "Sum"}
)
_NORMALIZATIONS = frozenset(
    {
        *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LRN"),
        *("LayerNormalization", "LpNormalization", "MeanVarianceNormalization", "RMSNormalization"),
    }
)
_SUMS = frozenset(
    {
        *("CumSum", "DFT", "GlobalAveragePool", "GlobalLpPool", "ReduceL1", "ReduceL2"),
        *("ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum"),
        *("ReduceSumSquare", "STFT"),
    }
)
# Inputs in which a small absolute error moves the result by a whole step, a pixel or a phase.
_EXACT_INPUTS = {
    **dict.fromkeys(("Ceil", "Cos", "Floor", "Round", "Sin", "Tan"), (0,)),
    "DeformConv": (2,),
    "GridSample": (1,),
    "Mod": (0, 1),
    "NonMaxSuppression": (0, 1, 3, 4),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "RoiAlign": (1,),
}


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
        if node.op_type in ("Clip", "Max", "Min"):  # As a bound, it only means "no bound".
            return not is_constant(value)
        return node.op_type in _MOVES or node.op_type in ("Add", "Mul", "Neg", "Sub", "Sum")

    fills = [node.outputs[0] for node in graph if node.op_type == "ConstantOfShape"]
    starts = [*graph.initializers.values(), *fills]
    huge = [value for value in starts if peaks.get(str(value.name), 0) > LARGEST]
    for node in _downstream(huge, facts, passes_on):
        yield node, "it may carry a mask value that float16 cannot hold"


def _structural(graph: ir.Graph, facts: Facts) -> Iterator[Hazard]:
    divisors, inverses, exact = [], [], []
    for node in graph:
        if node.op_type in _NORMALIZATIONS:
            yield node, "its variance may overflow, and its epsilon vanish"
        elif node.op_type in _SUMS:
            yield node, "a long sum may overflow, or stop growing"
        elif (divisor := _divisor(node)) is not None:
            yield node, "its operand may be a variance, or near zero"
            divisors.append(divisor)
            if node.op_type in ("Pow", "Reciprocal") or is_constant(node.inputs[0]):
                inverses.append(node.outputs[0])
        if values := _exact_inputs(node):
            yield node, "it needs an exact index, coordinate or phase"
            exact += values
    for node in _upstream(divisors, facts, _feeds_divisor):
        yield node, "it computes a variance or another divisor"
    for node in _downstream(inverses, facts, lambda node, _: node.op_type in _MOVES):
        yield node, "it reads the inverse of a number that may be near zero"
    for node in _upstream(exact, facts, lambda node: _feeds_coordinate(node, facts)):
        yield node, "it computes an index, a coordinate or a phase"


def _sizing(graph: ir.Graph) -> Iterator[Hazard]:
    """Everything that a size is computed from, such as the durations in a speech model."""
    sizes: set[ir.Value | None] = set()
    for node in reversed(graph):
        if node.op_type in ("Shape", "Size"):
            continue
        if not sizes.isdisjoint(node.outputs):
            sizes.update(operands(node))
            yield node, "it decides the size of a tensor"
        elif node.op_type not in ("Clip", "If", "Pad"):  # Their host inputs need not be sizes.
            sizes.update(v for at, v in enumerate(node.inputs) if reads_on_host(node, at))


def _divisor(node: ir.Node) -> ir.Value | None:
    """The operand near whose zero the operator is steep, unless that is a constant."""
    if node.op_type == "Pow":
        power = scalar(operand(node, 1))
        steep = power is None or power < 1
    else:
        steep = node.op_type in ("Div", "Log", "Reciprocal", "Sqrt")
    value = operand(node, int(node.op_type == "Div")) if steep else None
    return None if is_constant(value) else value


def _exact_inputs(node: ir.Node) -> list[ir.Value]:
    if node.op_type == "Cast" and ir.DataType(attribute(node, "to")).is_integer():
        return operands(node)
    chosen = (optional(node, index) for index in _EXACT_INPUTS.get(node.op_type, ()))
    return [value for value in chosen if value is not None]


def _feeds_divisor(node: ir.Node) -> Iterable[ir.Value] | None:
    """The walk ends at the square or exponential that widened the range."""
    if node.op_type in ("Exp", "Pow") or (node.op_type == "Mul" and len(set(node.inputs)) == 1):
        return ()
    if node.op_type in _MOVES | _ARITHMETIC | {"ReduceMean", "ReduceSum", "Sqrt"}:
        return operands(node)
    return None


def _feeds_coordinate(node: ir.Node, facts: Facts) -> Iterable[ir.Value] | None:
    """The walk ends before a learned layer. An outer product of positions is none."""
    outer = node.op_type == "MatMul" and size_of(facts[operand(node, 0)], -1) == 1
    if outer or node.op_type in _MOVES | _ARITHMETIC | _SUMS | {
        "Exp",
        "Pow",
        "ReduceMax",
        "ReduceMin",
    }:
        return operands(node)
    return None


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
