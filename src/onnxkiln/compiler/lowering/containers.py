"""Sequences and optional values, where only the run knows how many tensors they hold.

Such a container is three tensors, as `engine.containers` describes. It passes through a branch,
and in and out of a model, as those three.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.lowering.narrow import WIDE
from onnxkiln.compiler.lowering.types import SUPPORTED, TensorList, wide_type, widened
from onnxkiln.compiler.tensor import control
from onnxkiln.compiler.tensor.control import Arm, RanksDiffer
from onnxkiln.compiler.tensor.core import Input, Tensor, constant
from onnxkiln.compiler.tensor.expr import BOOL, INT64, Op
from onnxkiln.compiler.tensor.maths import cast, from_sizes, reduce
from onnxkiln.compiler.tensor.movement import concat, reshape, take
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import lengths, size
from onnxkiln.engine.containers import COLUMNS, HIGHEST_RANK, container_parts
from onnxkiln.engine.plan import LARGEST_SIZE
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

# The shape that a container's tensors are taken to have, where None is any size.
ItemShape = Sequence[Dim | None] | None


class Container(Tensor):
    """A sequence or, if it is not `many`, an optional tensor."""

    def __init__(self, parts: Sequence[Tensor], many: bool, item_shape: ItemShape) -> None:
        self.elements, self.table, self.present = self.parts = parts
        super().__init__(self.elements.dtype, self.table.shape[:1])
        self.many, self.item_shape = many, item_shape
        self.content: Tensor | None = None  # What it was packed from.

    def item(self, position: Dim) -> Tensor:
        if self.item_shape is None:
            raise UnsupportedError("the model does not declare the rank of the tensors in it")
        count, rank, *given = lengths(take(self.table, 0, position, 1))
        guards().equal(rank, len(self.item_shape), "a tensor in it has rank {}, not {}")
        shape = [
            found if known is None else guards().equal(found, known)
            for found, known in zip(given, self.item_shape, strict=False)
        ]
        first = self._start(position)
        guards().equal(count, dims.product(shape))
        return reshape(take(self.elements, 0, first, dims.product(shape)), shape)

    def spliced(self, start: Dim, stop: Dim, items: Sequence[Tensor]) -> Container:
        """With `items` in place of the tensors from `start` up to `stop`."""
        new = packed(TensorList(self.dtype, items))
        elements = _spliced(self.elements, self._start(start), self._start(stop), new.elements)
        parts = elements, _spliced(self.table, start, stop, new.table), self.present
        return Container(parts, True, _common(self.item_shape, new.item_shape))

    def _start(self, position: Dim) -> Dim:
        counts = take(take(self.table, 0, 0, position), 1, 0, 1)
        return dims.clamp(size(reduce(Op.ADD, counts, [0])), 0, self.elements.size)


def _spliced(x: Tensor, start: Dim, stop: Dim, new: Tensor) -> Tensor:
    return concat([take(x, 0, 0, start), new, take(x, 0, stop, x.shape[0] - stop)], 0)


def is_container(x: Tensor | None) -> bool:
    return isinstance(x, Container | TensorList)


def is_container_type(kind: ir.TypeProtocol | None) -> bool:
    return isinstance(kind, ir.SequenceType | ir.OptionalType)


def packed(x: Tensor, present: bool = True) -> Container:
    """A sequence as it is, and a tensor as the optional value that holds it."""
    if isinstance(x, Container):
        return x
    items = x.items if isinstance(x, TensorList) else [x]
    if any(item.rank > HIGHEST_RANK for item in items):
        raise UnsupportedError(f"a tensor in a container has more than {HIGHEST_RANK} axes")
    rows = [from_sizes([i.size, i.rank, *i.shape, *[0] * (HIGHEST_RANK - i.rank)]) for i in items]
    elements = concat([constant([], x.dtype), *(reshape(item, [item.size]) for item in items)], 0)
    table = reshape(concat([constant([], INT64), *rows], 0), [len(rows), COLUMNS])
    fixed = [[n if isinstance(n, int) else None for n in item.shape] for item in items]
    shape = functools.reduce(_common, fixed, None)
    result = Container([elements, table, constant(present)], isinstance(x, TensorList), shape)
    result.content = x
    return result


def _common(a: ItemShape, b: ItemShape) -> ItemShape:
    if a is None or b is None:
        return b if a is None else a
    if len(a) != len(b):  # Reading a tensor of the other rank is then an error of the run.
        return [None] * len(a)
    return [x if x == y else None for x, y in zip(a, b, strict=True)]


def declared(kind: ir.TypeProtocol | None) -> tuple[DType, bool]:
    """The type of a container's elements, and whether it is or holds a sequence."""
    inner = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
    many = isinstance(inner, ir.SequenceType)
    item = inner.elem_type if isinstance(inner, ir.SequenceType) else inner
    dtype = item.dtype.numpy() if isinstance(item, ir.TensorType) and item.dtype else None
    if dtype is None or dtype not in SUPPORTED or dtype in WIDE:
        raise UnsupportedError(f"the native engine has no values of type {kind}")
    return dtype, many


def absent(kind: ir.TypeProtocol | None) -> Container:
    dtype, many = declared(kind)
    empty = packed(TensorList(wide_type(dtype), []), present=False)
    return Container(empty.parts, many, None)


def container_input(value: ir.Value) -> tuple[Container, list[Input]]:
    dtype, many = declared(value.type)
    names = container_parts(str(value.name))
    elements, *rest = inputs = [
        Input(names[0], dtype, (dims.symbol("elements", high=LARGEST_SIZE),), None),
        Input(names[1], INT64, (dims.symbol("tensors"), COLUMNS), None),
        Input(names[2], BOOL, (), None),
    ]
    stated = (
        None if value.shape is None else [n if isinstance(n, int) else None for n in value.shape]
    )
    return Container([widened(elements), *rest], many, stated), inputs


def output_parts(value: ir.Value, container: Container) -> dict[str, Tensor]:
    dtype = container.dtype if value.type is None else declared(value.type)[0]
    parts = cast(container.elements, dtype), container.table, container.present
    return dict(zip(container_parts(str(value.name)), parts, strict=True))


def branch(test: Dim, yes: Arm, no: Arm) -> list[Tensor]:
    """`control.branch`, for results that may be containers."""
    if dims.at_most(1, test) or dims.at_most(test, 0):
        return control.branch(test, yes, no)
    given: list[list[Tensor]] = []

    def in_parts(arm: Arm) -> list[Tensor]:
        given.append([packed(x) if is_container(x) else x for x in arm()])
        return [part for x in given[-1] for part in (x.parts if isinstance(x, Container) else [x])]

    try:
        parts = iter(control.branch(test, lambda: in_parts(yes), lambda: in_parts(no)))
    except RanksDiffer:
        raise RanksDiffer(test, (yes, no)) from None

    def joined(first: Tensor, last: Tensor) -> Tensor:
        if isinstance(first, Container) and isinstance(last, Container):
            shape = _common(first.item_shape, last.item_shape)
            return Container([next(parts) for _ in last.parts], last.many, shape)
        if isinstance(first, Container) or isinstance(last, Container):
            raise ModelError("only one of the branches gives a sequence or an optional value")
        return next(parts)

    return list(map(joined, given[0], given[-1]))
