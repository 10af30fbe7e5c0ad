"""Sequences and optional values at the edges of a run: a list of arrays, an array, or None.

A plan takes and gives each as three tensors: the elements of all its arrays in a row, a table with
each array's size, rank and shape, and whether there is a value at all.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array, DType

HIGHEST_RANK = 8
COLUMNS = 2 + HIGHEST_RANK


def container_parts(name: str) -> tuple[str, str, str]:
    return f"{name}[elements]", f"{name}[shapes]", f"{name}[present]"


def pack(name: str, given: Any, dtype: DType, many: bool, optional: bool) -> dict[str, Array]:
    if (given is None and not optional) or (given is not None and many != isinstance(given, list)):
        wanted = "a list of arrays" if many else "an array or None"
        raise InputError(f'input "{name}" must be {wanted}, not {type(given).__name__}')
    items = [] if given is None else given if many else [given]
    table = np.zeros((len(items), COLUMNS), np.int64)
    for row, item in zip(table, items, strict=True):
        if not isinstance(item, np.ndarray | np.generic) or item.dtype != dtype:
            found = getattr(item, "dtype", type(item).__name__)
            raise InputError(f'input "{name}" holds {found}, but the model takes arrays of {dtype}')
        if item.ndim > HIGHEST_RANK:
            raise InputError(f'input "{name}" holds {item.ndim} axes; the limit is {HIGHEST_RANK}')
        row[: 2 + item.ndim] = item.size, item.ndim, *item.shape
    elements = np.concatenate([np.empty(0, dtype), *items], axis=None)
    return dict(
        zip(container_parts(name), (elements, table, np.array(given is not None)), strict=True)
    )


def unpack(name: str, outputs: Mapping[str, Array], many: bool) -> Any:
    elements, table, present = (outputs[part] for part in container_parts(name))
    pieces = np.split(elements, np.cumsum(table[:, 0]))
    items = [x.reshape(row[2 : 2 + row[1]]) for x, row in zip(pieces, table, strict=False)]
    return None if not present else items if many else items[0]
