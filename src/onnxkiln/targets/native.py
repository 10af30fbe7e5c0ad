"""The native target: machine code for one kind of CPU, run by our own engine."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, cast

from onnxkiln.base.cpu import host_cpu, lacks_precision, native_obstacle, resolve_cpu
from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.options import Format, Options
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
    from onnxkiln.compiler.build import compile_model
    from onnxkiln.compiler.select.blocks import is_language_model
    from onnxkiln.graph.analysis.raw_inputs import layers_unfit_for_int8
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
    lack = lacks_precision(cpu, options.precision)
    layers = Layers(model, options.formats)
    in_blocks = job.finer_int8 or bool(layers.chosen_as("int8-blocks")) or is_language_model(model)
    if options.precision == "int8" and in_blocks:
        lack = None  # Such a model waits for memory, so it gains on any CPU.
    interface = interface_of(model)
    kept = asked = job.keep_float32 | layers.chosen_as("f32")
    if options.precision == "int8" and not lack:
        unfit = layers_unfit_for_int8(model, options.samples)
        kept |= unfit - layers.chosen_as("int8", "int8-blocks")
    job.progress(0.2)
    with (folder / PROGRAM).open("wb") as file:
        compilation = compile_model(
            model,
            file,
            cpu=cpu,
            precision="f32" if lack else options.precision,
            keep_float32=kept,
            skip=options.skip,
            int8_in_blocks=in_blocks,
            delegates=options.target == "auto" and cpu.runs_on(host_cpu()),  # They must be timed.
            progress=lambda share: job.progress(0.2 + 0.8 * share),
        )
    if options.precision != "f32" and not compilation.narrowed and not asked:
        lack = lack or f"the model has no product that can run in {options.precision}"
        lack += ", but for those that read inputs which may be unevenly scaled" if kept else ""
    inferred = {spec.name: spec for spec in compilation.outputs}
    outputs = tuple(_with_axis_names(inferred[spec.name], spec) for spec in interface.outputs)
    return Built(
        interface._replace(outputs=outputs, in_place=compilation.in_place),
        rewrites=[*rewrites, *compilation.rewrites],
        precision=options.precision if compilation.narrowed else "f32",
        kept_in_float32=tuple(sorted(kept)),
        details={"types": container_types(model), "delegates": bool(compilation.delegated)},
        narrowed=compilation.narrowed,
        formats=layers.record(kept, compilation.narrowed, _format(options.precision, in_blocks)),
        has_finer_int8=options.precision == "int8" and bool(compilation.narrowed) and not in_blocks,
        delegated=compilation.delegated,
        warnings=(f"staying in float32 instead of {options.precision}: {lack}",) if lack else (),
    )


def _format(precision: str, in_blocks: bool) -> Format:
    return "int8-blocks" if precision == "int8" and in_blocks else cast(Format, precision)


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
