"""Divides Parquet files into parts, and turns each part into one file of results.

Workers read and write the files themselves, so no row passes through Ray's object store. A part's
file has a fixed name and appears by a rename: however often it is tried, its rows come out once.
"""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.serving.ray.actor import ERROR, ModelActor

EXAMPLES = 5  # How many bad rows a summary describes.
_GROUP_BYTES = 16 << 20  # Results are written once this much has gathered.
_READ_BYTES = 1 << 20
_MOST_TRIES = 4


@dataclass(frozen=True)
class Part:
    """A range of the rows of one file."""

    name: str
    path: str
    start: int
    stop: int

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def find_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    files = [
        path
        for path in sorted(source.rglob("*"))
        if path.suffix.lower() in (".parquet", ".parq", ".pq")
        and path.is_file()
        and not any(part.startswith((".", "_")) for part in path.relative_to(source).parts)
    ]
    if not files:
        raise InputError(f"{source} holds no .parquet file")
    return files


def open_parquet(path: Path | str) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist") from None
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None


def divide(row_counts: Mapping[Path, int], rows_per_part: int) -> list[Part]:
    """Parts whose names sort in the order of the rows. There is one even if there are no rows."""
    ranges = [
        (str(path), start, min(start + rows_per_part, count))
        for path, count in row_counts.items()
        for start in range(0, count, rows_per_part)
    ] or [(str(next(iter(row_counts))), 0, 0)]
    digits = max(5, len(str(len(ranges))))
    return [Part(f"part-{index:0{digits}}.parquet", *each) for index, each in enumerate(ranges)]


class Cursor:
    """Streams one file forwards. A worker's parts ascend, so it decodes a row group only once."""

    def __init__(self, path: str, names: Sequence[str], batch_rows: int) -> None:
        self.path = path
        self._file = open_parquet(path)
        self._names = list(names)
        self._batch_rows = batch_rows
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch = self._file.schema_arrow.empty_table()
        self._position = self._group_end = 0  # The rows where `_batch` starts and its group ends.

    def read(self, start: int, stop: int) -> Iterator[pa.Table]:
        if start == stop:
            yield self._file.schema_arrow.empty_table().select(self._names)
        while start < stop:
            if not self._position <= start < self._group_end:
                self._seek_group(start)
            while start >= self._position + self._batch.num_rows:
                self._position += self._batch.num_rows
                self._batch = pa.Table.from_batches([next(self._batches)])
            rows = self._batch.slice(start - self._position, stop - start)
            start += rows.num_rows
            yield rows

    def _seek_group(self, row: int) -> None:
        group, self._group_end = -1, 0
        while self._group_end <= row:
            group, self._position = group + 1, self._group_end
            self._group_end += self._file.metadata.row_group(group).num_rows
        self._batch = self._batch.slice(0, 0)
        self._batches = self._file.iter_batches(
            self._batch_rows, [group], self._names, use_threads=False
        )


class PartWriter:
    """The actor of `onnxkiln map`. It is given parts, and returns what became of each."""

    def __init__(
        self, folder: str, names: Sequence[str], batch_rows: int, actor: Mapping[str, Any]
    ) -> None:
        self._folder = Path(folder)
        self._names = names
        self._batch_rows = batch_rows
        self._cursor: Cursor | None = None
        self._actor: ModelActor | KilnError
        try:
            self._actor = ModelActor(**actor)
        except KilnError as error:  # Ray would bury it in a traceback, and try again.
            self._actor = error

    def __call__(self, batch: pa.Table) -> pa.Table:
        reports = [self._report(Part(**json.loads(part))) for part in batch["part"].to_pylist()]
        return pa.table({"report": [json.dumps(report) for report in reports]})

    def _report(self, part: Part) -> dict[str, Any]:
        if isinstance(self._actor, KilnError):
            return {"fault": f"a worker cannot load the model: {self._actor}"}
        try:
            return self._write(part, self._actor)
        except (KilnError, OSError, pa.ArrowException) as error:
            return {"fault": f"rows {part.start} to {part.stop - 1} of {part.path}: {error}"}

    def _write(self, part: Part, actor: ModelActor) -> dict[str, Any]:
        if self._cursor is None or self._cursor.path != part.path:
            self._cursor = Cursor(part.path, self._names, self._batch_rows)
        # Each try that died has left its draft. Ray itself would go on trying for ever.
        if len(list(self._folder.glob(f".{part.name}.*"))) >= _MOST_TRIES:
            raise KilnError(
                f"{_MOST_TRIES} workers died on them. If memory ran out, lower --batch-rows"
            )
        draft = self._folder / f".{part.name}.{uuid.uuid4().hex}"
        draft.touch()
        writer: pq.ParquetWriter | None = None
        gathered: list[pa.Table] = []
        examples: list[tuple[str, int, str]] = []
        row, bad = part.start, 0
        for rows in self._cursor.read(part.start, part.stop):
            gathered.append(actor(rows))
            causes = enumerate(gathered[-1][ERROR].to_pylist(), row)
            failures = [(part.path, index, cause) for index, cause in causes if cause is not None]
            row, bad = row + rows.num_rows, bad + len(failures)
            examples = [*examples, *failures][:EXAMPLES]
            if row == part.stop or sum(table.nbytes for table in gathered) >= _GROUP_BYTES:
                # A dictionary of floats would be built at some cost, only to be given up.
                writer = writer or pq.ParquetWriter(draft, gathered[0].schema, use_dictionary=False)
                writer.write_table(pa.concat_tables(gathered))
                gathered = []
        assert writer is not None
        writer.close()
        draft.replace(self._folder / part.name)
        return {"name": part.name, "rows": row - part.start, "bad": bad, "examples": examples}
