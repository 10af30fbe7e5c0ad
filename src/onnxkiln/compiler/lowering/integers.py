"""Integer arithmetic that is exact wherever its true result fits the type.

Sums and products need nothing: they may wrap on the way and still end right. What divides, or
takes a root or a power, is here.
"""

from collections.abc import Callable

import numpy as np

from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT64, INT64
from onnxkiln.compiler.tensor.maths import (
    cast,
    equal,
    floor,
    real,
    remainder,
    scalar,
    sqrt,
    where,
)
from onnxkiln.sizes.dims import Dim

Sum = Callable[[Tensor], Tensor]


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

    The sum and the estimate's square may wrap, but their difference is right for a root below
    2**56. A larger one is as good as the estimate.
    """
    rough, wide = cast(x, FLOAT64), cast(x, INT64)
    root, squares = cast(sqrt(total(rough * rough)), x.dtype), total(wide * wide)
    estimate = cast(root, INT64)
    closer = estimate + (squares - estimate * estimate) / estimate / 2
    return cast(where(squares - closer * closer < 0, closer - 1, closer), x.dtype)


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
