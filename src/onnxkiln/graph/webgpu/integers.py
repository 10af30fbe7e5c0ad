"""Compute integers in a type that the GPU has, wherever their ranges show that to be exact.

Each node is rewritten alone, as Cast(op(Cast(x))), around a carrier type: int32 or float32. A Cast
to the carrier looks through the Cast back before it, so a whole chain ends up with no int64.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.graph import intervals
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.analysis.ranges import Ranges
from onnxkiln.graph.nodes import attribute, attributes, constant, made_by, operand
from onnxkiln.graph.operators import Kind, Role, operator
from onnxkiln.graph.operators.indexing import Indexing
from onnxkiln.graph.operators.schemas import accepts
from onnxkiln.graph.rewriting.rule import Declined, Outcome, Replacement, Rule, Site, rewrite
from onnxkiln.graph.webgpu.kernels import BUILDS, runs_everywhere, takes
from onnxkiln.graph.webgpu.placement import host_nodes

BOOL, FLOAT, INT32, INT64 = (ir.DataType[name] for name in ("BOOL", "FLOAT", "INT32", "INT64"))

_EXACT_IN = {INT32: intervals.INT32, FLOAT: intervals.FLOAT32_INTEGERS}


def integer_rules(model: ir.Model) -> list[Rule]:
    """Every decision is taken now, on the ranges of the graph as it stands."""
    ranges, on_host = Ranges(infer_model(model)), host_nodes(model)
    nodes = [node for node in model.graph.all_nodes() if node not in on_host and not node.domain]
    choices = {node: _carriers(node, ranges) for node in nodes if operator(node).carriers}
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

    @rewrite()
    def narrow_node(node: ir.Node, site: Site) -> Outcome:
        """Op(int64) -> Cast(Op(int32 or float32), to=int64)."""
        carriers = choices.get(node)
        if not isinstance(carriers, list):
            return carriers
        op = operator(node)
        data = op.inputs_as(Role.DATA)
        computed = [value for value in data.values() if constant(value) is None]
        origins = [origin(site, value) for value in computed]
        wide = site[next(iter(data.values()))].dtype
        if wide == INT64 and op.kind is Kind.MOVEMENT and len(data) == 1 and None in origins:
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
        if op.kind is not Kind.COMPARISON:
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

    @rewrite(*Indexing.op_types())
    def narrow_index(node: ir.Node, site: Site) -> Outcome:
        """Gather(x, Cast(i, to=int64)) -> Gather(x, i). A valid index always fits int32."""
        index = operand(node, 1)
        if node in on_host or site[index].dtype != INT64 or origin(site, index) is None:
            return None
        if not accepts(node.op_type, site.opset, INT32, 1):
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


def _carriers(node: ir.Node, ranges: Ranges) -> list[ir.DataType] | Declined | None:
    """The types that the node could be computed in instead. None if it needs no other."""
    name, op = node.op_type, operator(node)
    positions, data = zip(*op.inputs_as(Role.DATA).items(), strict=True)
    dtype = ranges.facts[data[0]].dtype
    if dtype not in (BOOL, INT32, INT64) or runs_everywhere(name, dtype):
        return None
    if FLOAT not in op.carriers:  # If int32 has no kernel, it is spelled out afterwards.
        wanted = [INT32] if dtype != INT32 else []
    else:
        wanted = [carrier for carrier in op.carriers if runs_everywhere(name, carrier)]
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
            and accepts(name, ranges.facts.opset, carrier, positions[0])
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
