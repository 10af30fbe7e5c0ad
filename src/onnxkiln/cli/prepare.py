"""`onnxkiln prepare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from onnxkiln.cli.arguments import (
    Json,
    LoadOptions,
    Model,
    Shapes,
    parse_shapes,
    takes_load_options,
)


@takes_load_options
def command(
    model: Model,
    options: LoadOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.kiln", help="Write one file that loads anywhere."),
    ] = None,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Prepare a model into the cache, and show what was fused and how the check went."""
    from onnxkiln.cli import printing
    from onnxkiln.runtime.loading import prepare

    with printing.progress_bar("Preparing") as progress:
        report = prepare(model, output, shapes=parse_shapes(shape), progress=progress, **options)
    if as_json:
        printing.print_json(vars(report) | {"output": output})
        return
    printing.print_report(report)
    if output is not None:
        print(f"Wrote {output}, {printing.describe_bytes(output.stat().st_size)}.")
