"""`onnxkiln bench`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from onnxkiln.cli.arguments import (
    Inputs,
    Json,
    LoadOptions,
    Model,
    Shapes,
    parse_shapes,
    takes_load_options,
)

if TYPE_CHECKING:
    from onnxkiln.tools.bench.race import Bench, Standing

NAMES = {"onnxkiln": "onnxkiln", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@takes_load_options
def command(
    model: Model,
    options: LoadOptions,
    inputs: Inputs = None,
    shape: Shapes = None,
    rounds: Annotated[int, Option(min=1, help="How many turns each runtime gets.")] = 7,
    as_json: Json = False,
) -> None:
    """Measure a model beside ONNX Runtime, and OpenVINO if it is installed.

    Inputs that are not given are generated. The peers run on the CPU, with all their own
    optimizations and the same number of threads. A float32 model is also measured with
    --precision auto.
    """
    from onnxkiln.cli.input_files import read_inputs
    from onnxkiln.cli.printing import print_json, progress_bar
    from onnxkiln.runtime.loading import load
    from onnxkiln.tools.bench.race import bench

    shapes = parse_shapes(shape)
    with progress_bar("Preparing") as progress:
        session = load(model, progress=progress, **options)
    with session, progress_bar("Measuring") as progress:
        given = read_inputs(inputs or (), session.inputs)
        progress(0.0)
        result = bench(
            session, model, options, given=given, shapes=shapes, rounds=rounds, progress=progress
        )
    if as_json:
        print_json(result)
    else:
        _print(result)


def _print(result: "Bench") -> None:
    from onnxkiln.cli.printing import describe_check, describe_shape, print_sections, print_table

    shapes = [f"{name} {describe_shape(shape)}" for name, shape in result.shapes.items()]
    print_sections(
        {
            "target": [f"{result.target}, threads: {result.threads}"],
            "fallback": [result.fallback] if result.fallback else [],
            "check": [describe_check(result.check)],
            "inputs": [
                ", ".join(shapes[:3]) + (f" and {len(shapes) - 3} more" * (len(shapes) > 3))
            ],
        }
    )
    print()
    ours, *peers = result.standings
    header = ["", "precision", ">latency", ">spread", ">warm start", ">private memory"]
    print_table(
        [*header, ">largest difference"], map(_row, filter(None, [ours, result.auto, *peers]))
    )
    print()
    for peer in peers:
        speed = peer.latency / ours.latency
        print(f"onnxkiln runs {speed:.2f} times as fast as {NAMES[peer.runtime]}.")
    if result.auto:
        gain = ours.latency / result.auto.latency
        print(f"With --precision auto it runs {gain:.2f} times as fast as in float32.")
    for runtime, reason in result.absent.items():
        print(f"{NAMES[runtime]} took no part ({reason}).")


def _row(standing: "Standing") -> list[str]:
    from onnxkiln.cli.printing import describe_bytes

    fastest, slowest = map(_milliseconds, standing.latency_spread)
    return [
        NAMES[standing.runtime],
        standing.precision,
        f"{_milliseconds(standing.latency)} ms",
        f"{fastest}–{slowest}",
        "-" if standing.warm_start is None else f"{_milliseconds(standing.warm_start)} ms",
        "-" if standing.private_memory is None else describe_bytes(standing.private_memory),
        "-" if standing.difference is None else f"{standing.difference:.1e}",
    ]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"
