"""Operators that read or change shapes."""

import functools
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.compiler.lowering.axes import mark_axes, resolve_axis, with_axes, without_axes
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import movement
from onnxkiln.compiler.tensor.control import RanksDiffer
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.maths import from_sizes, scalar
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import lengths, sizes
from onnxkiln.graph.operators import Kind, operator
from onnxkiln.graph.operators.shape_rules import (
    broadcast_shapes,
    copy_zero,
    normalize_axis,
    reshaped,
)
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError


@lowers("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@lowers("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(x.shape[start:end])


@lowers("Size")
def size(x: Tensor) -> Tensor:
    return scalar(x.size)


@lowers("Reshape", since=5)
def reshape(x: Tensor, target: Tensor, *, allowzero: int = 0, node: ir.Node) -> Tensor:
    wanted = sizes(target)
    wanted = wanted if allowzero else _with_zeros_copied(x.shape, wanted, node)
    return movement.reshape(x, reshaped(guards(), x.shape, wanted))


def _with_zeros_copied(shape: Shape, wanted: Shape, node: ir.Node) -> Shape:
    """Where a size that follows from the data's own sizes may be 0, its exact formula is a choice.

    No kernel can see through that. So a guard takes its place if the copy could only give an error,
    or an empty tensor with two axes of 0, and wherever a layer comes after it.
    """
    own, total = dims.symbols(*shape), dims.product(shape)
    result = []
    for size, original in zip(wanted, itertools.chain(shape, itertools.repeat(0)), strict=False):
        exact = copy_zero(size, original)
        if exact not in (size, original) and dims.at_most(0, size):
            futile = -1 not in wanted and dims.long_divide(total, size)[1] == 0
            related = not own.isdisjoint(dims.symbols(size, guards().simplest(size)))
            if futile or (related and _feeds_a_layer(node)):
                message = "a computed target size is 0, which would copy the size {}"
                holds = dims.is_less(0, size) + dims.is_equal(original, 0)
                guards().require(holds, message, original)
                exact = size
        result.append(exact)
    return tuple(result)


def _feeds_a_layer(node: ir.Node) -> bool:
    """Whether anything comes of the node's result but moves, sums and elementwise work."""
    waiting, seen = [node], {node}
    while waiting:
        op = operator(waiting.pop())
        if op.kind is Kind.OTHER and not op.elementwise:
            return True
        readers = {reader for value in op.node.outputs for reader in value.consumers()} - seen
        seen |= readers
        waiting += readers
    return False


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return movement.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@lowers("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return movement.transpose(x, list(reversed(range(x.rank)) if perm is None else perm))


@lowers("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    added = sizes(axes)
    return movement.reshape(x, with_axes(x.shape, mark_axes(added, x.rank + len(added))))


@lowers("Squeeze")
def squeeze(x: Tensor, named: Tensor | None = None) -> Tensor:
    if named is None or not (axes := sizes(named)):
        return _squeeze_all(x, 0)[0]
    axes = tuple(dict.fromkeys(resolve_axis(axis, x.rank) for axis in axes))
    marks = mark_axes(axes, x.rank)
    for length, mark in zip(x.shape, marks, strict=True):
        guards().equal(dims.choose(mark, length, 1), 1, "an axis of size {} cannot be squeezed")
    return movement.reshape(x, without_axes(x.shape, marks, len(axes)))


def _squeeze_all(x: Tensor, first: int) -> list[Tensor]:
    """Drop each axis of size 1 from `first` on. A size that may or may not be 1 forks the graph."""
    for axis in range(first, x.rank):
        single = dims.is_equal(guards().simplest(x.shape[axis]), 1)
        if single == 0:
            continue

        def drop(axis: int = axis) -> list[Tensor]:
            return _squeeze_all(movement.squeeze(x, axis), axis)

        if single == 1:
            return drop()
        raise RanksDiffer(single, (drop, functools.partial(_squeeze_all, x, axis + 1)))
    return [x]


@lowers("Expand")
def expand(x: Tensor, target: Tensor) -> Tensor:
    return movement.expand(x, broadcast_shapes(guards(), x.shape, lengths(target)))


@lowers("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = lengths(repeats)
    if len(counts) != x.rank:
        raise ShapeError(f"{len(counts)} repeats do not fit a tensor of rank {x.rank}")
    for axis, count in enumerate(counts):
        x = x if count == 1 else _repeated(x, axis, count)
    return x


def _repeated(x: Tensor, axis: int, count: Dim) -> Tensor:
    length = x.shape[axis]
    return movement.remap(
        x, axis, length * count, lambda at: at - length * dims.floor_divide(at, length)
    )


@lowers("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return movement.concat(parts, normalize_axis(axis, parts[0].rank))


@lowers("Split", since=2)
def split(
    x: Tensor,
    counts: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    given = [] if counts is None else list(sizes(counts))
    if not given and num_outputs:
        length = x.shape[axis]
        most = dims.ceil_divide(length, num_outputs)
        given = [dims.clamp(length - part * most, 0, most) for part in range(num_outputs - 1)]
        given.append(length - sum(given))
    given = given or [x.shape[axis] // outputs] * outputs
    if len(given) != outputs:
        raise ShapeError(f"{len(given)} sizes do not fit {outputs} outputs")
    return split_into(x, axis, given)


def split_into(x: Tensor, axis: int, counts: Sequence[Dim]) -> list[Tensor]:
    for count in counts:
        guards().ordered(0, count, "a part cannot have the size {1}")
    counts = [dims.maximum(count, 0) for count in counts]
    *starts, total = itertools.accumulate(counts, initial=0)
    message = "parts with sizes that add up to {} do not fill an axis of size {}"
    guards().require(dims.is_equal(total, x.shape[axis]), message, total, x.shape[axis])
    return [movement.take(x, axis, *part) for part in zip(starts, counts, strict=True)]
