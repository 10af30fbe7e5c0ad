"""Changes numbers in a low bit, to see how much a model amplifies rounding."""

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array

# Smaller constants are settings, such as the scales of a Resize, which must stay exact.
LEAST_WEIGHT_SIZE = 16


def with_perturbed_weights(model: ir.Model, bit: int) -> ir.Model:
    model = model.clone()
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and _is_weight(tensor):
                value.const_value = ir.tensor(perturbed(tensor.numpy(), bit), name=value.name)
        for node in graph:
            tensor = node.attributes.get_tensor("value") if node.op_type == "Constant" else None
            if tensor is not None and _is_weight(tensor):
                changed = ir.tensor(perturbed(tensor.numpy(), bit))
                node.attributes["value"] = ir.AttrTensor("value", changed)
    return model


def perturbed(array: Array, bit: int) -> Array:
    """Flip this bit, where 0 is the last, in half of the float32 values. Other types stay."""
    if array.dtype != np.float32:
        return array
    # Flipping a low bit cannot overflow. It would spoil zeros, infinities and whole numbers.
    flips = np.random.default_rng(0).integers(0, 2, array.shape, np.uint8)
    flips &= np.rint(array) != array
    return np.asarray(array.view(np.uint32) ^ (flips << bit)).view(np.float32)


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype == ir.DataType.FLOAT and tensor.size >= LEAST_WEIGHT_SIZE
