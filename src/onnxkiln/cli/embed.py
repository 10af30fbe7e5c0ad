"""`onnxkiln embed`."""

import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import numpy as np
from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import TensorSpec
from onnxkiln.cli.arguments import LoadOptions, takes_load_options
from onnxkiln.cli.folders import Folder, Pooling, open_folder
from onnxkiln.cli.output_files import check_destination, output_file, write_table
from onnxkiln.runtime.columns import inputs_from
from onnxkiln.tasks.tables.reading import SUFFIXES, is_table, naming_rows, open_text, read_batches

_LINES_AT_ONCE = 1024


@takes_load_options
def command(
    model: Folder,
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="A text on each line, or a CSV, Parquet or JSON table. - is standard input.",
        ),
    ],
    options: LoadOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .npy, .parquet, .jsonl, .json or .csv."),
    ] = None,
    column: Annotated[
        str | None, Option(help='The column with the texts. By default "text", or the only one.')
    ] = None,
    pooling: Pooling = None,
    prompt_name: Annotated[
        str | None, Option(help='One of the model\'s prompts, such as "query".')
    ] = None,
    dimensions: Annotated[int | None, Option(min=1, help="Keep this many values.")] = None,
) -> None:
    """Turn each line or row of a file into a vector. By default, print them as JSON lines."""
    from onnxkiln.tasks.embedding.embedder import Embedder
    from onnxkiln.tasks.purpose import Purpose

    if output and output.suffix.lower() not in (".npy", *SUFFIXES):
        raise InputError(f"cannot save as {output}. Name a .npy, .parquet, .jsonl, .json or .csv")
    if not is_table(file) and (column or file.suffix.lower() == ".json"):
        raise InputError(f"{file} is not a table: a CSV or Parquet file, or JSON objects in a list")
    batches = _rows(file, column) if is_table(file) else _lines(file)
    batches = itertools.chain([next(batches)], batches)  # A bad file shows before the model loads.
    opener = functools.partial(Embedder, pooling=pooling)
    with open_folder(model, options, lambda f: [f.model(Purpose.EMBED)], opener) as embedder:
        if output:
            check_destination(output, 1)
        embedded = (
            columns | {"embedding": embedder.embed(texts, prompt_name, dimensions)}
            for columns, texts in batches
        )
        if output and output.suffix.lower() == ".npy":
            with output_file(output) as opened:
                _write_npy((batch["embedding"] for batch in embedded), opened)
        else:
            write_table(embedded, output, ".jsonl")


def _lines(path: Path) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """An empty line is an empty text, so that row n of the output is always line n."""
    with open_text(path) as file:
        lines = (line.rstrip("\r\n") for line in file)
        texts = list(itertools.islice(lines, _LINES_AT_ONCE))
        yield {"text": texts}, texts
        while texts := list(itertools.islice(lines, _LINES_AT_ONCE)):
            yield {"text": texts}, texts


def _rows(path: Path, column: str | None) -> Iterator[tuple[dict[str, Any], list[str]]]:
    for batch in read_batches(path):
        names = list(batch.columns)
        wanted = column or (names[0] if len(names) == 1 else "text")
        alike = (name for name in names if name.casefold() == wanted.casefold())
        if (name := wanted if wanted in names else next(alike, None)) is None:
            raise InputError(f"{path} has the columns {listed(names)}. Name one with --column")
        if "embedding" in names:
            raise InputError(f'{path} has a column "embedding" already, which would be replaced')
        with naming_rows(batch, path):
            texts = inputs_from(
                batch.columns, {TensorSpec(name, np.dtype(object), (None,)): [name]}
            )
        yield batch.columns, texts[name].tolist()


def _write_npy(batches: Iterable[np.ndarray[Any, Any]], file: IO[bytes]) -> None:
    """NumPy pads the header so that it can be rewritten once the number of rows is known."""
    count = 0
    for batch in batches:
        header = np.lib.format.header_data_from_array_1_0(batch)
        count += len(batch)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, batch.shape[1])})
        file.seek(0, io.SEEK_END)
        file.write(batch.tobytes())
