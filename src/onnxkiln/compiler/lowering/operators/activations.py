"""Activation functions."""

import math

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering import integers
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64
from onnxkiln.compiler.tensor.maths import (
    cast,
    clip,
    exp,
    log1p,
    maximum,
    real,
    sigmoid,
    tanh,
    where,
)

lowers("Sigmoid")(sigmoid)


@lowers("Relu")
def relu(x: Tensor) -> Tensor:
    return maximum(of_kind(x, "iuf"), 0)


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(of_kind(x, "f") < 0, x * alpha, x)


@lowers("PRelu", since=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(of_kind(x, "iuf") < 0, x * slope, x)


@lowers("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(of_kind(x, "f") > alpha, x, 0)


@lowers("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # exp(x) - 1, in a form that keeps its digits near 0.
    half = tanh(of_kind(x, "f") * 0.5)
    return where(x < 0, half * (2 * alpha) / (1 - half), x)


@lowers("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.67326319217681, gamma: float = 1.05070102214813) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@lowers("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(of_kind(x, "f") < 0, real("expm1", x / alpha) * alpha, x)


@lowers("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    x = of_kind(x, "f")
    # An unused channel is often denormal, which is slow to multiply. This is too small to move the
    # gate, and keeps denormals out of it.
    z = x + 2.0**-32 if x.dtype == FLOAT32 else x
    if approximate == "tanh":
        return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))
    if approximate != "none":
        raise ModelError(f"approximate={approximate!r} is not valid")
    return x * (0.5 + 0.5 * real("erf", z * math.sqrt(0.5)))


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(of_kind(x, "f") * alpha + beta, 0, 1)


@lowers("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@lowers("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(x if alpha == 1 else of_kind(x, "f") * alpha)


@lowers("Softplus")
def softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))


@lowers("Mish")
def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


@lowers("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(of_kind(x, "f")))


@lowers("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    if x.dtype.kind == "f":
        return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))
    raised, lowered = (integers.plus(x, constant(step, FLOAT64)) for step in (bias, -bias))
    rough = cast(x, FLOAT64)
    return where(rough < -lambd, raised, where(rough > lambd, lowered, 0))
