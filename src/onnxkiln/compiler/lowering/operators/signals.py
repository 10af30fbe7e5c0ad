"""Fourier transforms and the mel filter bank. A last axis of size 2 holds a complex number."""

import numpy as np

from onnxkiln.compiler.lowering.axes import resolve_axis
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import element_type, of_kind
from onnxkiln.compiler.select.fourier import spectra
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Tensor, View, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64
from onnxkiln.compiler.tensor.maths import cast, equal, positions, remainder, scalar, where
from onnxkiln.compiler.tensor.movement import (
    move_axis,
    pad,
    remap,
    reshape,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

# Up to this length, one product with every wave is quicker than an FFT.
_LONGEST_PRODUCT = 1024


def _parts(signal: Tensor) -> Dim:
    parts = of_kind(signal, "f").shape[-1]
    message = "the last axis must have size 1 or 2, not {}"
    guards().require(dims.is_equal(parts, 1) + dims.is_equal(parts, 2), message, parts)
    return parts


def _positive(count: Dim, name: str) -> Dim:
    guards().require(count, f"{name} must be positive, not {{}}", count)
    return dims.maximum(count, 1)


@lowers("DFT", since=17)
def dft_by_attribute(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, constant(axis), inverse=inverse, onesided=onesided)


@lowers("DFT", since=20)
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if x.rank < 2:
        raise ShapeError("a signal must have rank 2 or more")
    along = resolve_axis(-2 if axis is None else size(axis), x.rank)
    guards().ordered(along, x.rank - 2, "the last axis, {}, holds no signal")
    marks = [dims.is_equal(along, other) for other in range(x.rank - 1)]
    given = dims.dot(marks, x.shape[:-1])
    to_real = inverse and onesided
    if onesided:
        message = "a one-sided transform cannot have a last axis of size {}"
        guards().equal(x.shape[-1], 2 if inverse else 1, message)
    _parts(x)
    usual = 2 * (given - 1) if to_real else given
    count = _positive(usual if length is None else size(length), "the length of a transform")
    kept = count // 2 + 1 if onesided and not inverse else count
    shape = [dims.choose(mark, kept, old) for mark, old in zip(marks, x.shape, strict=False)]
    outer, inner = (
        dims.product(dims.choose(sign * (along - n), old, 1) for n, old in enumerate(x.shape[:-1]))
        for sign in (1, -1)
    )
    signals = move_axis(reshape(x, (outer, given, inner, x.shape[-1])), 1, 2)
    signals = reshape(signals, (outer * inner, given, x.shape[-1]))
    if to_real:
        result = take(_inverse(_mirrored(signals, count), count), 2, 0, 1)
    else:
        result = _inverse(signals, count) if inverse else _forward(signals, count, kept)
    result = reshape(cast(result, x.dtype), (outer, inner, *result.shape[1:]))
    return reshape(move_axis(result, 2, 1), (*shape, result.shape[-1]))


def _forward(signals: Tensor, length: Dim, kept: Dim) -> Tensor:
    """The first and the middle bin of a real signal are real, exactly."""
    bins = positions([kept, 2], 0)
    is_noise = equal(remainder(bins * 2, scalar(length)), 0) & equal(positions([kept, 2], 1), 1)
    return where(is_noise & equal(scalar(signals.shape[2]), 1), 0, spectra(signals, length, kept))


def _inverse(signals: Tensor, length: Dim) -> Tensor:
    """The forward transform, read backwards."""
    backwards = remap(spectra(signals, length, length), 1, length, lambda n: (length - n) % length)
    return backwards / scalar(length, FLOAT64)


def _mirrored(halves: Tensor, length: Dim) -> Tensor:
    """Whole spectra of real signals, whose upper bins are the conjugates of the lower ones."""
    halves = pad(halves, [(0, 0), (0, length // 2 + 1 - halves.shape[1]), (0, 0)])
    whole = remap(halves, 1, length, lambda n: dims.minimum(n, length - n))
    is_upper = positions([length, 2], 0) * 2 > scalar(length)
    return where(is_upper & equal(positions([length, 2], 1), 1), -whole, whole)


@lowers("STFT", since=17)
def stft(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = unsqueeze(signal, 2) if signal.rank == 2 else signal
    if signal.rank != 3:
        raise ShapeError("the signal must be [batch, samples, 1 or 2]")
    batch, samples, parts = *signal.shape[:2], _parts(signal)
    whole = samples if window is None else window.size
    width = _positive(whole if length is None else size(length), "the length of a frame")
    hop = _positive(size(step), "the step between frames")
    guards().ordered(width, samples, "a frame of {} samples is longer than the signal's {}")
    count = dims.maximum((samples - width) // hop + 1, 0)

    def place(index: Shape) -> Shape:
        return index[0], index[1] * hop + index[2], index[3]

    frames = View(signal, (batch, count, width, parts), place)
    taper = (
        constant(1, signal.dtype) if window is None else with_shape(window, [width], "the window")
    )
    bins = width // 2 + 1 if onesided else width
    if (
        parts == 1
        and signal.dtype == FLOAT32
        and isinstance(width, int)
        and width <= _LONGEST_PRODUCT
    ):
        waves = _waves(width, width // 2 + 1 if onesided else width) * unsqueeze(taper, -1)
        return reshape(matmul(reshape(frames, frames.shape[:3]), waves), (batch, count, bins, 2))
    tapered = reshape(frames * unsqueeze(taper, -1), (batch * count, width, parts))
    return reshape(cast(_forward(tapered, width, bins), signal.dtype), (batch, count, bins, 2))


def _waves(length: int, bins: int) -> Tensor:
    """The transform of each unit impulse, as `[length, bins * 2]`."""
    waves = np.fft.fft(np.eye(length))[:, :bins].astype(np.complex64, order="C")
    # The first and the middle bin are real. Exported graphs take the phase of a negative number
    # to be pi, as the model did in training, only if its imaginary part is above 0. So those two
    # bins get one that is far too small to matter otherwise.
    real = 2 * np.arange(bins) % length == 0
    waves.imag[:, real] = waves.real[:, real] * -(2.0**-60)
    return constant(waves.view(np.float32))


@lowers("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Tensor,
    length: Tensor,
    sample_rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> list[Tensor]:
    shape = (
        _positive(size(length), "the length of the transform") // 2 + 1,
        _positive(size(bands), "the number of bands"),
    )
    numbers = [reshape(x, ()) for x in (bands, length, sample_rate, lowest, highest)]
    return host("numerics.mel_weights", numbers, [(element_type(output_datatype), shape)])
