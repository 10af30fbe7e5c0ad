"""`onnxkiln run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.cli.arguments import (
    Inputs,
    Json,
    LoadOptions,
    Model,
    Shapes,
    parse_shapes,
    takes_load_options,
)
from onnxkiln.cli.output_files import check_destination, write_outputs, write_table
from onnxkiln.cli.printing import describe_shape, print_json, print_table
from onnxkiln.tasks.tables.reading import SUFFIXES, is_table

_SHOWN_VALUES = 6

NoHeader = Annotated[bool, Option("--no-header", help="A CSV file's first line is data.")]


@takes_load_options
def command(
    model: Model,
    options: LoadOptions,
    files: Annotated[
        list[str] | None, Argument(metavar="[NAME=]FILE", help="The same as --input, or a table.")
    ] = None,
    inputs: Inputs = None,
    shape: Shapes = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "--save",
            "-o",
            metavar="PATH",
            help="Save as .npz, .json, .npy, .pb, .csv, .jsonl or .parquet, or in a folder.",
        ),
    ] = None,
    timeout: Annotated[float | None, Option(min=0, help="Stop after this many seconds.")] = None,
    as_json: Json = False,
    keep: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="A table's column to pass through. Repeatable. By default, all but the inputs.",
        ),
    ] = None,
    no_header: NoHeader = False,
    decimal_comma: Annotated[
        bool, Option("--decimal-comma", help="A table's numbers are written as 12,5.")
    ] = False,
) -> None:
    """Run a model once, and summarize its outputs. Without input files, inputs are generated.

    Given a table (CSV, Parquet or JSON records), run the model on each row, and write a table.
    """
    from onnxkiln.cli.feeding import gather_inputs, load_showing_progress

    shapes, given = parse_shapes(shape), [*(files or ()), *(inputs or ())]
    tables = [path for each in given if is_table(path := Path(each).expanduser())]
    if tables and (len(given) > 1 or shapes):
        raise InputError(f"{tables[0]} is a table, which must hold all the inputs by itself")
    if not tables and (keep or no_header or decimal_comma):
        raise InputError("--keep, --no-header and --decimal-comma are for a table")
    with load_showing_progress(model, options) as session:
        if output:
            check_destination(output, len(session.outputs))
        if tables:
            from onnxkiln.tasks.tables import scoring

            table = scoring.TableFile(tables[0], keep or (), not no_header, decimal_comma)
            if output is None or output.suffix.lower() in SUFFIXES:
                write_table(
                    scoring.score(session, table, timeout), output, ".json" if as_json else ".csv"
                )
                return
            feed = scoring.all_inputs(session, table)
        else:
            feed = gather_inputs(session, given, shapes)
        start = time.perf_counter()
        results = session.run(feed, timeout=timeout)
        seconds = time.perf_counter() - start
    if output:
        write_outputs(results, output)

    sides = {
        "inputs": [_summary(*entry) for entry in feed.items()],
        "outputs": [_summary(*entry) for entry in results.items()],
    }
    if as_json:
        print_json({"target": session.target, "seconds": seconds, **sides})
        return
    print_table(
        ("", "name", "dtype", "shape", ">min", ">mean", ">max", "values"),
        (_row(side.removesuffix("s"), each) for side, entries in sides.items() for each in entries),
    )
    print(f"\nThe first run on {session.target} took {seconds * 1e3:.2f} ms.")
    if output:
        print(f"Saved the outputs to {output}.")


def _summary(name: str, value: Any) -> dict[str, Any]:
    """Statistics leave out NaN and infinity, which are counted instead."""
    if not isinstance(value, np.ndarray):  # A sequence or a map, or an optional that is absent.
        return {"name": name, "dtype": type(value).__name__, "shape": [len(value or ())]}
    summary = {"name": name, "dtype": value.dtype.name, "shape": value.shape}
    if value.dtype.kind in "biuf":
        finite = value[np.isfinite(value)]
        if finite.size:
            summary |= {"min": finite.min(), "mean": finite.mean(dtype=float), "max": finite.max()}
        summary["not_finite"] = value.size - finite.size
    return summary | {"first_values": value.flat[:_SHOWN_VALUES].tolist()}


def _row(side: str, summary: dict[str, Any]) -> tuple[str, ...]:
    values = [_number(value) for value in summary.get("first_values", ())]
    if values and np.prod(summary["shape"]) > len(values):
        values.append("...")
    if summary.get("not_finite"):
        values.append(f"({summary['not_finite']} NaN or infinite)")
    statistics = (_number(summary.get(name, "")) for name in ("min", "mean", "max"))
    described = summary["name"], summary["dtype"], describe_shape(summary["shape"])
    return side, *described, *statistics, " ".join(values)


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)
