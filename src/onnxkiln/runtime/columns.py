"""Turns the columns of a table into a model's inputs.

Columns go to the inputs of the same name or, in order, to a model's only input. Floats may be
rounded to the input's type, and no other value changes. pandas, Polars and Arrow each convert
their own columns to NumPy, so none of them is imported.
"""

import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import Array, DType, TensorSpec

Columns = Mapping[str, Any]
# Reads a cell of text for an input of this dtype. None is a missing value. Raises ValueError.
Parse = Callable[[str, DType], object]


class BadCell(InputError):
    def __init__(self, row: int, cause: str, column: str = "") -> None:
        super().__init__(f'column "{column}" {cause} in row {row}, counting from 0')
        self.row, self.cause, self.column = row, cause, column

    def __reduce__(self) -> tuple[Any, ...]:
        return BadCell, (self.row, self.cause, self.column)


class Table(Protocol):
    """A pandas, Polars or Arrow table."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def columns(self) -> Any: ...


def inputs_if_table(given: Any, specs: Collection[TensorSpec]) -> Mapping[str, Any]:
    """Anything but a table is returned as it is, for the signature to check."""
    if not (hasattr(given, "shape") and hasattr(given, "columns")):
        return cast(Mapping[str, Any], given)
    names = list(given.column_names if hasattr(type(given), "column_names") else given.columns)
    refuse_repeats([str(name) for name in names])
    columns = {str(name): given[name] for name in names}
    return inputs_from(columns, assign(columns, specs))


def refuse_repeats(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise InputError(f'the table has two columns named "{max(names, key=names.count)}"')


def assign(columns: Columns, specs: Collection[TensorSpec]) -> dict[TensorSpec, list[str]]:
    """The columns that feed each input."""
    alike: dict[str, list[str]] = {}
    for name in columns:
        alike.setdefault(_loosely(name), []).append(name)
    taken = {spec.name for spec in specs if spec.name in columns}
    found = {}
    for spec in specs:
        others = [name for name in alike.get(_loosely(spec.name), ()) if name not in taken]
        if spec.name in columns or len(others) == 1:
            found[spec] = [spec.name] if spec.name in columns else others
    required = [spec for spec in specs if not spec.optional]
    if len(required) == 1 and columns:
        [only], width = required, _width(required[0])
        named = found.get(only)
        if named and (width in (None, 1) or _is_nested(_values(columns[named[0]]))):
            return found
        is_list = len(columns) == 1 and _is_nested(_values(*columns.values()))
        if width not in (None, len(columns)) and not is_list:
            raise InputError(
                f'input "{only.name}" takes {width} columns in order, but the table has '
                f"{len(columns)}: {listed(columns)}"
            )
        return {only: list(columns)}
    if missing := [spec.name for spec in required if spec not in found]:
        raise InputError(
            f"the model takes {listed(missing)}, but the columns are {listed(columns)}"
        )
    return found


def inputs_from(
    columns: Columns, assigned: Mapping[TensorSpec, Sequence[str]], parse: Parse | None = None
) -> dict[str, Array]:
    """Raises BadCell for a value that its input cannot take."""
    inputs = {}
    for spec, names in assigned.items():
        arrays = []
        for name in names:
            try:
                arrays.append(_converted(columns[name], spec.dtype, parse))
                if len(names) > 1 and arrays[-1].ndim > 1:
                    raise BadCell(0, "holds a list, although it is one of several columns,")
            except BadCell as bad:
                raise BadCell(bad.row, bad.cause, name) from None
        inputs[spec.name] = _shaped(arrays[0] if len(names) == 1 else np.stack(arrays, 1), spec)
    return inputs


def changed_by_cast(values: Array, dtype: DType) -> tuple[Array, Array]:
    """The values as `dtype`, and which of them changed by more than the rounding of a float."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    is_float = "float" in dtype.name
    return result, np.isinf(result) & ~np.isinf(values) if is_float else result != values


def _loosely(name: str) -> str:
    """Spreadsheets change a name's case and spaces, and converters replace its punctuation."""
    return re.sub(r"\W", "_", name.strip().casefold())


def _width(spec: TensorSpec) -> int | None:
    """How many values one row of an input holds, if that is fixed."""
    sizes = [size for size in (spec.shape or ())[1:] if isinstance(size, int)]
    return math.prod(sizes) if spec.shape and len(sizes) == len(spec.shape) - 1 else None


