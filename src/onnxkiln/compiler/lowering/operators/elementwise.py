"""Arithmetic, comparison, logic and conversion."""

import functools
import operator

from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import element_type
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.maths import cast, equal, real, where

_BINARY = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Equal": equal,
}
for _name, _function in _BINARY.items():
    lowers(_name, since=7)(_function)

for _name in ("Erf", "Exp", "Log", "Sqrt", "Tanh"):
    lowers(_name)(functools.partial(real, _name.lower()))

lowers("Where")(where)


@lowers("Pow", since=7)
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.fixed and exponent.shape == () and value(exponent).item() == 2:
        return x * x
    return real("pow", x, cast(exponent, x.dtype))


@lowers("Cast", since=6)
def cast_(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two attributes only concern 8-bit floats, which are refused."""
    return cast(x, element_type(to))
