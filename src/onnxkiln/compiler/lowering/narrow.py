"""bfloat16, the floats of 8 bits and fewer, and the integers of 4 and 2 bits.

Kernels never see these types. Inside a graph their numbers are float32 or int8, and only a model's
inputs and outputs hold their bits: one element in each byte, or in two for bfloat16.
"""

import math

import ml_dtypes
import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor.core import Computed, Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT16, UINT32
from onnxkiln.compiler.tensor.maths import (
    bitcast,
    cast,
    clip,
    equal,
    is_nan,
    maximum,
    rint,
    where,
)
from onnxkiln.graph.operators.schemas import NARROW_TYPES

_BFLOAT16, _POWERS = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e8m0fnu)

# Each narrow type, with the type that holds its numbers.
WIDE = {kind.numpy(): INT8 if kind.is_integer() else FLOAT32 for kind in NARROW_TYPES}

# What is added to the fraction of a float64 before it is cut off.
_CARRIES = {"down": 0, "nearest": 1 << 51, "up": (1 << 52) - 1}


class Narrow(Tensor):
    """What a lowering gives, or takes, for a tensor of a narrow type. It holds each of `values`."""

    def __init__(self, dtype: DType, values: Tensor) -> None:
        super().__init__(dtype, values.shape)
        self.values = values


def bits_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def rounded(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Narrow:
    """`x` in a narrow type, by the rules of Cast."""
    if WIDE[dtype] == INT8:
        limits = ml_dtypes.iinfo(dtype)
        # The standard leaves a float out of range open. Its cases expect what ml_dtypes gives.
        if x.dtype.kind == "f" and _as_stored(limits.max + 2, dtype) == 0:
            x = where((x > limits.min - 1) & (x < limits.max + 1), x, 0)
        wrapped = ((cast(x, INT32) - limits.min) & (limits.max - limits.min)) + limits.min
        return Narrow(dtype, cast(wrapped, INT8))
    if dtype == _BFLOAT16:
        return Narrow(dtype, _nearest_bfloat16(cast(x, FLOAT32)))
    if dtype == _POWERS:
        return Narrow(dtype, cast(_power_of_two(cast(x, FLOAT64), saturate, round_mode), FLOAT32))
    exact = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    return Narrow(dtype, cast(_nearest_small_float(exact, dtype, saturate), FLOAT32))


def _nearest_bfloat16(x: Tensor) -> Tensor:
    bits = bitcast(x, UINT32)
    return where(
        is_nan(x), math.nan, bitcast((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16, FLOAT32)
    )


def _power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    if round_mode not in _CARRIES:
        raise ModelError(f"round_mode={round_mode!r} is not valid")
    power = bitcast((bitcast(abs(x), INT64) + _CARRIES[round_mode]) >> 52 << 52, FLOAT64)
    inside = clip(power, 2.0**-127, 2.0**127)
    return where(is_nan(x) if saturate else is_nan(x) | ~equal(inside, power), math.nan, inside)


def _nearest_small_float(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    facts, own = ml_dtypes.finfo(dtype), np.finfo(x.dtype)
    largest, overflow = float(facts.max), _as_stored(math.inf, dtype)
    x = clip(x, -2 * largest, 2 * largest)
    power = bitcast(bitcast(abs(x), bits_type(x.dtype)) >> own.nmant << own.nmant, x.dtype)
    step = maximum(power, 2.0**facts.minexp) * 2.0**-facts.nmant
    nearest = rint(x / step) * step
    if saturate or overflow == largest:
        nearest = clip(nearest, -largest, largest)
    else:
        nearest = where(abs(nearest) > largest, nearest * overflow, nearest)
    if not math.isnan(_as_stored(math.nan, dtype)):
        nearest = where(is_nan(x), _as_stored(math.nan, dtype), nearest)
    return nearest if np.signbit(_as_stored(-0.0, dtype)) else where(equal(nearest, 0), 0, nearest)


def _as_stored(number: float, dtype: DType) -> float:
    """What the type makes of a number that it may not have."""
    with np.errstate(all="ignore"):
        return float(np.array(number, FLOAT64).astype(dtype))


def decoded(bits: Tensor, dtype: DType) -> Narrow:
    if dtype == _BFLOAT16:
        return Narrow(dtype, bitcast(cast(bits, UINT32) << 16, FLOAT32))
    table = constant(np.arange(256, dtype=np.uint8).view(dtype).astype(WIDE[dtype]))
    codes = cast(bits, INT64)
    values = Computed(
        table.dtype, bits.shape, lambda at: table.at([codes.at(at).lookup]), [table, codes]
    )
    return Narrow(dtype, values)


def encoded(x: Narrow) -> Tensor:
    dtype, values = x.dtype, x.values
    if values.dtype == INT8:
        return cast(values & (2 ** ml_dtypes.iinfo(dtype).bits - 1), bits_type(dtype))
    bits = bitcast(values, UINT32)
    if dtype == _BFLOAT16:
        return cast(bits >> 16, UINT16)
    if dtype == _POWERS:
        return cast(bits >> 23, bits_type(dtype))
    facts, size = ml_dtypes.finfo(dtype), abs(values)
    normal = (bitcast(size, UINT32) >> (23 - facts.nmant)) - ((126 + facts.minexp) << facts.nmant)
    subnormal = cast(cast(size * 2.0 ** (facts.nmant - facts.minexp), INT32), UINT32)
    code = where(size < 2.0**facts.minexp, subnormal, normal)
    infinite, undefined = np.array([math.inf, math.nan]).astype(dtype).view(np.uint8).tolist()
    code = where(size > float(facts.max), infinite, code) | (bits >> 31 << (facts.bits - 1))
    return cast(where(is_nan(values), undefined, code), bits_type(dtype))
