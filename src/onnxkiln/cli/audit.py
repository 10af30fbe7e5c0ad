"""`onnxkiln audit`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from onnxkiln.cli.arguments import Json, Model, Shapes, parse_shapes
from onnxkiln.cli.printing import describe_bytes, print_json, print_sections, print_table

if TYPE_CHECKING:
    from onnxkiln.graph.webgpu.findings import Audit

_OUTCOMES = {"wrong": "silently wrong", "fails": "fails", "cpu": "on the CPU"}
_MOST_NAMED = 8


def command(
    model: Model,
    target: Annotated[
        Literal["webgpu"], typer.Option("--for", help="Where the model is to run.")
    ] = "webgpu",
    max_buffers: Annotated[
        int, typer.Option(help="The storage buffers that one shader may bind.")
    ] = 8,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """List the nodes that would fall back to the CPU, fail or be silently wrong. Needs no GPU."""
    from onnxkiln.tools.audit import audit

    result = audit(model, target=target, max_buffers=max_buffers, shapes=parse_shapes(shape))
    if as_json:
        print_json(result)
    else:
        _print(result)
    if not result.passed:
        raise typer.Exit(1)


def _print(result: "Audit") -> None:
    if result.findings:
        rows = (
            (_OUTCOMES[f.kind], ", ".join(f.builds), f.operator, f.node, f.reason)
            for f in result.findings
        )
        print_table(("outcome", "builds", "operator", "node", "reason"), rows)
        print()
    buffers = sorted(Counter(result.buffers.values()).items())
    more = [f"and {len(result.int64) - _MOST_NAMED} more"] * (len(result.int64) > _MOST_NAMED)
    oversized = [f"{name}: {describe_bytes(size)}" for name, size in result.oversized.items()]
    if result.unsized:
        oversized.append(f"not known for {result.unsized} tensors of free size; try --shape")
    print_sections(
        {
            "nodes": [str(len(result.buffers))],
            "on the CPU": [
                ", ".join(f"{len(result.on_cpu(b))} in {b}" for b in ("native", "jsep"))
            ],
            "buffers": [
                f"{count} in {nodes} node{'s' * (nodes > 1)}"
                + f", over the limit of {result.max_buffers}" * (count > result.max_buffers)
                for count, nodes in buffers
            ],
            "over 128 MiB": oversized or ["none"],
            "int64": [*result.int64[:_MOST_NAMED], *more] or ["none"],
            "findings": [str(len(result.findings) or "none")],
        }
    )
