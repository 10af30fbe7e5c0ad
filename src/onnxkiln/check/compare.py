"""How far one output is from another, as one number that a tolerance can bound."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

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
    detail: str | None = None  # Further figures, for a measure other than the usual one.


class Measure(Enum):
    """How the differences of a float tensor become one number."""

    LARGEST = auto()
    ROOT_MEAN_SQUARE = auto()  # As a share of the reference's.
    DIVERGENCE = auto()  # Of the distributions that logits stand for.


@dataclass(frozen=True)
class Rule:
    """What the graph says about how to compare one of its outputs."""

    exact: bool = False  # Integers and bools must all be equal.
    # Whether integers are amounts, such as quantized values or pixels, rather than labels. With
    # None, 8-bit integers count as amounts.
    rounded: bool | None = None
    least_scale: float = 0.0  # A lower bound on the value that differences are divided by.
    mask_magnitude: float = MASK_MAGNITUDE
    measure: Measure = Measure.LARGEST


USUAL = Rule()


def is_float(array: Array) -> bool:
    # bfloat16 and the 8-bit floats come from ml_dtypes, whose kinds NumPy does not know.
    return "float" in array.dtype.name


def tensors_in(output: Any) -> Iterator[Array]:
    """The tensors that hold the elements of a tensor, a sequence, a map or an optional."""
    if isinstance(output, list):
        yield from (tensor for item in output for tensor in tensors_in(item))
    elif isinstance(output, dict):
        yield np.array([*output.values()])
    elif output is not None:
        yield np.asarray(output)


def paired_tensors(actual: Any, expected: Any) -> list[tuple[Array, Array]] | None:
    """The tensors of two outputs side by side, or None if their shapes or keys differ."""
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return None
        return [(_map_values([actual[key] for key in expected]), _map_values([*expected.values()]))]
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return None
        items = [*map(paired_tensors, actual, expected)]
        return None if None in items else [pair for item in items for pair in item or ()]
    if actual is None or expected is None:
        return [] if actual is expected else None
    pair = np.asarray(actual), np.asarray(expected)
    return [pair] if pair[0].shape == pair[1].shape else None


def is_rounded(array: Array, rule: Rule) -> bool:
    """Whether it holds integers that stand for amounts, and not for labels."""
    is_amount = array.itemsize == 1 if rule.rounded is None else rule.rounded
    return is_amount and array.dtype.kind in "iu"


def gaps(actual: Array, expected: Array, scale: float = 1.0) -> Array:
    """Actual less expected, times `scale`. For bools and strings, 1 where they differ.

    It is 0 where the expected value is not finite, and infinite where only the actual one is not.
    """
    if not is_float(expected) and expected.dtype.kind not in "iu":
        return np.asarray(actual != expected, np.float32)
    if not is_float(expected):  # The floats of two large integers may be equal.
        steps = actual.astype(np.float64) - expected.astype(np.float64)
        return np.where((steps == 0) & (actual != expected), 1.0, steps)
    wide = np.float64 if expected.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        steps = (actual.astype(wide, copy=False) - expected.astype(wide, copy=False)) * scale
    return np.where(np.isfinite(expected), np.where(np.isnan(steps), np.inf, steps), 0)


def is_informative(output: Any) -> bool:
    """Whether comparing this output tests anything: it has a finite value, as do its items."""
    if isinstance(output, list) and any(
        isinstance(x, np.ndarray) and is_all_nonfinite(x) for x in output
    ):
        return False
    return any(x.size and not is_all_nonfinite(x) for x in tensors_in(output))


def is_all_nonfinite(x: Array) -> bool:
    """Whether it has elements, and all are NaN or infinite."""
    return bool(is_float(x) and x.size and not np.isfinite(x).any())


def difference(actual: Any, expected: Any, rule: Rule = USUAL) -> Difference:
    """A sequence's error is that of its worst item, and a map's is that of its values."""
    if _kind(actual) != _kind(expected):
        return Difference(math.inf, f"is {_kind(actual)} instead of {_kind(expected)}")
    if expected is None:
        return Difference(0.0)
    if isinstance(expected, list):
        return _sequence_difference(actual, expected, rule)
    if isinstance(expected, dict):
        if odd := actual.keys() ^ expected.keys():
            return Difference(math.inf, f"differs in its keys, such as {min(odd, key=repr)!r}")
        actual = _map_values([actual[key] for key in expected])
        expected = _map_values([*expected.values()])
    return _tensor_difference(np.asarray(actual), np.asarray(expected), rule)


def _kind(output: Any) -> str:
    if output is None:
        return "an empty optional"
    if isinstance(output, list):
        return "a sequence"
    return "a map" if isinstance(output, dict) else "a tensor"


def _map_values(values: list[Any]) -> Array:
    """One engine gives Python's floats where another gives NumPy's."""
    array = np.array(values)
    return array.astype(np.float64 if is_float(array) else object)


def _sequence_difference(actual: list[Any], expected: list[Any], rule: Rule) -> Difference:
    if len(actual) != len(expected):
        return Difference(math.inf, f"has {len(actual)} items instead of {len(expected)}")
    found = [difference(*pair, rule) for pair in zip(actual, expected, strict=True)]
    for place, each in enumerate(found):
        if each.reason is not None:
            return Difference(math.inf, f"{each.reason} in item {place}")
    return Difference(max((each.error for each in found), default=0.0))


def _tensor_difference(actual: Array, expected: Array, rule: Rule) -> Difference:
    if actual.dtype != expected.dtype:
        return Difference(math.inf, f"has dtype {actual.dtype} instead of {expected.dtype}")
    if actual.shape != expected.shape:
        return Difference(math.inf, f"has shape {actual.shape} instead of {expected.shape}")
    if is_float(expected):
        largest = _float_difference(actual.reshape(-1), expected.reshape(-1), rule)
        if rule.measure is Measure.LARGEST or largest.reason or not largest.error:
            return largest
        if rule.measure is Measure.DIVERGENCE:
            return _logit_difference(actual, expected)
        return _mean_square_difference(actual, expected)
    wrong = int(np.count_nonzero(actual != expected))
    if not wrong:
        return Difference(0.0)
    if rule.exact:
        return Difference(math.inf, f"differs in {wrong} of {expected.size} elements")
    share = wrong / expected.size
    if is_rounded(expected, rule):
        # Rounding moves many of these by one step.
        scale = np.abs(expected.astype(np.float64)).max() or 1.0
        share = min(share, float(np.abs(gaps(actual, expected)).max() / scale))
    return Difference(share)


def differences(
    actual: Mapping[str, Any],
    expected: Mapping[str, Any],
    rules: Mapping[str, Rule] | None = None,
) -> dict[str, Difference]:
    """Compare each expected output with the actual one of the same name."""
    return {
        name: difference(actual[name], want, (rules or {}).get(name, USUAL))
        if name in actual
        else Difference(math.inf, "is missing")
        for name, want in expected.items()
    }


def largest_error(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    return max((found.error for found in differences(actual, expected).values()), default=0.0)


def _float_difference(actual: Array, expected: Array, rule: Rule) -> Difference:
    largest, gap, mask_error = rule.least_scale, 0.0, 0.0
    for start in range(0, expected.size, BLOCK):
        got, want = (a[start : start + BLOCK].astype(np.float64) for a in (actual, expected))
        finite = np.isfinite(got) & np.isfinite(want)
        misplaced = ~(finite | (got == want) | (np.isnan(got) & np.isnan(want)))
        if misplaced.any():
            at = misplaced.argmax()
            return Difference(math.inf, f"has {got[at]:g} where the reference has {want[at]:g}")
        sizes, gaps = np.abs(want[finite]), np.abs(got[finite] - want[finite])
        mask = sizes >= rule.mask_magnitude
        largest = max(largest, sizes.max(initial=0, where=~mask))
        gap = max(gap, gaps.max(initial=0, where=~mask))
        mask_error = max(mask_error, (gaps[mask] / sizes[mask]).max(initial=0))
    # If the reference is all zeros, the error is the absolute difference.
    return Difference(float(max(gap / (largest or 1.0), mask_error)))


def _mean_square_difference(actual: Array, expected: Array) -> Difference:
    finite = np.isfinite(expected)
    got, want = (x[finite].astype(np.float64) for x in (actual, expected))
    return Difference(float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1.0)))


def _logit_difference(actual: Array, expected: Array) -> Difference:
    """The root of the mean KL divergence, as a share of a uniform guess's.

    Where the distributions are nearly flat, as with random weights, any KL divergence is small.
    This ratio is then the logits' error as a share of their spread.
    """
    divergence = uniform = 0.0
    agreeing = count = 0
    rows = (x.reshape(-1, x.shape[-1]) for x in (actual, expected))
    for got, want in zip(*rows, strict=True):
        possible = np.isfinite(want)
        if possible.any():
            ours, theirs = _log_softmax(got[possible]), _log_softmax(want[possible])
            chances = np.exp(theirs)
            divergence += float(np.sum(chances * (theirs - ours)))
            uniform += float(np.sum(chances * theirs)) + math.log(theirs.size)
            agreeing, count = agreeing + int(ours.argmax() == theirs.argmax()), count + 1
    detail = (
        f"a mean KL divergence of {divergence / count:.2g},"
        f" and the same top token at {agreeing} of {count} positions"
    )
    return Difference(math.sqrt(max(divergence, 0) / max(uniform, 1e-12)), detail=detail)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - float(logits.max())
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result
