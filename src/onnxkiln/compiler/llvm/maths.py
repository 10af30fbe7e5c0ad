"""Vector versions of the maths library's float32 functions.

The polynomials are minimax fits of relative error. Tests hold each function to 4e-7 of the true
value, with NaN and infinities as C has them.
"""

import math
from collections.abc import Callable, Sequence

from onnxkiln.compiler.llvm.values import Number, Value, aligned
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, INT32, INT64

# ln 2 in two parts. The first has so few bits that any exponent times it is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves the nearest integer in a float's lowest bits.
_ROUNDER = 1.5 * 2**23
# Below this, exp gives 0.
EXP_UNDERFLOW = -104.0
# Many x86 cores take a hundred times as long to multiply a denormal. Attention's weights are this
# many times too large, which keeps them and their products with values clear of denormals.
WEIGHT_GAIN = 2.0**48

_EXPM1_OVER_X = (0.999999707, 0.499991485, 0.166676373, 0.0418980632, 0.00829029006)
_ROUGH_EXP2 = (0.999928074, 0.693260986, 0.242611122, 0.0551716691)
_ATANH_TAIL = (0.666667771, 0.399774434, 0.298745981)
_SINE_TAIL = (-0.166666596, 0.00833306624, -0.000198096028, 2.60578045e-06)
_ATAN_TAIL = (
    *(-0.333331527, 0.199937726, -0.142110527, 0.106659927),
    *(-0.07552186, 0.0432114984, -0.0163676903, 0.00292062958),
)
_ERF = (
    (1.12837915, 0.190407053, 0.0527488054, 0.00376564341, 0.000284883546, 2.05008569e-06),
    (1.0, 0.502076598, 0.114109358, 0.0149692694, 0.00116254235, 3.80917416e-05),
)
_TANH = (
    (0.999999979, 0.133797191, 0.00349403589, 2.05835018e-05, 1.33190976e-08),
    (1.0, 0.467130343, 0.0258710784, 0.000328309496, 7.76203056e-07),
)


def _polynomial(x: Value, coefficients: Sequence[Number]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _split_exp(x: Value, bias: int) -> tuple[Value, Value]:
    """`x` less a multiple of ln 2, and a word whose lowest bits are `bias` plus that multiple."""
    shifted = x.fma(1 / math.log(2), _ROUNDER + bias)
    power = shifted - (_ROUNDER + bias)
    return power.fma(-_LN2_LOW, power.fma(-_LN2_HIGH, x)), shifted.bits_as(INT32)


def exp(x: Value) -> Value:
    # Scaling in two halves reaches both denormals and infinity. A result of 0 gets a scale of 0.
    rest, word = _split_exp((x < EXP_UNDERFLOW).select(-254 * math.log(2), x).min(89.0), bias=254)
    factor, half = _polynomial(rest, (1.0, *_EXPM1_OVER_X)), word >> 1
    return factor * (half << 23).bits_as(FLOAT32) * ((word - half) << 23).bits_as(FLOAT32)


def sigmoid(x: Value) -> Value:
    """`1 / (1 + exp(-x))`. Beside the 1, the exponential needs no denormals."""
    # The scale is halved and the polynomial doubled, so that only a true overflow gives infinity.
    rest, word = _split_exp(-x.min(80.0).max(-89.0), bias=126)
    doubled = _polynomial(rest, [2 * each for each in (1.0, *_EXPM1_OVER_X)])
    return 1 / doubled.fma((word << 23).bits_as(FLOAT32), 1)


def attention_weights(gain: Value) -> Callable[[Value], Value]:
    """The function `exp(x) * gain` for `x <= 0`. The gain is 1 or `WEIGHT_GAIN`.

    Its coefficients are computed here, so make it before the loop that calls it.
    """
    bias = 127 + round(math.log2(WEIGHT_GAIN))
    coefficients = [gain * (each / WEIGHT_GAIN) for each in (1.0, *_EXPM1_OVER_X)]

    def weight(x: Value) -> Value:
        rest, word = _split_exp((x < EXP_UNDERFLOW).select(-bias * math.log(2), x), bias)
        return _polynomial(rest, coefficients) * (word << 23).bits_as(FLOAT32)

    return weight


def rough_attention_weights(gain: Value) -> Callable[[Value], Value]:
    """Likewise to within 8e-5, for weights that will be rounded. It gives 0 below -88."""
    coefficients = [gain * each for each in _ROUGH_EXP2]

    def weight(x: Value) -> Value:
        x = x.max(-127 * math.log(2))
        shifted = x.fma(1 / math.log(2), _ROUNDER + 127)
        rest = x.fma(1 / math.log(2), (_ROUNDER + 127) - shifted)
        return _polynomial(rest, coefficients) * (shifted.bits_as(INT32) << 23).bits_as(FLOAT32)

    return weight


def log(x: Value) -> Value:
    tiny = x < 2.0**-126
    root_half = 0x3F3504F3
    word = tiny.select(x * 2.0**23, x).bits_as(INT32) - root_half
    power = (word >> 23).to(FLOAT32) - tiny.select(x.like(23), 0)
    near_one = ((word & 0x7FFFFF) + root_half).bits_as(FLOAT32)
    ratio = (near_one - 1) / (near_one + 1)
    result = power.fma(_LN2_HIGH, power.fma(_LN2_LOW, _odd(ratio, (2.0, *_ATANH_TAIL))))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _odd(x: Value, coefficients: Sequence[float]) -> Value:
    return x * _polynomial(x * x, coefficients)


def _saturating(x: Value, limit: float, fit: tuple[Sequence[float], Sequence[float]]) -> Value:
    """An odd rational function that is exactly 1 from `limit` on, and never more."""
    size = abs(x)
    below = (_odd(size, fit[0]) / _polynomial(size * size, fit[1])).min(1.0)
    return (size >= limit).select(1.0, below).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    return _saturating(x, 3.92, _ERF)


def tanh(x: Value) -> Value:
    rational = _saturating(x, 9.02, _TANH)
    if x.code.isa.fuses_multiply_add:
        return rational
    # Rounding twice costs the fit a few bits near 1, which `1 + tanh(x)` would magnify.
    large = (1 - 2 / (exp(abs(x) * 2) + 1)).intrinsic("copysign", x)
    return (abs(x) > 1).select(large, rational)


def _wave(name: str, x: Value, phase: float) -> Value:
    """`sin(x + phase * pi)`. Float64 takes out multiples of pi well enough up to 2**30."""
    wide = x.to(FLOAT64)
    turns = wide.fma(1 / math.pi, phase).intrinsic("rint")
    back = phase - turns
    rest = back.fma(math.sin(math.pi), back.fma(math.pi, wide)).to(FLOAT32)
    sign = turns.to(INT32) << 31
    wave = (_odd(rest, (1.0, *_SINE_TAIL)).max(-1.0).min(1.0).bits_as(INT32) ^ sign).bits_as(
        FLOAT32
    )
    return _by_library_unless(~(abs(x) > 2.0**30), wave, name, x)


def expm1(x: Value) -> Value:
    """A series near 0, where `exp(x) - 1` would cancel."""
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 11)])
    return (abs(x) < 1).select(series, exp(x) - 1)


