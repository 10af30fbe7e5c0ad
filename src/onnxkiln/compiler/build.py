"""Compiles a cleaned-up model into one program image."""

import mmap
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from onnxkiln.base.cpu import Cpu, native_obstacle
from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.formats import FormatPlan, Formats, Precision
from onnxkiln.base.options import IN_PLACE
from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.state import InPlace
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.compiler.lowering.model import Lowered, lower_model
from onnxkiln.compiler.lowering.streaming import lower_step
from onnxkiln.compiler.schedule.fusion import schedule
from onnxkiln.compiler.schedule.library import Library, linked_walker
from onnxkiln.compiler.schedule.planner import Planner
from onnxkiln.compiler.select.formats import is_language_model, plan_formats
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.scope import Settings
from onnxkiln.engine.image import ImageWriter
from onnxkiln.engine.program import Program
from onnxkiln.graph.analysis.appends import find_appends


@dataclass(frozen=True)
class Compilation:
    rewrites: tuple[Rewrite, ...]
    outputs: tuple[TensorSpec, ...]
    formats: Formats  # The format that each layer was compiled in.
    delegated: tuple[Rewrite, ...]
    in_place: InPlace | None
    weight_bytes: int
    _library: Library

    @property
    def kernels(self) -> dict[str, str]:
        """The LLVM IR of each kernel."""
        return self._library.sources()


@contextmanager
def _within_the_stack() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UnsupportedError(
            "the native engine cannot run a model whose sizes or indices are nested so deeply"
        ) from None


@_within_the_stack()
def compile_model(
    model: ir.Model,
    file: BinaryIO,
    *,
    cpu: Cpu,
    formats: FormatPlan | None = None,
    skip: frozenset[str] = frozenset(),
    delegates: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Compilation:
    if obstacle := native_obstacle(cpu):
        raise UnsupportedError(obstacle)
    report = progress or (lambda _: None)
    settings = Settings(cpu, formats or FormatPlan(), skip, is_language_model(model), delegates)
    isa, lowered = isa_for(cpu), lower_model(model, settings)
    report(0.15)

    image, library = ImageWriter(file), Library(isa)
    planner = Planner(library, image)
    header = _plan_entry_point(planner, lowered)
    rewrites, in_place = [*planner.rewrites, *lowered.scope.rewrites], None
    if IN_PLACE not in skip and (appends := find_appends(model)):
        report(0.3)
        try:
            step = lower_step(model, settings, appends, lowered)
        except (ModelError, UnsupportedError) as error:
            rewrites.append(Rewrite(IN_PLACE, (), str(error)))
        else:
            rewrites.append(Rewrite(IN_PLACE, ()))
            in_place = step.description
            caches = [
                found.append._asdict() | {"dtype": in_place.dtypes[found.append.input]}
                for found in appends
            ]
            entry = _plan_entry_point(planner, step.lowered, step.appended)
            header["stream"] = entry | {"caches": caches, "growth": in_place.growth}
    report(0.5)

    weight_bytes = image.weight_bytes
    image.finish(
        header={
            **header,
            "objects": lowered.objects,
            "kernels": planner.kernel_registers,
            "host_calls": planner.host_calls,
            "instructions": planner.code.here,
        },
        notes=planner.notes,
        table=planner.code.table(),
        registers=np.array(planner.code.registers, np.int64).tobytes(),
        walker=linked_walker(isa),
        kernels=library.linked(lambda share: report(0.5 + share / 2)),
    )
    report(1.0)
    delegated = tuple(dict.fromkeys(lowered.scope.delegated))
    return Compilation(
        tuple(rewrites),
        lowered.specs,
        lowered.scope.formats,
        delegated,
        in_place,
        weight_bytes,
        library,
    )


def _plan_entry_point(
    planner: Planner, lowered: Lowered, also_stored: Sequence[Tensor] = ()
) -> dict[str, Any]:
    code = planner.code
    entry: dict[str, Any] = {"start": code.here, "first_register": len(code.registers)}
    entry["inputs"] = planner.take_inputs(lowered.inputs)
    planner.write(schedule(lowered.scope, [*lowered.outputs, *also_stored]), lowered.outputs)
    planner.host_call({"kind": "end"})
    return entry | {"outputs": [spec.name for spec in lowered.specs], "end": code.here}


def compile_and_open(
    model: ir.Model, cpu: Cpu, precision: Precision = Precision.F32
) -> tuple[Program, Compilation]:
    """Compile a model and open it in this process, with no cache and no check."""
    with tempfile.TemporaryFile() as file:
        compilation = compile_model(
            model, file, cpu=cpu, formats=plan_formats(model, cpu, precision)
        )
        file.flush()
        image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Program(memoryview(image)), compilation
