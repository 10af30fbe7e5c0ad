"""Run one node on constants: by its record or a formula if it can, or else on ONNX Runtime."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.ort import unoptimized_session
from onnxkiln.base.specs import Array
from onnxkiln.graph.exact import exact_results, has_formula
from onnxkiln.graph.fact import FactTable, Unknown
from onnxkiln.graph.nodes import constant, operands
from onnxkiln.graph.operators import Kind, Role, operator
from onnxkiln.sizes.guards import ShapeError

_WITHOUT_ARITHMETIC = Kind.MOVEMENT | Kind.CONVERSION | Kind.EXTREMUM | Kind.SELECTION


def evaluate(node: ir.Node, facts: FactTable) -> list[Array] | None:
    """None if the node fails, or gives anything other than `facts` describe."""
    feeds = {value: array for value in operands(node) if (array := constant(value)) is not None}
    divides = Role.DIVISOR in operator(node).role(1) and len(node.inputs) == 2
    if (
        divides
        and facts[node.outputs[0]].is_integral
        and _traps(*(feeds[v] for v in operands(node)))
    ):
        return None
    arrays = _by_record(node, feeds, facts) or _by_formula(node, feeds, facts)
    arrays = arrays or _on_runtime(node, feeds, facts.opset)
    if arrays is None or len(arrays) != len(node.outputs):
        return None
    for array, fact in zip(arrays, (facts[value] for value in node.outputs), strict=True):
        if fact.dtype is None or fact.dtype.bitwidth < 8 or array.dtype != fact.dtype.numpy():
            return None
        if fact.static_shape not in (None, array.shape):
            return None
    return arrays


def _traps(a: Array, b: Array) -> bool:
    """Whether an integer division could stop the process."""
    return not b.all() or bool((b == -1).any() and (a == np.iinfo(a.dtype).min).any())


def _by_record(
    node: ir.Node, feeds: Mapping[ir.Value, Array], facts: FactTable
) -> list[Array] | None:
    result = facts[node.outputs[0]]
    if result.static_shape is None or result.dtype is None:
        return None
    known = FactTable({node.outputs[0]: result})
    for value, array in feeds.items():
        known[value].elements = None if known[value].is_followed else array
    try:
        with np.errstate(all="ignore"):
            array = np.require(operator(node, known).compute(), result.dtype.numpy(), "C")
        return [array.reshape(result.static_shape)]
    except (Unknown, ShapeError, ValueError, TypeError, LookupError, OverflowError):
        return None


def _by_formula(
    node: ir.Node, feeds: Mapping[ir.Value, Array], facts: FactTable
) -> list[Array] | None:
    inputs = operands(node)
    if not inputs or not has_formula(node, facts[inputs[0]].dtype):
        return None
    return exact_results(node, [feeds[value] for value in inputs])


def _on_runtime(node: ir.Node, given: Mapping[ir.Value, Array], opset: int) -> list[Array] | None:
    if operator(node).weight_levels:
        return None  # On x86 without VNNI, its sums saturate.
    feeds = {str(value.name): np.require(x, requirements=["C", "A"]) for value, x in given.items()}
    proto, helper = ir.serde.serialize_node(node), onnx.helper
    graph = helper.make_graph(
        [proto],
        "constant",
        [
            helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), array.shape)
            for name, array in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in proto.output if name],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    try:
        session = unoptimized_session(model.SerializeToString(), threads=1)
        results = [np.array(array) for array in session.run(None, feeds)]
    except Exception:  # Its errors have no common base. A node that fails stays, to fail later.
        return None
    return None if _may_be_rounded(node, [*results, *given.values()]) else results


def _may_be_rounded(node: ir.Node, arrays: list[Array]) -> bool:
    """ONNX Runtime does some integer arithmetic in float64, where large squares lose bits."""
    if arrays[0].dtype.kind not in "iu" or operator(node).kind & _WITHOUT_ARITHMETIC:
        return False
    integers = (x for x in arrays if x.dtype.kind in "iu" and x.size)
    return any(max(int(x.max()), -int(x.min())) >= 2**26 for x in integers)
