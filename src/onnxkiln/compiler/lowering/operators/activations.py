"""Activation functions."""

import math

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.maths import maximum, real, sigmoid, tanh

lowers("Sigmoid")(sigmoid)


@lowers("Relu")
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@lowers("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if approximate != "none":
        raise ModelError(f"approximate={approximate!r} is not valid")
    return x * (0.5 + 0.5 * real("erf", x * math.sqrt(0.5)))
