"""Integer arithmetic that is exact wherever its true result fits the type.

Sums and products need nothing: they may wrap on the way and still end right. What divides, or
takes a root or a power, is here.
"""

from collections.abc import Callable

import numpy as np

from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT64, INT64, UINT64, Expr, Op
from onnxkiln.compiler.tensor.maths import (
    cast,
    equal,
    floor,
    maximum,
    minimum,
    real,
    remainder,
    rint,
    scalar,
    sqrt,
    where,
)
from onnxkiln.compiler.tensor.sizes import all_foreseen
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

Sum = Callable[[Tensor], Tensor]

LOW_HALF = 2**32 - 1
_BY_ZERO = "an integer is divided by 0"


def checked_divisor(x: Tensor, dividends: Dim) -> Tensor:
    """`x`, for a division that fails the run where an integer is 0."""
    if x.dtype.kind == "f" or (x.fixed and value(x).all()):
        return x
    formulas = all_foreseen(x)
    if formulas is not None and not any(dims.is_equal(size, 0) == 1 for size in formulas):
        for size in formulas:  # As a guard, the check leaves the quotient a formula too.
            holds = 1 - dims.is_equal(size, 0) + dims.is_equal(dividends, 0)
            scope.guards().require(holds, _BY_ZERO)
        return x
    subject = (_BY_ZERO, scope.current().origin)

    def define(index: Shape) -> Expr:
        is_zero = expr.apply(Op.EQ, x.at(index), expr.constant(0, x.dtype))
        # Only false lies on an axis of size 1.
        zero = expr.Checked(expr.apply(Op.CAST, is_zero, dtype=INT64), 1, subject)
        return expr.apply(Op.ADD, x.at(index), expr.apply(Op.CAST, zero, dtype=x.dtype))

    checked = Computed(x.dtype, x.shape, define, [x], x.order)
    checked.fixed = False  # A constant 0 fails only the runs that get here.
    return checked


def _widened(x: Tensor) -> Tensor:
    return cast(x, np.dtype(f"{x.dtype.kind}8"))


def _toward_zero(whole: Tensor, rest: Tensor) -> Tensor:
    """`whole` plus a fraction that has the sign of `rest`, truncated."""
    lowered = where((whole > 0) & (rest < 0), whole - 1, whole)
    return where((whole < 0) & (rest > 0), whole + 1, lowered)


def plus(x: Tensor, addend: Tensor) -> Tensor:
    """`x` plus a float, truncated."""
    whole = cast(addend, INT64)
    return _toward_zero(x + cast(whole, x.dtype), addend - cast(whole, addend.dtype))


def mean(x: Tensor, total: Sum, count: Dim) -> Tensor:
    wide = _widened(x)
    divisor = scalar(count, wide.dtype)
    if x.dtype.itemsize < 8:
        return cast(total(wide) / divisor, x.dtype)
    rests = total(remainder(x, divisor))
    return _toward_zero(total(x / divisor) + rests / divisor, remainder(rests, divisor))


def norm(x: Tensor, total: Sum) -> Tensor:
    """The root of the sum of squares: a float's estimate, and a step of Newton's method.

    The sum and the estimate's square may wrap at 96 bits, but their difference is right.
    """
    rough = cast(x, FLOAT64)
    estimate = cast(minimum(sqrt(total(rough * rough)), np.nextafter(2.0**64, 0)), UINT64)
    high, low = map(total, _square(cast(abs(_widened(x)), UINT64)))

    def excess(root: Tensor) -> Tensor:
        """The sum less the square of `root`, as a float that has the right sign."""
        own_high, own_low = _square(root)
        rest = cast(low - own_low, INT64)
        upper = cast(high - own_high, INT64) + (rest >> 32)
        return cast(upper, FLOAT64) * 2.0**32 + cast(rest & LOW_HALF, FLOAT64)

    step = rint(excess(estimate) / (2 * maximum(cast(estimate, FLOAT64), 1)))
    nearest = estimate + cast(cast(step, INT64), UINT64)
    return cast(where(excess(nearest) < 0, nearest - 1, nearest), x.dtype)


def _square(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bits 32 to 95 of the square of a uint64, and the bits below those."""
    high, low = x >> 32, x & LOW_HALF
    return (high * high << 32) + 2 * high * low + (low * low >> 32), low * low & LOW_HALF


def power(x: Tensor, exponent: Tensor) -> Tensor:
    """By repeated squaring. A result that is a fraction or does not fit is a float's, truncated."""
    rough_exponent = cast(exponent, FLOAT64)
    rough = real("pow", cast(x, FLOAT64), rough_exponent)
    # Six bits of the exponent are enough: past them, only the powers of 1 and -1 fit.
    bits, square = cast(exponent, INT64), x
    exact = where(equal(bits & 1, 0), 1, x)
    for bit in range(1, 6):
        square = square * square
        exact = where(equal(bits & (1 << bit), 0), exact, exact * square)
    fits = (abs(rough) >= 1) & (abs(rough) <= np.iinfo(x.dtype).max + 1)
    return where(fits & equal(floor(rough_exponent), rough_exponent), exact, cast(rough, x.dtype))
