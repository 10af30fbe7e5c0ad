"""Runs some nodes of a graph by themselves, so that the values between them can be changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.ort import IR_VERSION
from onnxkiln.check.reference import Reference
from onnxkiln.graph.nodes import graphs, subgraphs, values_read


class Segment:
    """Some nodes of a graph on the reference. Their inputs have the types of those in `known`."""

    def __init__(
        self,
        model: ir.Model,
        nodes: Sequence[ir.Node],
        known: Mapping[ir.Value, Any],
        outputs: Sequence[ir.Value],
    ) -> None:
        read = dict.fromkeys(value for node in nodes for value in values_read(node))
        self.nodes, self.outputs = nodes, outputs
        self.inputs = [value for value in read if value in known]
        own = {inner for node in nodes for top in subgraphs(node) for inner in graphs(top)}
        weights = [x for x in read if x not in known and x.is_initializer() and x.graph not in own]
        part = ir.GraphView(
            self.inputs,
            outputs,
            nodes=nodes,
            initializers=weights,
            opset_imports=dict(model.opset_imports),
        ).clone()
        part.name = "segment"
        for value, given in zip(part.inputs, self.inputs, strict=True):
            if isinstance(known[given], np.ndarray):
                value.dtype, value.shape = ir.DataType.from_numpy(known[given].dtype), None
            elif isinstance(items := known[given], list) and items and value.type is None:
                value.type = ir.SequenceType(ir.TensorType(ir.DataType.from_numpy(items[0].dtype)))
        self._reference = Reference(ir.Model(part, ir_version=IR_VERSION))

    def run(self, known: Mapping[ir.Value, Any]) -> dict[ir.Value, Any]:
        results = self._reference.run({str(value.name): known[value] for value in self.inputs})
        return {value: results[str(value.name)] for value in self.outputs}