def _values(column: Any, *, as_text: bool = False) -> Array:
    if isinstance(column, list | tuple):
        return _objects(column)
    if hasattr(getattr(column, "type", None), "index_type"):
        # Arrow would convert a missing value of a categorical column to the last category.
        column = column.cast(column.type.value_type)
    values = np.asarray(column)
    if as_text and values.dtype.kind == "f" and values.ndim == 1 and np.isnan(values).any():
        # Integers with a missing value convert to floats, which would round long identifiers.
        values = _objects(column.to_pylist() if hasattr(column, "to_pylist") else column)
    if values.dtype.hasobject and hasattr(column, "isna"):  # pandas has several kinds of None.
        values = np.where(column.isna(), np.array(None), values)
    return values


def _objects(cells: Iterable[object]) -> Array:
    return np.fromiter(cells, object)


def _is_nested(values: Array) -> bool:
    first = next((cell for cell in values if cell is not None), None)
    return isinstance(first, list | tuple | np.ndarray)


def _converted(column: Any, dtype: DType, parse: Parse | None) -> Array:
    values = _values(column, as_text=dtype.hasobject)
    if values.dtype.hasobject and _is_nested(values):
        return _stacked(values, dtype, parse)
    if values.dtype.kind in "mM" and len(values):
        raise BadCell(0, f"holds the time {values[0]}, which the model cannot take,")
    if dtype.hasobject or values.dtype.kind in "OUSTc":
        cells = _read_cells(values, dtype, parse)
        if dtype.hasobject:
            return _objects(cells).reshape(values.shape)
        if dtype == np.uint64 and all(type(cell) is int and 0 <= cell < 2**64 for cell in cells):
            return np.array(cells, dtype).reshape(values.shape)  # NumPy would choose float64.
        values = np.array(cells).reshape(values.shape)
        if values.dtype.hasobject:  # Integers beyond 64 bits.
            values = values.astype(np.float64)
    result, changed = changed_by_cast(values, dtype)
    if changed.any():
        value, row = values[changed][0], int(changed.nonzero()[0][0])
        held = "has no value" if np.isnan(value) else f"holds {value}"
        raise BadCell(row, f"{held}, but the model takes {dtype},")
    return result


def _read_cells(values: Array, dtype: DType, parse: Parse | None) -> list[object]:
    cells: list[object] = []
    convert = _as_text if dtype.hasobject else _as_integer if dtype.kind in "iu" else _as_number
    for cell in values.ravel().tolist():
        try:
            read = parse(cell, dtype) if parse and type(cell) is str else cell
            cells.append(convert(read))
        except ValueError as error:
            row = len(cells) * len(values) // values.size
            raise BadCell(row, f"holds {cell!r:.60}, {error},") from None
    return cells


def _as_number(cell: object) -> object:
    if type(cell) is float or isinstance(cell, numbers.Integral | np.bool_):
        return cell
    if cell is None or (isinstance(cell, numbers.Number) and not isinstance(cell, complex)):
        return math.nan if cell is None else float(cell)  # type: ignore[arg-type]
    raise ValueError("but the model takes a number")


def _as_integer(cell: Any) -> object:
    """Whole numbers become ints. One float or Decimal would make floats of the whole column."""
    number = _as_number(cell)
    is_whole = isinstance(number, float) and number.is_integer() and cell == int(cell)
    return int(cell) if is_whole else number


def _as_text(cell: object) -> str:
    """A missing text is empty, as in a CSV file. Whole numbers often name categories."""
    if isinstance(cell, str | numbers.Integral):
        return str(cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    raise ValueError("but the model takes text")


def _stacked(cells: Array, dtype: DType, parse: Parse | None) -> Array:
    rows: list[Array] = []
    for cell in cells:
        if not isinstance(cell, list | tuple | np.ndarray):
            raise BadCell(len(rows), f"holds {cell!r:.60} instead of a list")
        try:
            rows.append(_converted(cell, dtype, parse))
        except BadCell as bad:
            raise BadCell(len(rows), bad.cause) from None
        if rows[-1].shape != rows[0].shape:
            shapes = f"{rows[-1].shape} after ones of shape {rows[0].shape}"
            raise BadCell(len(rows) - 1, f"holds a list of shape {shapes}")
    return np.stack(rows)


def _shaped(array: Array, spec: TensorSpec) -> Array:
    """Each row's values take the input's shape if that is fixed and as large."""
    if spec.shape and _width(spec) == math.prod(array.shape[1:]) and array.ndim <= 2:
        return array.reshape(len(array), *map(int, spec.shape[1:]))  # type: ignore[arg-type]
    return array[:, None] if array.ndim == 1 and len(spec.shape or ()) == 2 else array
