"""Reads CSV, JSON records and Parquet a batch of rows at a time, so that any size fits in memory.

The cells of a CSV file stay text. Only the model says which of them are numbers.
"""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from onnxkiln.base.errors import InputError
from onnxkiln.base.extras import library
from onnxkiln.base.notices import warn
from onnxkiln.base.writing import record_input
from onnxkiln.runtime.columns import BadCell, refuse_repeats

CSV, JSON_LINES, PARQUET = (".csv", ".tsv"), (".jsonl", ".ndjson"), (".parquet", ".pq")
SUFFIXES = (*CSV, *JSON_LINES, *PARQUET, ".json")

_MOST_ROWS, _MOST_CELLS, _MOST_BYTES = 2048, 1 << 18, 16 << 20  # Of a batch.
_LONGEST_FIELD = 1 << 26
_TOTALS = ("total", "totals", "grand total")


class Batch(NamedTuple):
    columns: dict[str, Any]  # Lists, or Arrow's arrays.
    numbers: Sequence[int]  # Where each row is in its file, counting from 1.
    unit: str  # What those numbers count: "line", "record" or "row".
    separator: str = ""  # Of a CSV file.


def is_table(path: Path) -> bool:
    """Of JSON files, only a list of objects is. Others hold tensors."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in SUFFIXES
    with contextlib.suppress(InputError), open_text(path) as file:
        return bool(re.match(r"\s*\[\s*\{", file.read(4096)))
    return False


def read_batches(path: Path, *, has_header: bool = True) -> Iterator[Batch]:
    """There is at least one batch, which may have no rows."""
    if path.suffix.lower() in PARQUET:
        return _parquet(path)
    return _csv(path, has_header) if path.suffix.lower() in CSV else _json(path)


@contextlib.contextmanager
def naming_rows(batch: Batch, path: Path) -> Iterator[None]:
    """Say where in its file a bad cell of this batch is."""
    try:
        yield
    except BadCell as bad:
        where = f"{batch.unit} {batch.numbers[bad.row]} of {path}"
        raise InputError(f'{where}: column "{bad.column}" {bad.cause.rstrip(",")}') from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """UTF-8, or UTF-16 as Windows writes it. Line ends stay as they are. - is standard input."""
    is_piped = str(path) == "-"
    record_input(Path("/dev/stdin") if is_piped else path)
    try:
        with open(0 if is_piped else path, "rb", closefd=not is_piped) as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            with io.TextIOWrapper(file, encoding, newline="") as text:
                yield text
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(
            f'{path} is not text in UTF-8. Save it as that: "CSV UTF-8" in a spreadsheet'
        ) from None


def _batched(
    rows: Iterable[tuple[int, Sequence[Any]]], names: list[str], unit: str
) -> Iterator[Batch]:
    rows, size = iter(rows), max(min(_MOST_ROWS, _MOST_CELLS // max(len(names), 1)), 1)
    some = list(itertools.islice(rows, size))
    if not some:
        yield Batch({name: [] for name in names}, [], unit)
    while some:
        numbers, cells = zip(*some, strict=True)
        columns = map(list, zip(*cells, strict=True))
        yield Batch(dict(zip(names, columns, strict=True)), numbers, unit)
        some = list(itertools.islice(rows, size))


def _csv(path: Path, has_header: bool) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    with open_text(path) as file:
        start, text = next(((n, text) for n, text in enumerate(file, 1) if text.strip()), (1, ""))
        separator = _separator(head := [text, *itertools.islice(file, 1)])
        rows = _csv_rows(itertools.chain(head, file), start, separator, path)
        if (first := next(rows, None)) is None:
            raise InputError(f"{path} is empty")
        header = first[1]
        while len(header) > 1 and not header[-1].strip() and has_header:
            header = header[:-1]  # Spreadsheets write separators for columns that were once used.
        if not has_header:
            rows, header = itertools.chain([first], rows), [""] * len(header)
        elif all(map(_is_number, header)) and header != [*map(str, range(len(header)))]:
            raise InputError(
                f"line {first[0]} of {path} holds numbers, not the names of the columns. "
                "Add a line of names, or pass --no-header"
            )
        names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
        refuse_repeats(names)
        totals = 0  # The first such line.

        def checked(line: int, cells: list[str]) -> tuple[int, list[str]]:
            nonlocal totals
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                raise InputError(
                    f"line {line} of {path} has {len(cells)} values, but line {first[0]} names "
                    f"{len(names)} columns. The names must come first, with no title above them, "
                    "and a value that holds the separator must be in quotes"
                )
            if cells[0].strip().casefold() in _TOTALS:
                totals = totals or line
                warn(f"line {totals} of {path} looks like totals. It counts as data", once_for=path)
            return line, cells[: len(names)]

        for batch in _batched(itertools.starmap(checked, rows), names, "line"):
            yield batch._replace(separator=separator)


def _csv_rows(
    lines: Iterable[str], start: int, separator: str, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the number of its line. `start` is the first's."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line, skipped, width = start, None, 0
    try:
        for cells in reader:
            width = width or len(cells)
            if any(map(str.strip, cells)) or (cells == [""] and width == 1):
                if skipped:
                    warn(f"line {skipped} of {path} has no values, and was skipped", once_for=path)
                yield line, cells
            elif len(cells) > 1 or width == 1:
                skipped = skipped or line
            line = start + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {line} of {path} has a stray or unclosed quote: {error}") from None


def _separator(head: Sequence[str]) -> str:
    """Names and numbers often hold commas, so a tab or a semicolon that fits goes before those."""
    counts = {
        each: [len(next(csv.reader([line], delimiter=each))) for line in head] for each in ",;\t|"
    }
    fitting = (each for each in "\t;" if 1 < counts[each][0] == counts[each][-1])
    return next(fitting, max(counts, key=lambda each: counts[each][0]))


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?[\d.,]*\d[\d.]*([eE][-+]?\d+)?\s*", text))


def _json(path: Path) -> Iterator[Batch]:
    """A record may leave keys out, so a first pass finds the columns."""
    keys: dict[str, None] = {}
    longest: dict[str, object] = {}
    for _, record in _records(path):
        keys |= dict.fromkeys(record)
        longest = max(longest, record, key=len)
    if not keys:
        raise InputError(f"{path} holds no records")
    names = list(longest | keys)  # A record that lacks keys does not show their order.
    rows = ((number, [*map(record.get, names)]) for number, record in _records(path))
    yield from _batched(rows, names, "line" if path.suffix.lower() in JSON_LINES else "record")


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_text(path) as file:
        read = _lines_of_json if path.suffix.lower() in JSON_LINES else _list_of_json
        for number, record in read(file, path):
            if not isinstance(record, dict):
                raise InputError(f"record {number} of {path} is not an object: {record!r:.60}")
            yield number, record


def _lines_of_json(file: IO[str], path: Path) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(file, 1):
        try:
            if not line.isspace():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {number} of {path} is not valid JSON: {error}") from None


def _list_of_json(file: IO[str], path: Path) -> Iterator[tuple[int, object]]:
    ijson = library("ijson")
    utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
    try:
        yield from enumerate(ijson.items(utf8, "item", use_float=True), 1)
    except ijson.JSONError as error:
        raise InputError(
            f"{path} is not valid JSON, in which a missing value is null and never NaN: "
            + " ".join(str(error).split())
        ) from None


def _parquet(path: Path) -> Iterator[Batch]:
    arrow, parquet = library("pyarrow"), library("pyarrow.parquet")
    record_input(path)
    try:
        with path.open("rb") as opened:
            file = parquet.ParquetFile(opened, buffer_size=1 << 20, pre_buffer=False)
            stored, done = file.metadata, 0
            # pandas stores an index that has no name as a column, which was never one.
            names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
            refuse_repeats(names)
            total = sum(stored.row_group(n).total_byte_size for n in range(stored.num_row_groups))
            size = min(_MOST_ROWS, max(_MOST_BYTES * stored.num_rows // max(total, 1), 1))
            empty = [file.schema_arrow.empty_table()]
            for batch in file.iter_batches(size, use_threads=False) if stored.num_rows else empty:
                numbers = range(done + 1, done + batch.num_rows + 1)
                yield Batch({name: batch[name] for name in names}, numbers, "row")
                done += batch.num_rows
    except (arrow.ArrowException, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as Parquet: {cause}") from None
