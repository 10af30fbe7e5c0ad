"""Runs a model on the rows of a table in a file. Each row is one example."""

import functools
import re
import time
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import Array, DType
from onnxkiln.runtime.batching.batcher import Batcher
from onnxkiln.runtime.batching.rows import row_dependence
from onnxkiln.runtime.columns import BadCell, assign, inputs_from
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.tasks.tables.reading import Batch, naming_rows, read_batches
from onnxkiln.tasks.tables.writing import as_columns

_WORDS = {"true": 1, "false": 0} | dict.fromkeys(["", "na", "n/a", "#n/a", "<na>", "null", "none"])
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")


class TableFile(NamedTuple):
    path: Path
    keep: Sequence[str] = ()  # Columns to pass through, which a matrix does not get.
    has_header: bool = True
    decimal_comma: bool = False


class _CellReader:
    """Reads text as spreadsheets write it, and refuses what could mean two things."""

    def __init__(self, session: Session, decimal_comma: bool) -> None:
        self._session, self._decimal_comma = session, decimal_comma

    def __call__(self, text: str, dtype: DType) -> object:
        if dtype.hasobject:
            return self._spellings.get(text) or self._spellings.get(clean := _clean(text), clean)
        if self._decimal_comma:
            if "." in text:
                raise ValueError("which has a point in spite of --decimal-comma")
            text = text.replace(",", ".")
        try:
            number = float(text)
            return Decimal(text) if dtype.kind in "iu" else number  # An id may exceed 2**53.
        except ValueError:
            if (word := text.strip().lower()) in _WORDS:
                return _WORDS[word]
        if re.fullmatch(r"[-+\s]*\d[\d.,'\s]*", text):
            raise ValueError(
                "which is ambiguous. Save it without separators between thousands, and pass "
                "--decimal-comma if its comma is the decimal mark"
            )
        raise ValueError("but the model takes a number")

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        """The model's own categories. It may have been trained with spaces around them."""
        from onnxkiln.check.inputs.categories import known_values
        from onnxkiln.graph.io.read import read_model

        with executor_of(self._session).handle as model, model.source() as path:
            known = known_values(read_model(path)).values()
        texts = {each for values in known for each in values if isinstance(each, str)}
        return {_clean(each): each for each in sorted(texts)} | {each: each for each in texts}


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").strip())


def _shows_decimal_points(batch: Batch, names: Iterable[str]) -> bool:
    """Where semicolons separate values, 52.000 usually means 52000. So other numbers must tell.

    Raises BadCell if each point in these columns could stand between thousands.
    """
    found = [(row, name) for name in names for row, x in enumerate(batch.columns[name]) if "." in x]
    if found and all(_THOUSANDS.fullmatch(batch.columns[name][row]) for row, name in found):
        row, name = found[0]
        raise BadCell(
            row,
            f"holds {batch.columns[name][row]!r}, which is ambiguous. Save it without separators "
            "between thousands or, if its point is the decimal mark, with commas between values",
            name,
        )
    return bool(found)


def _batches(
    session: Session, table: TableFile
) -> Iterator[tuple[Batch, dict[str, Array], list[str]]]:
    """Each batch, with the model's inputs for it and the columns that pass through."""
    parse = _CellReader(session, table.decimal_comma)
    names, has_decimal_points = {spec.name for spec in session.inputs}, False
    for batch in read_batches(table.path, has_header=table.has_header):
        if absent := [name for name in table.keep if name not in batch.columns]:
            raise InputError(
                f"{table.path} has no column {listed(absent)} to keep, only {listed(batch.columns)}"
            )
        offered = {n: x for n, x in batch.columns.items() if n not in table.keep or n in names}
        try:
            assigned = assign(offered, session.inputs)
        except InputError as error:
            is_matrix = len(session.inputs) == 1
            hint = ". Use --keep for a column that is not an input" if is_matrix else ""
            raise InputError(f"{table.path}: {error}{hint}") from None
        with naming_rows(batch, table.path):
            inputs = inputs_from(offered, assigned, parse)
            if batch.separator == ";" and not has_decimal_points:
                numeric = (
                    n for spec in assigned if not spec.dtype.hasobject for n in assigned[spec]
                )
                has_decimal_points = _shows_decimal_points(batch, numeric)
        used = {name for each in assigned.values() for name in each}
        yield batch, inputs, [*table.keep] or [name for name in batch.columns if name not in used]


def all_inputs(session: Session, table: TableFile) -> dict[str, Array]:
    """The whole table as the inputs of one run."""
    parts = [inputs for _, inputs, _ in _batches(session, table)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def score(
    session: Session, table: TableFile, timeout: float | None = None
) -> Iterator[dict[str, Any]]:
    """For each batch, the columns that pass through and a column for each output."""
    # Such as a model that quantizes dynamically, where a row's answer would depend on its batch.
    one_by_one = row_dependence(session, None) is not None
    start = time.monotonic()
    with Batcher(session, max_wait=0, independent_rows=not one_by_one) as batcher:
        for batch, inputs, kept in _batches(session, table):
            count, left = len(batch.numbers), timeout and max(start + timeout - time.monotonic(), 0)
            if not count:
                outputs: dict[str, Any] = {spec.name: [] for spec in session.outputs}
            elif one_by_one:
                rows = ({name: x[n : n + 1] for name, x in inputs.items()} for n in range(count))
                futures = [batcher.submit(row, timeout=left) for row in rows]
                outputs = _joined([future.result() for future in futures])
            else:
                outputs = as_columns(batcher.submit(inputs, timeout=left).result(), count)
            yield {_apart(name, outputs): batch.columns[name] for name in kept} | outputs


def _joined(answers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The answers for single rows as columns. Outputs whose sizes vary become lists."""
    columns: dict[str, Any] = {}
    for name in answers[0]:
        parts = [answer[name] for answer in answers]
        if not isinstance(parts[0], np.ndarray):
            columns |= as_columns({name: [each for part in parts for each in part]}, len(parts))
        elif len({part.shape for part in parts}) > 1:
            columns[name] = [part.tolist() for part in parts]
        else:
            join = np.concatenate if parts[0].shape[:1] == (1,) else np.stack
            columns |= as_columns({name: join(parts)}, len(parts))
    return columns


def _apart(name: str, outputs: Collection[str]) -> str:
    """A column of true labels often has the name of the output that predicts them."""
    return _apart(f"{name}_input", outputs) if name in outputs else name
