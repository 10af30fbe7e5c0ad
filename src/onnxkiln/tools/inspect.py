"""Describes a model, and what each target makes of it, without preparing it."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln.base.cpu import Cpu, host_cpu, native_obstacle, resolve_cpu
from onnxkiln.base.errors import DeviceError, InputError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.options import Options, Shapes, checked_options
from onnxkiln.base.report import Rewrite
from onnxkiln.base.signature import unknown_name
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.system import map_file
from onnxkiln.check.inputs.search import generate_inputs
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.nodes import constant_tensor, graphs
from onnxkiln.graph.passes.pipeline import check_skip, clean_up
from onnxkiln.graph.signature import input_specs, output_specs
from onnxkiln.runtime.lookup.origin import source_of
from onnxkiln.runtime.lookup.source import Model
from onnxkiln.targets.ort.providers import WEBGPU, obstacle
from onnxkiln.tools.doctor import TargetStatus


@dataclass(frozen=True)
class Arena:
    """The working memory of one run on the native engine, for inputs of these shapes."""

    bytes: int
    shapes: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Inspection:
    """Rewrites and kernels are those of the native engine, if that can take the model."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    opsets: dict[str, int]
    operators: dict[str, int]  # With subgraphs, the most frequent first.
    weight_bytes: int
    arena: Arena | None
    targets: dict[str, TargetStatus]
    rewrites: tuple[Rewrite, ...]
    declined: tuple[Rewrite, ...]
    kernels: tuple[str, ...]
    _code: Mapping[str, str] = field(repr=False)
    _cpu: Cpu = field(repr=False)

    def llvm_ir(self, kernel: str) -> str:
        """The LLVM IR of one of `kernels`."""
        if reason := self.targets["native"].reason:
            raise UnsupportedError(f"there are no kernels to show: {reason}")
        if kernel not in self._code:
            raise InputError(unknown_name("kernel", kernel, self._code))
        return self._code[kernel]

    def assembly(self, kernel: str) -> str:
        """The machine code of one of `kernels`, as text."""
        from onnxkiln.compiler.llvm.machine import assembly

        return assembly(self.llvm_ir(kernel), self._cpu)


class _Native(NamedTuple):
    rewrites: list[Rewrite]
    code: Mapping[str, str] = {}
    arena: Arena | None = None
    obstacle: str | None = None


def inspect(
    model: Model,
    *,
    shapes: Shapes | None = None,
    precision: str = "f32",
    skip: Iterable[str] = (),
    cpu: str | None = None,
) -> Inspection:
    """Report inputs, outputs, operators, sizes, usable targets and fusions.

    `shapes` are those to size the arena for. The other options are those of `load`.
    """
    options = checked_options(shapes=shapes, precision=precision, skip=skip, cpu=cpu)
    check_skip(options.skip)
    source, chosen_cpu = source_of(model), resolve_cpu(cpu)
    original = read_model(source.path())
    native = _try_native(source.path(), original, options, chosen_cpu)
    not_on_ort = _ort_obstacle(original)
    reasons = {
        "native": native.obstacle,
        "ort": not_on_ort,
        "webgpu": not_on_ort or obstacle(WEBGPU),
    }
    nodes = [node for graph in graphs(original.graph) for node in graph]
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes)
    return Inspection(
        inputs=input_specs(original),
        outputs=output_specs(original),
        opsets={domain or "ai.onnx": it for domain, it in original.opset_imports.items()},
        operators=dict(operators.most_common()),
        weight_bytes=_weight_bytes(original),
        arena=native.arena,
        targets={name: TargetStatus(reason is None, reason) for name, reason in reasons.items()},
        rewrites=tuple(rewrite for rewrite in native.rewrites if rewrite.reason is None),
        declined=tuple(rewrite for rewrite in native.rewrites if rewrite.reason is not None),
        kernels=tuple(native.code),
        _code=native.code,
        _cpu=chosen_cpu,
    )


def _try_native(path: Path, original: ir.Model, options: Options, cpu: Cpu) -> _Native:
    from onnxkiln.compiler.build import compile_model
    from onnxkiln.compiler.select.formats import plan_formats

    with tempfile.TemporaryDirectory(prefix="onnxkiln-", ignore_cleanup_errors=True) as folder:
        image = Path(folder, "program")
        try:
            if reason := native_obstacle(cpu):
                raise UnsupportedError(reason)
            model = read_model(path)
            rewrites = clean_up(model, skip=options.skip, portable=False)
            formats = plan_formats(model, cpu, options.precision)
            with image.open("wb") as file:
                compiled = compile_model(model, file, cpu=cpu, formats=formats, skip=options.skip)
        except (UnsupportedError, ModelError) as error:
            return _Native(clean_up(read_model(path), skip=options.skip), obstacle=str(error))
        arena = _arena(image, original, options) if cpu.runs_on(host_cpu()) else None
    return _Native([*rewrites, *compiled.rewrites], compiled.kernels, arena)


def _arena(image: Path, original: ir.Model, options: Options) -> Arena | None:
    from onnxkiln.engine.program import Program

    try:
        inputs = generate_inputs(original, shapes=options.shapes, count=1)[0]
    except DeviceError:  # Valid inputs are found by trying them on ONNX Runtime.
        return None
    except InputError:
        if options.shapes:
            raise
        return None
    program = Program(map_file(image))
    try:
        shapes = {name: array.shape for name, array in inputs.items()}
        return Arena(program.arena_bytes(inputs), shapes)
    finally:
        program.close()


def _ort_obstacle(model: ir.Model) -> str | None:
    try:
        Reference(model)
    except KilnError as error:
        return str(error)
    return None


def _weight_bytes(model: ir.Model) -> int:
    tensors: list[ir.TensorProtocol] = []
    for graph in graphs(model.graph):
        tensors += graph.initializers.tensors()
        stored = (constant_tensor(node) for node in graph if node.op_type == "Constant")
        tensors += [tensor for tensor in stored if tensor is not None]
    return sum(tensor.nbytes for tensor in tensors if tensor.dtype != ir.DataType.STRING)
