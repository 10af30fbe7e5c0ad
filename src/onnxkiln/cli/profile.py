"""`onnxkiln profile`."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from onnxkiln.base.writing import check_outputs
from onnxkiln.cli.arguments import (
    Inputs,
    Json,
    LoadOptions,
    Model,
    Shapes,
    parse_shapes,
    takes_load_options,
)
from onnxkiln.cli.printing import print_json, print_table

if TYPE_CHECKING:
    from onnxkiln.runtime.profile import Timing

_NAMED_NODES = 2


@takes_load_options
def command(
    model: Model,
    options: LoadOptions,
    inputs: Inputs = None,
    shape: Shapes = None,
    runs: Annotated[int, Option(min=1, help="How many runs to take the median of.")] = 10,
    top: Annotated[int, Option(min=0, help="How many kernels to list; 0 lists all.")] = 20,
    trace: Annotated[
        Path | None,
        Option("--trace", "--chrome-trace", metavar="FILE", help="Write a Chrome trace there."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show where a run spends its time, by operator type and by kernel."""
    from onnxkiln.cli.feeding import gather_inputs, load_showing_progress

    shapes = parse_shapes(shape)
    with load_showing_progress(model, options) as session:
        feed = gather_inputs(session, inputs, shapes)
        check_outputs([trace] if trace else [], ())
        profile = session.profile(feed, runs)
    if trace:
        profile.write_chrome_trace(trace)
    if as_json:
        print_json(
            {each.name: getattr(profile, each.name) for each in fields(profile) if each.repr}
        )
        return

    print(f"{profile.seconds * 1e3:.3f} ms in kernels on {profile.target}, median of {runs} runs\n")
    figures = (">calls", ">ms", ">share", ">GFLOP/s")
    print_table(
        ("operator", *figures), ((each.name, *_figures(each)) for each in profile.operators)
    )
    print()
    shown = profile.kernels[: top or None]
    print_table(
        ("kernel", "operator", *figures, "nodes"),
        ((each.name, each.operator, *_figures(each), _nodes(each)) for each in shown),
    )
    if len(shown) < len(profile.kernels):
        print(f"and {len(profile.kernels) - len(shown)} more, which --top 0 lists")


def _figures(timing: "Timing") -> tuple[object, ...]:
    gflops = "" if timing.gflops is None else f"{timing.gflops:.1f}"
    return timing.calls, f"{timing.seconds * 1e3:.3f}", f"{timing.share:.1%}", gflops


def _nodes(timing: "Timing") -> str:
    more = len(timing.nodes) - _NAMED_NODES
    return ", ".join(timing.nodes[:_NAMED_NODES]) + (f" and {more} more" if more > 0 else "")
