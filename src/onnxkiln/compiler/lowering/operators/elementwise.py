"""Arithmetic, comparison, logic and conversion."""

import functools
import math
import operator
from collections.abc import Callable

import onnx_ir as ir

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering import integers
from onnxkiln.compiler.lowering.narrow import WIDE, Narrow, bits_type, decoded, encoded
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import converted, of_kind, stored_type
from onnxkiln.compiler.tensor import maths
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT64, STRING
from onnxkiln.compiler.tensor.maths import cast, equal, is_nan, maximum, minimum, real, sqrt, where
from onnxkiln.compiler.tensor.movement import full, reshape

# Whole powers up to this are products. Each factor adds half a unit of rounding error.
_HIGHEST_MULTIPLIED_POWER = 8

# The kinds of element that each takes, as NumPy spells them, and what it does.
_BINARY: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "Add": ("iuf", operator.add),
    "Sub": ("iuf", operator.sub),
    "Mul": ("iuf", operator.mul),
    "Equal": ("biuf" + STRING.kind, equal),
    "Less": ("iuf", operator.lt),
    "LessOrEqual": ("iuf", operator.le),
    "Greater": ("iuf", operator.gt),
    "GreaterOrEqual": ("iuf", operator.ge),
    "And": ("b", operator.and_),
    "Or": ("b", operator.or_),
    "Xor": ("b", operator.xor),
    "BitwiseAnd": ("iu", operator.and_),
    "BitwiseOr": ("iu", operator.or_),
    "BitwiseXor": ("iu", operator.xor),
}
_UNARY: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "Abs": ("iuf", abs),
    "Neg": ("if", operator.neg),
    "Not": ("b", operator.invert),
    "BitwiseNot": ("iu", operator.invert),
    "Reciprocal": ("f", lambda x: 1 / x),
    "Log1p": ("f", maths.log1p),
    "Round": ("f", maths.rint),
    "IsNaN": ("f", is_nan),
}
# These go by the same name in C.
_REAL = (
    *("Ceil", "Floor", "Sqrt", "Erf", "Exp", "Expm1", "Log"),
    *("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"),
    *("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
)


def _binary(kinds: str, function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(of_kind(a, kinds), b)


def _unary(kinds: str, function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(of_kind(x, kinds))


for _name, _entry in _BINARY.items():
    lowers(_name, since=7)(_binary(*_entry))
for _name, _single in _UNARY.items():
    lowers(_name)(_unary(*_single))
for _name in _REAL:
    lowers(_name)(_unary("f", functools.partial(real, _name.lower())))

lowers("Where")(where)


@lowers("Sum")
def sum_(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(operator.add, others, of_kind(first, "iuf"))


@lowers("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return sum_(of_kind(first, "f"), *others) / (1 + len(others))


@lowers("Min")
def min_(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(minimum, others, of_kind(first, "iuf"))


@lowers("Max")
def max_(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(maximum, others, of_kind(first, "iuf"))


@lowers("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else max_(x, reshape(low, ()))
    return x if high is None else min_(x, reshape(high, ()))


@lowers("Clip", since=6)
def clip_to_finite(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """Until opset 11 a bound is a float32, and an absent one is the largest finite number."""
    least = -3.402823e38 if low is None else value(low).item()
    return maths.clip(of_kind(x, "f"), least, 3.402823e38 if high is None else value(high).item())


@lowers("Sign")
def sign(x: Tensor) -> Tensor:
    positive = where(of_kind(x, "iuf") > 0, 1, x)
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


@lowers("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = of_kind(x, "f")
    if detect_negative and detect_positive:
        return equal(abs(x), math.inf)
    if detect_negative or detect_positive:
        return equal(x, math.inf if detect_positive else -math.inf)
    return full(x.shape, False, BOOL)


@lowers("Pow", since=7)
def power(x: Tensor, exponent: Tensor) -> Tensor:
    x = of_kind(x, "iuf")
    if exponent.fixed and exponent.size == 1 and exponent.rank <= x.rank:
        number = value(exponent).item()
        if number in range(1, _HIGHEST_MULTIPLIED_POWER + 1):
            return _whole_power(x, int(number))
        if x.dtype.kind == "f" and number in (-1, -0.5, 0.5):
            # Unlike a square root, a power of -0 or of minus infinity is positive.
            root = x if number == -1 else abs(sqrt(where(equal(x, -math.inf), math.inf, x)))
            return root if number > 0 else 1 / root
    if x.dtype.kind != "f":
        return integers.power(x, exponent)
    working = x.dtype if x.dtype == exponent.dtype else FLOAT64
    return cast(real("pow", cast(x, working), cast(exponent, working)), x.dtype)


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@lowers("Div", since=7)
def divide(a: Tensor, b: Tensor) -> Tensor:
    return of_kind(a, "iuf") / integers.checked_divisor(b, a.size)


@lowers("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """The remainder has the sign of `b`, or with `fmod` that of `a`."""
    rest = maths.remainder(of_kind(a, "iuf"), integers.checked_divisor(b, a.size))
    if fmod or a.dtype.kind == "u":
        return rest
    moved = where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return real("copysign", moved, b) if a.dtype.kind == "f" else moved


@lowers("BitShift")
def bit_shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction={direction!r} is not valid")
    return of_kind(x, "iu") << by if direction == "LEFT" else of_kind(x, "iu") >> by


@lowers("Cast", since=6)
def cast_(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, stored_type(to), bool(saturate), round_mode)


@lowers("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, like.dtype, bool(saturate), round_mode)


@lowers("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = stored_type(to)
    if ir.DataType(to).bitwidth != ir.DataType.from_numpy(x.dtype).bitwidth:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    x = encoded(x) if isinstance(x, Narrow) else x
    if dtype in WIDE:
        return decoded(bit_cast(x, to=ir.DataType.from_numpy(bits_type(dtype))), dtype)
    return cast(x, dtype) if BOOL in (x.dtype, dtype) else maths.bitcast(x, dtype)
