"""Stores tied embeddings once: a table that a product also has as its weights is read from those.

The two are matched by their contents, since exporters copy, reshape and transpose them freely.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, Expr
from onnxkiln.compiler.tensor.movement import checked_index, static
from onnxkiln.compiler.tensor.operations import Embedding
from onnxkiln.sizes.dims import Dim

# Smaller tables are not worth reading by columns.
_FEWEST_ELEMENTS = 1 << 16


def predicts_tokens(model: ir.Model) -> bool:
    """Whether some product has weights of the shape of an embedding table."""
    tables, weights = set(), set()
    for node in model.graph.all_nodes():
        if node.op_type == "Gather":
            tables.add(_matrix_sizes(node.inputs[0]))
        elif node.op_type in ("MatMul", "Gemm"):
            weights.add(_matrix_sizes(node.inputs[1]))
    return any(sizes and math.prod(sizes) >= _FEWEST_ELEMENTS for sizes in tables & weights)


def _matrix_sizes(matrix: ir.Value | None) -> tuple[int, ...]:
    """The sizes of a weight, in ascending order, behind any nodes that transpose or convert it."""
    while matrix and (node := matrix.producer()) and len(node.inputs) == 1:
        matrix = node.inputs[0]
    weight = matrix.const_value if matrix else None
    return () if weight is None else tuple(sorted(weight.shape.numpy()))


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
