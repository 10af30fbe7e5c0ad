"""`onnxkiln optimize`: rewrite a model into a standard ONNX file, checked before it is written."""

import functools
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.errors import CheckError, InputError
from onnxkiln.base.formats import Precision
from onnxkiln.base.merged import decode_mapping, stack_inputs, stack_shapes
from onnxkiln.base.notices import warn
from onnxkiln.base.options import Options, Samples, Shapes, checked_count, checked_options
from onnxkiln.base.report import Check, Rewrite
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import total_memory, utf8_path
from onnxkiln.check.baseline import Baseline
from onnxkiln.check.derandomize import derandomized, random_nodes
from onnxkiln.check.explain import Edit, Run
from onnxkiln.check.reference import Reference
from onnxkiln.graph.analysis.facts import distrust_axis_names, infer_model, refuse_oversized
from onnxkiln.graph.half.convert import narrow_to_half
from onnxkiln.graph.half.rounding import with_real_rounding
from onnxkiln.graph.io.read import EXTERNAL_FILES, read_model
from onnxkiln.graph.io.write import checked_paths, restore_ir_version, staged_model, write_model
from onnxkiln.graph.limits import LARGEST_TENSOR
from onnxkiln.graph.nodes import count_nodes
from onnxkiln.graph.passes import merge_inputs as merging
from onnxkiln.graph.passes import pipeline
from onnxkiln.graph.passes.input_groups import InputGroup, parse_group, tie_free_axes
from onnxkiln.graph.signature import input_specs, pin_shapes
from onnxkiln.graph.webgpu import pipeline as webgpu
from onnxkiln.graph.webgpu.findings import required_features
from onnxkiln.runtime.lookup.origin import paths_of, source_of
from onnxkiln.runtime.lookup.source import Model

PASSES = {**pipeline.PASSES, **webgpu.PASSES}


@dataclass(frozen=True)
class Optimization:
    """What `optimize` wrote. Node counts include subgraphs, and sizes include external data."""

    path: Path
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int
    check: Check
    rewrites: tuple[Rewrite, ...]
    declined: tuple[Rewrite, ...]
    kept_in_float32: Mapping[str, str]  # With `fp16`: node name -> why.
    merged_inputs: Mapping[str, Sequence[str]]  # Each merged input's members, in order.
    webgpu_features: tuple[str, ...] = ()  # With `target` or `fp16`: what a device must have.


def optimize(
    model: Model,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    fp16: bool = False,
    merge_inputs: bool | Iterable[Any] = False,
    shapes: Shapes | None = None,
    skip: Iterable[str] = (),
    max_buffers: int = 8,
    narrow_inputs: bool = False,
    external_data: bool | None = None,
    samples: Samples | None = None,
    tolerance: float | None = None,
) -> Optimization:
    """Write a cleaned-up copy of `model` to `output`. Raises CheckError instead if they disagree.

    Args:
        model: Anything that `load` takes. It is never changed.
        output: The .onnx file to write. It appears whole or not at all.
        target: "webgpu" to fit the graph to a WebGPU device.
        fp16: Store and compute in float16 where that is safe. Inputs and outputs stay float32.
        merge_inputs: True to stack all inputs that share a dtype and shape, or a list of groups,
            each `(dtype, shape)` or `(dtype, shape, cap)`.
        shapes: Sizes to pin, by input. None leaves an axis free.
        skip: Names of passes to leave out.
        max_buffers: For WebGPU, the storage buffers that one shader may bind.
        narrow_inputs: For WebGPU, turn int64 inputs into int32.
        external_data: Whether weights go to a second file. By default they do if the source's did.
            Near 2 GB they always do.
        samples: Inputs for the check and for float16 ranges. By default they are generated.
        tolerance: The error allowed, as a share of each column's largest value.
    """
    options = checked_options(shapes=shapes, samples=samples, tolerance=tolerance, skip=skip)
    pipeline.check_skip(options.skip, webgpu.PASSES)
    if target not in (None, "webgpu"):
        raise InputError(f'the target must be "webgpu" or None, not {target!r}')
    if narrow_inputs and target is None:
        raise InputError('inputs are narrowed only for the target "webgpu"')
    plan = _Plan(
        options.skip,
        _groups(merge_inputs),
        checked_count("max_buffers", max_buffers) if target else None,
        narrow_inputs,
        fp16,
    )
    source = source_of(model)  # Its files last as long as it does.
    result = read_model(source.path())
    files = [source.path(), *result.meta[EXTERNAL_FILES]]
    path, nodes_before = _checked_output(output), count_nodes(result)
    external = len(files) > 1 if external_data is None else external_data
    sources = paths_of(model)
    checked_paths(path, sources, external=external)

    distrust_axis_names(result)
    if plan.groups is not None:
        tie_free_axes(result, plan.groups)
    baseline = _pin_and_measure(result, options, plan.precision)
    original = result.clone()
    if fp16 and not baseline.samples:
        raise CheckError(
            f"float16 needs the ranges of values, which cannot be measured: {baseline.obstacle}"
        )
    rewrites, kept = plan.apply(result, baseline.samples)
    restore_ir_version(result)

    with staged_model(result, path, sources, external=external) as staged:
        _check_validity(staged, source.path())
        check = _compare(staged, original, baseline, plan, options.tolerance)
        size = sum(file.stat().st_size for file in staged.parent.iterdir())
    if check.status == "not checked":
        warn(f"{path} was written, but could not be compared with its source: {check.reason}")
    return Optimization(
        path,
        nodes_before,
        count_nodes(result),
        sum(file.stat().st_size for file in files),
        size,
        check,
        tuple(rewrite for rewrite in rewrites if rewrite.reason is None),
        tuple(rewrite for rewrite in rewrites if rewrite.reason is not None),
        kept,
        decode_mapping(result.metadata_props)[0],
        required_features(result, infer_model(result)) if target or fp16 else (),
    )


