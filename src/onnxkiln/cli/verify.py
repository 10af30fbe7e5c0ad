"""`onnxkiln verify`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from onnxkiln.cli.arguments import Inputs, Json, Precision, Samples, Shapes, Tolerance, parse_shapes

if TYPE_CHECKING:
    from onnxkiln.tools.verify import Verification


def command(
    a: Annotated[str, Argument(metavar="A", help="The model whose answers count as right.")],
    b: Annotated[
        str | None, Argument(metavar="[B]", help="The model to compare. By default A, prepared.")
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="reference|auto|native|ort|webgpu",
            help="Where B runs. Given twice: where A runs, and where B runs.",
        ),
    ] = None,
    precision: Precision = "f32",
    inputs: Inputs = None,
    samples: Samples = None,
    shape: Shapes = None,
    tolerance: Tolerance = None,
    as_json: Json = False,
) -> None:
    """Check that two models, or one model on two targets, give the same answers.

    Inputs are generated unless they are given. The status is 0 only if the check passed.
    """
    from onnxkiln.cli.input_files import read_inputs
    from onnxkiln.cli.printing import print_json
    from onnxkiln.tools.verify import inputs_of, verify

    files = [*([inputs] if inputs else []), *([str(path)] for path in samples or ())]
    specs = inputs_of(a) if files else ()
    result = verify(
        a,
        b,
        targets=target or (),
        precision=precision,
        samples=[read_inputs(each, specs) for each in files],
        shapes=parse_shapes(shape),
        tolerance=tolerance,
    )
    if as_json:
        print_json(result)
    else:
        _print(result)
    if not result.passed:
        raise Exit(1)


def _print(result: "Verification") -> None:
    from onnxkiln.cli.printing import describe_check, print_table

    if result.outputs:
        rows = [
            (name, found.reason or f"{found.error:.2g}") for name, found in result.outputs.items()
        ]
        print_table(["output", "error"], rows)
        print()
    print(describe_check(result.check))
    if first := result.first_divergence:
        how = first.reason or f"is off by {first.error:.2g}"
        print(
            f'The first tensor that diverges is "{first.tensor}", from {first.op_type} node'
            f' "{first.node}": it {how}.'
        )
