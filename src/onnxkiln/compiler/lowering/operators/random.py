"""The random operators.

Each run of a node draws one key on the host. An element is then a hash of that key and its own
position, so it is computed inside whichever kernel reads it, the same on any number of threads.
"""

import math
from collections.abc import Sequence

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import element_type
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, INT32, INT64, UINT64
from onnxkiln.compiler.tensor.layout import AxisOrder
from onnxkiln.compiler.tensor.maths import bitcast, cast, log, real, sqrt
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes.dims import Shape
from onnxkiln.sizes.guards import ShapeError

_FLOAT = 1  # ONNX's number for float32.


def _random_bits(shape: Shape, order: AxisOrder | None, seed: float | None) -> Tensor:
    """64 bits for each element, from SplitMix64."""
    (key,) = host("random.key", [], [(UINT64, ())], seed=seed, state={})
    counter = Computed(
        INT64, shape, lambda index: expr.size(layout.flatten(index, shape, order)), order=order
    )
    bits = bitcast(counter, UINT64) * 0x9E3779B97F4A7C15 + key
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _fraction(bits: Tensor, shift: int = 40) -> Tensor:
    """A float32 in [0, 1), from the 24 bits that start at `shift`."""
    return cast(cast((bits >> shift) & 0xFFFFFF, INT32), FLOAT32) * 2.0**-24


def _normal(bits: Tensor, mean: float, scale: float) -> Tensor:
    """Box and Muller's transform."""
    radius = sqrt(-2 * log(1 - _fraction(bits)))
    return radius * real("cos", _fraction(bits, 0) * (2 * math.pi)) * scale + mean


def _uniform(bits: Tensor, low: float, high: float, dtype: DType) -> Tensor:
    if dtype == FLOAT64:
        return cast(cast(bits >> 11, INT64), FLOAT64) * 2.0**-53 * (high - low) + low
    return cast(_fraction(bits) * (high - low) + low, dtype)


def _float_type(dtype: DType) -> DType:
    if dtype.kind != "f":
        raise ModelError(f"these random numbers must be floats, not {dtype}")
    return dtype


def _valid(shape: Sequence[int]) -> Shape:
    if min(shape, default=0) < 0:
        raise ShapeError(f"{list(shape)} is not a shape")
    return tuple(shape)


def _type_like(x: Tensor, dtype: int | None) -> DType:
    return x.dtype if dtype is None else element_type(dtype)


@lowers("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = _FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    bits = _random_bits(_valid(shape), None, seed)
    return cast(_normal(bits, mean, scale), _float_type(element_type(dtype)))


@lowers("RandomNormalLike")
def random_normal_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    bits = _random_bits(x.shape, x.order, seed)
    return cast(_normal(bits, mean, scale), _float_type(_type_like(x, dtype)))


@lowers("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = _FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    bits = _random_bits(_valid(shape), None, seed)
    return _uniform(bits, low, high, _float_type(element_type(dtype)))


@lowers("RandomUniformLike")
def random_uniform_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    bits = _random_bits(x.shape, x.order, seed)
    return _uniform(bits, low, high, _float_type(_type_like(x, dtype)))


@lowers("Bernoulli", since=15)
def bernoulli(chance: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    drawn = _uniform(
        _random_bits(chance.shape, chance.order, seed), 0, 1, _float_type(chance.dtype)
    )
    return cast(drawn < chance, _type_like(chance, dtype))


@lowers("Multinomial", since=7)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    if logits.rank != 2 or sample_size < 1:
        raise ShapeError("the logits must be a matrix, and sample_size must be positive")
    guards().require(logits.shape[1], "there are no classes to draw from")
    drawn = _uniform(_random_bits((logits.shape[0], sample_size), None, seed), 0, 1, FLOAT64)
    return host("random.choose", [logits, drawn], [(element_type(dtype), drawn.shape)])[0]
