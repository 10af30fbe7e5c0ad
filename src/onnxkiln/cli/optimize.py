"""`onnxkiln optimize`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.cli.arguments import Json, Samples, Shapes, Skip, Tolerance, parse_shapes
from onnxkiln.cli.printing import (
    describe_bytes,
    describe_check,
    print_json,
    print_sections,
    print_table,
)

if TYPE_CHECKING:
    from onnxkiln.tools.optimize import Optimization

_MOST_NAMED = 8


def command(
    model: Annotated[
        str | None,
        Argument(metavar="IN", help="An .onnx file, or hf://owner/repo/path/model.onnx."),
    ] = None,
    output: Annotated[Path | None, Argument(metavar="OUT", help="The .onnx file to write.")] = None,
    named_output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT", help="The same as OUT.")
    ] = None,
    target: Annotated[
        Literal["webgpu"] | None, Option("--for", help="Fit the graph to a WebGPU device.")
    ] = None,
    fp16: Annotated[bool, Option("--fp16", help="Use float16 wherever that is safe.")] = False,
    merge_inputs: Annotated[
        bool, Option("--merge-inputs", help="Stack inputs that share a dtype and shape.")
    ] = False,
    merge_group: Annotated[
        list[str] | None,
        Option(
            metavar="DTYPE:SHAPE[:CAP]", help="Merge only these, as float32:512,1:50. Repeatable."
        ),
    ] = None,
    shape: Shapes = None,
    skip: Skip = None,
    list_passes: Annotated[
        bool, Option("--list-passes", help="List the passes, and stop.")
    ] = False,
    max_buffers: Annotated[
        int, Option(help="For WebGPU: the storage buffers that one shader may bind.")
    ] = 8,
    narrow_inputs: Annotated[
        bool, Option("--narrow-inputs", help="For WebGPU: turn int64 inputs into int32.")
    ] = False,
    external_data: Annotated[
        bool | None,
        Option("--external-data/--single-file", help="Where the weights go. By default, as in IN."),
    ] = None,
    samples: Samples = None,
    tolerance: Tolerance = None,
    as_json: Json = False,
) -> None:
    """Write a cleaned-up standard ONNX file, after comparing it with the source."""
    if output and named_output:
        raise InputError(f"two files to write are named: {output} and {named_output}")
    output = output or named_output
    if not list_passes and (model is None or output is None):
        raise InputError("name the model to read and the file to write: onnxkiln optimize IN OUT")
    from onnxkiln.cli.input_files import read_inputs
    from onnxkiln.tools.optimize import PASSES, optimize

    if list_passes or model is None or output is None:
        return print_json(PASSES) if as_json else print_table((), PASSES.items())
    result = optimize(
        model,
        output,
        target=target,
        fp16=fp16,
        merge_inputs=merge_group or merge_inputs,
        shapes=parse_shapes(shape),
        skip=[name for names in skip or () for name in names.split(",")],
        max_buffers=max_buffers,
        narrow_inputs=narrow_inputs,
        external_data=external_data,
        samples=[read_inputs([str(path)]) for path in samples] if samples else None,
        tolerance=tolerance,
    )
    return print_json(result) if as_json else _print(result)


def _print(result: "Optimization") -> None:
    touched: Counter[str] = Counter()
    for rewrite in result.rewrites:
        touched[rewrite.name] += len(rewrite.nodes)
    declined = Counter(f"{rewrite.name}: {rewrite.reason}" for rewrite in result.declined)
    sizes = map(describe_bytes, (result.bytes_before, result.bytes_after))
    print_sections(
        {
            "wrote": [str(result.path)],
            "nodes": [f"{result.nodes_before} -> {result.nodes_after}"],
            "size": [" -> ".join(sizes)],
            "rewrites": [f"{name} ({count})" for name, count in touched.most_common()],
            "declined": _shortened([f"{count} × {why}" for why, count in declined.most_common()]),
            "merged": [
                f"{name}: {len(members)} inputs, {members[0]} to {members[-1]}"
                for name, members in result.merged_inputs.items()
            ],
            "in float32": _shortened([f"{n}: {why}" for n, why in result.kept_in_float32.items()]),
            "on WebGPU": [f"it needs a device with {name}" for name in result.webgpu_features],
            "check": [describe_check(result.check)],
        }
    )


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_NAMED
    return lines if more <= 1 else [*lines[:_MOST_NAMED], f"and {more} more; --json lists them all"]
