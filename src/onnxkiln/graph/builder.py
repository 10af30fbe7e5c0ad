"""Build nodes and constants that are in no graph yet. An `Editor` names them and puts them in."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from onnxkiln.graph.operators.schemas import schema


class Builder:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    def op(self, op_type: str, /, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self,
        op_type: str,
        inputs: Iterable[ir.Value | None],
        attributes: dict[str, Any],
        outputs: int = 1,
    ) -> ir.Node:
        present = list(inputs)
        while present and present[-1] is None:
            present.pop()
        self.nodes.append(ir.node(op_type, present, attributes, num_outputs=outputs))
        return self.nodes[-1]

    def like(self, node: ir.Node, *inputs: ir.Value | None, **changes: Any) -> ir.Value:
        """The node's operator and attributes, on other inputs. None removes an attribute."""
        return self.op(node.op_type, *inputs, **{**node.attributes, **changes})

    def with_axes(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """An operator whose axes were an attribute, as this opset spells it."""
        found = schema(op_type, self.opset)
        if found is not None and "axes" in found.attributes:
            return self.op(op_type, x, axes=list(axes))
        return self.op(op_type, x, self.constant(axes, np.int64))

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
        return self.tensor(ir.Tensor(np.asarray(content, dtype)))

    def tensor(self, tensor: ir.TensorProtocol) -> ir.Value:
        shape, kind = ir.Shape(tensor.shape.numpy()), ir.TensorType(tensor.dtype)
        self.constants.append(ir.Value(const_value=tensor, shape=shape, type=kind))
        return self.constants[-1]
