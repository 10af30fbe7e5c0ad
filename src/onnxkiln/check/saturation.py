"""A copy of a model whose 8-bit products ONNX Runtime computes exactly on every CPU.

On x86 without VNNI it adds each pair of uint8 × int8 products in 16 bits, which saturates. With
uint8 weights it does not, so the weights and their zero points move up by 128.
"""

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.operators import operator
from onnxkiln.graph.rewriting.editor import Editor

_INT8 = ir.DataType.INT8


def with_unsigned_weights(model: ir.Model) -> ir.Model:
    if not any(operator(node).weight_levels for node in model.graph.all_nodes()):
        return model
    model = model.clone()
    facts, editor = infer_model(model), Editor(model)
    for node in list(model.graph.all_nodes()):
        product = operator(node, facts)
        for weights, zero in product.weight_levels:
            # Signed activations do not saturate, and have no kernel for unsigned weights.
            if product.fact(weights).dtype == _INT8 and product.x.dtype != _INT8:
                builder = Builder(facts.opset)
                node.resize_inputs(max(len(node.inputs), zero + 1))
                for index in (weights, zero):
                    node.replace_input_with(index, _unsigned(builder, node.inputs[index]))
                editor.insert(node, builder.nodes, builder.constants)
    return model


def _unsigned(builder: Builder, levels: ir.Value | None) -> ir.Value:
    if levels is None:
        return builder.constant(128, np.uint8)
    wide = builder.op("Cast", levels, to=int(ir.DataType.INT32))
    moved = builder.op("Add", wide, builder.constant(128, np.int32))
    return builder.op("Cast", moved, to=int(ir.DataType.UINT8))
