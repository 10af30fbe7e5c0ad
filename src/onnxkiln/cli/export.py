"""`onnxkiln export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from onnxkiln.cli.arguments import (
    CacheDir,
    Json,
    Model,
    Padding,
    Precision,
    Samples,
    Shapes,
    Skip,
    Tolerance,
    parse_shapes,
)


def command(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to fill.")],
    name: Annotated[
        str | None, Option(help="For the files and the functions. By default, the model file's.")
    ] = None,
    system: Annotated[
        Literal["linux", "windows", "macos", "web"] | None,
        Option(help="Where the library will run. By default, on this machine's system."),
    ] = None,
    cpu: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A CPU to hold a build for, such as x86-64-v3. Repeatable."),
    ] = None,
    precision: Precision = "f32",
    shape: Shapes = None,
    samples: Samples = None,
    tolerance: Tolerance = None,
    skip: Skip = None,
    padding: Padding = "keep",
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Write a shared library, a C header and weights, or a module for the web."""
    from onnxkiln.cli import printing
    from onnxkiln.cli.input_files import read_inputs
    from onnxkiln.exporting.export import export

    with printing.progress_bar("Exporting") as progress:
        made = export(
            model,
            output,
            name,
            system,
            cpu=cpu,
            precision=precision,
            shapes=parse_shapes(shape),
            samples=[read_inputs([str(path)]) for path in samples or ()],
            tolerance=tolerance,
            skip=skip or (),
            padding=padding,
            cache_dir=cache_dir,
            progress=progress,
        )
    if as_json:
        printing.print_json(made)
        return
    files = made.files[::-1]
    printing.print_sections(
        {
            "builds": [f"{', '.join(made.cpus)} on {made.system}, {made.precision}"],
            "check": [printing.describe_check(made.check)],
            "wrote": [f"{path}, {printing.describe_bytes(path.stat().st_size)}" for path in files],
        }
    )
