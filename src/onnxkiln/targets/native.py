"""The native target: machine code for one kind of CPU, run by our own engine."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkiln.base.cpu import host_cpu, native_obstacle, resolve_cpu
from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.formats import Format, Precision
from onnxkiln.base.options import Options
from onnxkiln.base.runner import Runner
from onnxkiln.base.specs import TensorSpec
from onnxkiln.store.files import Files
from onnxkiln.targets.target import Capabilities, Json

if TYPE_CHECKING:
    from onnxkiln.targets.job import Built, Job

CAPABILITIES = Capabilities(lockstep=True, threads_per_run=True, machine_code=True, providers=False)
PROGRAM = "program"


def facts(options: Options) -> Json:
    cpu = resolve_cpu(options.cpu)
    return {"cpu_name": cpu.name, "triple": cpu.triple, "features": sorted(cpu.features)}


def fits(stored: Json, here: Json) -> bool:
    return stored["triple"] == here["triple"] and set(stored["features"]) <= set(here["features"])


def requires_device(options: Options) -> bool:
    return True


def prepare(job: "Job", folder: Path) -> "Built":
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"the native engine needs llvmlite, which fails: {error}") from error
    from onnxkiln.check.tolerance import NARROWED_TO_INT8, default_tolerance
    from onnxkiln.compiler.build import compile_model
    from onnxkiln.compiler.select.formats import plan_formats, why_nothing_is_narrowed
    from onnxkiln.graph.io.read import read_model
    from onnxkiln.graph.passes.pipeline import check_skip, clean_up
    from onnxkiln.graph.signature import container_types
    from onnxkiln.targets.formats import Layers
    from onnxkiln.targets.job import Built, interface_of

    options = job.options
    check_skip(options.skip)
    cpu = job.stand_in or resolve_cpu(options.cpu)
    if obstacle := native_obstacle(cpu):
        raise UnsupportedError(obstacle)
    model = read_model(job.source)
    rewrites = clean_up(model, shapes=options.shapes, skip=options.skip, portable=False)
    layers, interface = Layers(model), interface_of(model)
    earlier = layers.from_source(options.formats)
    plan = job.plan or plan_formats(
        model, cpu, options.precision, options.samples, options.tolerance, earlier
    )
    job.progress(0.2)
    with (folder / PROGRAM).open("wb") as file:
        compilation = compile_model(
            model,
            file,
            cpu=cpu,
            formats=plan,
            skip=options.skip,
            delegates=options.target == "auto" and cpu.runs_on(host_cpu()),  # They must be timed.
            state=interface.state,
            progress=lambda share: job.progress(0.2 + 0.8 * share),
        )
    narrowed = [name for name, own in compilation.formats.items() if own is not Format.F32]
    planned = {name: plan.format_of(name) for name in (*narrowed, *plan.kept_in_float32)}
    warnings = []
    is_named = options.precision not in (Precision.F32, Precision.AUTO)
    if is_named and not (narrowed or job.plan or Format.F32 in earlier.values()):
        why = why_nothing_is_narrowed(options.precision, cpu, plan)
        warnings.append(f"staying in float32 instead of {options.precision}: {why}")
    tolerance = None
    if narrowed and options.precision is Precision.INT8 and plan.default is Format.INT8:
        tolerance = max(NARROWED_TO_INT8, default_tolerance(model))
    inferred = {spec.name: spec for spec in compilation.outputs}
    outputs = tuple(_with_axis_names(inferred[spec.name], spec) for spec in interface.outputs)
    return Built(
        interface._replace(outputs=outputs, in_place=compilation.in_place),
        rewrites=[*rewrites, *compilation.rewrites],
        precision=options.precision if narrowed else Precision.F32,
        details={"types": container_types(model), "delegates": bool(compilation.delegated)},
        plan=plan,
        tolerance=tolerance,
        formats=compilation.formats,
        source_formats=layers.to_source(planned),
        delegated=compilation.delegated,
        warnings=tuple(warnings),
    )


def _with_axis_names(inferred: TensorSpec, declared: TensorSpec) -> TensorSpec:
    """An axis that the compiler has no name for keeps the model's, as on the other targets."""
    if inferred.shape is None or declared.shape is None:
        return inferred
    if len(inferred.shape) != len(declared.shape):
        return inferred
    axes = zip(inferred.shape, declared.shape, strict=True)
    shape = tuple(name if size is None and isinstance(name, str) else size for size, name in axes)
    return TensorSpec(inferred.name, inferred.dtype, shape)


def open_runner(files: Files, details: Json, options: Options, threads: int) -> Runner:
    from onnxkiln.engine.program import Program

    if details["delegates"]:
        from onnxkiln.base.ort import runtime

        runtime()  # Its absence should show now, and not in the first run.
    return Program(files.view(PROGRAM))
