"""Prepares a model for ONNX Runtime. Only the child imports this."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import DeviceError, InputError, ModelError, UnsupportedError
from onnxkiln.base.formats import Format, FormatPlan, Precision
from onnxkiln.base.merged import stack_inputs
from onnxkiln.base.ort import CPU, IR_VERSION, Provider, plain_message, runtime, session_options
from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import Array
from onnxkiln.check.inputs.search import generate_inputs
from onnxkiln.check.tolerance import quantizes_activations
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.io.write import data_path, write_model
from onnxkiln.graph.nodes import graphs
from onnxkiln.graph.passes.pipeline import check_skip, clean_up
from onnxkiln.store.digests import digest_of_file, digest_of_json
from onnxkiln.targets.formats import Layers
from onnxkiln.targets.job import Built, Job, interface_of
from onnxkiln.targets.ort.alignment import align_weights
from onnxkiln.targets.ort.graph_info_builder import GraphInfoBuilder
from onnxkiln.targets.ort.opening import (
    COMPILED,
    MODEL,
    describe_session,
    open_session,
)
from onnxkiln.targets.ort.providers import (
    WEBGPU,
    accelerators,
    obstacle,
    runs_on_gpu,
    traits,
    with_cache,
)

_WARNINGS = 2  # A log level.

# Smaller tensors stay in the graph, where shape inference can read them.
_SMALLEST_MAPPED = 1024

# ONNX Runtime may fold a constant of up to this size, or 8 times the largest weight: that lets it
# widen 4-bit weights to float32, and keeps a huge ConstantOfShape out of the cache.
_ALWAYS_FOLDED = 2**16

# A provider that compiles subgraphs fuses these itself, and cuts the graph at an operator it lacks.
_NEW_OPERATORS = frozenset({"fuse_gelu", "fuse_hard_swish", "fuse_rms_norm"})


def build(job: Job, folder: Path, providers: Sequence[Provider], *, prepack: bool) -> Built:
    """With `prepack`, the result is ONNX Runtime's own optimized graph for this CPU."""
    options = job.options
    model = read_model(job.source)
    info = GraphInfoBuilder(model)
    rewrites = _rewrite(model, job, providers)
    interface = interface_of(model)
    info.measure(model)
    job.progress(0.4)

    warnings = [
        f"going on without {name}: {why}"
        for name, _ in accelerators(options.providers)
        if (why := obstacle(name))
    ]
    halved = options.precision is Precision.F16 and bool(providers) and runs_on_gpu(providers[0])
    if options.precision not in (Precision.F32, Precision.AUTO) and not halved:
        where = providers[0][0] if providers else "the CPU"
        warnings.append(
            f"staying in float32 instead of {options.precision}: on the ort target, only f16 on a "
            f"GPU provider is possible, and this model runs on {where}"
        )
    samples = _samples(job, model) if providers else []
    layers = Layers(model)
    # Only real samples may show that 8-bit sums saturate, so without them the exact form is taken.
    exact_int8 = job.exact_int8 or options.formats is not None
    plan = FormatPlan()
    if halved:
        from onnxkiln.graph.half.convert import narrow_to_half

        earlier = FormatPlan(Format.F16, layers.from_source(options.formats))
        keep, webgpu = frozenset(earlier.kept_in_float32), providers[0][0] == WEBGPU
        kept = narrow_to_half(model, samples, keep=keep, webgpu=webgpu)
        plan = FormatPlan(Format.F16).with_layers(kept, Format.F32)

    model.ir_version = min(max(model.ir_version, 4), IR_VERSION)
    if not providers:  # A provider may bring operators of its own.
        _require_known_operators(model)
    if prepack:
        try:
            session = _save_prepacked(model, folder, optimize=True, exact_int8=exact_int8)
        except ModelError as error:  # Its fusions fail on some valid models, in float16 above all.
            session = _save_prepacked(model, folder, optimize=False)
            warnings.append(f"going on without ONNX Runtime's optimizations: with them, {error}")
    else:
        write_model(model, folder / MODEL, external=True)
        if any(traits(name).compiles for name, _ in providers):
            _name_for_provider_caches(folder / MODEL)
        session = _compile(folder, providers, samples)
        warnings += [
            f"going on without {name}, which did not start. The `onnxkiln` logger gives the cause."
            for name, _ in providers
            if name not in session["providers"]
        ]
    job.progress(0.9)
    info.write(onnx.load(folder / MODEL, load_external_data=False), folder)
    details = {"prepacked": prepack, "exact_int8": exact_int8, "has_loop": info.has_loop}
    return Built(
        interface,
        rewrites,
        precision=Precision(plan.default),
        plan=plan,
        source_formats=layers.to_source(plan.layers),
        warnings=tuple(warnings),
        details=details | session,
        may_saturate=quantizes_activations(model),
    )


