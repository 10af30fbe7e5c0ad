"""Stores tied embeddings once: a table that a product also has as its weights is read from those.

The two are matched by their contents, since exporters copy, reshape and transpose them freely.
"""

from collections.abc import Callable, Sequence

import numpy as np

from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, Expr
from onnxkiln.compiler.tensor.movement import checked_index, static
from onnxkiln.compiler.tensor.operations import Embedding
from onnxkiln.sizes.dims import Dim

# Smaller tables are not worth reading by columns.
_FEWEST_ELEMENTS = 1 << 16


def embedding(rows: Tensor, indices: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """`rows`, looked up in a matrix that is made from `parts`, shaped as a product takes them."""
    if rows.dtype != FLOAT32 or indices.fixed or not all(part.fixed for part in parts):
        return rows
    if static([parts[0].size])[0] < _FEWEST_ELEMENTS:
        return rows
    found = Embedding(rows, checked_index(indices, parts[0].shape[0]), parts)
    scope.current().embeddings.append(found)
    return found


def tie(
    parts: Sequence[Tensor], weight: Callable[[Dim, Dim], Expr], transposed: bool = False
) -> None:
    """Have any table that is made from the same `parts` read `weight(column, depth)` instead."""
    shapes = [part.shape[::-1] if transposed else part.shape for part in parts]
    for table in scope.current().embeddings:
        if table.tied is None and [part.shape for part in table.parts] == shapes:
            ours = (value(part).T if transposed else value(part) for part in parts)
            if all(map(np.array_equal, map(value, table.parts), ours)):
                table.tied = weight
                scope.current().report("tied embeddings stored once")
