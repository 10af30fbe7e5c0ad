"""`onnxkiln run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from onnxkiln.cli.arguments import (
    Inputs,
    Json,
    LoadOptions,
    Model,
    Shapes,
    parse_shapes,
    takes_load_options,
)
from onnxkiln.cli.output_files import check_destination, write_outputs
from onnxkiln.cli.printing import describe_shape, print_json, print_table

_SHOWN_VALUES = 6


@takes_load_options
def command(
    model: Model,
    options: LoadOptions,
    files: Annotated[
        list[str] | None, Argument(metavar="[NAME=]FILE", help="The same as --input.")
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
            help="Save the outputs as .npz, .json, .npy or .pb, or in a folder.",
        ),
    ] = None,
    timeout: Annotated[float | None, Option(min=0, help="Stop after this many seconds.")] = None,
    as_json: Json = False,
) -> None:
    """Run a model once, and summarize its outputs. Without input files, inputs are generated."""
    from onnxkiln.cli.feeding import gather_inputs, load_showing_progress

    shapes = parse_shapes(shape)
    with load_showing_progress(model, options) as session:
        feed = gather_inputs(session, [*(files or ()), *(inputs or ())], shapes)
        if output:
            check_destination(output, len(session.outputs))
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
