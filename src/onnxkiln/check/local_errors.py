"""Finds the errors that one relative error for a whole output hides.

These are a wrong column beside larger ones, a few wrong labels, and a small bias in all values.
Each has a limit. A difference over its limit is a flaw, unless rounding noise in the reference
moves the same elements about as far. An output that is within the limits costs no further run.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.check.compare import USUAL, Measure, Rule, gaps, is_float, is_rounded, paired_tensors
from onnxkiln.check.noise import Noise
from onnxkiln.check.reference import Sample
from onnxkiln.check.tolerance import Limits

# A slice is judged on its own scale if its largest value is below this share of the tensor's.
# The others share the tensor's scale, so that columns which differ only by chance are not split.
SMALL_SLICE = 1 / 8

# Of many slices with few elements, such as a waveform's samples, some are always small by chance.
# To save runs, those are suspect only if they are further off than all the large ones.
_MANY_SLICES, _THIN_SLICE = 256, 4

# Values form groups where this many binary orders of magnitude between them hold none, as between
# logits and their mask. The groups below the largest few count as one.
_EMPTY_OCTAVES, _MOST_GROUPS = 3, 4

# A difference may be this many times the largest movement that noise caused. The movement of a few
# elements is a rougher estimate, so their margin grows by up to the second number.
_MARGIN, _MARGIN_FOR_FEW = 3, 5

# Noise flips a label at a near tie only in some runs, so this share may stay unexplained.
_UNEXPLAINED_LABELS = 1 / 4

_FEWEST_FOR_A_BIAS = 8

# Whole floats up to this size may be labels, as a detector's class beside its boxes is.
_LARGEST_FLOAT_LABEL = 1 << 15


class _Excess(Protocol):
    """A difference that is over its limit, and that noise may still explain."""

    def flaw(self) -> str | None:
        """Describe the part of the difference that is unexplained, if any."""

    def allow(self, movement: Array) -> None:
        """Allow for how far one noisy run moved each element."""


class LocalErrors:
    def __init__(self, model: ir.Model, rules: Mapping[str, Rule]) -> None:
        self._noise, self._rules = Noise(model), rules

    def flaws(
        self, sample: Sample, actual: Mapping[str, Any], expected: Mapping[str, Any], limits: Limits
    ) -> dict[str, str]:
        """Why each flawed output is wrong. `expected` may be another answer than the sample's.

        An output whose noise cannot be measured, because noise changes its shape, is accepted.
        """
        excesses = [
            (name, place, want.shape, excess)
            for name in expected
            for place, (got, want) in enumerate(paired_tensors(actual[name], expected[name]) or ())
            for excess in _excesses(got, want, self._rules.get(name, USUAL), limits)
            if excess.flaw()
        ]
        measured = set()
        for movements in self._noise.movements(sample, limits.noise) if excesses else ():
            for name, place, shape, excess in excesses:
                for movement in movements.get(name, [])[place : place + 1]:
                    if movement.shape == shape:
                        excess.allow(movement)
                        measured.add(name)
            excesses = [each for each in excesses if each[-1].flaw()]
            if not excesses:
                break
        return {name: str(excess.flaw()) for name, *_, excess in excesses[::-1] if name in measured}


def _excesses(actual: Array, expected: Array, rule: Rule, limits: Limits) -> Iterator[_Excess]:
    gap = gaps(actual, expected)
    if not gap.any():
        return
    if not is_float(expected):
        yield _Labels(gap)
        if not is_rounded(expected, rule):
            return
    values = np.where(np.isfinite(expected), expected, 0).astype(gap.dtype, copy=False)
    sizes = np.abs(values)
    if is_float(expected) and not limits.is_named:
        is_whole = (values == np.rint(values)) & (gap == np.rint(gap))
        yield _Labels(np.where(is_whole & (sizes < _LARGEST_FLOAT_LABEL), gap, 0))
    least = max(rule.least_scale, limits.least_scale) if is_float(expected) else 1.0
    for group in _groups(sizes):
        if rule.measure is Measure.LARGEST:
            for axis in (None, *(at for at, size in enumerate(gap.shape) if size > 1)):
                yield _Slices(gap, sizes, group, axis, limits.error, least)
        is_enough = np.count_nonzero(group) >= _FEWEST_FOR_A_BIAS
        if limits.bias is not None and is_enough and sizes.max(initial=0, where=group) > least:
            yield from _biases(gap, values, group, limits.bias, rule.measure)


def _groups(sizes: Array) -> Iterator[Array]:
    """Which elements belong to each group of magnitudes. Zeros belong to the lowest."""
    octaves = np.frexp(sizes)[1]
    lowest = int(octaves.min())
    held = np.flatnonzero(np.bincount(octaves[sizes > 0] - lowest)) + lowest
    starts = held[1:][np.diff(held) > _EMPTY_OCTAVES][1 - _MOST_GROUPS :]
    rest = np.ones(sizes.shape, bool)
    for start in starts[::-1]:
        group = rest & (sizes >= math.ldexp(1, int(start) - 1))
        rest &= ~group
        yield group
    yield rest


class _Slices:
    """The small slices along one axis, each on its own scale. With no axis, the whole group."""

    def __init__(
        self, gap: Array, sizes: Array, group: Array, axis: int | None, limit: float, least: float
    ) -> None:
        self._group, self._axis = group, axis
        self._others = tuple(at for at in range(gap.ndim) if at != axis)
        self._gaps, scales = self._largest(np.abs(gap)), self._largest(sizes)
        # Zeros have no scale. Their error is absolute, unless the whole tensor is small.
        self._scales = np.maximum(np.where(scales > 0, scales, min(sizes.max() or 1, 1)), least)
        is_judged = self._scales < SMALL_SLICE * scales.max() if axis is not None else True
        self._is_over = is_judged & (self._gaps > limit * self._scales)
        if len(scales) > _MANY_SLICES and gap.size < _THIN_SLICE * len(scales):
            self._is_over &= self._gaps > self._gaps.max(initial=0, where=~np.asarray(is_judged))
        if self._is_over.any():
            counts = np.atleast_1d(group.sum(self._others))
            self._margins = _MARGIN + _MARGIN_FOR_FEW / np.sqrt(np.maximum(counts, 1))

    def _largest(self, x: Array) -> Array:
        return np.atleast_1d(x.max(self._others, initial=0, where=self._group)).astype(np.float64)

    def allow(self, movement: Array) -> None:
        self._is_over &= self._gaps > self._margins * self._largest(np.abs(movement))

    def flaw(self) -> str | None:
        if not self._is_over.any():
            return None
        at = int(np.where(self._is_over, self._gaps / self._scales, 0).argmax())
        where = "" if self._axis is None else f" at index {at} of axis {self._axis},"
        return (
            f"is off by {self._gaps[at]:.2g}{where} where its values reach {self._scales[at]:.2g},"
            " which rounding does not explain"
        )


def _biases(
    gap: Array, values: Array, group: Array, limit: float, measure: Measure
) -> Iterator[_Excess]:
    """A common gain, relative to the values, and a common offset, relative to their spread."""
    kept = np.where(group, values, 0).astype(np.float64)
    if measure is Measure.DIVERGENCE:  # Adding a number to a row of logits changes nothing.
        means = kept.sum(-1, keepdims=True) / np.maximum(group.sum(-1, keepdims=True), 1)
        kept = np.where(group, kept - means, 0)
    else:
        spread = max(kept.std(where=group), np.abs(kept).max() * SMALL_SLICE)
        yield _Bias("an offset", gap, group / (spread * np.count_nonzero(group)), limit)
    yield _Bias("a gain", gap, kept / (np.vdot(kept, kept) or 1.0), limit)


class _Bias:
    """A weighted sum of the differences. Unbiased rounding leaves it near 0."""

    def __init__(self, name: str, gap: Array, weights: Array, limit: float) -> None:
        self._name, self._weights = name, weights
        self._size, self._allowed = self._sum(gap), limit

    def _sum(self, gap: Array) -> float:
        return float(np.vdot(self._weights, np.nan_to_num(gap)))

    def allow(self, movement: Array) -> None:
        self._allowed = max(self._allowed, _MARGIN * abs(self._sum(movement)))

    def flaw(self) -> str | None:
        if abs(self._size) <= self._allowed:
            return None
        return f"has {self._name} of {self._size:+.1%} throughout, which rounding does not explain"


class _Labels:
    """A whole number, a bool or a string may differ only where noise changes it too."""

    def __init__(self, gap: Array) -> None:
        self._left = gap != 0
        self._wrong = np.count_nonzero(self._left)

    def allow(self, movement: Array) -> None:
        self._left &= movement == 0

    def flaw(self) -> str | None:
        left = np.count_nonzero(self._left)
        if left <= _UNEXPLAINED_LABELS * self._wrong:
            return None
        return f"differs in {left} of {self._left.size} elements that are no near ties"
