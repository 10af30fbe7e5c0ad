"""How far one tensor is from another, as one number that a tolerance can bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxkiln.base.specs import Array

# Masks use values near the end of float32's range. Taken as the largest reference value, one of
# them would hide any error in the rest, so they are compared on their own.
MASK_MAGNITUDE = 1e30

# Elements compared at a time, so that the float64 copies stay small beside a large output.
BLOCK = 1 << 20


@dataclass(frozen=True)
class Difference:
    """For floats, `error` is a share of the largest reference value; otherwise, of the elements.

    It is infinite, with a `reason`, where no tolerance could excuse the difference.
    """

    error: float
    reason: str | None = None


@dataclass(frozen=True)
class Rule:
    """What the graph says about how to compare one of its outputs."""

    exact: bool = False  # Integers and bools must all be equal.
    least_scale: float = 0.0  # A lower bound on the value that errors are a share of.


USUAL = Rule()


def is_float(array: Array) -> bool:
    # bfloat16 and the 8-bit floats come from ml_dtypes, whose kinds NumPy does not know.
    return "float" in array.dtype.name


def is_informative(array: Array) -> bool:
    """Whether a comparison with this tensor can tell anything: it has a finite element."""
    return bool(np.isfinite(array).any()) if is_float(array) else array.size > 0


def difference(actual: Array, expected: Array, rule: Rule = USUAL) -> Difference:
    if actual.dtype != expected.dtype:
        return Difference(math.inf, f"has dtype {actual.dtype} instead of {expected.dtype}")
    if actual.shape != expected.shape:
        return Difference(math.inf, f"has shape {actual.shape} instead of {expected.shape}")
    if is_float(expected):
        return _float_difference(actual.reshape(-1), expected.reshape(-1), rule.least_scale)
    wrong = int(np.count_nonzero(actual != expected))
    if not wrong:
        return Difference(0.0)
    if rule.exact:
        return Difference(math.inf, f"differs in {wrong} of {expected.size} elements")
    share = wrong / expected.size
    if expected.dtype in (np.int8, np.uint8):
        # These are usually quantized levels or pixels, where rounding moves many by one step.
        levels = difference(actual.astype(np.float32), expected.astype(np.float32))
        share = min(share, levels.error)
    return Difference(share)


def differences(
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    rules: Mapping[str, Rule] | None = None,
) -> dict[str, Difference]:
    """Compare each expected output with the actual one of the same name."""
    return {
        name: difference(np.asarray(actual[name]), want, (rules or {}).get(name, USUAL))
        if name in actual
        else Difference(math.inf, "is missing")
        for name, want in expected.items()
    }


def largest_error(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    return max((found.error for found in differences(actual, expected).values()), default=0.0)


def _float_difference(actual: Array, expected: Array, least_scale: float) -> Difference:
    largest, gap, mask_error = least_scale, 0.0, 0.0
    for start in range(0, expected.size, BLOCK):
        got, want = (a[start : start + BLOCK].astype(np.float64) for a in (actual, expected))
        finite = np.isfinite(got) & np.isfinite(want)
        misplaced = ~(finite | (got == want) | (np.isnan(got) & np.isnan(want)))
        if misplaced.any():
            at = misplaced.argmax()
            return Difference(math.inf, f"has {got[at]:g} where the reference has {want[at]:g}")
        sizes, gaps = np.abs(want[finite]), np.abs(got[finite] - want[finite])
        mask = sizes >= MASK_MAGNITUDE
        largest = max(largest, sizes.max(initial=0, where=~mask))
        gap = max(gap, gaps.max(initial=0, where=~mask))
        mask_error = max(mask_error, (gaps[mask] / sizes[mask]).max(initial=0))
    # Against a reference of nothing but zeros, the error is absolute.
    return Difference(float(max(gap / (largest or 1.0), mask_error)))
