"""Builds a Fourier transform of any length from one kernel, and the tables that it needs."""

import math

from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT64
from onnxkiln.compiler.tensor.maths import cast, positions, real, remainder, scalar, where
from onnxkiln.compiler.tensor.movement import concat, expand, move_axis, reshape, take
from onnxkiln.compiler.tensor.routines import Fourier
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

# The square of a position must fit in 63 bits.
_LONGEST_BITS = 30


def spectra(x: Tensor, length: Dim, kept: Dim) -> Tensor:
    """From `[signal, sample, 1 or 2]` to `[signal, bin, 2]` in float64. `length` is at least 1."""
    guards().ordered(length, 2**_LONGEST_BITS, "a transform of {} samples is too long")
    length = dims.minimum(length, 2**_LONGEST_BITS)
    is_power = dims.is_equal(_power_of_two(length), length)
    padded = dims.choose(is_power, length, _power_of_two(2 * length - 1))
    roots = _turned(positions([1, padded], 1), padded)

    places = positions([1, dims.choose(is_power, 0, length)], 1)
    chirp = _turned(remainder(places * places, scalar(2 * length)), 2 * length)
    places = positions([1, dims.choose(is_power, 0, padded)], 1)
    distances = where(places < scalar(length), places, scalar(padded) - places)
    taps = _turned(-remainder(distances * distances, scalar(2 * length)), 2 * length)
    taps = where(distances < scalar(length), taps / scalar(padded, FLOAT64), 0)
    signals = expand(move_axis(taps, 0, 1), (1 - is_power, *taps.shape[::-1]))
    response = Fourier(signals, padded, padded, roots, roots, roots)

    found = Fourier(x, length, kept, roots, chirp, response)
    return move_axis(reshape(take(found, 0, 0, found.result_size), (x.shape[0], 2, kept)), 1, 2)


def _power_of_two(least: Dim) -> Dim:
    return 1 + sum(dims.is_less(2**bit, least) * 2**bit for bit in range(_LONGEST_BITS + 1))


def _turned(steps: Tensor, period: Dim) -> Tensor:
    """`exp(-2 pi i * steps / period)`, from `[1, n]` to `[2, n]`."""
    angles = cast(steps, FLOAT64) * (constant(-2 * math.pi, FLOAT64) / scalar(period, FLOAT64))
    return concat([real("cos", angles), real("sin", angles)], 0)