def _rewrite(model: ir.Model, job: Job, providers: Sequence[Provider]) -> list[Rewrite]:
    """Our own rewrites, as far as they help the first provider."""
    shapes, skip = job.options.shapes, job.options.skip
    first = providers[0][0] if providers else CPU
    if first == WEBGPU:
        from onnxkiln.graph.webgpu.pipeline import PASSES, fit_webgpu

        check_skip(skip, PASSES)
        return clean_up(model, shapes=shapes, skip=skip) + fit_webgpu(model, skip=skip)
    check_skip(skip)
    return clean_up(
        model, shapes=shapes, skip=skip | _NEW_OPERATORS if traits(first).compiles else skip
    )


def _require_known_operators(model: ir.Model) -> None:
    schemas = runtime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    known = {(schema.domain, schema.name) for schema in schemas}
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) not in known:
            name = f"{node.domain}.{node.op_type}".lstrip(".")
            raise UnsupportedError(f'ONNX Runtime has no operator {name}, for node "{node.name}"')
    newest = max(schema.since_version for schema in schemas if not schema.domain)
    if (opset := model.opset_imports.get("", 0)) > newest:
        raise UnsupportedError(f"the model has opset {opset}, and ONNX Runtime stops at {newest}")


def _samples(job: Job, model: ir.Model) -> Sequence[Mapping[str, Array]]:
    if job.options.samples:
        return [stack_inputs(model.metadata_props, sample) for sample in job.options.samples]
    with suppress(InputError):  # The check will say that it found no valid inputs.
        return generate_inputs(read_model(job.source), shapes=job.options.shapes)
    return []


def _save_prepacked(
    model: ir.Model, folder: Path, *, optimize: bool, exact_int8: bool = False
) -> dict[str, Any]:
    ours, saved = folder / "rewritten.onnx", folder / "saved.data"
    data_path(ours).unlink(missing_ok=True)  # An attempt that failed leaves it behind.
    write_model(model, ours, external=True)
    weights = (tensor for graph in graphs(model.graph) for tensor in graph.initializers.tensors())
    largest = max((each.nbytes for each in weights if each.dtype != ir.DataType.STRING), default=0)
    options = session_options(usable_cores(), optimize=optimize, exact_int8=exact_int8)
    options.optimized_model_filepath = str(folder / MODEL)
    for key, value in {
        "session.optimized_model_external_initializers_file_name": saved.name,
        "session.optimized_model_external_initializers_min_size_in_bytes": _SMALLEST_MAPPED,
        "session.save_external_prepacked_constant_initializers": 1,
        "optimization.constant_folding_max_output_size_in_bytes": max(_ALWAYS_FOLDED, 8 * largest),
    }.items():
        options.add_session_config_entry(key, str(value))
    open_session(ours, options)

    optimized = onnx.load(folder / MODEL, load_external_data=False)
    align_weights(optimized, data_path(folder / MODEL))
    (folder / MODEL).write_bytes(optimized.SerializeToString())
    for path in (ours, data_path(ours), saved):
        path.unlink(missing_ok=True)
    return describe_session(open_session(folder / MODEL, session_options(1, optimize=False)))


def _name_for_provider_caches(path: Path) -> None:
    """Give the model a key that moves with it, and that only the same graph and weights get.

    Core ML would key its cache by the path, which changes. TensorRT's key covers the names of the
    file, the graph and its values but not the weights, and all our files have one name.
    """
    key = digest_of_json([digest_of_file(path), digest_of_file(data_path(path))])
    model = onnx.load(path, load_external_data=False)
    model.graph.name = key
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | {"COREML_CACHE_KEY": key})
    path.write_bytes(model.SerializeToString())


def _compile(
    folder: Path, providers: Sequence[Provider], samples: Sequence[Mapping[str, Array]]
) -> dict[str, Any]:
    """Open the model and run it, since some providers compile only when they see the shapes."""
    cached = [with_cache(provider, folder / COMPILED) for provider in providers]
    options = session_options(usable_cores(), optimize=True)
    options.log_severity_level = _WARNINGS  # The supervisor reads them.
    session = open_session(folder / MODEL, options, cached)
    for sample in samples:
        try:
            session.run(None, dict(sample))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            _raise_if_only_the_device_fails(folder, providers[0][0], sample, error)
    return describe_session(session)


def _raise_if_only_the_device_fails(
    folder: Path, provider: str, sample: Mapping[str, Array], error: Exception
) -> None:
    try:
        open_session(folder / MODEL, session_options(1, optimize=False)).run(None, dict(sample))
    except Exception:
        return  # The check will find the fault in the model or the sample, and name it.
    raise DeviceError(f"{provider} fails to run the model: {plain_message(error)}") from error
