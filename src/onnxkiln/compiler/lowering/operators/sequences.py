"""Sequences whose length is known while preparing. They leave nothing to run."""

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators.shapes import split_into
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import TensorList, element_type, wide_type
from onnxkiln.compiler.tensor.control import branch
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import INT64
from onnxkiln.compiler.tensor.movement import concat, squeeze, unsqueeze
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size, sizes
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim


def _items(sequence: Tensor) -> list[Tensor]:
    if not isinstance(sequence, TensorList):
        raise ModelError("the input must be a sequence")
    return list(sequence.items)


def _known(number: Dim, what: str) -> int:
    if not isinstance(number, int):
        raise UnsupportedError(f"{what} must be known while preparing")
    return number


def _position(position: Tensor, length: int, last: int) -> Dim:
    """`position` counted from the front, where it may be at most `last`."""
    given = size(position)
    fits = dims.is_less(given, last + 1) * dims.is_less(-length - 1, given)
    guards().require(fits, f"position {{}} lies outside a sequence of {length} tensors", given)
    return given + dims.choose(-given, length, 0)


@lowers("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Tensor:
    return TensorList(wide_type(element_type(dtype)), [])


@lowers("SequenceConstruct")
def sequence_construct(first: Tensor, *others: Tensor) -> Tensor:
    return TensorList(first.dtype, [first, *others])


@lowers("SequenceLength")
def sequence_length(sequence: Tensor) -> Tensor:
    return constant(len(_items(sequence)), INT64)


@lowers("SequenceAt")
def sequence_at(sequence: Tensor, position: Tensor) -> list[Tensor]:
    items = _items(sequence)
    wanted = _position(position, len(items), len(items) - 1)

    def among(start: int, stop: int) -> list[Tensor]:
        if stop - start <= 1:
            return items[start:stop]
        middle = (start + stop) // 2
        return branch(middle - wanted, lambda: among(start, middle), lambda: among(middle, stop))

    return among(0, len(items))


@lowers("SequenceInsert")
def sequence_insert(sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    items = _items(sequence)
    place = len(items) if position is None else _position(position, len(items), len(items))
    items.insert(_known(place, "the position"), x)
    return TensorList(sequence.dtype, items)


@lowers("SequenceErase")
def sequence_erase(sequence: Tensor, position: Tensor | None = None) -> Tensor:
    items = _items(sequence)
    place = _position(constant(-1) if position is None else position, len(items), len(items) - 1)
    del items[_known(place, "the position")]
    return TensorList(sequence.dtype, items)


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


# No value here has an optional type, so these two only ever meet a plain tensor or nothing.
@lowers("OptionalHasElement")
def optional_has_element(x: Tensor | None = None) -> Tensor:
    return constant(x is not None)


@lowers("OptionalGetElement")
def optional_get_element(x: Tensor) -> Tensor:
    return x
