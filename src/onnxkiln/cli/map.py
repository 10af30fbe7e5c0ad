"""`onnxkiln map`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from onnxkiln.cli.arguments import (
    Json,
    LoadOptions,
    Model,
    Shapes,
    parse_shapes,
    takes_load_options,
)
from onnxkiln.cli.printing import print_json, progress_bar
from onnxkiln.cli.serve import IndependentRows, MaxBatch


@takes_load_options
def command(
    model: Model,
    source: Annotated[
        Path, Argument(metavar="IN.parquet", help="A Parquet file, or a folder of them.")
    ],
    output: Annotated[Path, Argument(metavar="OUT", help="The folder of Parquet files to make.")],
    options: LoadOptions,
    keep: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="A column to pass through. Repeatable. By default, all that are not inputs.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option("--output", metavar="NAME", help="An output to write. Repeatable. By default, all."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
    address: Annotated[
        str | None, Option(help="The Ray cluster to join. By default a local Ray is started.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Ray actors. By default they fill the cores.")
    ] = None,
    batch_rows: Annotated[int, Option(min=1, help="Rows that a worker holds at a time.")] = 256,
    max_batch: MaxBatch = 32,
    independent_rows: IndependentRows = None,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Run a model on every row of Parquet files, with Ray Data.

    Columns feed the inputs of the same name. A row that fails keeps its place, with null outputs
    and its cause in the column "error".
    """
    from onnxkiln.serving.ray.mapping import map_parquet

    if options["cache_dir"]:
        options["cache_dir"] = options["cache_dir"].absolute()
    actor = {
        "model": model if model.startswith("hf://") else str(Path(model).absolute()),
        "keep": keep,
        "outputs": outputs,
        "max_batch": max_batch,
        "independent_rows": independent_rows,
        "shapes": parse_shapes(shape) or None,
        **options,
    }
    with _row_progress() as progress:
        summary = map_parquet(
            source,
            output,
            actor,
            address=address,
            workers=workers,
            batch_rows=batch_rows,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(summary)
    else:
        print(f"{summary.rows} rows written to {output} in {summary.seconds:.1f} s")
    if summary.bad_rows:
        lines = [f"row {bad.row} of {bad.file}: {bad.cause}" for bad in summary.examples]
        _report_bad_rows(summary.bad_rows, summary.rows, lines)


def _report_bad_rows(bad: int, total: int, examples: Sequence[str]) -> None:
    print(
        f"{'error' if bad == total else 'warning'}: {bad} of {total} rows failed. "
        'Their outputs are null, and the column "error" gives each cause:',
        *examples,
        sep="\n  ",
        file=sys.stderr,
    )
    if bad == total:
        raise Exit(1)


@contextmanager
def _row_progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. A log gets a line for each tenth, as the job may take hours."""
    if sys.stderr.isatty():
        with progress_bar("Mapping") as bar:
            yield lambda done, total: bar(done / max(total, 1))
        return
    shown = -1

    def log(done: int, total: int) -> None:
        nonlocal shown
        tenths = 10 * done // max(total, 1)
        if tenths > shown:
            shown = tenths
            print(f"{done} of {total} rows", file=sys.stderr, flush=True)

    yield log
