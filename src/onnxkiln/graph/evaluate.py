"""Run one node on constants: common operators in NumPy, and the rest on ONNX Runtime."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.ort import unoptimized_session
from onnxkiln.base.specs import Array
from onnxkiln.graph.analysis.fact import Fact
from onnxkiln.graph.nodes import attribute, fill_of
from onnxkiln.graph.operators.families import RESHAPING

# IEEE 754 leaves these no freedom, so NumPy agrees with every runtime.
_EXACT: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def evaluate(
    node: ir.Node, inputs: Sequence[Array | None], results: Sequence[Fact], opset: int
) -> list[Array] | None:
    """None if the node fails, or gives anything other than `results` describes."""
    present = [array for array in inputs if array is not None]
    if node.op_type in ("Div", "Mod") and present[1].dtype.kind in "iu" and _traps(*present):
        return None
    try:
        with np.errstate(all="ignore"):
            quick = _in_numpy(node, present, results[0])
    except (ValueError, TypeError):
        return None
    arrays = [np.asarray(quick)] if quick is not None else _on_runtime(node, inputs, opset)
    if arrays is None or len(arrays) != len(results):
        return None
    for array, fact in zip(arrays, results, strict=True):
        if fact.dtype is None or fact.dtype.bitwidth < 8 or array.dtype != fact.dtype.numpy():
            return None
        if fact.static_shape not in (None, array.shape):
            return None
    return arrays


def _traps(a: Array, b: Array) -> bool:
    """Whether an integer division could stop the process."""
    return not b.all() or bool((b == -1).any() and (a == np.iinfo(a.dtype).min).any())


def _in_numpy(node: ir.Node, inputs: Sequence[Array], result: Fact) -> Array | None:
    x, shape = inputs[0], result.static_shape
    if shape is None or result.dtype is None:
        return None
    if node.op_type in RESHAPING:
        return x.reshape(shape)
    if node.op_type == "Transpose":
        return x.transpose(attribute(node, "perm")).copy()
    if node.op_type == "Expand":
        return np.broadcast_to(x, shape).copy()
    if node.op_type == "Concat":
        return np.concatenate(inputs, attribute(node, "axis"))
    if node.op_type == "ConstantOfShape":
        return np.full(shape, fill_of(node))
    if node.op_type == "Cast" and x.dtype.kind in "biuf" and result.dtype == ir.DataType.FLOAT:
        return x.astype(np.float32)
    if node.op_type in _EXACT and x.dtype in (np.float16, np.float32, np.float64):
        return _EXACT[node.op_type](*inputs)
    return None


def _on_runtime(node: ir.Node, inputs: Sequence[Array | None], opset: int) -> list[Array] | None:
    feeds = {
        value.name or "": np.require(array, requirements=["C", "A"])
        for value, array in zip(node.inputs, inputs, strict=True)
        if value is not None and array is not None
    }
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
        return [np.array(array) for array in session.run(None, feeds)]
    except (
        Exception
    ):  # Its errors have no common base. A node that fails stays, to fail in the run.
        return None
