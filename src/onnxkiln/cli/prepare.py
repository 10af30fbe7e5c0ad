"""`onnxkiln prepare`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.cli.arguments import Json, LoadOptions, Shapes, parse_shapes, takes_load_options
from onnxkiln.cli.printing import describe_bytes, print_json, print_report, progress_bar


@takes_load_options
def command(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help=".onnx or .kiln files, or hf://owner/repo/model.onnx."),
    ],
    options: LoadOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.kiln", help="Write one file that loads anywhere."),
    ] = None,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Prepare models into the cache, and show what was fused and how the check went."""
    options = options | {"shapes": parse_shapes(shape)}
    if len(models) == 1:
        result = _prepare(models[0], output, options, as_json)
        if as_json:
            print_json(result)
        return
    if output is not None:
        raise InputError(f"a .kiln file holds one model, and {len(models)} are named")
    results: list[dict[str, Any]] = []
    for model in models:
        if not as_json:
            print(f"\n{model}" if results else model, flush=True)
        try:
            results.append({"model": model} | _prepare(model, None, options, as_json))
        except KilnError as error:  # The others may still do.
            print(f"error: {error}", file=sys.stderr)
            results.append({"model": model, "error": str(error)})
    if as_json:
        print_json(results)
    if failed := [result["model"] for result in results if "error" in result]:
        raise KilnError(f"{len(failed)} of {len(models)} models failed: {', '.join(failed)}")


def _prepare(model: str, output: Path | None, options: LoadOptions, quiet: bool) -> dict[str, Any]:
    from onnxkiln.runtime.loading import prepare

    with progress_bar("Preparing") as progress:
        report = prepare(model, output, progress=progress, **options)
    if not quiet:
        print_report(report)
        if output is not None:
            print(f"Wrote {output}, {describe_bytes(output.stat().st_size)}.")
    return vars(report) | {"output": output}
