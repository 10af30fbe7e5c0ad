"""What a model takes and gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
DType = np.dtype[Any]

# No axis is longer than this. The dimension algebra relies on it, and every run checks it.
LONGEST_AXIS = 2**31 - 1

# Exporters write these for "unknown". Two axes that carry one of them need not agree.
_NO_NAMES = frozenset({"", "?", "*", "-1", "none", "null", "unk", "unknown"})


@dataclass(frozen=True)
class TensorSpec:
    """One input or output.

    An axis is a size, the name of a free size, or None if it is free and has no name. Inputs that
    share a name must agree on that size. The shape itself is None if even the rank is unknown.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # The model holds a default value for this input.


def clean_axis(axis: int | str | None) -> int | str | None:
    """An axis as a model declares it, as a TensorSpec holds it."""
    if isinstance(axis, int):
        return axis if axis >= 0 else None
    return axis if isinstance(axis, str) and axis.strip().lower() not in _NO_NAMES else None