@dataclass(frozen=True)
class _Plan:
    skip: frozenset[str]
    groups: Sequence[InputGroup] | None  # Empty to find them, and None to merge nothing.
    max_buffers: int | None  # None unless the model is for WebGPU.
    narrow_inputs: bool
    fp16: bool

    @property
    def precision(self) -> Precision:
        return Precision.F16 if self.fp16 else Precision.F32

    def apply(
        self, model: ir.Model, samples: Sequence[Mapping[str, Array]]
    ) -> tuple[list[Rewrite], dict[str, str]]:
        """Returns the rewrites, and why nodes stayed in float32."""
        rewrites = pipeline.clean_up(model, skip=self.skip)
        if self.groups is not None:
            rewrites = [rewrite for rewrite in rewrites if rewrite.reason is None]
            rewrites += merging.merge_inputs(model, self.groups)
            rewrites += pipeline.clean_up(model, skip=self.skip)
        if self.max_buffers is not None:
            rewrites += webgpu.fit_webgpu(
                model,
                max_buffers=self.max_buffers,
                narrow_inputs=self.narrow_inputs,
                skip=self.skip,
            )
        if not self.fp16:
            return rewrites, {}
        fed = [_fed(model, sample) for sample in samples]
        return rewrites, narrow_to_half(model, fed, webgpu=self.max_buffers is not None)


def _groups(given: bool | Iterable[Any] | None) -> list[InputGroup] | None:
    if not isinstance(given, Iterable):
        return [] if given else None
    return [parse_group(group) for group in ([given] if isinstance(given, str) else given)] or None


def _checked_output(output: str | os.PathLike[str]) -> Path:
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"the output must be a path, not {type(output).__name__}")
    path = Path(output)
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"the output {path} is not a file. Name the .onnx file to write.")
    if path.suffix.lower() == ".kiln":
        raise InputError("optimize writes ONNX files. `onnxkiln prepare -o` writes a .kiln file.")
    if not path.parent.is_dir():
        raise InputError(f"the folder {path.parent} does not exist")
    return path


def _pin_and_measure(model: ir.Model, options: Options, precision: Precision) -> Baseline:
    """The baseline is not pinned, as a runtime may refuse a branch that pinned sizes rule out."""
    free, metadata = model.clone(), model.metadata_props
    pin_shapes(model, options.shapes)
    # The reference runs in this process, where nothing else would bound its memory.
    refuse_oversized(model, infer_model(model), total_memory() or LARGEST_TENSOR)
    signature = Signature(input_specs(model), ())
    samples = [signature.check_inputs(stack_inputs(metadata, each)) for each in options.samples]
    shapes = stack_shapes(metadata, options.shapes)
    return Baseline(free, samples=samples, shapes=shapes, precision=precision)


def _fed(model: ir.Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The source's inputs as the result takes them: merged, and perhaps narrowed."""
    fed = stack_inputs(model.metadata_props, inputs)
    for spec in input_specs(model):
        if spec.dtype == np.int32 and spec.name in fed:
            fed[spec.name] = fed[spec.name].astype(np.int32)
    return fed


def _compare(
    staged: Path, original: ir.Model, baseline: Baseline, plan: _Plan, tolerance: float | None
) -> Check:
    def rebuild(edit: Edit) -> Run:
        model = edit(derandomized(original))
        plan.apply(model, baseline.samples)
        return _runner(model, plan)

    is_random = bool(random_nodes(original))
    run = rebuild(lambda model: model) if is_random else _runner(read_model(staged), plan)
    check = baseline.judge(run, precision=plan.precision, tolerance=tolerance, rebuild=rebuild)
    if check.status == "failed":
        raise CheckError(
            f"nothing was written, as the result disagrees with the source: {check.reason}"
        )
    return check


def _runner(model: ir.Model, plan: _Plan) -> Run:
    """The model is opened at the first run, so that a failure to open it fails the check."""
    opened = functools.cache(lambda: Reference(with_real_rounding(model) if plan.fp16 else model))
    return lambda inputs: opened().run(_fed(model, inputs))


def _check_validity(staged: Path, source: Path) -> None:
    complaint = _checker_complaint(staged)
    if complaint is None:
        return
    with tempfile.TemporaryDirectory(dir=staged.parent) as folder:
        plain = Path(folder, "source.onnx")
        write_model(read_model(source), plain, external=True)
        inherited = _checker_complaint(plain) is not None
    if not inherited:
        raise CheckError(f"nothing was written, as onnx.checker refuses the result: {complaint}")
    warn(f"onnx.checker refuses the source, and so the result: {complaint}")


def _checker_complaint(path: Path) -> str | None:
    try:
        onnx.checker.check_model(utf8_path(path), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return str(error).strip().partition("\n")[0]
    return None
