"""Turns Arrow columns into a tensor for each row, and the rows' outputs into Arrow columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from onnxkiln.base.errors import InputError, UnsupportedError
from onnxkiln.base.specs import Array, DType, TensorSpec
from onnxkiln.runtime.columns import changed_by_cast

Cell = Array | InputError


def check_column(column_type: pa.DataType, spec: TensorSpec) -> None:
    """Refuse a column in which no row could be right."""
    leaf = _leaf_type(column_type)
    if spec.dtype.hasobject:
        fits = leaf in (pa.string(), pa.large_string(), pa.string_view())
    else:
        kinds = (
            pa.types.is_integer,
            pa.types.is_floating,
            pa.types.is_boolean,
            pa.types.is_decimal,
        )
        fits = any(is_kind(leaf) for is_kind in kinds)
    if not (fits or pa.types.is_null(leaf)):
        wanted = "strings" if spec.dtype.hasobject else spec.dtype
        raise InputError(f'column "{spec.name}" is {column_type}, but the model takes {wanted}')


def depth_of(column_type: pa.DataType) -> int:
    """The rank of what one row holds."""
    if isinstance(column_type, pa.BaseExtensionType):
        return len(getattr(column_type, "shape", ()))
    return 1 + depth_of(column_type.value_type) if _is_list(column_type) else 0


def read_cells(column: pa.ChunkedArray, spec: TensorSpec, *, batched: bool) -> list[Cell]:
    """Each row's tensor, or why it has none. With `batched`, it gets a first axis of 1."""
    cells: list[Cell] = []
    for chunk in column.chunks:
        for cell in _arrays(chunk):
            try:
                cells.append(_shaped(_converted(cell, spec.dtype), spec, batched=batched))
            except InputError as error:
                cells.append(InputError(f'column "{spec.name}" {error}'))
    return cells


def write_cells(cells: Sequence[Array | None], dtype: DType, rank: int) -> pa.Array:
    """A column of lists nested `rank` deep, with null for None."""
    present = [cell for cell in cells if cell is not None]
    flat = np.concatenate([np.empty(0, dtype), *(cell.ravel() for cell in present)])
    column = pa.array(flat, _arrow_type(dtype))
    if rank == 0:
        places = np.cumsum([cell is not None for cell in cells], dtype=np.int64) - 1
        return column.take(pa.array(places, mask=_absent(cells)))
    for axis in range(rank - 1, 0, -1):
        counts = [math.prod(cell.shape[:axis]) for cell in present]
        lengths = np.repeat([cell.shape[axis] for cell in present], counts)
        column = pa.LargeListArray.from_arrays(_offsets(lengths), column)
    lengths = np.array([0 if cell is None else len(cell) for cell in cells])
    return pa.LargeListArray.from_arrays(_offsets(lengths), column, mask=pa.array(_absent(cells)))


def write_maps(cells: Sequence[Any], keys: Sequence[object]) -> pa.Array:
    """A column of maps from lists of one map each, with null for None."""
    kind = pa.map_(pa.string() if isinstance(keys[0], str) else pa.int64(), pa.float32())
    return pa.array([cell and list(cell[0].items()) for cell in cells], kind)


def to_table(batch: object) -> pa.Table:
    """Any of the batch formats of Ray Data."""
    if isinstance(batch, pa.Table):
        return batch
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()


def _arrays(chunk: pa.Array) -> list[Cell]:
    """Views of one flat array where that is possible, as it is for all regular rows."""
    if isinstance(chunk, pa.FixedShapeTensorArray):
        shape, order = chunk.type.shape, chunk.type.permutation or range(len(chunk.type.shape))
        return [
            cell if isinstance(cell, InputError) else cell.reshape(shape).transpose(order)
            for cell in _arrays(chunk.storage)
        ]
    if isinstance(chunk, pa.ExtensionArray):  # One of Ray's own tensor types.
        return [np.asarray(cell) for cell in chunk.to_numpy(zero_copy_only=False)]
    if pa.types.is_dictionary(chunk.type):
        chunk = chunk.dictionary_decode()

    levels = []  # For each depth, where each list starts and ends, and which lists are null.
    while _is_list(chunk.type):
        lengths = chunk.value_lengths().fill_null(0).to_numpy()
        levels.append((_offsets(lengths), _nulls(chunk)))
        chunk = chunk.flatten()
    values, nulls = _values(chunk), _nulls(chunk)

    def row(index: int) -> Cell:
        start, stop = index, index + 1
        shape: list[int] = []
        for offsets, null_lists in levels:
            if null_lists is not None and null_lists[start:stop].any():
                return InputError("holds a null" if shape else "is null")
            length = offsets[start + 1] - offsets[start] if stop > start else 0
            if stop - start > 1 and (np.diff(offsets[start : stop + 1]) != length).any():
                return InputError("holds lists of different lengths")
            shape.append(length)
            start, stop = offsets[start], offsets[stop]
        if nulls is not None and nulls[start:stop].any():
            return InputError("holds a null" if shape else "is null")
        return values[start:stop].reshape(shape)

    return [row(index) for index in range(len(levels[0][0]) - 1 if levels else len(values))]


def _values(leaf: pa.Array) -> Array:
    if pa.types.is_null(leaf.type):
        return np.zeros(len(leaf))
    if pa.types.is_decimal(leaf.type):
        leaf = leaf.cast(pa.float64())
    if leaf.null_count and pa.types.is_integer(leaf.type):
        leaf = leaf.fill_null(0)  # Or NumPy would get floats, and large integers would change.
    if leaf.null_count and pa.types.is_boolean(leaf.type):
        leaf = leaf.fill_null(False)
    values: Array = leaf.to_numpy(zero_copy_only=False)
    return values


def _converted(cell: Cell, dtype: DType) -> Array:
    """Floats may be rounded. No other value may change."""
    if isinstance(cell, InputError):
        raise cell
    if cell.dtype == dtype:
        return cell
    converted, changed = changed_by_cast(cell, dtype)
    if changed.any():
        raise InputError(f"holds {cell[changed].flat[0]}, which {dtype} cannot")
    return converted


def _shaped(cell: Array, spec: TensorSpec, *, batched: bool) -> Array:
    """A flat list, or one number, takes the input's shape if that is fixed and as large."""
    if spec.shape is not None and cell.ndim <= 1:
        sizes = [size for size in spec.shape[batched:] if isinstance(size, int)]
        if len(sizes) == len(spec.shape) - batched and cell.size == math.prod(sizes):
            cell = cell.reshape(sizes)
    return cell[None] if batched else cell


def _leaf_type(column_type: pa.DataType) -> pa.DataType:
    while True:
        if isinstance(column_type, pa.BaseExtensionType):
            column_type = column_type.storage_type
            if pa.types.is_struct(column_type):  # A tensor whose shape varies.
                column_type = column_type.field("data").type
        elif _is_list(column_type) or pa.types.is_dictionary(column_type):
            column_type = column_type.value_type
        else:
            return column_type


def _is_list(column_type: pa.DataType) -> bool:
    kinds = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(column_type, kinds) and not pa.types.is_map(column_type)


def _arrow_type(dtype: DType) -> pa.DataType:
    try:
        return pa.string() if dtype.hasobject else pa.from_numpy_dtype(dtype)
    except pa.ArrowNotImplementedError:
        raise UnsupportedError(f"Arrow has no type for outputs of {dtype}") from None


def _nulls(array: pa.Array) -> Array | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def _absent(cells: Sequence[Array | None]) -> Array:
    return np.array([cell is None for cell in cells], bool)


def _offsets(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
