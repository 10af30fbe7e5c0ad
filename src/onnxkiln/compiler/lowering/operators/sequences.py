"""Sequences and optional values. Those that are known while preparing leave nothing to run."""

import onnx_ir as ir

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.containers import Container, absent, is_container, packed
from onnxkiln.compiler.lowering.driver import Subgraph
from onnxkiln.compiler.lowering.operators.shapes import split_into
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import TensorList, element_type, wide_type
from onnxkiln.compiler.tensor.control import branch
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.maths import scalar
from onnxkiln.compiler.tensor.movement import concat, squeeze, unsqueeze
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size, sizes
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim


def _items(sequence: Tensor) -> list[Tensor]:
    if isinstance(sequence, Container):
        raise UnsupportedError("the length of the sequence must be known while preparing")
    if not isinstance(sequence, TensorList):
        raise ModelError("the input must be a sequence")
    return list(sequence.items)


def _length(sequence: Tensor) -> Dim:
    return sequence.shape[0] if isinstance(sequence, Container) else len(_items(sequence))


def _spliced(sequence: Tensor, start: Dim, stop: Dim, new: list[Tensor]) -> Tensor:
    if isinstance(sequence, TensorList) and isinstance(start, int) and isinstance(stop, int):
        return TensorList(sequence.dtype, [*sequence.items[:start], *new, *sequence.items[stop:]])
    return packed(sequence).spliced(start, stop, new)


def _known(number: Dim, what: str) -> int:
    if not isinstance(number, int):
        raise UnsupportedError(f"{what} must be known while preparing")
    return number


def _position(position: Tensor, length: Dim, last: Dim) -> Dim:
    """`position` counted from the front, where it may be at most `last`."""
    given = size(position)
    fits = dims.is_less(given, last + 1) * dims.is_less(-length - 1, given)
    guards().require(fits, "position {} lies outside a sequence of {} tensors", given, length)
    return given + dims.choose(-given, length, 0)


@lowers("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Tensor:
    return TensorList(wide_type(element_type(dtype)), [])


@lowers("SequenceConstruct")
def sequence_construct(first: Tensor, *others: Tensor) -> Tensor:
    return TensorList(first.dtype, [first, *others])


@lowers("SequenceLength")
def sequence_length(sequence: Tensor) -> Tensor:
    return scalar(_length(sequence))


@lowers("SequenceAt")
def sequence_at(sequence: Tensor, position: Tensor) -> list[Tensor]:
    wanted = _position(position, _length(sequence), _length(sequence) - 1)
    if isinstance(sequence, Container):
        return [sequence.item(wanted)]
    items = _items(sequence)

    def among(start: int, stop: int) -> list[Tensor]:
        if stop - start <= 1:
            return items[start:stop]
        middle = (start + stop) // 2
        return branch(middle - wanted, lambda: among(start, middle), lambda: among(middle, stop))

    return among(0, len(items))


@lowers("SequenceInsert")
def sequence_insert(sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    length = _length(sequence)
    place = length if position is None else _position(position, length, length)
    return _spliced(sequence, place, place, [x])


@lowers("SequenceErase")
def sequence_erase(sequence: Tensor, position: Tensor | None = None) -> Tensor:
    length = _length(sequence)
    place = _position(constant(-1) if position is None else position, length, length - 1)
    return _spliced(sequence, place, place + 1, [])


@lowers("SequenceMap")
def sequence_map(sequence: Tensor, *others: Tensor, body: Subgraph) -> list[Tensor]:
    count = len(_items(sequence))
    columns = [_items(x) if is_container(x) else [x] * count for x in (sequence, *others)]
    if any(len(column) != count for column in columns):
        raise ModelError("the sequences must be of one length")
    if not count:
        raise UnsupportedError("the types of its results are not known for an empty sequence")
    results = zip(*(body(*row) for row in zip(*columns, strict=True)), strict=True)
    return [TensorList(items[0].dtype, items) for items in results]


@lowers("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if split is not None and split.rank:
        return TensorList(x.dtype, split_into(x, axis, sizes(split)))
    length, most = x.shape[axis], 1 if split is None else size(split)
    guards().ordered(1, most, "a part cannot have the size {1}")
    count = _known(dims.ceil_divide(length, most), "the number of parts")
    parts = split_into(x, axis, [dims.minimum(length - n * most, most) for n in range(count)])
    if split is None and not keepdims:
        parts = [squeeze(part, axis) for part in parts]
    return TensorList(x.dtype, parts)


@lowers("ConcatFromSequence")
def concat_from_sequence(sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    parts = _items(sequence)
    if not parts:
        raise ModelError("an empty sequence cannot be joined")
    if new_axis:
        parts = [unsqueeze(part, normalize_axis(axis, part.rank + 1)) for part in parts]
    return concat(parts, normalize_axis(axis, parts[0].rank))


@lowers("Optional", since=15)
def optional(x: Tensor | None = None, *, type: ir.TypeAndShape | None = None) -> Tensor:
    if x is not None:
        return packed(x)
    if type is None:
        raise ModelError("it needs an input or a type")
    return absent(type.type)


@lowers("OptionalHasElement")
def optional_has_element(x: Tensor | None = None) -> Tensor:
    return x.present if isinstance(x, Container) else constant(x is not None)


@lowers("OptionalGetElement")
def optional_get_element(x: Tensor) -> Tensor:
    if not isinstance(x, Container):
        return x
    guards().require(size(x.present) if x.many else x.shape[0], "the optional value is empty")
    return x.content if x.content is not None else x if x.many else x.item(0)
