"""The host calls that c/operators.c serves. A plan with any other needs Python."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import UnsupportedError


class _Function(NamedTuple):
    name: str
    # The numbers that the C function takes, or None for attributes that it does not serve.
    attributes: Callable[..., Sequence[int] | None]
    dtypes: tuple[str, ...] = ()  # What its first input may be.


def _accumulate(op: str, exclusive: int, reverse: int) -> Sequence[int] | None:
    is_served = op in ("add", "multiply")
    return [op == "multiply", bool(exclusive), bool(reverse)] if is_served else None


def _random_key(seed: float | None, state: object) -> Sequence[int]:
    return [seed is not None, int(np.float64(seed or 0).view(np.int64))]


_WIDE = ("f4", "f8", "i4", "i8", "u4", "u8")
_NUMBERS = (*_WIDE, "b1", "f2", "i1", "i2", "u1", "u2")
_FUNCTIONS = {
    "selection.accumulate": _Function("accumulate", _accumulate, _WIDE),
    "selection.non_zero": _Function("non_zero", list, _NUMBERS),
    "selection.compress": _Function("compress", lambda axis: [axis], _NUMBERS),
    "selection.top_k": _Function("top_k", lambda axis, largest: [axis, largest], _NUMBERS),
    "detection.suppress": _Function("suppress", lambda centred: [centred], ("f4",)),
    "random.key": _Function("random_key", _random_key),
}


def c_function_for(call: Mapping[str, Any]) -> tuple[str, Sequence[int]]:
    """The name of the C function that serves a host call, and its attributes."""
    function, (node, operator, _) = _FUNCTIONS.get(call.get("function", "")), call["node"]
    if function and (attributes := function.attributes(**call["attributes"])) is not None:
        if not call["inputs"] or call["inputs"][0][1][1:] in function.dtypes:
            return function.name, attributes
        operator = f"{operator} on {np.dtype(call['inputs'][0][1])}"
    raise UnsupportedError(
        f'node "{node}" ({operator}) needs Python to run, so this model cannot be exported'
    )