def _angle(rise: Value, run: Value) -> Value:
    """`atan(rise / run)` for two numbers that are not negative."""
    is_steep = rise > run
    ratio = is_steep.select(run, rise) / is_steep.select(rise, run)
    square = ratio * ratio
    flat = (ratio * square).fma(_polynomial(square, _ATAN_TAIL), ratio)
    return is_steep.select(math.pi / 2 - flat, flat)


def atan(x: Value) -> Value:
    return _angle(abs(x), x.like(1)).intrinsic("copysign", x)


def _cosine_of_arcsine(x: Value) -> Value:
    return (-x).fma(x, 1).intrinsic("sqrt")


def asin(x: Value) -> Value:
    return _angle(abs(x), _cosine_of_arcsine(x)).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    angle = _angle(_cosine_of_arcsine(x), abs(x))
    return (x < 0).select(math.pi - angle, angle)


def power(x: Value, y: Value) -> Value:
    """`2 ** (y * log2(x))` in float64, which is close enough for a whole result to be exact."""
    x, y = aligned(x, y)
    root_half = 0x3FE6A09E667F3BCD
    word = x.to(FLOAT64).bits_as(INT64) - root_half
    near_one = ((word & (2**52 - 1)) + root_half).bits_as(FLOAT64)
    logarithm = _odd(
        (near_one - 1) / (near_one + 1), [2 / math.log(2) / n for n in range(1, 16, 2)]
    )
    exponent = (y.to(FLOAT64) * (logarithm + (word >> 52).to(INT32).to(FLOAT64))).max(-200).min(200)
    whole = exponent.intrinsic("rint")
    rest = _polynomial(exponent - whole, [math.log(2) ** n / math.factorial(n) for n in range(10)])
    result = (rest.bits_as(INT64) + (whole.to(INT32).to(INT64) << 52)).bits_as(FLOAT64).to(FLOAT32)
    is_usual = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return _by_library_unless(is_usual, result, "pow", x, y)


def remainder(a: Value, b: Value) -> Value:
    """In float64 it is exact, as long as the quotient is under 2**26."""
    a, b = aligned(a, b)
    if a.dtype != FLOAT32:
        return by_library("fmod", a, b)
    dividend, divisor = a.to(FLOAT64), b.to(FLOAT64)
    quotient = (dividend / divisor).intrinsic("trunc")
    rest = (-quotient).fma(divisor, dividend).to(FLOAT32).intrinsic("copysign", a)
    return _by_library_unless((abs(quotient) < 2.0**26) & rest.equals(rest), rest, "fmod", a, b)


def _by_library_unless(is_right: Value, quick: Value, name: str, *operands: Value) -> Value:
    result = quick.code.variable(quick)
    with quick.code.when((~is_right).any()):
        result.set(is_right.select(quick, by_library(name, *operands)))
    return result.get()


def by_library(name: str, *operands: Value) -> Value:
    """Call C's function of that name on each lane."""
    first, *_ = vectors = aligned(*operands)
    code = first.code
    function = name + "f" * (first.dtype == FLOAT32)
    result = code.variable(first)
    with code.loop(first.lanes) as lane:
        scalar = code.call(function, *(v.lane(lane) for v in vectors), returns=first.dtype)
        result.set(result.get().with_lane(lane, scalar))
    return result.get()


_OWN: dict[str, Callable[..., Value]] = {
    "acos": acos,
    "asin": asin,
    "atan": atan,
    "expm1": expm1,
    "pow": power,
    "exp": exp,
    "log": log,
    "erf": erf,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "sin": lambda x: _wave("sin", x, 0.0),
    "cos": lambda x: _wave("cos", x, 0.5),
}


def function(name: str, x: Value, *others: Value) -> Value:
    """A function of floats, by its name in C's maths library."""
    if name in ("sqrt", "floor", "ceil", "trunc", "rint"):
        return x.intrinsic(name)
    if name in _OWN and x.dtype == FLOAT32:
        return _OWN[name](x, *others)
    return by_library(name, x, *others)
