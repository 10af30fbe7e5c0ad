"""Compute integers in a type that the GPU has, wherever their ranges show that to be exact.

Each node is rewritten alone, as Cast(op(Cast(x))), around a carrier type: int32 or float32. A Cast
to the carrier looks through the Cast back before it, so a whole chain ends up with no int64.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.nodes import attribute, attributes, constant, made_by, operand, optional
from onnxkiln.graph.operators.schemas import accepts
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Rule, Site, rewrite
from onnxkiln.graph.webgpu import intervals
from onnxkiln.graph.webgpu.host import INDEXED, host_nodes
from onnxkiln.graph.webgpu.kernels import BUILDS, runs_everywhere, takes
from onnxkiln.graph.webgpu.ranges import COMPARISONS, MOVERS, Ranges

BOOL, FLOAT, INT32, INT64 = (ir.DataType[name] for name in ("BOOL", "FLOAT", "INT32", "INT64"))

_EXACT_IN = {INT32: intervals.INT32, FLOAT: intervals.FLOAT32_INTEGERS}

# These are only computed in int32: float32 neither truncates nor keeps 0 apart from -0, and a
# later change to float16 must not reach them. Those with no kernel are spelled out afterwards.
_ARITHMETIC = COMPARISONS | {
    "Abs",
    "Add",
    "CumSum",
    "Div",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "Neg",
    "Sub",
}

# The inputs that have the type of the data, where that is not all of them.
_DATA_INPUTS = {
    **dict.fromkeys((*MOVERS, "CumSum", "ReduceMax", "ReduceMin", "ReduceSum", "Trilu"), (0,)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    "Where": (1, 2),
}
_OPERATORS = (_ARITHMETIC | set(_DATA_INPUTS) | {"Clip", "Concat"}) - {"Identity"}


def integer_rules(model: ir.Model) -> list[Rule]:
    """Every decision is taken now, on the ranges of the graph as it stands."""
    ranges, on_host = Ranges(infer_model(model)), host_nodes(model)
    nodes = [node for node in model.graph.all_nodes() if node not in on_host and not node.domain]
    choices = {node: _carriers(node, ranges) for node in nodes if node.op_type in _OPERATORS}
    exits = {
        node
        for node in nodes
        if node.op_type == "Cast"
        and ranges.facts[operand(node, 0)].dtype in (INT32, INT64)
        and ranges[operand(node, 0)].within(intervals.INT32)
    }
    carried: set[ir.Value] = set()  # Results in a carrier type, which hold whole numbers.
    restored: set[ir.Value] = set()  # Their Casts back, which lose nothing.

    def origin(site: Site, value: ir.Value) -> ir.Value | None:
        """The narrower value of which this one is only a Cast."""
        cast = made_by(value, "Cast")
        if cast is None:
            return None
        source = operand(cast, 0)
        dtype = site[source].dtype
        widened = site[value].dtype == INT64 and dtype and runs_everywhere("Cast", dtype)
        return source if widened or value in restored else None

    def carry(site: Site, value: ir.Value, carrier: ir.DataType) -> ir.Value:
        if (array := constant(value)) is not None:
            return site.constant(array.astype(carrier.numpy()))
        value = origin(site, value) or value
        dtype = site[value].dtype
        if dtype is not None and dtype.is_floating_point() and value not in carried:
            value, dtype = site.op("Cast", value, to=int(INT32)), INT32  # This truncates.
        return value if dtype == carrier else site.op("Cast", value, to=int(carrier))

    @rewrite(*_OPERATORS)
    def narrow_node(node: ir.Node, site: Site) -> Outcome:
        """Op(int64) -> Cast(Op(int32 or float32), to=int64)."""
        carriers = choices.get(node)
        if not isinstance(carriers, list):
            return carriers
        data = _data(node)
        computed = [value for value in data.values() if constant(value) is None]
        origins = [origin(site, value) for value in computed]
        wide = site[next(iter(data.values()))].dtype
        if wide == INT64 and node.op_type in MOVERS and None in origins:
            return None  # Its input is int64 for good, and a Cast of that is no cheaper.
        at_hand = [site[value].dtype for value in origins if value is not None]
        carrier = max(carriers, key=at_hand.count)
        inputs = [
            carry(site, data[index], carrier) if index in data else value
            for index, value in enumerate(node.inputs)
        ]
        results: Sequence[ir.Value] = site.node(
            node.op_type, inputs, attributes(node), len(node.outputs)
        ).outputs
        if node.op_type not in COMPARISONS:
            carried.update(results)
            results = [site.op("Cast", result, to=int(wide or 0)) for result in results]
            restored.update(results)
        return Replacement(results, allowance=_constant_bytes(site))

    @rewrite("Cast")
    def narrow_cast(node: ir.Node, site: Site) -> Outcome:
        """Cast(Cast(x, to=int64)) -> Cast(x)."""
        x, target = operand(node, 0), ir.DataType(attribute(node, "to"))
        if node not in exits or (source := origin(site, x)) is None:
            return None
        if target == FLOAT and source in carried and site[source].dtype == FLOAT:
            return Replacement(source)
        narrow = carry(site, x, INT32)
        return Replacement(narrow if target == INT32 else site.like(node, narrow))

    @rewrite(*INDEXED)
    def narrow_index(node: ir.Node, site: Site) -> Outcome:
        """Gather(x, Cast(i, to=int64)) -> Gather(x, i). A valid index always fits int32."""
        index = operand(node, 1)
        if node in on_host or site[index].dtype != INT64 or origin(site, index) is None:
            return None
        return Replacement(
            site.like(node, node.inputs[0], carry(site, index, INT32), *node.inputs[2:])
        )

    @rewrite("Shape", "Size")
    def measure_origin(node: ir.Node, site: Site) -> Outcome:
        """Shape(Cast(x, to=int64)) -> Shape(x)."""
        source = origin(site, operand(node, 0))
        return None if source is None else Replacement(site.like(node, source))

    return [narrow_node, narrow_cast, narrow_index, measure_origin]


def _data(node: ir.Node) -> dict[int, ir.Value]:
    positions = _DATA_INPUTS.get(node.op_type, range(len(node.inputs)))
    return {at: value for at in positions if (value := optional(node, at)) is not None}


def _carriers(node: ir.Node, ranges: Ranges) -> list[ir.DataType] | Declined | None:
    """The types that the node could be computed in instead. None if it needs no other."""
    name, data = node.op_type, list(_data(node).values())
    dtype = ranges.facts[data[0]].dtype
    if dtype not in (BOOL, INT32, INT64) or runs_everywhere(name, dtype):
        return None
    if name in _ARITHMETIC:
        wanted = [INT32] if dtype != INT32 else []
    else:
        wanted = [carrier for carrier in _EXACT_IN if runs_everywhere(name, carrier)]
    # Failing those, int32 is still on the GPU in one build, or is spelled out afterwards.
    second_best = [INT32] if dtype == INT64 and any(takes(b, name, INT32) for b in BUILDS) else []
    if not wanted and not second_best:
        return None
    values = [*data, *node.outputs]
    whole = intervals.union(ranges[value] for value in values)
    for carriers in (wanted, second_best):
        exact = [
            carrier
            for carrier in carriers
            if whole.within(_EXACT_IN[carrier])
            and accepts(name, ranges.facts.opset, carrier, min(_data(node)))
        ]
        if exact:
            return exact
    widest = max(values, key=lambda value: ranges[value].magnitude)
    if ranges[widest] == intervals.of_type(dtype):
        hint = (
            " (int64 inputs can be narrowed)" if widest.is_graph_input() and dtype == INT64 else ""
        )
        return Declined(f'"{widest.name}" has no known bound{hint}')
    return Declined(f'"{widest.name}" ranges from {ranges[widest]}, too far to stay exact')


def _constant_bytes(site: Site) -> int:
    return sum(value.const_value.nbytes for value in site.constants if value.const_value)
