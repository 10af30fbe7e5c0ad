"""Turn GatherND into a Gather of rows by one int32 index.

GatherND takes only int64 indices, and JSEP's shader for it is wrong on data of rank 5. In a run
that succeeds every index lies within its axis, so int32 holds it whatever its proved range.
"""

import functools
import math

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.analysis.ranges import Ranges
from onnxkiln.graph.intervals import INT32
from onnxkiln.graph.nodes import attribute, made_by, operand
from onnxkiln.graph.rewriting.rule import ALLOWANCE, Declined, Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.dims import Dim

_INT32, _FLOAT = int(ir.DataType.INT32), int(ir.DataType.FLOAT)


@rewrite("GatherND")
def flatten_gather_nd(node: ir.Node, site: Site) -> Outcome:
    """GatherND(data, [i, j]) -> Gather(rows of data, batch offset + i * width + j)."""
    data, indices = operand(node, 0), operand(node, 1)
    depth, batch_dims = site[indices].fixed_size(-1), attribute(node, "batch_dims", 0)
    if site[data].shape is None or not depth:
        return Declined("the rank of its data, or the length of one index, is not known")
    indexed = batch_dims + depth
    sizes = site[data].dims[:indexed]
    if math.prod(size for size in sizes if isinstance(size, int)) > INT32.high:
        return Declined("its data has more rows than int32 can count")

    narrow = _as_int32(site, indices)
    columns = [site.op("Gather", narrow, site.constant(at), axis=-1) for at in range(depth)]
    lengths = [_length(site, data, axis) for axis in range(indexed)]
    span = Ranges(site.facts)[indices]
    if span.low < 0:
        columns = [
            _from_the_end(site, *pair) for pair in zip(columns, lengths[batch_dims:], strict=True)
        ]
    batches = [_positions(site, indices, narrow, axis, sizes[axis]) for axis in range(batch_dims)]

    flat, *others = [*batches, *columns]
    for coordinate, length in zip(others, lengths[1:], strict=True):
        flat = site.op("Add", site.op("Mul", flat, length), coordinate)
    # An index beyond its axis must not reach another row, so it is sent beyond the last one.
    for axis, column in enumerate(columns, batch_dims):
        beyond, size = functools.partial(site.constant, INT32.high, np.int32), sizes[axis]
        if not (isinstance(size, int) and span.high < size):
            flat = site.op("Where", site.op("Less", column, lengths[axis]), flat, beyond())
        if span.low < 0 and not (isinstance(size, int) and -size <= span.low):
            flat = site.op("Where", _is_negative(site, column), beyond(), flat)
    counted = 4 * sum(size for size in sizes[:batch_dims] if isinstance(size, int))
    return Replacement(_gather_rows(site, data, indexed, flat), allowance=ALLOWANCE + counted)


def _as_int32(site: Site, indices: ir.Value) -> ir.Value:
    cast = made_by(indices, "Cast")
    return site.op("Cast", indices if cast is None else operand(cast, 0), to=_INT32)


def _length(site: Site, data: ir.Value, axis: int) -> ir.Value:
    if (size := site[data].fixed_size(axis)) is not None:
        return site.constant(size, np.int32)
    return site.op(
        "Cast", site.op("Gather", site.op("Shape", data), site.constant(axis)), to=_INT32
    )


def _from_the_end(site: Site, index: ir.Value, length: ir.Value) -> ir.Value:
    return site.op("Where", _is_negative(site, index), site.op("Add", index, length), index)


def _is_negative(site: Site, index: ir.Value) -> ir.Value:
    return site.op("Less", index, site.constant(0, np.int32))


def _positions(site: Site, indices: ir.Value, narrow: ir.Value, axis: int, size: Dim) -> ir.Value:
    """0, 1, 2, ... along one batch axis, in a shape that broadcasts against a column of indices."""
    rank = site[indices].rank
    if isinstance(size, int):
        return site.constant(np.arange(size).reshape(size, *[1] * (rank - 2 - axis)), np.int32)
    # Range(Shape) would run on the CPU. Counting ones along a strip of the indices does not.
    others = [each for each in range(rank) if each != axis]
    bounds = [site.constant(numbers) for numbers in ([0] * len(others), [1] * len(others), others)]
    strip = site.op("Slice", site.op("Cast", narrow, to=_FLOAT), *bounds)
    zeros = site.op("Mul", site.op("Cast", strip, to=_INT32), site.constant(0, np.int32))
    ones = site.op("Add", site.with_axes("Squeeze", zeros, [rank - 1]), site.constant(1, np.int32))
    return site.op("CumSum", ones, site.constant(axis), exclusive=1)


def _gather_rows(site: Site, data: ir.Value, indexed: int, flat: ir.Value) -> ir.Value:
    row = [site[data].fixed_size(axis) or 0 for axis in range(indexed, site[data].rank)]
    if indexed == 1:
        return site.op("Gather", data, flat)
    if all(row):  # No size is free or 0, either of which would leave -1 undecided.
        return site.op("Gather", site.op("Reshape", data, site.constant([-1, *row])), flat)
    rows = site.op("Flatten", data, axis=indexed)
    if len(row) == 1:
        return site.op("Gather", rows, flat)
    count = site.op("Gather", site.op("Shape", rows), site.constant([0]))
    kept = site.op("Gather", site.op("Shape", data), site.constant(range(indexed, site[data].rank)))
    literal = {"allowzero": 1} if site.opset >= 14 else {}
    rows = site.op("Reshape", rows, site.op("Concat", count, kept, axis=0), **literal)
    return site.op("Gather", rows, flat)
