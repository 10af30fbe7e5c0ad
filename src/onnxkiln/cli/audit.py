"""`onnxkiln audit`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from onnxkiln.cli.arguments import Json, Model, Shapes, parse_shapes
from onnxkiln.cli.printing import describe_bytes, print_json, print_sections, print_table

if TYPE_CHECKING:
    from onnxkiln.graph.webgpu.findings import Audit, Finding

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
        header = ("outcome", "builds", ">nodes", "such as", "cause")
        print_table(header, _by_cause(result.findings))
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
            "needs": [f"a device with {name}" for name in result.features],
            "findings": [
                f"{len(result.findings)}; --json lists each" if result.findings else "none"
            ],
        }
    )


def _by_cause(findings: Iterable["Finding"]) -> Iterator[tuple[object, ...]]:
    """One row for each cause: the gravest outcome first, and within it the most frequent."""
    groups = defaultdict(list)
    for finding in findings:
        # Operators that lack a kernel for one type have one cause.
        cause = finding.reason.replace(f" for {finding.operator} with ", " for ")
        groups[[*_OUTCOMES].index(finding.kind), finding.builds, cause].append(finding)
    for (_, builds, cause), group in sorted(groups.items(), key=lambda it: (it[0][0], -len(it[1]))):
        operators = [name for name, _ in Counter(each.operator for each in group).most_common()]
        if not cause.endswith(f" {operators[0]}"):
            cause += f" ({', '.join(operators)})"
        yield _OUTCOMES[group[0].kind], ", ".join(builds), len(group), group[0].node, cause
