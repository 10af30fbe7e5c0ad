"""`onnxkiln inspect`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from onnxkiln.cli.arguments import Cpu, Json, Model, Precision, Shapes, Skip, parse_shapes
from onnxkiln.cli.printing import (
    describe_bytes,
    describe_rewrites,
    describe_shape,
    print_json,
    print_sections,
)

if TYPE_CHECKING:
    from onnxkiln.base.specs import TensorSpec
    from onnxkiln.tools.inspect import Inspection


def command(
    model: Model,
    shape: Shapes = None,
    ir: Annotated[str | None, Option(metavar="KERNEL", help="Print a kernel's LLVM IR.")] = None,
    assembly: Annotated[
        str | None, Option("--asm", "--assembly", metavar="KERNEL", help="Print its assembly.")
    ] = None,
    precision: Precision = "f32",
    skip: Skip = None,
    cpu: Cpu = None,
    as_json: Json = False,
) -> None:
    """Show what a model holds, which targets can run it, and what is fused."""
    from onnxkiln.tools.inspect import inspect

    found = inspect(
        model, shapes=parse_shapes(shape), precision=precision, skip=skip or (), cpu=cpu
    )
    code = {}
    if ir:
        code["llvm_ir"] = found.llvm_ir(ir)
    if assembly:
        code["assembly"] = found.assembly(assembly)
    if as_json:
        print_json(
            {name: it for name, it in vars(found).items() if not name.startswith("_")} | code
        )
    elif code:
        print(*code.values(), sep="\n")
    else:
        _print_overview(found)


def _print_overview(found: "Inspection") -> None:
    arena = []
    if found.arena:
        shapes = (f"{name} {describe_shape(it)}" for name, it in found.arena.shapes.items())
        arena = [f"{describe_bytes(found.arena.bytes)} for {', '.join(shapes) or 'any run'}"]
    print_sections(
        {
            "inputs": list(map(_describe, found.inputs)),
            "outputs": list(map(_describe, found.outputs)),
            "opsets": [f"{domain} {version}" for domain, version in found.opsets.items()],
            "nodes": [str(sum(found.operators.values()))],
            "operators": [f"{count} × {name}" for name, count in found.operators.items()],
            "weights": [describe_bytes(found.weight_bytes)],
            "arena": arena,
            "targets": [f"{name}: {it.reason or 'usable'}" for name, it in found.targets.items()],
            "rewrites": describe_rewrites(found.rewrites),
            "declined": describe_rewrites(found.declined),
            "kernels": found.kernels,
        }
    )


def _describe(spec: "TensorSpec") -> str:
    optional = " (optional)" if spec.optional else ""
    return f"{spec.name}: {spec.dtype}, {describe_shape(spec.shape)}{optional}"
