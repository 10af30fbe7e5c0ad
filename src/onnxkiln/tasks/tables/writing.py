"""Writes batches of columns as CSV, JSON records or Parquet.

A column is a list of cells, an Arrow array, or a NumPy array whose first axis counts the rows.
"""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.extras import library
from onnxkiln.runtime.columns import Columns, refuse_repeats
from onnxkiln.tasks.tables.reading import CSV, JSON_LINES, PARQUET

# What a spreadsheet would run as a formula. A signed number is none.
_FORMULA = re.compile(r"[\t\r]|\s*(?:[=@]|[-+](?!(?:[\d.,]+(?:[eE][-+]?\d+)?|inf)\s*\Z))")
_ROW_GROUP_BYTES = 16 << 20


class _OutputMap(dict[str, float]):
    """A map that a model gave, such as probabilities by class. Each row has the same keys."""


def as_columns(outputs: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Outputs that have `count` rows. A row of one value is that value."""
    columns: dict[str, Any] = {}
    for name, output in outputs.items():
        is_maps = isinstance(output, list) and all(isinstance(each, dict) for each in output)
        if (
            not (is_maps or (isinstance(output, np.ndarray) and output.ndim))
            or len(output) != count
        ):
            raise InputError(f'output "{name}" does not have one row for each of the {count} rows')
        if is_maps:
            columns[name] = [_OutputMap((str(k), v) for k, v in m.items()) for m in output]
        else:
            columns[name] = output[:, 0] if output.shape[1:] == (1,) else output
    return columns


def write_batches(batches: Iterable[Columns], file: IO[bytes], suffix: str) -> None:
    """`suffix` names the format."""
    if suffix in PARQUET:
        _parquet(batches, file)
        return
    if suffix in CSV:
        pieces = _csv(batches, "\t" if suffix == ".tsv" else ",")
    else:
        pieces = _json_lines(batches) if suffix in JSON_LINES else _json_list(batches)
    file.writelines(piece.encode(errors="backslashreplace") for piece in pieces)


def _cells(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        return list(column.tolist())
    return column if isinstance(column, list) else list(column.to_pylist())


def _csv(batches: Iterable[Columns], separator: str) -> Iterator[str]:
    header = None
    for batch in batches:
        flat = [part for name, column in batch.items() for part in _flattened(name, column)]
        names, text = [name for name, _ in flat], io.StringIO()
        writer = csv.writer(text, delimiter=separator)
        if header is None:
            refuse_repeats(header := names)
            writer.writerow(map(_csv_cell, header))
        elif names != header:
            raise InputError("the outputs' sizes differ from row to row. Write JSON or Parquet")
        writer.writerows(zip(*(cells for _, cells in flat), strict=True))
        yield text.getvalue()


def _flattened(name: str, column: Any) -> Iterator[tuple[str, Sequence[object]]]:
    """A tensor gets a column for each element, and a map one for each key."""
    if isinstance(column, np.ndarray) and column.ndim > 1:
        parts = column.reshape(len(column), math.prod(column.shape[1:])).T
        for number, part in enumerate(parts):
            yield from _flattened(f"{name}_{number}" if len(parts) > 1 else name, part)
    elif isinstance(column, np.ndarray) and column.dtype.kind == "f":
        yield name, np.where(np.isnan(column), "", column.astype(str)).tolist()
    elif (cells := _cells(column)) and all(isinstance(cell, _OutputMap) for cell in cells):
        for key in cells[0]:
            yield from _flattened(f"{name}_{key}", np.array([c[key] for c in cells], np.float32))
    else:
        yield name, [*map(_csv_cell, cells)]


def _csv_cell(cell: object) -> object:
    if isinstance(cell, list | dict):
        return _to_json(cell)
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _json_lines(batches: Iterable[Columns]) -> Iterator[str]:
    for batch in batches:
        for row in zip(*map(_cells, batch.values()), strict=True):
            yield _to_json(dict(zip(batch, row, strict=True))) + "\n"


def _json_list(batches: Iterable[Columns]) -> Iterator[str]:
    yield "["
    for number, line in enumerate(_json_lines(batches)):
        yield ("," if number else "") + "\n" + line[:-1]
    yield "\n]\n"


def _to_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        return _to_json(_finite(value))


def _finite(value: object) -> object:
    """Strict JSON has no NaN, which becomes null, and no infinity, which becomes a string."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value


def _parquet(batches: Iterable[Columns], file: IO[bytes]) -> None:
    arrow, parquet = library("pyarrow"), library("pyarrow.parquet")
    writer, gathered = None, list[Any]()

    def flush() -> None:
        nonlocal writer
        table = arrow.concat_tables(gathered, promote_options="permissive")
        writer = writer or parquet.ParquetWriter(file, table.schema)
        writer.write_table(table.cast(writer.schema))
        gathered.clear()

    try:
        for batch in batches:
            gathered.append(arrow.table({name: _to_arrow(each) for name, each in batch.items()}))
            if sum(table.nbytes for table in gathered) >= _ROW_GROUP_BYTES:
                flush()
        if gathered:
            flush()
    except arrow.ArrowException as error:
        raise InputError(
            f"a column has values of different types, unlike Parquet: {error}"
        ) from None
    finally:
        if writer:
            writer.close()


def _to_arrow(column: Any) -> Any:
    arrow = library("pyarrow")
    if not isinstance(column, np.ndarray):
        return arrow.array(column) if isinstance(column, list) else column
    values = arrow.array(column.reshape(-1))
    for axis in range(column.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(column.shape[:axis]) + 1) * column.shape[axis]
        values = arrow.LargeListArray.from_arrays(offsets, values)
    return values
