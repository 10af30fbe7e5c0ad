"""Recognises a product with a constant matrix that only picks columns and flips their signs.

Some exporters write the half turn of a rotary embedding that way. As an index map it costs no
multiplications, and fuses with the elementwise work around it. The terms that it leaves out still
count where they are 0 times a NaN or an infinity.
"""

import itertools
import math

import numpy as np

from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Computed, Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import INT32, INT64, Op
from onnxkiln.compiler.tensor.maths import cast, reduce, where
from onnxkiln.compiler.tensor.movement import concat, replaced, static, take

# A head is no wider than this, and looking at larger weights would slow preparing down.
_LARGEST_SIDE = 512
# This many runs of neighbouring columns are read as slices. More are gathered.
_MOST_RUNS = 4


def signed_selection(x: Tensor, matrix: Tensor) -> Tensor | None:
    """`x @ matrix`, if each column of the matrix has one +1 or -1 among zeros."""
    if not matrix.fixed or x.dtype.kind != "f" or matrix.dtype != x.dtype:
        return None
    *batch, depth, width = static(matrix.shape)
    if set(batch) - {1} or matrix.rank > x.rank or not 1 < depth <= _LARGEST_SIDE >= width > 0:
        return None
    array = value(matrix).reshape(depth, width)
    if np.count_nonzero(array) != width:
        return None
    rows = np.abs(array).argmax(0)
    signs = array[rows, np.arange(width)]
    if not (np.abs(signs) == 1).all():
        return None
    scope.current().report("signed permutation as an index map")

    last = x.rank - 1
    edges = [0, *map(int, np.flatnonzero(np.diff(rows) != 1) + 1), width]
    if len(edges) - 1 <= _MOST_RUNS:
        runs = itertools.pairwise(edges)
        picked = concat([take(x, last, int(rows[start]), end - start) for start, end in runs], last)
    else:
        places = constant(rows, INT64)
        picked = Computed(
            x.dtype,
            replaced(x.shape, last, width),
            lambda at: x.at(replaced(at, last, places.at(at[last:]).lookup)),
            [x, places],
            x.order,
        )
    others = reduce(Op.ADD, _is_not_finite(x), [last]) - _is_not_finite(picked)
    return where(others > 0, math.nan, picked * constant(signs))


def _is_not_finite(x: Tensor) -> Tensor:
    return cast(~(abs(x) < math.inf), INT32)
